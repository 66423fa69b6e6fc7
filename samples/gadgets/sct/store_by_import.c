// Spectre v1.1: `memcpy` makes the store, at an address that the right path computed.
// flags: -fno-builtin
#include <string.h>

#include "gadget.h"

uint64_t victim(ARGUMENTS)
{
    volatile size_t line = 1;
    uint64_t *word = out + index;
    OPAQUE(word);
    if (index < length)
        memcpy(word, key, 1);
    return TOUCH(line);
}
