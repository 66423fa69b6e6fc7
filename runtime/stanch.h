/* For applications of a library that `stanch harden --isolate` wrote. Link with -lstanch. */
#ifndef STANCH_H
#define STANCH_H

#include <stddef.h>

#ifdef __cplusplus
extern "C" {
#endif

/* Zeroed memory, aligned to 64 bytes, that only isolated libraries can touch. NULL, with errno set, on failure. */
void *stanch_secret_alloc(size_t size);

/* Copies `size` bytes into such memory. Aborts if `secret` points anywhere else. */
void stanch_secret_write(void *secret, const void *src, size_t size);

/* Wipes and frees it. NULL is ignored. */
void stanch_secret_free(void *secret);

/* "pku" if a protection key guards the memory. "scrub" if the machine has none, so that it is only wiped after use. */
const char *stanch_isolation_mode(void);

#ifdef __cplusplus
}
#endif

#endif
