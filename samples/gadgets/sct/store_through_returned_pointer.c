// Spectre v1.1: a helper makes the pointer.
#include "gadget.h"

HELPER uint64_t *element(uint64_t *out, size_t index) { return out + index; }

uint64_t victim(ARGUMENTS)
{
    volatile size_t line = 1;
    uint64_t *word = element(out, index);
    OPAQUE(word);
    if (index < length)
        *word = key[0];
    return TOUCH(line);
}
