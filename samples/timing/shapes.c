/* One small function for each way in which constant-time source comes out of a compiler leaky, and a few that
 * stay constant-time. The comment above each names the finding to expect; shapes.toml says what is secret. */
#include <stddef.h>
#include <stdint.h>

/* Without these, the shape of each leak would depend on the compiler and its options. */
#define NO_CMOV() __asm__ volatile("")
#define UNKNOWN(x) __asm__("" : "+r"(x))

/* secret-latency: a constant divisor that was not turned into a multiplication. */
uint32_t high_part(uint32_t residue) {
    uint32_t step = 190464;
    UNKNOWN(step);
    return ((residue & 0x7fffff) + 95231) / step;
}

/* secret-latency: the same with a sign, and the remainder wanted. */
int32_t centre(int32_t sample) {
    int32_t prime = 12289;
    UNKNOWN(prime);
    return (int16_t)sample % prime;
}

/* secret-branch: a mask made from one bit became a test of that bit. */
void signs_from_bits(int32_t signs[24], const uint8_t bits[3]) {
    for (size_t byte = 0; byte < 3; byte++)
        for (unsigned bit = 0; bit < 8; bit++) {
            int32_t sign = 1;
            if (bits[byte] & 1u << bit) {
                NO_CMOV();
                sign = -1;
            }
            signs[8 * byte + bit] = sign;
        }
}

/* secret-branch: a pass over every row that only reads the wanted one. */
void pick_row(uint32_t row[2], const uint32_t rows[8][2], uint32_t digit) {
    uint32_t x = 0, y = 0;
    for (uint32_t i = 0; i < 8; i++) {
        uint32_t candidate = i;
        UNKNOWN(candidate);
        if (candidate == (digit & 7)) {
            NO_CMOV();
            x ^= rows[i][0];
            y ^= rows[i][1];
        }
    }
    row[0] = x;
    row[1] = y;
}

/* secret-branch: the correction after an underflow is jumped over, limb by limb. */
void field_difference(uint32_t result[5], const uint32_t x[5], const uint32_t y[5]) {
    const uint32_t limb = 0x3ffffff, prime[5] = {limb - 4, limb, limb, limb, limb};
    int32_t running = 0;
    for (size_t i = 0; i < 5; i++) {
        running = (running >> 26) + (int32_t)(x[i] & limb) - (int32_t)(y[i] & limb);
        result[i] = running & limb;
    }
    uint32_t sum = 0;
    for (size_t i = 0; i < 5; i++) {
        sum = result[i] + (sum >> 26);
        if (running < 0) {
            NO_CMOV();
            sum += prime[i];
        }
        result[i] = sum & limb;
    }
}

/* secret-address: a choice between values became a choice between pointers. */
void choose(uint64_t chosen[4], const uint64_t first[4], const uint64_t second[4], uint64_t which) {
    __asm__("bt $0, %2; cmovc %1, %0" : "+r"(first) : "r"(second), "r"(which) : "cc");
    for (size_t i = 0; i < 4; i++) chosen[i] = first[i];
}

/* secret-address: the same, where one of the two sources is also the destination. */
void assign_if(uint32_t target[6], const uint32_t source[6], uint32_t wanted) {
    const uint32_t *origin = source;
    __asm__("testb $1, %b2; cmovz %1, %0" : "+r"(origin) : "r"(target), "r"(wanted) : "cc");
    for (size_t i = 0; i < 6; i++) target[i] = origin[i];
}

/* secret-branch: the test was moved out of a loop, which left one loop for each outcome. */
void ladder_swap(uint32_t p[10], uint32_t q[10], uint32_t bit) {
    if (bit & 1)
        for (size_t i = 0; i < 10; i++) {
            uint32_t difference = p[i] ^ q[i];
            NO_CMOV();
            p[i] ^= difference;
            q[i] ^= difference;
        }
    else
        for (size_t i = 0; i < 10; i++) {
            uint32_t nothing = 0;
            UNKNOWN(nothing);
            p[i] ^= nothing;
            q[i] ^= nothing;
        }
}

/* secret-branch: stops at the first byte that differs. */
int macs_differ(const uint8_t *computed, const uint8_t *received, size_t count) {
    while (count--)
        if (*computed++ != *received++) return -1;
    return 0;
}

#define ENTRY(n) ((uint32_t)(n) * 0x9e3779b1u ^ (uint32_t)(n) << 13)
#define FOUR(n) ENTRY(n), ENTRY(n + 1), ENTRY(n + 2), ENTRY(n + 3)
#define SIXTEEN(n) FOUR(n), FOUR(n + 4), FOUR(n + 8), FOUR(n + 12)
#define SIXTY_FOUR(n) SIXTEEN(n), SIXTEEN(n + 16), SIXTEEN(n + 32), SIXTEEN(n + 48)

static _Alignas(64) const uint32_t box[256] = {SIXTY_FOUR(0), SIXTY_FOUR(64), SIXTY_FOUR(128), SIXTY_FOUR(192)};

/* secret-address: a lookup in a table of sixteen cache lines. */
uint32_t substitute(uint32_t word) { return box[word & 255]; }

/* secret-address, for `--timing address` only: the lookup stays in one cache line. */
uint32_t substitute_nibble(uint32_t word) { return box[word & 15]; }

struct toy {
    uint32_t rounds, keys[8];
};

/* Constant-time. It leaves public and secret bytes side by side in the context. */
void toy_set_key(struct toy *toy, const uint32_t key[2]) {
    toy->rounds = 8;
    for (uint32_t i = 0; i < 8; i++) toy->keys[i] = key[i & 1] + i;
}

/* secret-address, but only after toy_set_key. The loop bound from the context is public. */
uint32_t toy_encrypt(const struct toy *toy, uint32_t block) {
    for (uint32_t i = 0; i < toy->rounds; i++) block = block >> 8 ^ box[(block ^ toy->keys[i]) & 255];
    return block;
}

/* Constant-time. */
uint32_t fold_difference(const uint8_t *computed, const uint8_t *received, size_t count) {
    uint32_t difference = 0;
    for (size_t i = 0; i < count; i++) difference |= computed[i] ^ received[i];
    return difference;
}
