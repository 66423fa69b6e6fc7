/* Usage: ciphers CIPHER LIBRARY... Prints, for each library, the best time in nanoseconds to encrypt 1 KiB. The
 * libraries take turns, so that a change in the machine's load hits them alike. */
#include <dlfcn.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

enum { LENGTH = 1024, ROUNDS = 300, CALLS = 8, MOST_LIBRARIES = 8 };

typedef void function(uintptr_t, uintptr_t, uintptr_t, uintptr_t);

struct cipher {
    const char *name, *setup, *encrypt;
    enum { FIXED_KEY, ANY_KEY, TOMCRYPT } style;
    size_t key, block;
};

#define TOM(name, key, block) {"tomcrypt-" #name, #name "_setup", #name "_ecb_encrypt", TOMCRYPT, key, block}

static const struct cipher ciphers[] = {
    {"nettle-camellia", "nettle_camellia128_set_encrypt_key", "nettle_camellia128_crypt", FIXED_KEY},
    {"nettle-twofish", "nettle_twofish_set_key", "nettle_twofish_encrypt", ANY_KEY, 32},
    {"nettle-cast128", "nettle_cast128_set_key", "nettle_cast128_encrypt", FIXED_KEY},
    {"nettle-des", "nettle_des_set_key", "nettle_des_encrypt", FIXED_KEY},
    TOM(rijndael, 16, 16), TOM(des, 8, 8), TOM(cast5, 16, 8), TOM(twofish, 16, 16),
    TOM(kasumi, 16, 8), TOM(khazad, 16, 8), TOM(anubis, 16, 16), TOM(kseed, 16, 16),
};

static _Alignas(64) uint8_t context[8192], key[32], source[LENGTH], target[LENGTH];

static function *find(void *library, const char *name) {
    void *found = library ? dlsym(library, name) : NULL;
    if (!found) fprintf(stderr, "%s\n", dlerror()), exit(1);
    return (function *)found;
}

static void set_key(const struct cipher *cipher, function *setup) {
    uintptr_t ctx = (uintptr_t)context, bytes = (uintptr_t)key;
    if (cipher->style == TOMCRYPT) setup(bytes, cipher->key, 0, ctx);
    else setup(ctx, cipher->style == ANY_KEY ? cipher->key : bytes, bytes, 0);
}

static double time_of(const struct cipher *cipher, function *encrypt) {
    uintptr_t ctx = (uintptr_t)context, from = (uintptr_t)source, to = (uintptr_t)target;
    struct timespec start, end;
    clock_gettime(CLOCK_MONOTONIC, &start);
    for (int call = 0; call < CALLS; call++)
        if (cipher->style != TOMCRYPT) encrypt(ctx, LENGTH, to, from);
        else for (size_t at = 0; at < LENGTH; at += cipher->block) encrypt(from + at, to + at, ctx, 0);
    clock_gettime(CLOCK_MONOTONIC, &end);
    return ((end.tv_sec - start.tv_sec) * 1e9 + (end.tv_nsec - start.tv_nsec)) / CALLS;
}

int main(int argc, char **argv) {
    const struct cipher *cipher = ciphers, *end = ciphers + sizeof ciphers / sizeof *ciphers;
    int count = argc - 2;
    if (count < 1 || count > MOST_LIBRARIES) return 2;
    while (strcmp(cipher->name, argv[1]))
        if (++cipher == end) return 2;
    for (size_t i = 0; i < LENGTH; i++) source[i] = key[i % sizeof key] = rand();

    function *encrypt[MOST_LIBRARIES];
    double best[MOST_LIBRARIES];
    for (int i = 0; i < count; i++) {
        void *library = dlopen(argv[2 + i], RTLD_NOW | RTLD_LOCAL);
        encrypt[i] = find(library, cipher->encrypt), best[i] = 1e18;
        set_key(cipher, find(library, cipher->setup));
    }
    for (int round = 0; round < ROUNDS; round++)
        for (int i = 0; i < count; i++) {
            double time = time_of(cipher, encrypt[i]);
            if (time < best[i]) best[i] = time;
        }
    for (int i = 0; i < count; i++) printf("%.0f\n", best[i]);
}
