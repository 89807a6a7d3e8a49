/* The square root of each lane, correctly rounded. */
#pragma once

#include "simd/vec.h"

PE_INLINE vec vec_sqrt(vec value) {
#if LANES == 16
    return _mm512_sqrt_ps(value);
#elif LANES == 8
    return _mm256_sqrt_ps(value);
#else
    /* Compilers make one instruction of this where there is one. */
    PE_UNROLL for (int lane = 0; lane < LANES; lane++) value[lane] = __builtin_sqrtf(value[lane]);
    return value;
#endif
}
