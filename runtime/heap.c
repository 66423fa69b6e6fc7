/* The protected heap: blocks of power-of-two sizes, cut from one reserved range. Callers have the key open. */
#include "internal.h"

#include <errno.h>
#include <sys/mman.h>
#include <sys/resource.h>

#define LARGEST_RANGE ((size_t)1 << 36)
#define GROWTH ((size_t)1 << 18)
#define RETURNED_TO_KERNEL 17 /* blocks of this order or more */
#define SMALLEST_ORDER 6
#define IN_USE 0x5ec2e7b1u

struct header { /* just below the memory that is handed out */
    union {
        char *block;
        struct header *next_free;
    };
    size_t size;
    uint32_t order, state;
};

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static char *range;
static size_t reserved, usable, used;
static struct header *free_blocks[64];

static void lock(void)
{
    pthread_mutex_lock(&mutex);
}

static void unlock(void)
{
    pthread_mutex_unlock(&mutex);
}

void start_heap(void)
{
    pthread_atfork(lock, unlock, unlock);
}

/* Under a limit on address space, most of it is left to the application. */
static void reserve_range(void)
{
    struct rlimit limit = {.rlim_cur = RLIM_INFINITY};
    getrlimit(RLIMIT_AS, &limit);
    for (size_t size = LARGEST_RANGE; size >= GROWTH && !range; size /= 2) {
        if (size > limit.rlim_cur / 8)
            continue;
        long memory = SYSTEM_CALL(mmap, 0, size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE);
        if (memory > 0) {
            range = (char *)memory;
            __atomic_store_n(&reserved, size, __ATOMIC_RELEASE);
        }
    }
}

static char *take_block(unsigned order)
{
    struct header *recycled = free_blocks[order];
    if (recycled) {
        free_blocks[order] = recycled->next_free;
        wipe(recycled, sizeof *recycled);
        return (char *)recycled;
    }
    reserve_range();
    size_t size = (size_t)1 << order, start = order < RETURNED_TO_KERNEL ? used : round_up(used, PAGE);
    if (size > reserved - start)
        return NULL;
    size_t needed = round_up(start + size, GROWTH);
    if (needed > usable && !protect(range + usable, needed - usable))
        return NULL;
    usable = needed;
    used = start + size;
    return range + start;
}

/* The memory is zero. `alignment` is a power of two. */
void *heap_allocate(size_t size, size_t alignment)
{
    char *block = NULL;
    size_t padding = alignment < 32 ? 32 : alignment > 64 ? alignment + 64 : alignment;
    unsigned order = SMALLEST_ORDER;
    if (size < LARGEST_RANGE && alignment < LARGEST_RANGE) {
        while ((size_t)1 << order <= size + padding)
            order++;
        lock();
        block = take_block(order);
        unlock();
    }
    if (!block) {
        errno = ENOMEM;
        return NULL;
    }
    struct header *header = (struct header *)round_up((uintptr_t)block + 32, alignment) - 1;
    *header = (struct header){{block}, size, order, IN_USE};
    return header + 1;
}

bool is_on_heap(const void *memory)
{
    size_t size = __atomic_load_n(&reserved, __ATOMIC_ACQUIRE);
    return (uintptr_t)memory - (uintptr_t)range < size;
}

size_t heap_size(const void *memory)
{
    const struct header *header = (const struct header *)memory - 1;
    if (!is_on_heap(header) || header->state != IN_USE)
        die("protected memory was freed twice, or a pointer is not to protected memory");
    return header->size;
}

/* Succeeds if the block has the room. */
bool heap_grow(void *memory, size_t size)
{
    struct header *header = (struct header *)memory - 1;
    size_t old = heap_size(memory), room = header->block + ((size_t)1 << header->order) - (char *)memory;
    if (size < old || size >= room)
        return false;
    header->size = size;
    return true;
}

void heap_free(void *memory)
{
    size_t size = heap_size(memory);
    struct header *header = (struct header *)memory - 1, *block = (struct header *)header->block;
    unsigned order = header->order;
    wipe(header, sizeof *header + size);
    if (order >= RETURNED_TO_KERNEL)
        SYSTEM_CALL(madvise, block, (size_t)1 << order, MADV_DONTNEED, 0);
    lock();
    block->next_free = free_blocks[order];
    free_blocks[order] = block;
    unlock();
}
