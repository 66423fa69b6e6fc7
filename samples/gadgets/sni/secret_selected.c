// A variable holds the key or a public value, and the wrong path skips the change from one to the other.
#include "gadget.h"

uint64_t victim(ARGUMENTS)
{
    uint64_t value = key[0];
    OPAQUE(value);
    if (length == 4) {
        value = index;
        OPAQUE(value);
    }
    return TOUCH(value);
}
