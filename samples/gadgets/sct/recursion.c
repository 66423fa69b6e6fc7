// The recursion goes one level too deep.
#include "gadget.h"

HELPER uint64_t sum(const uint64_t *word, size_t count)
{
    if (count == 0)
        return 0;
    uint64_t rest = sum(word + 1, count - 1);
    OPAQUE(rest);
    return rest + *word;
}

uint64_t victim(ARGUMENTS)
{
    return TOUCH(sum(data + 3, length - 3));
}
