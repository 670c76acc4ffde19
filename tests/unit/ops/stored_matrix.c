#include "stored_matrix.h"

#include "base/memory.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

enum { ODD_START = 1, STOCK_VALUES = 65521 };

bool device_takes(const device *d, const matrix_shape *shape) {
    return d->kind == DEVICE_CPU || shape->cols % 8 == 0;
}

/* Repeats a stock of a prime number of values, which is quick and makes no two rows alike. */
static char *random_storage(dtype type, int64_t count, float limit, bool uneven, uint64_t seed) {
    int64_t size = dtype_bytes(type), n_stock = min_i64(count, STOCK_VALUES);
    char *storage = malloc((size_t)(ODD_START + count * size)), *data = storage + ODD_START;
    float *stock = random_floats(seed, n_stock, 0, limit);
    for (int64_t i = 0; uneven && i < n_stock; i++)
        stock[i] *=
            i / 1024 == 1 ? 0 : ldexpf(1, -(int)(mix64((uint64_t)i / 32) % 6 + mix64(~(uint64_t)i) % 5 * 3));
    dtype_from_float(data, stock, type, n_stock);
    for (int64_t at = n_stock; at < count; at += n_stock)
        memcpy(data + at * size, data, (size_t)(min_i64(n_stock, count - at) * size));
    free(stock);
    return storage;
}

/* The nibbles, and then the scales. */
static char *random_mxfp4(int64_t count, float limit, uint64_t seed) {
    char *storage = malloc((size_t)(ODD_START + count / 2 + count / 32)), *data = storage + ODD_START;
    for (int64_t i = 0; i < count / 2 + count / 32; i++) {
        uint64_t bits = mix64(mix64(seed) + (uint64_t)i);
        data[i] = (char)(i < count / 2 ? (int)(bits % 256) : 127 + ilogbf(limit / 8) + (int)(bits % 3));
    }
    return storage;
}

static void widen_mxfp4(float *out, const uint8_t *nibbles, const uint8_t *scales, int32_t cols) {
    static const float sizes[] = {0, 0.5f, 1, 1.5f, 2, 3, 4, 6};
    for (int32_t i = 0; i < cols; i++) {
        int code = i % 2 ? nibbles[i / 2] >> 4 : nibbles[i / 2] & 15;
        out[i] = ldexpf(code & 8 ? -sizes[code & 7] : sizes[code], scales[i / 32] - 127);
    }
}

stored_tensor as_stored(dtype type, const void *data, int32_t rows, int32_t cols) {
    stored_tensor t = {.name = "test", .type = type, .n_dims = 2, .shape = {rows, cols}, .data = data};
    t.bytes = (int64_t)rows * cols * (type == DT_OTHER ? 1 : dtype_bytes(type));
    t.fd = memfd_create("tensor", MFD_CLOEXEC);
    assert_int_equal(write(t.fd, data, (size_t)t.bytes), t.bytes);
    return t;
}

static int32_t block_side(const matrix_shape *shape) {
    return shape->has_small_blocks ? MX_GROUP : FP8_BLOCK;
}

static void source_row(float *out, const stored_matrix *m, int part, int32_t row) {
    dtype type = m->shape.parts[part].type;
    int32_t cols = m->shape.cols;
    if (type == DT_MXFP4) {
        const uint8_t *data = (const uint8_t *)m->storage[part] + ODD_START;
        int64_t first = (int64_t)row * cols, count = (int64_t)m->shape.parts[part].rows * cols;
        widen_mxfp4(out, data + first / 2, data + count / 2 + first / 32, cols);
        return;
    }
    dtype_to_float(out, m->storage[part] + ODD_START + (int64_t)row * cols * dtype_bytes(type), type, cols);
    for (int32_t i = 0, side = block_side(&m->shape); type == DT_FP8 && i < cols; i++)
        out[i] *= m->scales[part][row / side * ceil_div(cols, side) + i / side];
}

/* Rounds, in place, a patch that shares a scale. */
static void round_patch(float *values, float *scales, int32_t rows, int32_t cols, int64_t stride) {
    float scale = 0;
    for (int32_t row = 0; row < rows; row++)
        scale = fmaxf(scale, fp8_scale_of(values + row * stride, cols));
    uint8_t *codes = malloc((size_t)cols);
    for (int32_t row = 0; row < rows; row++, values += stride, scales += stride) {
        fp8_quantise(codes, values, scale, cols);
        dtype_to_float(values, codes, DT_FP8, cols);
        for (int32_t i = 0; i < cols; i++)
            scales[i] = scale;
    }
    free(codes);
}

void round_part(float *values, float *scales, scaled_format format, int32_t rows, int64_t cols) {
    for (int64_t i = 0; format == SCALED_MXFP4 && i < rows * cols; i += MX_GROUP) {
        uint8_t nibbles[MX_GROUP / 2], scale;
        mxfp4_quantise(nibbles, &scale, values + i, MX_GROUP);
        widen_mxfp4(values + i, nibbles, &scale, MX_GROUP);
        for (int j = 0; j < MX_GROUP; j++)
            scales[i + j] = 1;
    }
    int32_t height = format == SCALED_FP8_ROWS ? 1 : FP8_BLOCK,
            width = height == 1 ? (int32_t)cols : FP8_BLOCK;
    for (int32_t row = 0; format != SCALED_MXFP4 && row < rows; row += height)
        for (int32_t column = 0; column < cols; column += width)
            round_patch(values + row * cols + column, scales + row * cols + column,
                        min_int(height, rows - row), min_int(width, (int32_t)cols - column), cols);
}

static void quantise_online(stored_matrix *m, int n_parts, int32_t rows) {
    int64_t cols = m->shape.cols, at = 0;
    m->rounded = xcalloc((size_t)(rows * cols), sizeof(float));
    m->rounded_scales = xcalloc((size_t)(rows * cols), sizeof(float));
    for (int part = 0; part < n_parts; at += m->shape.parts[part++].rows * cols) {
        for (int32_t row = 0; row < m->shape.parts[part].rows; row++)
            source_row(m->rounded + at + row * cols, m, part, row);
        round_part(m->rounded + at, m->rounded_scales + at, m->shape.online, m->shape.parts[part].rows, cols);
    }
}

/* Takes each scale down to a power of two. */
static void make_exponents(uint8_t *bytes, float *scales, int64_t count) {
    for (int64_t i = 0; i < count; i++) {
        bytes[i] = (uint8_t)(127 + ilogbf(scales[i]));
        scales[i] = ldexpf(1, bytes[i] - 127);
    }
}

stored_matrix stored_matrix_load(device *d, const matrix_shape *shape, uint64_t seed) {
    stored_matrix m = {.shape = *shape};
    stored_tensor weights[MAX_TEST_PARTS], scales[MAX_TEST_PARTS];
    matrix_part parts[MAX_TEST_PARTS];
    void *stored_scales[MAX_TEST_PARTS] = {0};
    dtype scale_type = shape->bf16_scales ? DT_BF16 : DT_F32;
    float limit = sqrtf(3.0f / (float)shape->cols);
    int n = 0;
    for (; n < MAX_TEST_PARTS && shape->parts[n].rows; n++) {
        dtype type = shape->parts[n].type;
        int32_t rows = shape->parts[n].rows;
        if (type == DT_MXFP4) {
            int64_t count = (int64_t)rows * shape->cols;
            m.storage[n] = random_mxfp4(count, limit, seed * 8 + (uint64_t)n);
            weights[n] = as_stored(DT_OTHER, m.storage[n] + ODD_START, rows, shape->cols / 2);
            scales[n] = as_stored(DT_OTHER, m.storage[n] + ODD_START + count / 2, rows, shape->cols / 32);
            parts[n] = (matrix_part){.type = type, .rows = rows, .weight = &weights[n], .scale = &scales[n]};
            continue;
        }
        m.storage[n] = random_storage(type, (int64_t)rows * shape->cols, type == DT_FP8 ? 448 : limit,
                                      shape->uneven, seed * 8 + (uint64_t)n);
        weights[n] = as_stored(type, m.storage[n] + ODD_START, rows, shape->cols);

        int32_t scale_rows = ceil_div(rows, block_side(shape)),
                scale_cols = ceil_div(shape->cols, block_side(shape));
        int64_t n_scales = (int64_t)scale_rows * scale_cols;
        m.scales[n] = random_floats(~seed + (uint64_t)n, n_scales, limit / 448, limit / 896);
        round_through(m.scales[n], scale_type, n_scales);
        stored_scales[n] = malloc((size_t)n_scales * sizeof(float));
        dtype_from_float(stored_scales[n], m.scales[n], scale_type, n_scales);
        if (shape->has_small_blocks)
            make_exponents(stored_scales[n], m.scales[n], n_scales);
        scales[n] = as_stored(shape->has_small_blocks ? DT_OTHER : scale_type, stored_scales[n], scale_rows,
                              scale_cols);
        parts[n] = (matrix_part){.type = type,
                                 .rows = rows,
                                 .weight = &weights[n],
                                 .scale = type == DT_FP8 ? &scales[n] : NULL,
                                 .has_small_blocks = shape->has_small_blocks};
    }
    int32_t all_rows = 0;
    for (int i = 0; i < n; all_rows += parts[i++].rows)
        parts[i].online = shape->online, parts[i].reads_plain = shape->reads_plain;
    if (shape->online)
        quantise_online(&m, n, all_rows);
    kaon_error err;
    m.loaded = d->ops->load_matrix(d, parts, n, shape->cols, &err);
    if (!m.loaded || !d->ops->finish_loading(d, &err))
        fail_msg("%s", err.message);
    m.rounds_to_bf16 = d->kind == DEVICE_CUDA && m.loaded && m.loaded->input == FEED_PLAIN;
    for (int i = 0; i < n; i++) {
        close(weights[i].fd);
        close(scales[i].fd);
        free(stored_scales[i]);
    }
    return m;
}

void stored_matrix_row(float *out, const stored_matrix *m, int32_t row) {
    int64_t cols = m->shape.cols;
    if (m->rounded) {
        for (int64_t i = 0; i < cols; i++)
            out[i] = m->rounded[row * cols + i] * m->rounded_scales[row * cols + i];
    } else {
        int part = 0;
        for (; row >= m->shape.parts[part].rows; part++)
            row -= m->shape.parts[part].rows;
        source_row(out, m, part, row);
    }
    if (m->rounds_to_bf16)
        round_through(out, DT_BF16, cols);
}

void stored_matrix_free(stored_matrix *m) {
    free(m->rounded);
    free(m->rounded_scales);
    for (int i = 0; i < MAX_TEST_PARTS; i++) {
        free(m->storage[i]);
        free(m->scales[i]);
    }
}

/* FP32 sums of thousands of terms drift by a few 2^-24 each way, tensor cores truncate as they add, and those
 * for FP8 keep some 14 bits. */
double sum_limit(const device *d, const matrix *w) {
    return d->kind == DEVICE_CPU ? 4e-6 : w->input & (FEED_FP8 | FEED_FP8_ROW) ? 4e-3 : 2e-4;
}

/* Half a unit in the last place: BF16 has 8 bits and FP8 has 4, with steps of 2^-9 where 448 is the largest.
 */
double rounding_limit(const device *d, feed form, double value, double block_largest) {
    if (d->kind == DEVICE_CPU)
        return fabs(value) * 0x1p-24;
    if (form == FEED_PLAIN)
        return fabs(value) * 0x1p-8;
    /* A value may pass through BF16 on its way. */
    return fmax(fabs(value) * 0x1p-4, block_largest / 448 * 0x1p-10) + fabs(value) * 0x1p-8;
}

void assert_row_near(const device *d, feed form, const float *got, const float *want, int32_t width,
                     double slack) {
    double squares = 0;
    for (int32_t i = 0; i < width; i++)
        squares += (double)want[i] * want[i];
    for (int32_t start = 0; start < width; start += FP8_BLOCK) {
        int32_t end = min_int(start + FP8_BLOCK, width);
        float largest = 0;
        for (int32_t i = start; i < end; i++)
            largest = fmaxf(largest, fabsf(want[i]));
        for (int32_t i = start; i < end; i++) {
            double limit = rounding_limit(d, form, want[i], largest) + slack * sqrt(squares / width);
            if (!(fabs((double)got[i] - want[i]) <= limit))
                fail_msg("column %d of %d in form %d is %g, not within %g of %g", i, width, form, got[i],
                         limit, want[i]);
        }
    }
}
