// Spectre v1.1: the second pass of a loop, which should not happen, stores a chosen distance further.
#include "gadget.h"

uint64_t victim(ARGUMENTS)
{
    volatile size_t line = 1;
    volatile uint64_t *word = out;
    for (size_t i = 3; i < length; i++, word += index) {
        *word = key[0];
        OPAQUE(i);
    }
    return TOUCH(line);
}
