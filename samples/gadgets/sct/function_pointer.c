// The leak is in an implementation that a constructor picks.
#include "gadget.h"

static uint64_t portable(const volatile uint8_t *probe, uint64_t value) { return value; }
static uint64_t tuned(const volatile uint8_t *probe, uint64_t value) { return TOUCH(value); }
static uint64_t (*volatile implementation)(const volatile uint8_t *, uint64_t) = portable;

__attribute__((constructor)) static void pick(void) { implementation = tuned; }

uint64_t victim(ARGUMENTS)
{
    if (index < length)
        return implementation(probe, data[index]) + 1;
    return 0;
}
