/* The product that attention is made of. Each lane sums in order and alone, so an output does not depend on
 * which others share its tile. */
#pragma once
#include "ops/cpu/simd.h"

enum { STRIP = 2 * LANES };

/* out[r][0..STRIP) = out[r] * kept[r] + the sum over i of factors[r * factor_stride + i * factor_step] *
 * strip[i] */
typedef struct {
    float *out;
    const float *kept; /* NULL: start from 0 */
    const float *factors;
    const char *strip;
    int64_t out_stride, factor_stride, factor_step, strip_stride; /* in values */
    int32_t depth;
    uintptr_t ahead; /* bytes from each row of the strip to a place worth fetching */
} strip_product;

/* The strip is F32, BF16 or FP8, as load_stored reads it. */
void multiply_strip(const strip_product *p, int n_rows, dtype type);
