// The loaded value is the count of a `rep stosb`.
#include "gadget.h"

uint64_t victim(ARGUMENTS)
{
    if (index < length) {
        size_t count = data[index] & 7;
        __asm__ volatile("rep stosb" : "+D"(out), "+c"(count) : "a"(9) : "memory");
    }
    return 0;
}
