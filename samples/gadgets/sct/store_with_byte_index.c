// Spectre v1.1: the index is bounded by its type, but by more than the array holds.
#include "gadget.h"

HELPER void put(volatile uint64_t *words, uint8_t index, size_t length, uint64_t value)
{
    if (index < length)
        words[index] = value;
}

uint64_t victim(ARGUMENTS)
{
    volatile struct { uint64_t words[4], gap[9]; size_t line; } frame;
    frame.line = 1;
    put(frame.words, index, length, key[0]);
    return TOUCH(frame.line);
}
