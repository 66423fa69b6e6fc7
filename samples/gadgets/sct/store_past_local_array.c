// Spectre v1.1: the store is relative to the frame, and only a branch bounds it.
#include "gadget.h"

uint64_t victim(ARGUMENTS)
{
    volatile uint64_t words[4] = {0};
    const volatile uint8_t *volatile spilled = probe;
    if (index < 4)
        words[index] = key[0];
    return *spilled + words[1];
}
