/* One use of each compiler and loader feature that moving code could break. features_main.c prints the results. */
#include <alloca.h>
#include <execinfo.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>

#define NOINLINE __attribute__((noinline))

static int constructed;
__attribute__((constructor)) static void construct(void) { constructed = getenv("NO_SUCH_VARIABLE") ? 1 : 42; }
int was_constructed(void) { return constructed; }

NOINLINE int interposable(int x) { return x + 1; }
int calls_interposable(int x) { return 2 * interposable(x); }
int tail_calls_interposable(int x) { return interposable(x + 10); }

int switched(unsigned which, int x) {
    for (int round = 0; round < 3; round++, which++) {
        switch (which) {
        case 0: x += 3; /* fall through */
        case 1: x *= 5; break;
        case 2: x ^= 0x55; break;
        case 3: x = interposable(x); break;
        case 4: x -= which * round; break;
        case 6: x <<= 2; break;
        case 7: return -x;
        default: x--;
        }
    }
    return x;
}

int interpret(const unsigned char *program, int x) {
    static const void *const steps[] = {&&add, &&twice, &&negate, &&stop};
    goto *steps[*program++ & 3];
add: x += 7; goto *steps[*program++ & 3];
twice: x *= 2; goto *steps[*program++ & 3];
negate: x = -x; goto *steps[*program++ & 3];
stop: return x;
}

__thread int exported_counter = 5;
static __thread int local_counter;
int count_in_thread(int by) { return (exported_counter += by) * (local_counter += 2); }

static int halve(int x) { return x / 2; }
static int triple(int x) { return 3 * x; }
static int (*resolve_scale(void))(int) { return triple; }
int scale(int x) __attribute__((ifunc("resolve_scale")));
static int local_scale(int x) __attribute__((ifunc("resolve_scale")));
int calls_scale(int x) { return scale(x) + local_scale(x); }

static int (*volatile chosen)(int) = halve;
void choose(int which) { chosen = which ? triple : halve; }
int dispatch(int x) { return chosen(x) + 1; }
int is_halving(void) { return chosen == halve; }
int is_interposable(int (*function)(int)) { return function == interposable; }

int versioned_old(void) { return 1; }
int versioned_new(void) { return 2; }
__asm__(".symver versioned_old, versioned@FEATURES_1; .symver versioned_new, versioned@@FEATURES_2");

double sum(int count, ...) {
    va_list arguments;
    double total = 0;
    va_start(arguments, count);
    while (count--) total += va_arg(arguments, double);
    va_end(arguments);
    return total;
}
double calls_sum(double x) { return sum(3, x, 2.5, x * x) + 1; }

static jmp_buf escape;
NOINLINE __attribute__((noreturn)) static void leave(int code) { longjmp(escape, code); }
int jumps_back(int code) {
    if (setjmp(escape)) return 77;
    if (code) leave(code);
    return 0;
}

/* Frames of several shapes, with a callback at the bottom. */
NOINLINE __attribute__((cold)) static int rarely(int (*callback)(void)) { return callback() + 1; }
NOINLINE static int with_cold_part(int (*callback)(void), int x) {
    for (int round = 0; round < x; round++)
        if (interposable(round) == 3) x += rarely(callback) > 1000;
    return x;
}
NOINLINE static int realigned(int (*callback)(void), int x) {
    _Alignas(64) volatile char line[64];
    volatile char *more = alloca(x + 1);
    line[x] = more[x] = 1;
    return with_cold_part(callback, x) + line[x] + more[x];
}
int descend(int (*callback)(void), int x) { return realigned(callback, x) + switched(x, x); }

int frames_above(void) {
    void *frames[32];
    return backtrace(frames, 32);
}
