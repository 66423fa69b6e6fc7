// The comparison is made before the second check, and its result is used after it.
#include "gadget.h"

uint64_t victim(ARGUMENTS)
{
    if (index >= length)
        return 0;
    uint64_t odd = (uint8_t)data[index] > 0x40;
    OPAQUE(odd);
    if (stack_length == 4)
        return TOUCH(odd);
    return 1;
}
