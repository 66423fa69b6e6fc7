// A helper returns on a wrong path without having set its caller's variable.
#include "gadget.h"

HELPER void set(size_t *line, size_t length)
{
    if (length == 4)
        *line = 1;
}

uint64_t victim(ARGUMENTS)
{
    size_t lines[3];
    set(&lines[1], length);
    return TOUCH(lines[1]);
}
