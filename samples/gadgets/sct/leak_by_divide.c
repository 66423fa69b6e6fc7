// The loaded value is divided.
#include "gadget.h"

uint64_t victim(ARGUMENTS)
{
    if (index < length)
        return data[index] / length;
    return 0;
}
