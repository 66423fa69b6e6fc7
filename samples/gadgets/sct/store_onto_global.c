// Spectre v1.1: the store hits a global that nothing else writes.
#include "gadget.h"

static volatile size_t line = 3;

uint64_t victim(ARGUMENTS)
{
    if (index < length)
        out[index] = key[0];
    return TOUCH(line);
}
