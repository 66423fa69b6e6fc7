// The wrong path skips the only store to a slot, and reads what was on the stack before.
#include "gadget.h"

uint64_t victim(ARGUMENTS)
{
    volatile size_t line;
    if (length == 4)
        line = 1;
    return TOUCH(line);
}
