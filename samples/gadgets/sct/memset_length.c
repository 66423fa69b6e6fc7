// The loaded value is the length given to an import, which is bound eagerly and called without the PLT.
// flags: -fno-builtin -fno-plt -Wl,-z,now
#include <string.h>

#include "gadget.h"

uint64_t victim(ARGUMENTS)
{
    if (index < length)
        memset(out, 7, data[index] & 3);
    return 0;
}
