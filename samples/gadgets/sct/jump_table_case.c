// The gadget is in one case of a switch.
#include "gadget.h"

uint64_t victim(ARGUMENTS)
{
    switch (length & 7) {
    case 0: return probe[0] + 1;
    case 1: return probe[64] * 3;
    case 2: return probe[128] ^ 5;
    case 3: return probe[192] - 7;
    case 4: return index < length ? TOUCH(data[index]) : 0;
    case 5: return probe[320] | 9;
    case 6: return probe[384] + index;
    default: return probe[448] * index;
    }
}
