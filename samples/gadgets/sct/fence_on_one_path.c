// A fence that the source has on one path does not cover the other.
#include "gadget.h"

HELPER void settle(size_t length)
{
    if (length != 4)
        __asm__ volatile("lfence" ::: "memory");
}

uint64_t victim(ARGUMENTS)
{
    if (index >= length)
        return 0;
    settle(length);
    return TOUCH(data[index]);
}
