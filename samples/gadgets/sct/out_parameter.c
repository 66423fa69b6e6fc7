// A helper writes the loaded value into its caller's frame.
#include "gadget.h"

HELPER void get(uint64_t *result, const uint64_t *data, size_t length, size_t index)
{
    if (index < length)
        *result = data[index];
}

uint64_t victim(ARGUMENTS)
{
    uint64_t value = 0;
    get(&value, data, length, index);
    return TOUCH(value);
}
