// A helper checks and returns on the wrong path; the caller has no branch of its own.
#include "gadget.h"

HELPER size_t clamp(size_t index, size_t length)
{
    if (index >= length) {
        index = 0;
        OPAQUE(index);
    }
    return index;
}

uint64_t victim(ARGUMENTS)
{
    return TOUCH(data[clamp(index, length)]);
}
