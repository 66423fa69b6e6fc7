/* The two ends of a visit. stanch_enter runs both on the application's stack. */
#include "internal.h"

/* A gate goes on with `nop [rip + record]`. */
static const struct gate *gate_of(const char *continuation)
{
    int32_t displacement;
    __builtin_memcpy(&displacement, continuation + 3, sizeof displacement);
    return (const struct gate *)(continuation + 7 + displacement);
}

/* Returns the stack pointer to call the library with. */
uint64_t *begin_visit(struct visit *visit, const char *continuation, const uint64_t *stack_arguments)
{
    const struct gate *gate = visit->gate = gate_of(continuation);
    if (blocking)
        hold_signals(&visit->mask);
    thread.forwarding = false;
    visit->loans = NULL;
    visit->abandoned = false;
    visit->previous = thread.current;
    thread.current = visit->stack = take_stack(visit);
    visit->keep_open = set_key(true) && thread.lending;

    /* Arguments keep their alignment, which for a vector is up to 64. */
    uintptr_t top = (uintptr_t)visit->stack - round_up(gate->stack_bytes, 64) - 64;
    uint64_t *copies = (uint64_t *)(top + (uintptr_t)stack_arguments % 64);
    for (size_t index = 0; index < gate->stack_bytes / 8; index++)
        copies[index] = stack_arguments[index];
    if (gate->scratch_count)
        borrow_buffers(visit, copies);
    return copies;
}

void close_visit(struct visit *visit)
{
    if (visit->loans)
        return_buffers(visit);
    release_stack(visit->stack, visit->gate->largest_frame);
    thread.current = visit->previous;
    set_key(visit->keep_open);
}

void end_visit(struct visit *visit)
{
    close_visit(visit);
    if (blocking)
        set_signal_mask(visit->mask);
}

void end_unwound_visit(struct visit *visit)
{
    visit->abandoned = true;
    end_visit(visit);
}
