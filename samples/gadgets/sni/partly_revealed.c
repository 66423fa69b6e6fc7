// The right path reveals some bits of a value, and the wrong path reveals others.
#include "gadget.h"

uint64_t victim(ARGUMENTS)
{
    uint64_t value = key[0] << 8 | 5;
    OPAQUE(value);
    uint64_t low = TOUCH(value);
    if (length > 4)
        return TOUCH(value >> 8);
    return low;
}
