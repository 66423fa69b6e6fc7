/* Ciphers that no export names: the application gets a record, and the key setup picks code for the processor. */
#include <stddef.h>
#include <stdint.h>

struct context;
typedef uint8_t mixer(const struct context *, uint8_t);
struct context { uint8_t key; mixer *mix; };
struct cipher {
    const char *name;
    void (*set_key)(struct context *, const uint8_t *, int);
    int (*encrypt)(const struct context *, const uint8_t *);
};

static const uint8_t box[256] = {7, 1, 9, [100] = 3, [255] = 4};

static uint8_t by_xor(const struct context *c, uint8_t in) { return in ^ c->key; }
static uint8_t by_table(const struct context *c, uint8_t in) { return box[in ^ c->key]; }
static uint8_t by_sum(const struct context *c, uint8_t in) { return in + c->key; }

static void set_any(struct context *c, const uint8_t *key, int processor) {
    c->key = *key;
    c->mix = processor == 0 ? by_table : processor == 1 ? by_xor : by_sum;
}
static void set_safe(struct context *c, const uint8_t *key, int processor) {
    c->key = *key;
    c->mix = processor ? by_xor : by_sum;
}
static int encrypt_any(const struct context *c, const uint8_t *in) { return c->mix(c, in[0]) + 1; }
static int encrypt_safe(const struct context *c, const uint8_t *in) { return c->mix(c, in[0]) + 2; }

static const struct cipher ciphers[] = {
    {"ANY", set_any, encrypt_any},
    {"SAFE", set_safe, encrypt_safe},
    {"TWICE", set_any, encrypt_any},
    {"TWICE", set_safe, encrypt_safe},
};

const struct cipher *cipher_at(size_t index) { return &ciphers[index]; }
