// The leak is in another export, called through the PLT.
// flags: -fcf-protection
#include "gadget.h"

__attribute__((noinline)) uint64_t touch(const volatile uint8_t *probe, uint64_t value) { return TOUCH(value); }

uint64_t victim(ARGUMENTS)
{
    if (index < length)
        return touch(probe, data[index]) + 1;
    return 0;
}
