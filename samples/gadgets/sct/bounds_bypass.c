// The classic: a load past a bounds check, and a second load at an address made from it.
#include "gadget.h"

uint64_t victim(ARGUMENTS)
{
    if (index < length)
        return TOUCH(data[index]);
    return 0;
}
