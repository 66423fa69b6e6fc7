// A helper checks and loads, and the caller leaks what it returns.
#include "gadget.h"

HELPER uint64_t get(const uint64_t *data, size_t length, size_t index)
{
    return index < length ? data[index] : 0;
}

uint64_t victim(ARGUMENTS)
{
    return TOUCH(get(data, length, index));
}
