// The loaded value comes back in the second return register.
#include "gadget.h"

struct pair { uint64_t found, value; };

HELPER struct pair get(const uint64_t *data, size_t length, size_t index)
{
    return index < length ? (struct pair){1, data[index]} : (struct pair){0, 0};
}

uint64_t victim(ARGUMENTS)
{
    struct pair result = get(data, length, index);
    return result.found + TOUCH(result.value);
}
