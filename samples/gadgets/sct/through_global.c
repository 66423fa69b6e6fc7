// The loaded value passes through a global.
#include "gadget.h"

static volatile uint64_t last;

HELPER uint64_t use_last(const volatile uint8_t *probe) { return TOUCH(last); }

uint64_t victim(ARGUMENTS)
{
    if (index < length)
        last = data[index];
    return use_last(probe) + 1;
}
