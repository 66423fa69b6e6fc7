// The key is loaded on the right path, and only a path that is never taken exposes it.
#include "gadget.h"

uint64_t victim(ARGUMENTS)
{
    uint64_t secret = key[0];
    OPAQUE(secret);
    if (length > 4)
        return TOUCH(secret);
    return secret + 1;
}
