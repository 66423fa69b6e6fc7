// Spectre v1.1: the pointer is made before the check, and a helper without a branch stores through it.
#include "gadget.h"

HELPER void put(uint64_t *word, uint64_t value) { *word = value; }

uint64_t victim(ARGUMENTS)
{
    const volatile uint8_t *volatile spilled = probe;
    uint64_t *word = out + index;
    OPAQUE(word);
    if (index < length)
        put(word, key[0]);
    return *spilled;
}
