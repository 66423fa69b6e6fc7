// The pointer is computed before the check, so it is not transient; a helper loads through it.
#include "gadget.h"

HELPER uint64_t look_up(const uint64_t *word, const volatile uint8_t *probe) { return TOUCH(*word); }

uint64_t victim(ARGUMENTS)
{
    const uint64_t *word = data + index;
    OPAQUE(word);
    if (index < length)
        return look_up(word, probe) + 1;
    return 0;
}
