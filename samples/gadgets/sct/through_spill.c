// The loaded value passes through a stack slot, and comes back narrower.
// flags: -fstack-protector-all
#include "gadget.h"

uint64_t victim(ARGUMENTS)
{
    volatile union { uint64_t word; uint8_t bytes[8]; } slot = {0};
    if (index < length)
        slot.word = data[index];
    return TOUCH(slot.bytes[5]);
}
