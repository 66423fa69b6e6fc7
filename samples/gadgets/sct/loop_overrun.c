// The loop runs once too often.
#include "gadget.h"

uint64_t victim(ARGUMENTS)
{
    uint64_t sum = 0;
    for (size_t i = 2; i < length; i++)
        sum += TOUCH(data[i]);
    return sum;
}
