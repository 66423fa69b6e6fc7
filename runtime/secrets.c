/* The calls in stanch.h that give the application protected memory. */
#include "internal.h"

#pragma GCC visibility push(default)
#include "stanch.h"
#pragma GCC visibility pop

void *stanch_secret_alloc(size_t size)
{
    stanch_isolation_mode(); /* starts the runtime, should another library's constructor come before ours */
    bool was_open = set_key(true);
    void *secret = heap_allocate(size, 64);
    set_key(was_open);
    return secret;
}

void stanch_secret_write(void *secret, const void *src, size_t size)
{
    /* With any other destination, this would be a way to read protected memory. */
    if (size && !(is_on_heap(secret) && size <= PTRDIFF_MAX && is_on_heap((char *)secret + size - 1)))
        die("stanch_secret_write needs memory from stanch_secret_alloc");
    bool was_open = set_key(true);
    copy(secret, src, size);
    set_key(was_open);
}

void stanch_secret_free(void *secret)
{
    if (!secret)
        return;
    bool was_open = set_key(true);
    heap_free(secret);
    set_key(was_open);
}
