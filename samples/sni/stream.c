/* ChaCha20 as a plain loop over blocks, which encrypts in place. */
#include <stddef.h>
#include <stdint.h>

#define ROTATE(x, n) ((x) << (n) | (x) >> (32 - (n)))
#define HALF(a, b, c, d, m, n) \
    (x[a] += x[b], x[d] = ROTATE(x[d] ^ x[a], m), x[c] += x[d], x[b] = ROTATE(x[b] ^ x[c], n))
#define QUARTER(a, b, c, d) (HALF(a, b, c, d, 16, 12), HALF(a, b, c, d, 8, 7))

void stream_xor(const uint32_t key[8], const uint32_t nonce[3], uint32_t counter, uint8_t *data, size_t length)
{
    uint32_t start[16] = {0x61707865, 0x3320646e, 0x79622d32, 0x6b206574};
    for (int i = 0; i < 8; i++)
        start[4 + i] = key[i];
    for (int i = 0; i < 3; i++)
        start[13 + i] = nonce[i];

    while (length > 0) {
        uint32_t x[16];
        start[12] = counter++;
        for (int i = 0; i < 16; i++)
            x[i] = start[i];
        for (int round = 0; round < 10; round++) {
            QUARTER(0, 4, 8, 12), QUARTER(1, 5, 9, 13), QUARTER(2, 6, 10, 14), QUARTER(3, 7, 11, 15);
            QUARTER(0, 5, 10, 15), QUARTER(1, 6, 11, 12), QUARTER(2, 7, 8, 13), QUARTER(3, 4, 9, 14);
        }
        for (int i = 0; i < 16; i++)
            x[i] += start[i];

        size_t used = length < 64 ? length : 64;
        for (size_t i = 0; i < used; i++)
            data[i] ^= ((const uint8_t *)x)[i];
        data += used;
        length -= used;
    }
}
