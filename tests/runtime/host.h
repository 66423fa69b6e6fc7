/* What the host programs share. Each runs the scenario that its argument names. */
#ifndef _GNU_SOURCE
#define _GNU_SOURCE
#endif
#include <cpuid.h>
#include <pthread.h>
#include <setjmp.h>
#include <signal.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/time.h>
#include <sys/wait.h>
#include <unistd.h>

#include "vault.h"

#define CHECK(condition) ((condition) ? (void)0 : (printf("line %d: %s\n", __LINE__, #condition), exit(1)))
#define SCENARIO(name) if (!strcmp(argv[1], #name)) return name(), 0

static struct masked masked;
static unsigned expected_total;

__attribute__((constructor)) static void make_masked_secrets(void)
{
    setvbuf(stdout, NULL, _IONBF, 0);
    for (volatile int i = 0; i < 4 * SECRET_SIZE; i++) {
        ((volatile uint8_t *)&masked)[i] = SECRET_BYTE(i / SECRET_SIZE, i % SECRET_SIZE) ^ MASK;
        expected_total += i < 2 * SECRET_SIZE ? SECRET_BYTE(i / SECRET_SIZE, i % SECRET_SIZE) : 0;
    }
}

static inline void nothing(void *unused)
{
    (void)unused;
}

static inline bool has_keys(void)
{
    unsigned a, b, c = 0, d;
    __get_cpuid_count(7, 0, &a, &b, &c, &d);
    return c & bit_OSPKE;
}

static inline unsigned key_rights(void)
{
    unsigned rights = 0;
    if (has_keys())
        __asm__ volatile("rdpkru" : "=a"(rights) : "c"(0) : "rdx");
    return rights;
}

/* Every key but the default one denies access. */
static inline bool keys_are_closed(void)
{
    return !has_keys() || (key_rights() & 0x55555554) == 0x55555554;
}

static inline long kilobytes(const char *field)
{
    char line[200];
    long value = -1;
    FILE *status = fopen("/proc/self/status", "r");
    while (fgets(line, sizeof line, status))
        if (!strncmp(line, field, strlen(field)))
            value = atol(line + strlen(field) + 1);
    fclose(status);
    return value;
}

static inline void on_signal(int number, void (*handler)(int, siginfo_t *, void *), int flags)
{
    struct sigaction action = {};
    action.sa_sigaction = handler;
    action.sa_flags = SA_SIGINFO | flags;
    CHECK(!sigaction(number, &action, NULL));
}

static inline void every_millisecond(bool on)
{
    struct itimerval timer = {{0, 1000 * on}, {0, 1000 * on}};
    setitimer(ITIMER_REAL, &timer, NULL);
}
