// The leak is behind a tail call, which clang makes conditional at -Os.
#include "gadget.h"

HELPER uint64_t look_up(const uint64_t *data, size_t length, size_t index, const volatile uint8_t *probe)
{
    return TOUCH(data[index]) + length;
}

uint64_t victim(ARGUMENTS)
{
    if (index < length)
        return look_up(data, length, index, probe);
    return 0;
}
