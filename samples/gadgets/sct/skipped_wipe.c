// The wrong path leaves a loop before it has wiped the key from a buffer.
#include "gadget.h"

uint64_t victim(ARGUMENTS)
{
    volatile uint64_t words[2] = {key[0], key[1]};
    for (size_t i = 0; i < length / 2; i++)
        words[i] = i;
    return TOUCH(words[1]);
}
