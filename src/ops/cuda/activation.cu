// Allocates activations, and moves them to and from the host for tests.
#include "ops/cuda/kernels.cuh"
#include "ops/cuda/rows.cuh"
extern "C" {
#include "base/memory.h"
}

#include <type_traits>

activation *cuda_new_activation(device *base, rows_kind kind, int32_t max_rows, int32_t width) {
    CudaDevice *d = as_cuda(base);
    auto *rows = static_cast<CudaRows *>(alloc_record(d, sizeof(CudaRows)));
    *static_cast<activation *>(rows) = {kind, max_rows, width};
    const int64_t count = (int64_t)padded_rows(max_rows) * width;
    bool ok = true;
    auto allocate = [&](auto *&values, int64_t n) {
        values = static_cast<std::remove_reference_t<decltype(values)>>(alloc_zeroed(d, n * sizeof *values));
        ok = ok && values;
    };
    if (holds_floats(rows))
        allocate(rows->sums, count);
    else
        allocate(rows->plain, count);
    if (kind == ROWS_PRODUCT)
        allocate(rows->sums, (int64_t)PART_ROOM * SKINNY_MAX_ROWS * width);
    if (kind == ROWS_INPUT && width % BAND == 0) {
        allocate(rows->fp8, count);
        allocate(rows->scales, count / BAND);
    }
    if (rows->fp8 && d->options.quantises_inputs) {
        allocate(rows->row_fp8, count);
        allocate(rows->row_scales, count / BAND);
    }
    if (kind == ROWS_INPUT && d->options.rounds_as_trained)
        allocate(rows->grouped, count);
    d->next_waits = true;
    return ok ? rows : nullptr;
}

static void copy_now(CudaDevice *d, void *to, const void *from, int64_t bytes) {
    d->ops->copy(d, to, from, bytes);
    CUDA_CHECK(d, cudaStreamSynchronize(d->stream));
}

static void write_as(CudaDevice *d, void *to, const float *values, dtype type, int64_t count) {
    void *narrow = xmalloc(count * dtype_bytes(type));
    dtype_from_float(narrow, values, type, count);
    copy_now(d, to, narrow, count * dtype_bytes(type));
    free(narrow);
}

static void read_as(CudaDevice *d, float *values, const void *from, dtype type, int64_t count) {
    void *narrow = xmalloc(count * dtype_bytes(type));
    copy_now(d, narrow, from, count * dtype_bytes(type));
    dtype_to_float(values, narrow, type, count);
    free(narrow);
}

static float *new_floats(int64_t count) {
    return static_cast<float *>(xcalloc(count, sizeof(float)));
}

static int64_t scale_index(const CudaRows *rows, int n_rows, int64_t i) {
    return i % rows->width / BAND * padded_rows(n_rows) + i / rows->width;
}

static void write_fp8(CudaDevice *d, CudaRows *rows, feed form, const float *values, int n_rows) {
    const int columns_per_scale = form == FEED_FP8 ? BAND : rows->width;
    const int64_t count = (int64_t)n_rows * rows->width,
                  n_scales = (int64_t)padded_rows(n_rows) * rows->width / BAND;
    float *scales = new_floats(n_scales), *scaled = new_floats(count);
    for (int64_t first = 0; first < count; first += columns_per_scale) {
        const float scale = fp8_scale_of(values + first, columns_per_scale);
        for (int64_t i = first; i < first + columns_per_scale; i++) {
            scales[scale_index(rows, n_rows, i)] = scale;
            scaled[i] = values[i] / scale;
        }
    }
    write_as(d, form == FEED_FP8 ? rows->fp8 : rows->row_fp8, scaled, DT_FP8, count);
    write_as(d, form == FEED_FP8 ? rows->scales : rows->row_scales, scales, DT_F32, n_scales);
    free(scales);
    free(scaled);
}

static void write_grouped(CudaDevice *d, CudaRows *rows, const float *values, int n_rows) {
    const int64_t count = (int64_t)n_rows * rows->width;
    float *rounded = static_cast<float *>(xmemdup(values, count * sizeof *values));
    for (float *row = rounded; row < rounded + count; row += rows->width) {
        round_to_bf16(row, rows->width);
        round_through_packing(row, row, PACKED_FP8, rows->width);
    }
    write_as(d, rows->grouped, rounded, DT_BF16, count);
    free(rounded);
}

// Two halves of each value, with NaN in the parts that a reader must leave alone.
static void write_partial_sums(CudaDevice *d, CudaRows *rows, const float *values, int n_rows) {
    const int64_t count = (int64_t)n_rows * rows->width, part = (int64_t)SKINNY_MAX_ROWS * rows->width;
    const int n_tiles = 2 * ceil_div(rows->width, BAND);
    float *halves = new_floats(count);
    for (int64_t i = 0; i < count; i++)
        halves[i] = values[i] / 2;
    rows->split = {n_tiles, n_tiles, 2};
    CUDA_CHECK(d, cudaMemsetAsync(rows->sums, 0xff, PART_ROOM * part * sizeof(float), d->stream));
    write_as(d, rows->sums, halves, DT_F32, count);
    write_as(d, rows->sums + part, halves, DT_F32, count);
    free(halves);
}

void cuda_write_rows(device *base, activation *to, const float *values, int32_t n_rows) {
    CudaDevice *d = as_cuda(base);
    CudaRows *rows = as_cuda(to);
    const int64_t count = (int64_t)n_rows * rows->width;
    rows->split = {};
    if (holds_floats(rows))
        write_as(d, rows->sums, values, DT_F32, count);
    else if (rows->kind == ROWS_PRODUCT && n_rows <= SKINNY_MAX_ROWS)
        write_partial_sums(d, rows, values, n_rows);
    else
        write_as(d, rows->plain, values, DT_BF16, count);
    if (rows->fp8)
        write_fp8(d, rows, FEED_FP8, values, n_rows);
    if (rows->row_fp8)
        write_fp8(d, rows, FEED_FP8_ROW, values, n_rows);
    if (rows->grouped)
        write_grouped(d, rows, values, n_rows);
}

static void read_fp8(CudaDevice *d, float *values, const CudaRows *rows, feed form, int n_rows) {
    const int64_t count = (int64_t)n_rows * rows->width,
                  n_scales = (int64_t)padded_rows(n_rows) * rows->width / BAND;
    float *scales = new_floats(n_scales);
    read_as(d, values, form == FEED_FP8 ? rows->fp8 : rows->row_fp8, DT_FP8, count);
    read_as(d, scales, form == FEED_FP8 ? rows->scales : rows->row_scales, DT_F32, n_scales);
    for (int64_t i = 0; i < count; i++)
        values[i] *= scales[scale_index(rows, n_rows, i)];
    free(scales);
}

void cuda_read_rows(device *base, float *values, activation *from, feed form, int32_t n_rows) {
    CudaDevice *d = as_cuda(base);
    CudaRows *rows = as_cuda(from);
    const int64_t count = (int64_t)n_rows * rows->width;
    if (holds_floats(rows))
        return read_as(d, values, rows->sums, DT_F32, count);
    if (form == FEED_FP8_GROUP)
        return read_as(d, values, rows->grouped ? rows->grouped : rows->plain, DT_BF16, count);
    if (form != FEED_PLAIN)
        return read_fp8(d, values, rows, form, n_rows);
    make_plain(d, rows, n_rows);
    read_as(d, values, rows->plain, DT_BF16, count);
}
