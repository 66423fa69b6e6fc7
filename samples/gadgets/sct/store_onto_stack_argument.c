// Spectre v1.1: the store hits an argument that is still in the caller's frame.
#include "gadget.h"

uint64_t victim(ARGUMENTS)
{
    if (index < length)
        out[index] = key[0];
    __asm__ volatile("" ::: "memory");
    return TOUCH(*(volatile size_t *)&stack_length);
}
