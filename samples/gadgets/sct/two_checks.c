// Both of two checks have to be mispredicted.
#include "gadget.h"

uint64_t victim(ARGUMENTS)
{
    if (index >= length)
        return 0;
    OPAQUE(index);
    if (index >= 4)
        return 1;
    return TOUCH(data[index]);
}
