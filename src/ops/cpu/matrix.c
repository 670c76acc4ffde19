/* Matrices stay where the checkpoint's mapping has them, in their stored format, unless they are to be
 * quantised. */
#include "base/memory.h"
#include "ops/cpu/cpu.h"
#include "ops/cpu/mxfp4.h"
#include "weights/scale_blocks.h"

#include <assert.h>
#include <math.h>
#include <string.h>
#include <sys/mman.h>

#ifndef MADV_COLLAPSE
#define MADV_COLLAPSE 25 /* Linux has had it for longer than glibc */
#endif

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

/* Uniform within `limit` of 0; for MXFP4, `count` bytes of any bits. Copying random runs from a small stock
 * is as quick as writing memory. */
static const char *random_values(device *d, dtype type, int64_t count, float limit) {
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

static int32_t stored_width(const matrix_part *from, int32_t cols) {
    return from->stored_cols ? from->stored_cols : cols;
}

/* A decode step walks through every page of the weights, and misses the TLB at each. This asks for the huge
 * pages that end within a whole tensor, so that neighbours cover the file between them, and for those that
 * lie within a piece, since the rest is another rank's. The kernel may decline. */
static void ask_for_huge_pages(const stored_tensor *t, const void *start, int64_t bytes) {
    const int64_t huge = 2 << 20;
    int64_t first = -(int64_t)((uintptr_t)start % (uint64_t)huge);
    if (first < (bytes == t->bytes ? -t->file_offset : 0))
        first += huge;
    bytes = (bytes - first) / huge * huge;
    if (bytes > 0 && madvise((char *)start + first, (size_t)bytes, MADV_HUGEPAGE) == 0)
        madvise((char *)start + first, (size_t)bytes, MADV_COLLAPSE);
}

/* All but its data and scales. */
static cpu_part part_in_format(const matrix_part *from, scaled_format format, int32_t cols) {
    if (format == UNSCALED)
        return (cpu_part){
            .type = from->type, .rows = from->rows, .row_bytes = (int64_t)cols * dtype_bytes(from->type)};
    scale_block block = scale_block_of(format);
    return (cpu_part){.type = format == SCALED_MXFP4 ? DT_MXFP4 : DT_FP8,
                      .rows = from->rows,
                      .row_bytes = scaled_value_bytes(format, 1, cols),
                      .n_scale_columns = ceil_div(cols, block.cols),
                      .row_shift = (uint8_t)__builtin_ctz((unsigned)block.rows),
                      .column_shift = (uint8_t)__builtin_ctz((unsigned)block.cols)};
}

static int64_t count_scales(const cpu_part *part) {
    return (int64_t)ceil_div(part->rows, 1 << part->row_shift) * part->n_scale_columns;
}

static void *new_scales(device *d, cpu_part *part) {
    bool is_packed = part->type == DT_MXFP4;
    void *scales = cpu_alloc_packed(d, count_scales(part) * (is_packed ? 1 : (int64_t)sizeof(float)));
    if (is_packed)
        part->group_scales = scales;
    else
        part->scales = scales;
    return scales;
}

/* Scales are powers of two, so groups take one of the two around the wanted variance, in the right shares. */
static void fill_group_scales(uint8_t *scales, int64_t count, int32_t cols) {
    const float mean_square = 8.5625f; /* of the E2M1 values */
    float wanted = 1 / (mean_square * (float)cols);
    uint8_t lower = (uint8_t)(127 + floorf(log2f(wanted) / 2));
    float upper_share = (wanted / (mx_scale(lower) * mx_scale(lower)) - 1) / 3;
    for (int64_t i = 0; i < count; i++)
        scales[i] = lower + (unit_float(mix64((uint64_t)i)) < upper_share);
}

static bool load_random(device *d, cpu_part *part, const matrix_part *from, int32_t cols) {
    scaled_format format = loaded_format(from);
    float limit = sqrtf(3.0f / (float)cols), scale = limit / FP8_LIMIT;
    if (format == SCALED_FP8_SMALL_BLOCKS) {
        scale = exp2f(ceilf(log2f(scale)));
        limit /= scale;
    } else if (format != UNSCALED) {
        limit = FP8_LIMIT;
    }
    *part = part_in_format(from, format, cols);
    int64_t count = part->rows * (format == UNSCALED ? cols : part->row_bytes);
    part->data = random_values(d, part->type, count, limit);
    if (!part->data || format == UNSCALED)
        return part->data != NULL;
    void *scales = new_scales(d, part);
    if (!scales)
        return false;
    if (format == SCALED_MXFP4)
        fill_group_scales(scales, count_scales(part), cols);
    else
        for (int64_t i = 0; i < count_scales(part); i++)
            ((float *)scales)[i] = scale;
    return true;
}

/* Copies those of the piece, as FP32. */
static bool load_block_scales(device *d, cpu_part *part, const matrix_part *from, int32_t cols) {
    int32_t side = scale_block_of(stored_format(from)).cols; /* stored FP8 has squares */
    assert(from->first_stored_row % side == 0 && from->first_stored_col % side == 0);
    int64_t stride = part->n_scale_columns;
    int64_t at = from->first_stored_row / side * stride + from->first_stored_col / side;
    int32_t count = part->n_scale_columns = ceil_div(cols, side);
    float *scales = new_scales(d, part);
    if (!scales)
        return false;
    const uint8_t *stored = from->scale->data;
    for (int32_t row = 0; row < part->rows; row += side, at += stride, scales += count) {
        if (from->has_small_blocks)
            for (int32_t i = 0; i < count; i++)
                scales[i] = mx_scale(stored[at + i]);
        else
            dtype_to_float(scales, stored + at * dtype_bytes(from->scale->type), from->scale->type, count);
    }
    return true;
}

static bool load_stored_part(device *d, cpu_part *part, const matrix_part *from, int32_t cols) {
    int64_t first_row = from->first_stored_row, first_col = from->first_stored_col;
    assert(first_col + cols <= stored_width(from, cols));
    *part = part_in_format(from, stored_format(from), stored_width(from, cols));
    part->data = (const char *)from->weight->data + first_row * part->row_bytes +
                 bytes_of_columns(from->type, first_col);
    if (from->type == DT_MXFP4) {
        assert(first_col % MX_GROUP == 0);
        part->group_scales =
            (const uint8_t *)from->scale->data + first_row * part->n_scale_columns + first_col / MX_GROUP;
    }
    return from->type != DT_FP8 || load_block_scales(d, part, from, cols);
}

static bool load_part(device *d, cpu_part *part, const matrix_part *from, int32_t cols) {
    if (!from->weight)
        return load_random(d, part, from, cols);
    scaled_format format = loaded_format(from);
    if (format == stored_format(from))
        return load_stored_part(d, part, from, cols);
    cpu_part stored;
    *part = part_in_format(from, format, cols);
    char *values = cpu_alloc_zeroed(d, part->rows * part->row_bytes);
    void *scales = new_scales(d, part);
    if (!values || !scales || !load_stored_part(d, &stored, from, cols))
        return false;
    convert_part(d, values, scales, format, &stored, cols);
    part->data = values;
    return true;
}

static feed input_of(const device *d, const matrix_part *part) {
    if (part->reads_plain)
        return FEED_PLAIN;
    if (loaded_format(part) == SCALED_FP8_SMALL_BLOCKS || loaded_format(part) == SCALED_MXFP4)
        return d->options.rounds_as_trained ? FEED_FP8_GROUP : FEED_PLAIN;
    if (!d->options.quantises_inputs)
        return FEED_PLAIN;
    return part->online == SCALED_FP8_ROWS     ? FEED_FP8_ROW
           : part->online == SCALED_FP8_BLOCKS ? FEED_FP8
                                               : FEED_PLAIN;
}

/* The binder sees to the forms of online quantisation. */
static bool agree_on_groups(const device *d, const matrix_part *parts, int n_parts, kaon_error *err) {
    for (int i = 1; i < n_parts; i++)
        if ((input_of(d, &parts[i]) == FEED_FP8_GROUP) != (input_of(d, parts) == FEED_FP8_GROUP))
            return refuse(err,
                          "of the matrices that are multiplied together, only some have a scale for each %d "
                          "columns and so round their input to FP8",
                          MX_GROUP);
    return true;
}

matrix *cpu_load_untouched(device *d, const matrix_part *parts, int n_parts, int32_t cols, kaon_error *err) {
    if (!agree_on_groups(d, parts, n_parts, err))
        return NULL;
    cpu_matrix *w = cpu_alloc_packed(d, (int64_t)(sizeof *w + (size_t)n_parts * sizeof *w->parts));
    matrix whole = {.cols = cols, .input = input_of(d, parts)};
    prepare_mxfp4();
    bool loaded = w != NULL;
    for (int i = 0; i < n_parts; i++) {
        loaded = loaded && load_part(d, &w->parts[i], &parts[i], cols);
        if (loaded)
            w->parts[i].first_row = whole.rows;
        whole.rows += parts[i].rows;
        whole.bytes += loaded_bytes(&parts[i], cols);
    }
    if (!loaded) {
        error_set(err, KAON_FAILED, "", "a matrix of %d x %d needs %.2f GiB of memory, and %.2f GiB is free",
                  whole.rows, cols, to_gib(whole.bytes), to_gib(memory_available_bytes()));
        return NULL;
    }
    w->base = whole;
    return &w->base;
}

matrix *cpu_load_matrix(device *d, const matrix_part *parts, int n_parts, int32_t cols, kaon_error *err) {
    matrix *w = cpu_load_untouched(d, parts, n_parts, cols, err);
    for (int i = 0; w && i < n_parts; i++) {
        const matrix_part *from = &parts[i];
        const cpu_part *part = &((cpu_matrix *)w)->parts[i];
        if (!from->weight || loaded_format(from) != stored_format(from) || stored_width(from, cols) != cols)
            continue;
        ask_for_huge_pages(from->weight, part->data, part->rows * part->row_bytes);
        if (part->type == DT_MXFP4)
            ask_for_huge_pages(from->scale, part->group_scales, count_scales(part));
    }
    return w;
}

SPECIALISED void widen_run(float *out, const char *data, int32_t count, dtype type, float scale) {
    int32_t i = 0;
    for (; i + LANES <= count; i += LANES) {
        vec v = load_stored(data, i, type);
        if (type == DT_FP8)
            v = whole_fp8(v) * splat(scale);
        store(out + i, v);
    }
    if (i < count)
        dtype_to_float(out + i, data + (int64_t)i * stored_bytes(type), type, count - i);
    for (; i < count; i++)
        out[i] *= scale;
}

static void widen_groups(float *out, const char *data, const uint8_t *scales, int32_t count) {
    for (int32_t first = 0; first < count; first += MX_GROUP) {
        mx_group group = load_mx_group(data + first / 2, *scales++);
        UNROLLED for (int i = 0; i < MX_GROUP / LANES; i++) {
            int32_t column = first + i * LANES;
            if (column < count)
                store_up_to(out + column, count - column, mx_vector(&group, i));
        }
    }
}

void widen_weights(float *out, const cpu_part *part, int32_t row, int32_t column, int32_t count) {
    const char *data = part->data + row * part->row_bytes + bytes_of_columns(part->type, column);
    if (part->type == DT_BF16) {
        widen_run(out, data, count, DT_BF16, 1);
    } else if (part->type == DT_F16) {
        widen_run(out, data, count, DT_F16, 1);
    } else if (part->type == DT_F32) {
        memcpy(out, data, (size_t)count * sizeof *out);
    } else if (part->type == DT_MXFP4) {
        widen_groups(out, data, group_scale_at(part, row, column), count);
    } else {
        for (int32_t i = 0, run = 1 << part->column_shift; i < count; i += run)
            widen_run(out + i, data + i, min_int(run, count - i), DT_FP8, *scale_at(part, row, column + i));
    }
}
