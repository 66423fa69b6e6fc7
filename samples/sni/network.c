/* A sorting network, Batcher's merge exchange: which words are compared depends on their number alone. */
#include <stdint.h>

static inline void order(int32_t *low, int32_t *high)
{
    int32_t swap = (int32_t)(((int64_t)*high - *low) >> 63) & (*low ^ *high);
    *low ^= swap;
    *high ^= swap;
}

void sort(int32_t *words, long count)
{
    if (count < 2)
        return;
    long top = 1;
    while (top < count - top)
        top += top;
    for (long stride = top; stride > 0; stride >>= 1) {
        for (long i = 0; i < count - stride; i++)
            if (!(i & stride))
                order(&words[i], &words[i + stride]);
        for (long span = top; span > stride; span >>= 1)
            for (long i = 0; i < count - span; i++)
                if (!(i & stride))
                    order(&words[i + stride], &words[i + span]);
    }
}
