// The table of a switch is read past its end, so the jump goes where a secret says.
#include "gadget.h"

uint64_t victim(ARGUMENTS)
{
    switch (index) {
    case 0: return probe[0] + 1;
    case 1: return probe[64] * 3;
    case 2: return probe[128] ^ 5;
    case 3: return probe[192] - 7;
    case 4: return probe[256] << 2;
    case 5: return probe[320] | 9;
    case 6: return probe[384] + length;
    case 7: return probe[448] * length;
    default: return 0;
    }
}
