/* Quantises a part of a matrix as it is loaded. */
#include "base/memory.h"
#include "ops/cpu/cpu.h"

enum { BAND_ROWS = FP8_BLOCK };

typedef struct {
    const cpu_part *from;
    scaled_format format;
    int32_t cols;
    uint8_t *values;
    void *scales;
} conversion;

static void convert_rows(const conversion *c, int32_t first, int32_t end) {
    float *wide = xmalloc((size_t)c->cols * sizeof *wide);
    for (int32_t row = first; row < end; row++) {
        uint8_t *out = c->values + scaled_value_bytes(c->format, row, c->cols);
        void *scales = (char *)c->scales + scaled_scale_bytes(c->format, row, c->cols);
        widen_weights(wide, c->from, row, 0, c->cols);
        if (c->format == SCALED_MXFP4) {
            mxfp4_quantise(out, scales, wide, c->cols);
        } else {
            float scale = *(float *)scales = fp8_scale_of(wide, c->cols);
            fp8_quantise(out, wide, scale, c->cols);
        }
    }
    free(wide);
}

static void convert_blocks(const conversion *c, int32_t first, int32_t end) {
    float wide[FP8_BLOCK * FP8_BLOCK];
    float *scale = (float *)((char *)c->scales + scaled_scale_bytes(c->format, first, c->cols));
    for (int32_t column = 0; column < c->cols; column += FP8_BLOCK, scale++) {
        int64_t width = min_int(FP8_BLOCK, c->cols - column);
        for (int32_t row = first; row < end; row++)
            widen_weights(wide + (row - first) * width, c->from, row, column, (int32_t)width);
        *scale = fp8_scale_of(wide, (end - first) * width);
        for (int64_t row = first; row < end; row++)
            fp8_quantise(c->values + row * c->cols + column, wide + (row - first) * width, *scale, width);
    }
}

static void convert_band(const void *job, int task, int thread) {
    (void)thread;
    const conversion *c = job;
    int32_t first = task * BAND_ROWS, end = min_int(first + BAND_ROWS, c->from->rows);
    (c->format == SCALED_FP8_BLOCKS ? convert_blocks : convert_rows)(c, first, end);
}

void convert_part(device *d, void *values, void *scales, scaled_format format, const cpu_part *from,
                  int32_t cols) {
    conversion job = {from, format, cols, values, scales};
    parallel_for(d, ceil_div(from->rows, BAND_ROWS), convert_band, &job);
}
