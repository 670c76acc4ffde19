/* A rank's piece of a stored matrix gives the bits of a matrix that was stored at that size. */
#include "ops/cuda/read_expert.h"
#include "ops/gpu_weights.h"
#include "stored_matrix.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

/* A build without CUDA lacks it, and runs no case that calls it. */
#pragma weak cuda_read_expert

enum { STORED_ROWS = 400, STORED_COLS = 1568, MAX_ROWS = 20 };

typedef struct {
    dtype type;
    bool has_small_blocks;
    int32_t first_row, rows, first_col, cols;
} piece;

static const piece pieces[] = {
    {DT_BF16, false, 7, 133, 0, STORED_COLS},  {DT_BF16, false, 0, STORED_ROWS, 13, 1061},
    {DT_F16, false, 390, 10, 1565, 3},         {DT_F32, false, 1, 9, 5, 96},
    {DT_FP8, false, 256, 144, 0, STORED_COLS}, {DT_FP8, false, 128, 130, 256, 1100},
    {DT_FP8, false, 0, 5, 1408, 160},          {DT_FP8, true, 96, 70, 0, STORED_COLS},
    {DT_FP8, true, 352, 48, 160, 1120},        {DT_FP8, true, 32, 33, 32, 45},
    {DT_MXFP4, false, 3, 131, 0, STORED_COLS}, {DT_MXFP4, false, 201, 21, 96, 1184},
    {DT_BF16, false, 5, 200, 24, 136},         {DT_FP8, false, 128, 200, 384, 256},
};

typedef struct {
    char *mapping;
    size_t mapped_bytes;
    stored_tensor tensor;
} placed_tensor;

/* Puts dense rows inside a larger tensor. The rest is NaN, and pages without any of the rows cannot be read.
 */
static placed_tensor place(const stored_tensor *dense, int64_t n_rows, int64_t first_row, int64_t all_rows,
                           int64_t first_byte, int64_t stride) {
    int64_t page = sysconf(_SC_PAGESIZE), row_bytes = dense->bytes / n_rows;
    placed_tensor p = {.mapped_bytes = (size_t)(all_rows * stride + page), .tensor = *dense};
    p.mapping = mmap(NULL, p.mapped_bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    assert_ptr_not_equal(p.mapping, MAP_FAILED);
    for (int64_t row = 0, open = 0; row < n_rows; row++) {
        int64_t at = (first_row + row) * stride + first_byte;
        for (open = max_i64(open, at / page * page); open < at + row_bytes; open += page) {
            assert_int_equal(mprotect(p.mapping + open, (size_t)page, PROT_READ | PROT_WRITE), 0);
            memset(p.mapping + open, 0xff, (size_t)page);
        }
        memcpy(p.mapping + at, (const char *)dense->data + row * row_bytes, (size_t)row_bytes);
    }
    p.tensor.data = p.mapping;
    p.tensor.bytes = all_rows * stride;
    return p;
}

static stored_tensor random_tensor(dtype type, int64_t count, float mean, float spread) {
    stored_tensor t = {.type = type, .bytes = type == DT_OTHER ? count : count * dtype_bytes(type)};
    uint8_t *data = malloc((size_t)t.bytes);
    float *values = random_floats((uint64_t)count, count, mean, spread);
    if (type == DT_OTHER)
        for (int64_t i = 0; i < count; i++)
            data[i] = (uint8_t)values[i];
    else
        dtype_from_float(data, values, type, count);
    free(values);
    t.data = data;
    return t;
}

static placed_tensor place_weights(stored_tensor *dense, const piece *p) {
    int64_t bits = p->type == DT_MXFP4 ? 4 : 8 * dtype_bytes(p->type), count = (int64_t)p->rows * p->cols;
    *dense = p->type == DT_MXFP4 ? random_tensor(DT_OTHER, count / 2, 128, 127)
                                 : random_tensor(p->type, count, 0, 2);
    return place(dense, p->rows, p->first_row, STORED_ROWS, p->first_col * bits / 8, STORED_COLS * bits / 8);
}

static placed_tensor place_scales(stored_tensor *dense, const piece *p) {
    bool are_bytes = p->type == DT_MXFP4 || p->has_small_blocks;
    int32_t width = are_bytes ? MX_GROUP : FP8_BLOCK, height = p->type == DT_MXFP4 ? 1 : width;
    int64_t n_rows = ceil_div(p->rows, height), count = n_rows * ceil_div(p->cols, width);
    int64_t size = are_bytes ? 1 : dtype_bytes(DT_BF16);
    *dense = are_bytes ? random_tensor(DT_OTHER, count, 125, 4) : random_tensor(DT_BF16, count, 1, 0.5f);
    return place(dense, n_rows, p->first_row / height, ceil_div(STORED_ROWS, height),
                 p->first_col / width * size, ceil_div(STORED_COLS, width) * size);
}

static const matrix *load(device *d, const matrix_part *part, int32_t cols) {
    kaon_error err;
    const matrix *w = d->ops->load_matrix(d, part, 1, cols, &err);
    if (!w)
        fail_msg("%s", err.message);
    return w;
}

static void assert_same_rows(device *d, activation *got, activation *want, int32_t n_rows) {
    float *left = read_back(d, got, FEED_PLAIN, n_rows), *right = read_back(d, want, FEED_PLAIN, n_rows);
    assert_true(relative_error(left, right, (int64_t)n_rows * got->width) == 0);
    free(left);
    free(right);
}

static void compare_products(device *d, const matrix *held, const matrix *dense) {
    static const int32_t row_counts[] = {1, 2, 5, MAX_ROWS};
    float *input = random_floats(1, (int64_t)MAX_ROWS * dense->cols, 0, 1);
    activation *in = new_rows(d, ROWS_INPUT, MAX_ROWS, dense->cols, input);
    for (const int32_t *n = row_counts; n < row_counts + COUNT_OF(row_counts); n++) {
        activation *got = new_rows(d, ROWS_PRODUCT, *n, dense->rows, NULL);
        activation *want = new_rows(d, ROWS_PRODUCT, *n, dense->rows, NULL);
        d->ops->linear(d, got, in, held, *n);
        d->ops->linear(d, want, in, dense, *n);
        assert_same_rows(d, got, want, *n);
    }
    free(input);
}

static void compare_embeddings(device *d, const matrix *held, const matrix *dense, int32_t first) {
    enum { N_HELD = 3, N_TOKENS = 5 };
    const int32_t own[N_HELD] = {0, dense->rows - 1, 3};
    const int32_t tokens[N_TOKENS] = {first, first + own[1], first + 3, first - 1, first + dense->rows};
    float *zeros = calloc((size_t)N_TOKENS * (size_t)dense->cols, sizeof *zeros);
    activation *got = new_rows(d, ROWS_PLAIN, N_TOKENS, dense->cols, NULL);
    activation *want = new_rows(d, ROWS_PLAIN, N_TOKENS, dense->cols, zeros);
    d->ops->embed_held(d, got, held, first, to_device(d, tokens, sizeof tokens), N_TOKENS);
    d->ops->embed(d, want, dense, to_device(d, own, sizeof own), N_HELD);
    assert_same_rows(d, got, want, N_TOKENS);
    free(zeros);
}

/* Two experts, of which each is the same part. */
static void compare_experts(device *d, const matrix_part *held, const matrix_part *dense, int32_t cols) {
    const matrix_part parts[] = {*dense, *held};
    kaon_error err;
    const expert_matrices *w = d->ops->load_experts(d, parts, 2, 1, cols, &err);
    assert_non_null(w);
    size_t bytes = sizeof(float) * (size_t)w->rows * (size_t)cols;
    float *want = malloc(bytes), *got = malloc(bytes);
    cuda_read_expert(d, want, w, 0);
    cuda_read_expert(d, got, w, 1);
    assert_memory_equal(got, want, bytes);
    free(want);
    free(got);
}

static void check_piece(device *d, const piece *p, scaled_format online) {
    if (!device_takes(d, &(matrix_shape){.cols = p->cols}))
        return;
    stored_tensor weight, scale;
    placed_tensor weights = place_weights(&weight, p), scales = place_scales(&scale, p);
    const matrix_part whole = {.type = p->type,
                               .rows = p->rows,
                               .weight = &weight,
                               .scale = &scale,
                               .has_small_blocks = p->has_small_blocks,
                               .online = online};
    matrix_part part = whole;
    part.weight = &weights.tensor;
    part.scale = &scales.tensor;
    part.first_stored_row = p->first_row;
    part.first_stored_col = p->first_col;
    part.stored_cols = p->cols == STORED_COLS ? 0 : STORED_COLS;
    const matrix *dense = load(d, &whole, p->cols), *held = load(d, &part, p->cols);
    assert_int_equal(held->bytes, dense->bytes);
    compare_products(d, held, dense);
    /* On a GPU, the binder has tables held as BF16 if their rows would be scattered. */
    if (d->ops->embed_held && (d->kind == DEVICE_CPU || loaded_format(&part) == UNSCALED))
        compare_embeddings(d, held, dense, p->first_row + 1);
    if (d->kind == DEVICE_CUDA && gpu_weights_of(&part, 1, 1, p->cols, true).format != UNSCALED)
        compare_experts(d, &part, &whole, p->cols);
    munmap(weights.mapping, weights.mapped_bytes);
    munmap(scales.mapping, scales.mapped_bytes);
    free((void *)weight.data);
    free((void *)scale.data);
}

static device *open_device(void) {
    return harness_open_with((device_options){.threads = 2, .quantises_inputs = true});
}

static void a_piece_is_read_in_place(void **state) {
    (void)state;
    device *d = open_device();
    for (const piece *p = pieces; p < pieces + COUNT_OF(pieces); p++)
        check_piece(d, p, UNSCALED);
    d->ops->close(d);
}

static void a_piece_is_quantised_on_its_own(void **state) {
    (void)state;
    device *d = open_device();
    for (const piece *p = pieces; p < pieces + COUNT_OF(pieces); p++)
        for (scaled_format online = SCALED_FP8_ROWS; online < N_ONLINE_FORMATS; online++)
            if (online != SCALED_MXFP4 || p->cols % MX_GROUP == 0)
                check_piece(d, p, online);
    d->ops->close(d);
}

/* A GPU sends it in several chunks, whose edges lie within rows. */
static void cuda_a_large_piece_is_read_in_place(void **state) {
    (void)state;
    device *d = open_device();
    check_piece(d, &(piece){DT_F32, false, 2, STORED_ROWS - 3, 8, STORED_COLS - 16}, UNSCALED);
    d->ops->close(d);
}

int main(int argc, char **argv) {
    harness_init(argc, argv);
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_piece_is_read_in_place),
        cmocka_unit_test(a_piece_is_quantised_on_its_own),
        cmocka_unit_test(cuda_a_large_piece_is_read_in_place),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
