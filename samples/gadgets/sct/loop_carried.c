// What the extra iteration loads is exposed only after the loop.
#include "gadget.h"

uint64_t victim(ARGUMENTS)
{
    uint64_t sum = 0;
    for (size_t i = 2; i < length; i++) {
        sum += data[i];
        OPAQUE(sum);
    }
    return TOUCH(sum);
}
