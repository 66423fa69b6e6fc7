// The loaded value only chooses, without a branch, between two public pointers.
#include "gadget.h"

uint64_t victim(ARGUMENTS)
{
    if (index >= length)
        return 0;
    __asm__("test $1, %1; cmovnz %2, %0" : "+r"(probe) : "r"(data[index]), "r"(probe + 64) : "cc");
    return *probe;
}
