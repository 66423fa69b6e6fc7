// The same, with the exposure in a helper.
#include "gadget.h"

HELPER uint64_t touch(const volatile uint8_t *probe, uint64_t value) { return TOUCH(value); }

uint64_t victim(ARGUMENTS)
{
    uint64_t secret = key[0];
    OPAQUE(secret);
    if (length > 4)
        return touch(probe, secret) + 1;
    return secret + 1;
}
