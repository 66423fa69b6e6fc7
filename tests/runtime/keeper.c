/* An application that uses stanch.h. */
#include "host.h"

#include <errno.h>
#include <linux/seccomp.h>
#include <stanch.h>
#include <sys/prctl.h>
#include <sys/syscall.h>

static void mode(void)
{
    puts(stanch_isolation_mode());
}

/* The library reads the memory for us, since we may not. */
static void secrets(void)
{
    for (size_t size = 1; size < 1000000; size *= 3) {
        uint8_t *plain = malloc(size), *secret = stanch_secret_alloc(size);
        memset(plain, 0x42, size);
        CHECK(secret && (uintptr_t)secret % 64 == 0 && vault_hash(secret, size, 1) == 0);
        stanch_secret_write(secret, plain, size);
        CHECK(vault_hash(secret, size, 1) == vault_hash(plain, size, 1) && keys_are_closed());
        stanch_secret_free(secret);
        CHECK(vault_hash(secret, size, 1) == 0);
    }
    stanch_secret_free(NULL);
    CHECK(!stanch_secret_alloc(SIZE_MAX) && errno == ENOMEM);
}

static void check_not_dumped(void *address)
{
    char line[512];
    void *start, *end;
    bool inside = false, excluded = false;
    FILE *maps = fopen("/proc/self/smaps", "r");
    while (fgets(line, sizeof line, maps))
        if (sscanf(line, "%p-%p ", &start, &end) == 2)
            inside = start <= address && address < end;
        else if (inside && !strncmp(line, "VmFlags:", 8))
            excluded = strstr(line, " dd");
    CHECK(excluded);
}

static void check_stack_buffer(uint8_t *buffer, size_t size)
{
    check_not_dumped(buffer);
}

static void core_dumps(void)
{
    check_not_dumped(stanch_secret_alloc(32));
    vault_filled(check_stack_buffer);
}

static void write_elsewhere(void)
{
    char plain[8];
    stanch_secret_write(plain, stanch_secret_alloc(8), 8);
}

static void free_twice(void)
{
    void *secret = stanch_secret_alloc(8);
    stanch_secret_free(secret);
    stanch_secret_free(secret);
}

/* In strict mode, the kernel kills a thread for any system call but read, write and exit. */
static void no_system_calls(void)
{
    vault_call(&masked, nothing, NULL);
    CHECK(!prctl(PR_SET_SECCOMP, SECCOMP_MODE_STRICT));
    unsigned total = vault_call(&masked, nothing, NULL);
    syscall(SYS_exit, total != expected_total);
}

int main(int argc, char **argv)
{
    SCENARIO(mode);
    SCENARIO(secrets);
    SCENARIO(core_dumps);
    SCENARIO(write_elsewhere);
    SCENARIO(free_twice);
    SCENARIO(no_system_calls);
    return 2;
}
