// Spectre v1.1: another export stores through a pointer that came from inside the library.
#include "gadget.h"

__attribute__((noinline)) uint64_t put(uint64_t *word, int wanted, uint64_t value, const volatile uint8_t *probe)
{
    volatile size_t line = 1;
    if (wanted)
        *word = value;
    return TOUCH(line);
}

uint64_t victim(ARGUMENTS)
{
    return put(out + index, index < length, key[0], probe) + 1;
}
