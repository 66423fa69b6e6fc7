// The loaded value reaches a helper as a variadic argument.
#include <stdarg.h>

#include "gadget.h"

HELPER uint64_t touch_first(const volatile uint8_t *probe, ...)
{
    va_list values;
    va_start(values, probe);
    uint64_t value = va_arg(values, uint64_t);
    va_end(values);
    return TOUCH(value);
}

uint64_t victim(ARGUMENTS)
{
    if (index < length)
        return touch_first(probe, data[index]) + 1;
    return 0;
}
