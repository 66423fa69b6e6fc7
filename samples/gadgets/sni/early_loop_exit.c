// The final state is public, because the key cancels out, but the state after an odd round is not.
#include "gadget.h"

uint64_t victim(ARGUMENTS)
{
    uint64_t secret = key[0], state = index;
    OPAQUE(secret);
    for (size_t round = 0; round < length; round++) {
        state ^= secret;
        OPAQUE(state);
    }
    return TOUCH(state);
}
