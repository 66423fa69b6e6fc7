// The loaded value is in a structure that is passed on the stack and indexed there.
#include "gadget.h"

struct words { uint64_t at[4]; };

HELPER uint64_t touch(const volatile uint8_t *probe, struct words words, size_t which) { return TOUCH(words.at[which]); }

uint64_t victim(ARGUMENTS)
{
    if (index < length)
        return touch(probe, (struct words){{1, 2, 3, data[index]}}, length - 1) + 1;
    return 0;
}
