// The check and the load are in the caller, and the leak is two calls down.
#include "gadget.h"

HELPER uint64_t inner(const volatile uint8_t *probe, uint64_t value) { return TOUCH(value); }
HELPER uint64_t outer(const volatile uint8_t *probe, uint64_t value) { return inner(probe, value + 1) + 1; }

uint64_t victim(ARGUMENTS)
{
    if (index < length)
        return outer(probe, data[index]) + 1;
    return 0;
}
