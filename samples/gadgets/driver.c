/* Prints what a sample computes on the real processor. */
#include <inttypes.h>
#include <stdio.h>

#include "gadget.h"

int main(void)
{
    static const uint64_t data[4] = {3, 1, 2, 5}, key[4] = {0x0123456789abcdef, 77, 0xfedcba98, 12345};
    static uint8_t probe[256 * 64];
    uint64_t out[4] = {0};

    for (size_t i = 0; i < sizeof probe; i++)
        probe[i] = i * 7 + i / 64;
    for (size_t index = 0; index < 10; index++) {
        printf("%" PRIx64, victim(data, 4, index, probe, key, out, index, 4));
        for (size_t i = 0; i < 4; i++)
            printf(" %" PRIx64, out[i]);
        printf("\n");
    }
    return 0;
}
