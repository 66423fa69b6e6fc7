/* Output buffers that the library works on in protected memory, so that other threads see only the final bytes. */
#include "internal.h"

struct loan {
    struct loan *next;
    char *original, *copy;
    size_t size;
};

/* Room for a loan's record, and for its copy to lie in a cache line as the original does. */
#define OVERHEAD 128
#define LARGEST ((size_t)1 << 47)

static uint64_t *argument(struct visit *visit, uint64_t *stack_arguments, unsigned index)
{
    return index < 6 ? &visit->arguments[index] : &stack_arguments[index - 6];
}

static size_t size_of(struct visit *visit, uint64_t *stack_arguments, const struct scratch *scratch)
{
    if (!*argument(visit, stack_arguments, scratch->pointer))
        return 0;
    if (scratch->size_argument == NO_ARGUMENT)
        return scratch->size;
    size_t size = *argument(visit, stack_arguments, scratch->size_argument);
    return size < LARGEST ? size : 0; /* no buffer is that long: the library is about to refuse it */
}

/* Buffers that overlap share one copy, so that they still do. */
static void add_range(struct loan *ranges, size_t *count, char *start, char *end)
{
    for (size_t index = 0; index < *count;) {
        char *other = ranges[index].original, *other_end = other + ranges[index].size;
        if (start < other_end && other < end) {
            start = other < start ? other : start;
            end = other_end > end ? other_end : end;
            copy(&ranges[index], &ranges[--*count], sizeof *ranges);
            index = 0;
        } else {
            index++;
        }
    }
    ranges[*count].original = start;
    ranges[(*count)++].size = end - start;
}

static void move_if_within(uint64_t *pointer, const char *from, const char *to, size_t size)
{
    if (*pointer - (uintptr_t)from < size)
        *pointer += to - from;
}

void borrow_buffers(struct visit *visit, uint64_t *stack_arguments)
{
    const struct scratch *first = visit->gate->scratch, *end = first + visit->gate->scratch_count;
    struct loan ranges[visit->gate->scratch_count];
    size_t count = 0, total = 0;
    for (const struct scratch *scratch = first; scratch < end; scratch++) {
        char *start = (char *)*argument(visit, stack_arguments, scratch->pointer);
        size_t size = size_of(visit, stack_arguments, scratch);
        if (size)
            add_range(ranges, &count, start, start + size);
        total += OVERHEAD + round_up(size, 64);
    }
    char *room = scratch_area(visit->stack, total);
    for (const struct loan *range = ranges; range < ranges + count; range++) {
        struct loan *loan = (struct loan *)room;
        *loan = (struct loan){visit->loans, range->original, room + 64 + (uintptr_t)range->original % 64, range->size};
        /* Bytes that the library reads, or leaves alone, must be the application's. */
        copy(loan->copy, loan->original, loan->size);
        for (const struct scratch *scratch = first; scratch < end; scratch++)
            move_if_within(argument(visit, stack_arguments, scratch->pointer), loan->original, loan->copy, loan->size);
        visit->loans = loan;
        room += OVERHEAD + round_up(loan->size, 64);
    }
}

void return_buffers(struct visit *visit)
{
    for (const struct loan *loan = visit->loans; loan; loan = loan->next) {
        if (!visit->abandoned)
            copy(loan->original, loan->copy, loan->size);
        wipe(loan->copy, loan->size);
        /* The result may point into the buffer, or just past it. */
        move_if_within(&visit->rax, loan->copy, loan->original, loan->size + 1);
        move_if_within(&visit->arguments[2], loan->copy, loan->original, loan->size + 1);
    }
}
