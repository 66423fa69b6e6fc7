// An import makes the load and leaves the value on the stack.
// flags: -fno-builtin
#include <string.h>

#include "gadget.h"

uint64_t victim(ARGUMENTS)
{
    uint8_t copy[2] = {0};
    if (index < length)
        memcpy(copy, data + index, sizeof copy);
    return TOUCH(copy[0]);
}
