/* In the shape of bitsliced AES: small steps on a state in memory, called round after round. Not a real cipher. */
#include <stddef.h>
#include <stdint.h>

#define STEP static __attribute__((noinline))

typedef struct {
    uint16_t slice[8];
} state;

STEP void load(state *s, const uint8_t *block)
{
    for (int b = 0; b < 8; b++)
        s->slice[b] = 0;
    for (int i = 0; i < 16; i++)
        for (int b = 0; b < 8; b++)
            s->slice[b] |= (block[i] >> b & 1) << i;
}

STEP void save(uint8_t *block, const state *s)
{
    for (int i = 0; i < 16; i++) {
        uint8_t byte = 0;
        for (int b = 0; b < 8; b++)
            byte |= (s->slice[b] >> i & 1) << b;
        block[i] = byte;
    }
}

STEP void substitute(state *s)
{
    state old = *s;
    for (int b = 0; b < 8; b++)
        s->slice[b] = old.slice[b] ^ (~old.slice[(b + 1) & 7] & old.slice[(b + 2) & 7]);
}

STEP void mix(state *s)
{
    for (int b = 0; b < 8; b++) {
        uint16_t x = s->slice[b];
        s->slice[b] = x ^ (uint16_t)(x << 4 | x >> 12) ^ (uint16_t)(x << 9 | x >> 7);
    }
}

STEP void add_key(state *s, const state *key)
{
    for (int b = 0; b < 8; b++)
        s->slice[b] ^= key->slice[b];
}

STEP void encrypt_block(const state *keys, size_t rounds, uint8_t *out, const uint8_t *in)
{
    state s;
    load(&s, in);
    add_key(&s, keys++);
    for (size_t round = 1; round < rounds; round++) {
        substitute(&s);
        mix(&s);
        add_key(&s, keys++);
    }
    substitute(&s);
    add_key(&s, keys);
    save(out, &s);
}

void encrypt_short_key(const state keys[11], size_t blocks, uint8_t *out, const uint8_t *in)
{
    for (; blocks; blocks--, in += 16, out += 16)
        encrypt_block(keys, 10, out, in);
}

void encrypt_long_key(const state keys[15], size_t blocks, uint8_t *out, const uint8_t *in)
{
    for (; blocks; blocks--, in += 16, out += 16)
        encrypt_block(keys, 14, out, in);
}
