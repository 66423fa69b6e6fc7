// The loaded value is the divisor of a floating-point division.
#include "gadget.h"

uint64_t victim(ARGUMENTS)
{
    if (index < length)
        return (int64_t)(1e6 / (double)(int32_t)data[index]);
    return 0;
}
