// Spectre v1.1: a store past a check puts the key where a pointer was spilled.
#include "gadget.h"

uint64_t victim(ARGUMENTS)
{
    const volatile uint8_t *volatile spilled = probe;
    if (index < length)
        out[index] = key[0];
    return *spilled;
}
