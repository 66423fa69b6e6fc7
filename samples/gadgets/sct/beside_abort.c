// The gadget shares its function with a call that does not return.
#include <stdlib.h>

#include "gadget.h"

uint64_t victim(ARGUMENTS)
{
    if (stack_length != length)
        abort();
    return index < length ? TOUCH(data[index]) : 0;
}
