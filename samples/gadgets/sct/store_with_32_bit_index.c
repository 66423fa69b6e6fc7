// Spectre v1.1: an unsigned 32-bit index is enough to get from the heap to the stack here.
#include "gadget.h"

uint64_t victim(ARGUMENTS)
{
    volatile size_t line = 1;
    uint32_t narrow = index;
    OPAQUE(narrow);
    if (index < length)
        out[narrow] = key[0];
    return TOUCH(line);
}
