// What an argument points to is exposed in a helper.
#include "gadget.h"

HELPER uint64_t look_up(const uint64_t *data, const volatile uint8_t *probe) { return TOUCH(*data); }

uint64_t victim(ARGUMENTS)
{
    return look_up(data, probe);
}
