// The loaded value picks where a store goes.
#include "gadget.h"

uint64_t victim(ARGUMENTS)
{
    if (index < length)
        out[data[index] & 3] = index;
    return 0;
}
