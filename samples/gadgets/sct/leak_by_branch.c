// The loaded value decides a branch.
#include "gadget.h"

uint64_t victim(ARGUMENTS)
{
    if (index < length && (data[index] & 1))
        return probe[64];
    return 0;
}
