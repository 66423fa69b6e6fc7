/* Ways for a secret to travel. Each `leaks_` function has a secret lookup, and no `clean_` one has. */
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#define APART __attribute__((noinline)) static
#define HIDE(value) __asm__("" : "+r"(value))

static volatile uint8_t table[256];
static uint8_t kept;
struct context { uint8_t buffer[64]; size_t used; uint32_t rounds; };
struct view { const uint8_t *bytes; size_t length; };

APART void copy(uint8_t *to, const uint8_t *from, size_t n) { HIDE(n); while (n--) *(volatile uint8_t *)to++ = *from++; }
APART int second_after_write(volatile uint8_t *a, volatile uint8_t *b, uint8_t v) { HIDE(a); HIDE(b); *a = v; return table[*b]; }
APART int look(const struct view *view) { HIDE(view); return table[view->bytes[0]]; }
APART int by_table(const uint8_t *p) { return table[*p]; }
APART int by_arithmetic(const uint8_t *p) { return *p * 3; }
APART int seventh(long a, long b, long c, long d, long e, long f, long g) { __asm__("" :: "g"(a), "g"(b), "g"(c), "g"(d), "g"(e), "g"(f)); return table[g & 255]; }
static int (*chosen)(const uint8_t *) = by_arithmetic;
void choose_variant(void) { chosen = by_table; }

int leaks_through_a_callee(const uint8_t *key, size_t n) { uint8_t b[16]; copy(b, key, 16); return table[b[15]]; }
int leaks_through_memcpy(const uint8_t *key, size_t n) { uint8_t b[64] = {0}; memcpy(b, key, n & 31); return table[b[9]]; }
int leaks_through_an_alias(const uint8_t *key, size_t n) { uint8_t b[2] = {0}; return second_after_write(b + n % 2, b + 1, *key); }
int leaks_through_a_struct(const uint8_t *key, size_t n) { struct view view = {key, n}; return look(&view); }
int leaks_in_one_variant(const uint8_t *key, size_t n) { return chosen(key); }
int leaks_through_a_stack_argument(const uint8_t *key, size_t n) { return seventh(n, n + 1, n + 2, n + 3, n + 4, n + 5, *key); }
int leaks_through_a_global(const uint8_t *key, size_t n) { copy(&kept, key, 1); return table[kept]; }
int leaks_through_the_heap(const uint8_t *key, size_t n) {
    uint8_t *b = calloc(1, 32);
    copy(b + 8, key, 8);
    int result = table[b[8]];
    free(b);
    return result;
}
int leaks_in_a_late_iteration(const uint8_t *key, size_t n) {
    volatile uint8_t a = 0, b = 0, c = 0, d = 0;
    int sum = 0;
    while (n--) sum += table[d], d = c, c = b, b = a, a = *key;
    return sum;
}

int clean_when_a_secret_counts(const uint8_t *key, size_t n) {
    uint64_t at = *(const uint64_t *)key, end = at + n;
    __asm__ volatile("1: add $1, %0; cmp %0, %1; jne 1b" : "+r"(at) : "r"(end));
    return 0;
}
int clean_beside_a_copy(const uint8_t *key, size_t n) { struct context c; c.rounds = n; copy(c.buffer, key, 64); return table[c.rounds & 255]; }
int clean_in_another_context(const uint8_t *key, size_t n) { uint8_t a[8], b[8] = {n}, c[8]; copy(a, key, 8); copy(c, b, 8); return table[c[0]] + a[0]; }
int clean_without_an_alias(const uint8_t *key, size_t n) { uint8_t b[2] = {n, n}; return second_after_write(b, b + 1, *key); }
int clean_once_wiped(const uint8_t *key, size_t n) { uint8_t b[32]; copy(b, key, 32); explicit_bzero(b, 32); return by_table(b); }
int clean_up_to_the_room_left(const uint8_t *key, size_t n) {
    struct context c;
    volatile struct context *p = &c;
    p->used = n;
    HIDE(p);
#pragma GCC unroll 1
    for (size_t used = n & 63, i = 0; i < 64 - used; i++) p->buffer[used + i] = key[i];
    return table[p->used & 255];
}

void absorb(struct context *c, const uint8_t *key, size_t n) {
    if (n > sizeof c->buffer - c->used) return;
    memcpy(c->buffer + c->used, key, n);
    c->used += n;
}
int uses_rounds(const struct context *c) { return table[c->rounds & 255] + table[c->used & 255]; }
int uses_buffer(const struct context *c) { return table[c->buffer[5]]; }
int uses_view(const struct view *view) { return look(view); }

__attribute__((noinline)) int differs(const uint8_t *key) { return key[0] != key[1]; }
int branches_on_result(const uint8_t *key) { return differs(key) ? table[0] : 0; }
void branches_twice(const uint8_t *key, size_t n) { if (key[0]) table[0] = 1; if (key[1]) table[1] = 1; }
void counts_by_a_secret(const uint8_t *key, size_t n) {
    uint64_t at = *(const uint64_t *)key, end = at + n;
    __asm__ volatile("1: add $1, %0; shr %2; jnz 1b; cmp %0, %1; je 2f; nop; 2:" : "+r"(at), "+r"(end), "+r"((uint64_t){key[8]}));
}
int compares(const uint8_t *key, const uint8_t *other, size_t n) { return memcmp(key, other, n) == 0; }
int calls_back(const uint8_t *key, int (*callback)(const uint8_t *)) { return table[callback(key) & 255]; }
int recurses(const uint8_t *key, size_t n) { return n ? table[recurses(key + 1, n - 1) & 1] + *key : 0; }
int leaks_through_an_alloca(const uint8_t *key, size_t n) {
    uint8_t *b = __builtin_alloca((n & 15) + 16);
    memcpy(b, key, 16);
    __asm__ volatile("" :: "r"(b) : "memory");
    return table[b[7]];
}
int leaks_through_a_cursor_in_memory(const uint8_t *key, size_t n) {
    uint8_t b[32] = {0}, *volatile at = b + 32;
    for (size_t left = n % 2 + 30; left--;) *--at = key[left];
    return table[((volatile uint8_t *)b)[3]];
}
