// The loaded value moves the stack pointer.
#include "gadget.h"

HELPER uint64_t fill(volatile uint8_t *bytes) { return bytes[0] = 1; }

uint64_t victim(ARGUMENTS)
{
    if (index < length)
        return fill(__builtin_alloca(16 + 16 * (data[index] & 7))) + 1;
    return 0;
}
