// Spectre v1.1: a helper's loop runs down out of its caller's array and into its own frame.
#include "gadget.h"

HELPER uint64_t fill(volatile uint64_t *words, size_t count, uint64_t value, const volatile uint8_t *probe)
{
    volatile size_t lines[4] = {0};
    for (volatile uint64_t *word = words + count; word != words;)
        *(word -= 4) = value;
    return TOUCH(lines[0] | lines[1] | lines[2] | lines[3]);
}

uint64_t victim(ARGUMENTS)
{
    volatile uint64_t words[4];
    return fill(words, length, key[0], probe) + 1;
}
