/* Times libsodium's workloads in each library named on the command line.
 *
 * It prints where each library was loaded. Then for each line `LIBRARY WORKLOAD BYTES CALLS` of its input, where
 * LIBRARY counts from 0, it prints the nanoseconds that the calls took. One process holds every library, so that
 * all are measured with the same buffers and stack.
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <err.h>
#include <link.h>
#include <sodium.h>
#include <string.h>
#include <time.h>

static _Alignas(64) unsigned char message[16384], output[16384 + 64];
static unsigned char key[32] = {1, 2, 3}, nonce[24] = {4, 5, 6}, point[32] = {9};
static unsigned char public_key[32], secret_key[64], signature[64];

#define FIND(function) ((__typeof__(function) *)dlsym(library, #function))

/* Defines a workload. Only the loop is timed, and callgrind counts only within functions named timed_*. */
#define WORKLOAD(name, function, ...)                                                                \
    __attribute__((noipa)) static int timed_##name(__typeof__(function) *call, size_t bytes, long calls) \
    {                                                                                                \
        int failed = 0;                                                                              \
        while (calls--)                                                                              \
            failed |= call(__VA_ARGS__);                                                             \
        return failed;                                                                               \
    }                                                                                                \
    static long name(void *library, size_t bytes, long calls)                                        \
    {                                                                                                \
        __typeof__(function) *call = FIND(function);                                                 \
        long start = now();                                                                          \
        if (timed_##name(call, bytes, calls))                                                        \
            errx(1, #function " failed");                                                            \
        return now() - start;                                                                        \
    }

static long now(void)
{
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1000000000L + time.tv_nsec;
}

WORKLOAD(chacha20, crypto_stream_chacha20_xor, output, message, bytes, nonce, key)
WORKLOAD(poly1305, crypto_onetimeauth, output, message, bytes, key)
WORKLOAD(secretbox, crypto_secretbox_easy, output, message, bytes, nonce, key)
WORKLOAD(sha256, crypto_hash_sha256, output, message, bytes)
WORKLOAD(sha512, crypto_hash_sha512, output, message, bytes)
WORKLOAD(blake2b, crypto_generichash, output, 32, message, bytes, NULL, 0)
WORKLOAD(x25519, crypto_scalarmult, output, key, point)
WORKLOAD(sign, crypto_sign_detached, output, NULL, message, bytes, secret_key)
WORKLOAD(verify, crypto_sign_verify_detached, signature, message, bytes, public_key)

static long measure(void *library, const char *name, size_t bytes, long calls)
{
#define TRY(workload) if (strcmp(name, #workload) == 0) return workload(library, bytes, calls)
    TRY(chacha20); TRY(poly1305); TRY(secretbox);
    TRY(sha256); TRY(sha512); TRY(blake2b);
    TRY(x25519); TRY(sign); TRY(verify);
    errx(1, "no workload is called %s", name);
}

static void *load(const char *path)
{
    struct link_map *map;
    void *library = dlopen(path, RTLD_NOW | RTLD_LOCAL);
    if (!library || dlinfo(library, RTLD_DI_LINKMAP, &map))
        errx(1, "%s", dlerror());
    if (FIND(sodium_init)() < 0)
        errx(1, "sodium_init failed in %s", path);
    FIND(crypto_sign_seed_keypair)(public_key, secret_key, key);
    FIND(crypto_sign_detached)(signature, NULL, message, 64, secret_key);
    printf("%lu\n", map->l_addr);
    return library;
}

int main(int count, char **arguments)
{
    void *libraries[count];
    char name[32];
    int which;
    size_t bytes;
    long calls;

    for (int i = 1; i < count; i++)
        libraries[i - 1] = load(arguments[i]);
    while (scanf("%d %31s %zu %ld", &which, name, &bytes, &calls) == 4)
        printf("%ld\n", measure(libraries[which], name, bytes, calls));
    return 0;
}
