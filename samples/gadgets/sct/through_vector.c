// The loaded value passes through vector registers.
#include <emmintrin.h>

#include "gadget.h"

HELPER __m128i mix(__m128i value) { return _mm_shuffle_epi32(_mm_add_epi32(value, value), 0x4e); }

uint64_t victim(ARGUMENTS)
{
    if (index >= length)
        return 0;
    __m128i mixed = mix(_mm_loadl_epi64((const __m128i *)(data + index)));
    return TOUCH(_mm_extract_epi16(mixed, 4));
}
