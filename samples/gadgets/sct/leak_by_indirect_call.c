// The loaded value picks the function to call.
#include "gadget.h"

static uint64_t twice(uint64_t x) { return 2 * x; }
static uint64_t square(uint64_t x) { return x * x; }
static uint64_t (*const operations[])(uint64_t) = {twice, square};

uint64_t victim(ARGUMENTS)
{
    if (index < length)
        return operations[data[index] & 1](index) + 1;
    return 0;
}
