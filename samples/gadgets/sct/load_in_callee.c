// A helper without any branch loads and leaks; only its caller checks.
#include "gadget.h"

HELPER uint64_t look_up(const uint64_t *data, size_t index, const volatile uint8_t *probe)
{
    return TOUCH(data[index]);
}

uint64_t victim(ARGUMENTS)
{
    if (index < length)
        return look_up(data, index, probe) + 1;
    return 0;
}
