// Spectre v1.1: a helper's copy loop runs past the end of its caller's array.
#include "gadget.h"

HELPER void copy(volatile uint64_t *to, const uint64_t *from, size_t count)
{
    for (size_t i = 0; i < count; i++)
        to[i] = from[i];
}

uint64_t victim(ARGUMENTS)
{
    volatile struct { uint64_t words[2]; size_t line; } frame = {.line = 1};
    copy(frame.words, key, length / 2);
    return TOUCH(frame.line);
}
