// Another export, called through the PLT with stable arguments, loads on its caller's wrong path.
#include "gadget.h"

__attribute__((noinline)) uint64_t get(const uint64_t *data, size_t index) { return data[index]; }

uint64_t victim(ARGUMENTS)
{
    if (index < length)
        return TOUCH(get(data, index));
    return 0;
}
