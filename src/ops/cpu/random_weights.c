/* Seeded values and scales for dummy matrices. */
#include "base/memory.h"
#include "ops/cpu/cpu.h"

#include <math.h>
#include <string.h>

enum { STOCK_VALUES = 1 << 14, RUN_VALUES = 64, RUNS_PER_TASK = 1 << 12 };

typedef struct {
    char *data;
    const char *stock;
    int64_t count;
    int value_bytes;
    uint64_t seed;
} random_fill;

static void fill_runs(const void *job, int task, int thread) {
    (void)thread;
    const random_fill *f = job;
    int64_t first = (int64_t)task * RUNS_PER_TASK * RUN_VALUES;
    int64_t end = min_i64(first + (int64_t)RUNS_PER_TASK * RUN_VALUES, f->count);
    for (int64_t at = first; at < end; at += RUN_VALUES) {
        int64_t from = (int64_t)(mix64(f->seed + (uint64_t)at) % (STOCK_VALUES - RUN_VALUES));
        memcpy(f->data + at * f->value_bytes, f->stock + from * f->value_bytes,
               (size_t)(min_i64(RUN_VALUES, end - at) * f->value_bytes));
    }
}

/* Copying random runs from a small stock is as quick as writing memory. */
const char *random_values(device *d, dtype type, int64_t count, float limit) {
    random_fill fill = {.count = count, .value_bytes = type == DT_MXFP4 ? 1 : dtype_bytes(type)};
    fill.data = cpu_alloc_zeroed(d, count * fill.value_bytes);
    if (!fill.data)
        return NULL;
    fill.seed = mix64(++as_cpu(d)->n_random_parts);
    float *values = xmalloc(STOCK_VALUES * sizeof *values);
    char *stock = xmalloc((size_t)STOCK_VALUES * (size_t)fill.value_bytes);
    for (int i = 0; i < STOCK_VALUES / 2; i++) {
        values[i] = limit * (2 * unit_float(mix64(~fill.seed + (uint64_t)i)) - 1);
        values[i + STOCK_VALUES / 2] = -values[i];
    }
    if (type == DT_MXFP4)
        for (int i = 0; i < STOCK_VALUES; i++)
            stock[i] = (char)(mix64(~fill.seed + (uint64_t)(i / 2)) ^ (i % 2 ? 0x88 : 0));
    else
        dtype_from_float(stock, values, type, STOCK_VALUES);
    fill.stock = stock;
    parallel_for(d, (int)ceil_div_i64(count, (int64_t)RUNS_PER_TASK * RUN_VALUES), fill_runs, &fill);
    free(stock);
    free(values);
    return fill.data;
}

/* Scales are powers of two, so groups take one of the two around the wanted variance, in the right shares. */
void random_group_scales(uint8_t *scales, int64_t count, int32_t cols) {
    const float mean_square = 8.5625f; /* of the E2M1 values */
    float wanted = 1 / (mean_square * (float)cols);
    uint8_t lower = (uint8_t)(127 + floorf(log2f(wanted) / 2));
    float upper_share = (wanted / (mx_scale(lower) * mx_scale(lower)) - 1) / 3;
    for (int64_t i = 0; i < count; i++)
        scales[i] = lower + (unit_float(mix64((uint64_t)i)) < upper_share);
}
