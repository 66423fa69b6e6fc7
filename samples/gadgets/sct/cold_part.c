// The gadget is in a part that gcc moves out of the function.
#include "gadget.h"

__attribute__((cold)) HELPER void note(uint64_t *out) { ++*out; }

uint64_t victim(ARGUMENTS)
{
    uint64_t value = 0;
    if (index < length) {
        note(out);
        value = TOUCH(data[index]);
    }
    return value + out[1];
}
