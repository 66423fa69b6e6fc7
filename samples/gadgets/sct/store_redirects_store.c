// Spectre v1.1 twice: a constant store moves a spilled index, and the store that uses it plants the key.
#include "gadget.h"

uint64_t victim(ARGUMENTS)
{
    volatile struct { uint64_t words[4]; size_t line, place; } frame;
    frame.line = frame.place = 0;
    if (index < length)
        out[index] = 4;
    frame.words[frame.place] = key[0];
    return TOUCH(frame.line);
}
