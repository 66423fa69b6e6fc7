/* Signals. The kernel starts a handler with the key closed, so one that lands on a protected stack would be fatal.
 *
 * By default a visit blocks them. With STANCH_SIGNALS=relay, every handler is wrapped in a thunk (relay.S) that takes
 * it to the application's stack, and a visit makes no system call. Memory faults cannot wait, and are always relayed.
 * Without a key a handler can run where it lands, and by default does.
 */
#include "internal.h"

#include <dlfcn.h>
#include <errno.h>
#include <semaphore.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>

#define BIT(number) ((signal_mask)1 << ((number) - 1))
#define ALL_SIGNALS (~(BIT(SIGKILL) | BIT(SIGSTOP)))
#define FAULTS (BIT(SIGSEGV) | BIT(SIGBUS))
#define RED_ZONE 128

int __sigaction(int number, const struct sigaction *action, struct sigaction *previous);

struct action { /* the kernel's */
    void *function;
    uint64_t flags;
    void *restorer;
    signal_mask mask;
};

struct handler { /* never changed once made, since the application may keep its thunk and call it later */
    void *function, *restorer;
    signal_mask mask;
    bool no_defer;
};
_Static_assert(sizeof(struct handler) == HANDLER_SIZE, "handler");

struct frame { /* the kernel's; the floating-point state lies above it */
    void *restorer;
    uint64_t flags, link;
    stack_t alternate;
    mcontext_t machine;
    signal_mask mask;
    siginfo_t info;
};

bool blocking, relaying;
struct handler handlers[HANDLER_COUNT];
static unsigned handler_count;
extern char thunks[] __attribute__((visibility("hidden")));

void set_signal_mask(signal_mask mask)
{
    SYSTEM_CALL(rt_sigprocmask, SIG_SETMASK, &mask, NULL, sizeof mask);
}

static const struct handler *handler_behind(const void *function)
{
    size_t index = ((uintptr_t)function - (uintptr_t)thunks) / THUNK_SIZE;
    return index < HANDLER_COUNT ? &handlers[index] : NULL;
}

static void *thunk_for(void *function, void *restorer, signal_mask mask, bool no_defer)
{
    for (unsigned index = 0; index < HANDLER_COUNT; index++) {
        const struct handler *old = &handlers[index];
        if (__atomic_load_n(&old->function, __ATOMIC_ACQUIRE) == function && old->restorer == restorer &&
            old->mask == mask && old->no_defer == no_defer)
            return thunks + THUNK_SIZE * index;
    }
    unsigned index = __atomic_fetch_add(&handler_count, 1, __ATOMIC_RELAXED);
    if (index >= HANDLER_COUNT)
        die("the application has installed too many different signal handlers");
    handlers[index].restorer = restorer;
    handlers[index].mask = mask;
    handlers[index].no_defer = no_defer;
    __atomic_store_n(&handlers[index].function, function, __ATOMIC_RELEASE);
    return thunks + THUNK_SIZE * index;
}

/* Returns whether it changed anything. The mask is full because a second signal must wait until the key is open. */
static bool wrap(struct action *action)
{
    const struct handler *inner = handler_behind(action->function);
    bool full = (action->mask & ALL_SIGNALS) == ALL_SIGNALS;
    if (action->function == SIG_DFL || action->function == SIG_IGN ||
        (inner && full && inner->restorer == action->restorer))
        return false;
    action->function = thunk_for(inner ? inner->function : action->function, action->restorer,
                                 inner && full ? inner->mask : action->mask, action->flags & SA_NODEFER);
    action->mask = ALL_SIGNALS;
    return true;
}

static void wrap_installed(int number)
{
    struct action wanted, found;
    if (SYSTEM_CALL(rt_sigaction, number, NULL, &wanted, sizeof(signal_mask)))
        return;
    void *expected = wanted.function;
    if (!wrap(&wanted))
        return;
    /* If another thread installs a handler meanwhile, the exchange returns it, and it is put back. */
    while (!SYSTEM_CALL(rt_sigaction, number, &wanted, &found, sizeof(signal_mask)) && found.function != expected) {
        expected = wanted.function;
        copy(&wanted, &found, sizeof wanted);
        wrap(&wanted);
    }
}

/* The raw system call also holds glibc's own signals, for cancellation and setuid. */
void hold_signals(signal_mask *previous)
{
    signal_mask held = ~FAULTS;
    SYSTEM_CALL(rt_sigprocmask, SIG_BLOCK, &held, previous, sizeof held);
    wrap_installed(SIGSEGV);
    wrap_installed(SIGBUS);
}

static signal_mask mask_for(int number, const struct handler *handler, signal_mask interrupted)
{
    return interrupted | handler->mask | (handler->no_defer ? 0 : BIT(number));
}

/* A frame on an alternate stack holds the library's registers in ordinary memory. */
static struct frame *move_to_protected_stack(struct frame *frame)
{
    const struct _fpx_sw_bytes *extension = (void *)((char *)(frame->machine.fpregs + 1) - sizeof *extension);
    size_t state = extension->magic1 == FP_XSTATE_MAGIC1 ? extension->extended_size : sizeof *frame->machine.fpregs;
    size_t size = (char *)frame->machine.fpregs + state - (char *)frame;
    intptr_t distance = (frame->machine.gregs[REG_RSP] - RED_ZONE - size - (uintptr_t)frame) & -64;
    struct frame *moved = (struct frame *)((char *)frame + distance);
    set_key(true);
    copy(moved, frame, size);
    wipe(frame, size);
    moved->machine.fpregs = (fpregset_t)((char *)moved->machine.fpregs + distance);
    return moved;
}

/* Returns the frame to relay from, or NULL if the signal interrupted the application and its handler can just run. */
struct frame *receive_signal(int number, const struct handler *handler, struct frame *frame)
{
    if (is_on_stack(thread.current, (uintptr_t)frame))
        return frame;
    /* With the protected stack used up, the process is about to die, and its last words matter more. */
    uintptr_t interrupted = frame->machine.gregs[REG_RSP];
    if (is_on_stack(thread.current, interrupted) && is_on_stack(thread.current, interrupted - 8 * PAGE))
        return move_to_protected_stack(frame);
    set_signal_mask(mask_for(number, handler, frame->mask));
    return NULL;
}

/* On the protected stack. The handler sees where the library was, and none of its registers. */
void relay_signal(int number, const struct handler *handler, struct frame *frame, struct frame *delivered)
{
    struct visit *visit = thread.current->visit;
    struct shown {
        ucontext_t context;
        siginfo_t info;
    } *shown = (struct shown *)((uintptr_t)(delivered == frame ? (void *)visit : delivered) & -16) - 1;
    signal_mask interrupted = blocking ? visit->mask : frame->mask, mask = mask_for(number, handler, interrupted);
    wipe(shown, sizeof *shown);
    copy(&shown->info, &frame->info, sizeof shown->info);
    copy(&shown->context.uc_sigmask, &interrupted, sizeof interrupted);
    shown->context.uc_stack = frame->alternate;
    shown->context.uc_mcontext.fpregs = &shown->context.__fpregs_mem;
    greg_t *registers = shown->context.uc_mcontext.gregs;
    registers[REG_RIP] = frame->machine.gregs[REG_RIP];
    registers[REG_RSP] = (greg_t)visit;
    registers[REG_RBP] = (greg_t)visit + VISIT_FRAME;
    copy(&registers[REG_CSGSFS], &frame->machine.gregs[REG_CSGSFS], (NGREG - REG_CSGSFS) * sizeof *registers);

    struct call call = {
        .registers.arguments = {number, (uintptr_t)&shown->info, (uintptr_t)&shown->context},
        .target = handler->function,
        .visit = visit,
        .room = (char *)shown,
        .site.integers = 3,
        .handler_mask = &mask,
    };
    thread.current->deep = true;
    bool forwarding = thread.forwarding;
    run_outside(&call);
    thread.forwarding = forwarding;
}

/* The application reaches the next three only if this library precedes the C library. */
static void *libc_restorer;

static int our_sigaction(int number, const struct sigaction *action, struct sigaction *previous)
{
    struct sigaction wrapped;
    if (action && relaying) {
        struct action plain = {action->sa_handler, action->sa_flags, libc_restorer, action->sa_mask.__val[0]};
        wrap(&plain);
        wrapped = *action;
        wrapped.sa_handler = plain.function;
        wrapped.sa_mask.__val[0] = plain.mask;
        action = &wrapped;
    }
    if (__sigaction(number, action, previous))
        return -1;
    const struct handler *inner = previous ? handler_behind(previous->sa_handler) : NULL;
    if (inner) {
        previous->sa_handler = inner->function;
        previous->sa_mask.__val[0] = inner->mask;
    }
    return 0;
}

EXPORT int sigaction(int, const struct sigaction *, struct sigaction *) __attribute__((alias("our_sigaction")));

static sighandler_t install(int number, sighandler_t function, int flags)
{
    struct sigaction action = {.sa_handler = function, .sa_flags = flags}, previous;
    if (function == SIG_ERR) {
        errno = EINVAL;
        return SIG_ERR;
    }
    return our_sigaction(number, &action, &previous) ? SIG_ERR : previous.sa_handler;
}

EXPORT sighandler_t signal(int number, sighandler_t function)
{
    return relaying ? install(number, function, SA_RESTART) : ssignal(number, function);
}

EXPORT sighandler_t __sysv_signal(int number, sighandler_t function)
{
    return install(number, function, SA_RESETHAND | SA_NODEFER);
}

static void *wait_for(void *semaphore)
{
    while (sem_wait(semaphore))
        continue;
    return NULL;
}

/* glibc installs its own two handlers behind our back, the first time a thread is made and is cancelled. */
static void provoke_libc_handlers(void)
{
    sem_t never;
    pthread_t victim;
    sem_init(&never, 0, 0);
    if (pthread_create(&victim, NULL, wait_for, &never))
        die("STANCH_SIGNALS=relay could not start a thread");
    pthread_cancel(victim);
    pthread_join(victim, NULL);
    struct action installed;
    SYSTEM_CALL(rt_sigaction, __SIGRTMIN, NULL, &installed, sizeof(signal_mask));
    libc_restorer = installed.restorer;
}

void start_signals(void)
{
    const char *mode = secure_getenv("STANCH_SIGNALS");
    if (!mode || !*mode) {
        blocking = key_bits;
        return;
    }
    if ((blocking = !strcmp(mode, "block")))
        return;
    if (strcmp(mode, "relay"))
        die("STANCH_SIGNALS must be block or relay");
    if (dlsym(RTLD_DEFAULT, "sigaction") != our_sigaction)
        die("STANCH_SIGNALS=relay needs libstanch.so ahead of the C library: link with it, or name it in LD_PRELOAD");
    provoke_libc_handlers();
    relaying = true;
    for (int number = 1; number < NSIG; number++)
        wrap_installed(number);
}
