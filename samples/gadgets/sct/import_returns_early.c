// `memset` returns on a wrong path before it has wiped a copy of the key.
// flags: -fno-builtin
#include <string.h>

#include "gadget.h"

uint64_t victim(ARGUMENTS)
{
    uint8_t state[2] = {key[0], key[1]};
    memset(state, 0, sizeof state);
    return TOUCH(state[1]);
}
