// The index and the bound arrive on the stack, and the loaded value leaves on it.
#include "gadget.h"

__attribute__((visibility("hidden"), noinline)) uint64_t
seventh(const volatile uint8_t *probe, long b, long c, long d, long e, long f, uint64_t value)
{
    return TOUCH(value) + b + c + d + e + f;
}

uint64_t victim(ARGUMENTS)
{
    if (stack_index < stack_length)
        return seventh(probe, 2, 3, 4, 5, 6, data[stack_index]) + 1;
    return 0;
}
