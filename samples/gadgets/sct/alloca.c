// The loaded value passes through a frame whose size is not a constant.
#include "gadget.h"

uint64_t victim(ARGUMENTS)
{
    volatile uint64_t *words = __builtin_alloca(8 * length);
    words[1] = 0;
    if (index < length)
        words[1] = data[index];
    return TOUCH(words[1]);
}
