/* Prints what features.c computes. With an argument, it instead unwinds from every instruction of one call. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <unwind.h>

int was_constructed(void), interposable(int), calls_interposable(int), tail_calls_interposable(int);
int switched(unsigned, int), interpret(const unsigned char *, int), count_in_thread(int), scale(int), calls_scale(int);
int dispatch(int), is_halving(void), is_interposable(int (*)(int)), versioned(void), jumps_back(int);
int descend(int (*)(void), int), frames_above(void);
void choose(int);
double calls_sum(double);

static void *in_thread(void *unused) { return printf("thread %d\n", count_in_thread(1)), unused; }
static int print_depth(void) { return printf("depth %d\n", frames_above()); }
static int nothing(void) { return 0; }

static int steps, lost;
static void *stepper_return;

static _Unwind_Reason_Code look_for_stepper(struct _Unwind_Context *context, void *found) {
    *(int *)found |= (void *)_Unwind_GetIP(context) == stepper_return;
    return _URC_NO_REASON;
}

static void on_step(int signal) {
    int found = 0;
    _Unwind_Backtrace(look_for_stepper, &found);
    steps += signal == SIGTRAP;
    lost += !found;
}

__attribute__((noinline)) static void step_through(void) {
    stepper_return = __builtin_return_address(0);
    signal(SIGTRAP, on_step);
    __builtin_ia32_writeeflags_u64(__builtin_ia32_readeflags_u64() | 0x100);
    descend(nothing, 4);
    __builtin_ia32_writeeflags_u64(__builtin_ia32_readeflags_u64() & ~0x100);
}

int main(int count, char **arguments) {
    if (count > 1) {
        step_through();
        return printf("%d %d\n", steps, lost) < 0;
    }
    for (int round = 0; round < 2; round++) /* the first round binds lazily */
        printf("calls %d %d\n", calls_interposable(4), tail_calls_interposable(4));
    for (unsigned which = 0; which < 10; which++) printf("switch %d\n", switched(which, 9));
    printf("interpret %d\n", interpret((const unsigned char[]){0, 1, 2, 0, 0, 2, 1, 1, 3}, 5));
    pthread_t thread;
    printf("tls %d\n", count_in_thread(3));
    pthread_create(&thread, NULL, in_thread, NULL);
    pthread_join(thread, NULL);
    printf("ifunc %d %d, constructed %d\n", scale(2), calls_scale(5), was_constructed());
    for (int which = 0; which < 2; which++) {
        choose(which);
        printf("dispatch %d %d\n", dispatch(10), is_halving());
    }
    int (*old)(void) = (int (*)(void))dlvsym(RTLD_DEFAULT, "versioned", "FEATURES_1");
    printf("same %d, versions %d %d\n", is_interposable(interposable), old(), versioned());
    printf("sum %g, longjmp %d %d\n", calls_sum(3), jumps_back(0), jumps_back(2));
    printf("descend %d\n", descend(print_depth, 5));
    return 0;
}
