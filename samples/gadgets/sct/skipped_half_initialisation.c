// The wrong path sets only half of what it reads.
#include "gadget.h"

uint64_t victim(ARGUMENTS)
{
    volatile union { uint64_t word; uint32_t halves[2]; } slot;
    slot.halves[0] = 1;
    if (length == 4)
        slot.halves[1] = 2;
    return TOUCH(slot.word >> 32);
}
