// The right path reveals only that the key is not zero.
#include "gadget.h"

uint64_t victim(ARGUMENTS)
{
    uint64_t secret = key[0], copy = secret;
    OPAQUE(copy);
    if (secret != 0)
        return probe[0];
    return 1000 / (copy | 1);
}
