// Spectre v1.1: the pointer is made on the right path and reaches the store through memory.
#include "gadget.h"

HELPER void put(uint64_t *volatile *holder, size_t length, size_t index, uint64_t value)
{
    uint64_t *word = *holder;
    if (index < length)
        *word = value;
}

uint64_t victim(ARGUMENTS)
{
    volatile size_t line = 1;
    uint64_t *volatile word = out + index;
    put(&word, length, index, key[0]);
    return TOUCH(line);
}
