#include "ops/cpu/strip_product.h"

enum { TILE_ROWS = 6 }; /* 12 sums, a row of the strip, a factor and a shuffle's pattern fill the registers */

SPECIALISED void multiply_tile(const strip_product *p, int64_t first, dtype type, int n_rows) {
    vec sums[TILE_ROWS][2] = {0};
    float *out = p->out + first * p->out_stride;
    const float *factors = p->factors + first * p->factor_stride;
    if (p->kept) {
        UNROLLED for (int r = 0; r < n_rows; r++) {
            sums[r][0] = load(out + r * p->out_stride) * splat(p->kept[first + r]);
            sums[r][1] = load(out + r * p->out_stride + LANES) * splat(p->kept[first + r]);
        }
    }
    const char *strip = p->strip;
    for (int64_t i = 0; i < p->depth;
         i++, factors += p->factor_step, strip += p->strip_stride * stored_bytes(type)) {
        prefetch((uintptr_t)strip + p->ahead);
        vec low = load_stored(strip, 0, type), high = load_stored(strip, LANES, type);
        UNROLLED for (int r = 0; r < n_rows; r++) {
            vec factor = splat(factors[r * p->factor_stride]);
            sums[r][0] = accumulate(factor, low, sums[r][0]);
            sums[r][1] = accumulate(factor, high, sums[r][1]);
        }
    }
    UNROLLED for (int r = 0; r < n_rows; r++) {
        store(out + r * p->out_stride, sums[r][0]);
        store(out + r * p->out_stride + LANES, sums[r][1]);
    }
}

SPECIALISED void multiply_tiles(const strip_product *p, int n_rows, dtype type) {
    int r = 0;
    for (; r + TILE_ROWS <= n_rows; r += TILE_ROWS)
        multiply_tile(p, r, type, TILE_ROWS);
    UNROLLED for (int rest = 1; rest < TILE_ROWS; rest++) {
        if (n_rows - r == rest)
            multiply_tile(p, r, type, rest);
    }
}

void multiply_strip(const strip_product *p, int n_rows, dtype type) {
    if (type == DT_BF16)
        multiply_tiles(p, n_rows, DT_BF16);
    else if (type == DT_F32)
        multiply_tiles(p, n_rows, DT_F32);
    else
        multiply_tiles(p, n_rows, DT_FP8);
}
