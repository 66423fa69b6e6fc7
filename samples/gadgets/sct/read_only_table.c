// The array is a constant in the library, but the index can leave it.
#include "gadget.h"

static const uint64_t table[4] = {9, 4, 7, 1};

uint64_t victim(ARGUMENTS)
{
    if (index < 4)
        return TOUCH(table[index]);
    return 0;
}
