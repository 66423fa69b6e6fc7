/* Stand-ins for the C library's allocators, which the rewriter finds by their names.
 *
 * stanch_private_X replaces X where the memory provably stays in the library. stanch_declared_X protects it only
 * during a visit to a function whose policy says so. Outside a visit the key is closed, and both are plain X.
 */
#include "internal.h"

#include <errno.h>
#include <malloc.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#define ALIGNMENT 16

static bool is_inside(void)
{
    return is_on_stack(thread.current, (uintptr_t)__builtin_frame_address(0));
}

static bool is_declared(void)
{
    return is_inside() && thread.current->visit->gate->private_heap;
}

#define STAND_INS(type, name, parameters, ...)                                      \
    EXPORT type stanch_private_##name parameters                                    \
    {                                                                               \
        return is_inside() ? protected_##name(__VA_ARGS__) : name(__VA_ARGS__);     \
    }                                                                               \
    EXPORT type stanch_declared_##name parameters                                   \
    {                                                                               \
        return is_declared() ? protected_##name(__VA_ARGS__) : name(__VA_ARGS__);   \
    }

static void *protected_malloc(size_t size)
{
    return heap_allocate(size, ALIGNMENT);
}
STAND_INS(void *, malloc, (size_t size), size)

static void *protected_calloc(size_t count, size_t size)
{
    size_t total;
    return protected_malloc(__builtin_mul_overflow(count, size, &total) ? SIZE_MAX : total);
}
STAND_INS(void *, calloc, (size_t count, size_t size), count, size)

static void *protected_memalign(size_t alignment, size_t size)
{
    size_t power = ALIGNMENT;
    while (power < alignment && power << 1)
        power <<= 1;
    return heap_allocate(size, power);
}
STAND_INS(void *, memalign, (size_t alignment, size_t size), alignment, size)
#define protected_aligned_alloc protected_memalign
STAND_INS(void *, aligned_alloc, (size_t alignment, size_t size), alignment, size)

static int protected_posix_memalign(void **result, size_t alignment, size_t size)
{
    if (alignment < sizeof(void *) || alignment & (alignment - 1))
        return EINVAL;
    void *memory = protected_memalign(alignment, size);
    if (!memory)
        return ENOMEM;
    *result = memory;
    return 0;
}
STAND_INS(int, posix_memalign, (void **result, size_t alignment, size_t size), result, alignment, size)

static char *protected_strndup(const char *text, size_t limit)
{
    size_t length = strnlen(text, limit);
    char *duplicate = protected_malloc(length + 1);
    if (duplicate)
        copy(duplicate, text, length);
    return duplicate;
}
STAND_INS(char *, strndup, (const char *text, size_t limit), text, limit)
#define protected_strdup(text) protected_strndup(text, SIZE_MAX)
STAND_INS(char *, strdup, (const char *text), text)

static void *protected_mmap(void *address, size_t size, int access, int flags, int file, off_t offset)
{
    void *memory = mmap(address, size, access, flags, file, offset);
    bool plain_memory = flags & MAP_ANONYMOUS && !(flags & MAP_SHARED) && access == (PROT_READ | PROT_WRITE);
    if (memory == MAP_FAILED || !plain_memory || protect(memory, size))
        return memory;
    munmap(memory, size);
    errno = ENOMEM;
    return MAP_FAILED;
}
STAND_INS(void *, mmap, (void *address, size_t size, int access, int flags, int file, off_t offset), address, size,
          access, flags, file, offset)
#define protected_mmap64 protected_mmap
STAND_INS(void *, mmap64, (void *address, size_t size, int access, int flags, int file, off_t offset), address, size,
          access, flags, file, offset)

/* Every `free` and `realloc` in the library is replaced, and takes memory of either kind. */
EXPORT void stanch_private_free(void *memory)
{
    if (!is_on_heap(memory)) {
        free(memory);
        return;
    }
    bool was_open = set_key(true);
    heap_free(memory);
    set_key(was_open);
}

static void *reallocate(void *old, size_t size, bool private)
{
    if (!private && !is_on_heap(old))
        return realloc(old, size);
    if (old && !size) {
        stanch_private_free(old);
        return NULL;
    }
    bool was_open = set_key(true);
    void *memory = is_on_heap(old) && heap_grow(old, size) ? old : protected_malloc(size);
    if (memory && old && memory != old) {
        size_t kept = is_on_heap(old) ? heap_size(old) : malloc_usable_size(old);
        copy(memory, old, kept < size ? kept : size);
        stanch_private_free(old);
    }
    set_key(was_open);
    return memory;
}

EXPORT void *stanch_private_realloc(void *old, size_t size)
{
    return reallocate(old, size, is_inside());
}

EXPORT void *stanch_declared_realloc(void *old, size_t size)
{
    return reallocate(old, size, is_declared());
}
