/* A thread inherits the open key from the visit that starts it, and must close it before it runs the application. */
#include "internal.h"

#include <errno.h>
#include <stdlib.h>

struct task {
    void *(*routine)(void *);
    void *argument;
};

static void *start_thread(void *allocated)
{
    struct task task = *(struct task *)allocated;
    free(allocated);
    /* The library's own routine may have been given its creator's stack. Its gate closes the key when it ends. */
    if (!is_isolated_code(task.routine))
        set_key(false);
    return task.routine(task.argument);
}

int create_thread(pthread_t *created, const pthread_attr_t *attributes, void *(*routine)(void *), void *argument)
{
    struct task *task = malloc(sizeof *task);
    if (!task)
        return EAGAIN;
    *task = (struct task){routine, argument};
    int error = pthread_create(created, attributes, start_thread, task);
    if (error)
        free(task);
    return error;
}
