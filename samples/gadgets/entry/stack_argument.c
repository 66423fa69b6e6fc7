// An argument on the stack is exposed at once.
#include "gadget.h"

uint64_t victim(ARGUMENTS)
{
    return 1000 / (stack_index | 1);
}
