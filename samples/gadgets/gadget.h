/* Every sample exports `victim` with these arguments, and none leaks unless a branch is mispredicted.
 *
 *   sct/    a wrong path inside the library exposes a value that it loaded
 *   entry/  has no branch, so it leaks only to a caller that is on a wrong path itself
 *   sni/    a wrong path exposes a secret that the right path had put in a register
 */
#include <stddef.h>
#include <stdint.h>

#define ARGUMENTS                                                                             \
    const uint64_t *data,          /* `length` public words, with secrets after them */       \
    size_t length,                 /* 4 */                                                    \
    size_t index,                  /* the attacker's choice */                                \
    const volatile uint8_t *probe, /* 256 public cache lines */                               \
    const uint64_t *key,           /* secret words */                                         \
    uint64_t *out,                 /* `length` words to write to */                           \
    size_t stack_index,            /* `index` and `length` again, passed on the stack */      \
    size_t stack_length

uint64_t victim(ARGUMENTS);

/* A load whose address gives the low byte of `value` away. */
#define TOUCH(value) (probe[((value) & 255) * 64])

/* Hides a value from the optimiser, which also keeps a branch around it from becoming a `cmov`. */
#define OPAQUE(value) __asm__ volatile("" : "+r"(value))

#if defined(__clang__)
#define HELPER static __attribute__((noinline))
#else
#define HELPER static __attribute__((noipa))
#endif
