/* Matrices stay where the checkpoint's mapping has them, in their stored format, unless they are to be
 * quantised. */
#include "base/memory.h"
#include "ops/cpu/cpu.h"
#include "ops/cpu/mxfp4.h"
#include "ops/matrix_parts.h"
#include "weights/scale_blocks.h"

#include <assert.h>
#include <math.h>
#include <sys/mman.h>

#ifndef MADV_COLLAPSE
#define MADV_COLLAPSE 25 /* Linux has had it for longer than glibc */
#endif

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
        random_group_scales(scales, count_scales(part), cols);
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
    if (reads_groups(d, part))
        return FEED_FP8_GROUP;
    if (part->reads_plain || !d->options.quantises_inputs)
        return FEED_PLAIN;
    return part->online == SCALED_FP8_ROWS     ? FEED_FP8_ROW
           : part->online == SCALED_FP8_BLOCKS ? FEED_FP8
                                               : FEED_PLAIN;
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
