// An argument is exposed at once.
#include "gadget.h"

uint64_t victim(ARGUMENTS)
{
    return TOUCH(index);
}
