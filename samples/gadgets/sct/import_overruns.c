// Spectre v1.1: `memcpy` copies too much on a wrong path of its own.
// flags: -fno-builtin
#include <string.h>

#include "gadget.h"

uint64_t victim(ARGUMENTS)
{
    struct { uint8_t bytes[1]; volatile uint8_t line; } frame = {.line = 1};
    memcpy(frame.bytes, key, sizeof frame.bytes);
    return TOUCH(frame.line);
}
