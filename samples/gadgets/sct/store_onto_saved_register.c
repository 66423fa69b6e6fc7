// Spectre v1.1: a helper's store hits a register that it saved, and pops it for its caller.
#include "gadget.h"

HELPER void put(uint64_t *out, size_t length, size_t index, uint64_t value)
{
    __asm__ volatile("" ::: "rbx", "r12", "r13", "r14", "r15");
    if (index < length)
        out[index] = value;
    __asm__ volatile("" ::: "memory");
}

uint64_t victim(ARGUMENTS)
{
    register const volatile uint8_t *kept __asm__("rbx") = probe;
    OPAQUE(kept);
    put(out, length, index, key[0]);
    OPAQUE(kept);
    return *kept;
}
