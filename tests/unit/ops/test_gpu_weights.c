/* The formats in which a GPU holds weights, their size, and the bits of its online quantisation. */
#include "ops/cuda/read_expert.h"
#include "ops/gpu_weights.h"
#include "stored_experts.h"
#include "stored_matrix.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

/* A build without CUDA lacks it, and runs no case that calls it. */
#pragma weak cuda_read_expert

static gpu_weights dense(dtype type, scaled_format online, int32_t first_rows, int32_t second_rows,
                         int32_t cols) {
    const matrix_part parts[] = {{.type = type, .rows = first_rows, .online = online},
                                 {.type = type, .rows = second_rows, .online = online}};
    return gpu_weights_of(parts, 0, 2, cols, true);
}

static void assert_held(gpu_weights w, scaled_format format, int value_bytes, int scale_bytes) {
    assert_int_equal(w.format, format);
    assert_int_equal(w.value_bytes, value_bytes);
    assert_int_equal(w.scale_bytes, scale_bytes);
}

static void dense_matrices_stay_narrow_where_products_can_read_them(void **state) {
    (void)state;
    assert_held(dense(DT_F32, UNSCALED, 6, 1, 40), UNSCALED, 8 * 40 * 2, 0);
    assert_held(dense(DT_FP8, UNSCALED, 128, 96, 256), SCALED_FP8_BLOCKS, 256 * 256, 4 * 4);
    assert_held(dense(DT_FP8, UNSCALED, 96, 128, 256), SCALED_FP8_BLOCKS, 256 * 256, 16 * 4);
    assert_held(dense(DT_FP8, UNSCALED, 6, 128, 256), UNSCALED, 136 * 256 * 2, 0);
    assert_held(dense(DT_FP8, UNSCALED, 128, 128, 192), UNSCALED, 256 * 192 * 2, 0);
    assert_held(dense(DT_BF16, SCALED_FP8_ROWS, 6, 128, 256), SCALED_FP8_ROWS, 256 * 256, 256 * 4);
    assert_held(dense(DT_BF16, SCALED_MXFP4, 6, 1, 96), SCALED_MXFP4, 128 * 128 / 32 * 17, 0);
    const matrix_part absorbed = {.type = DT_MXFP4, .rows = 128, .reads_plain = true};
    assert_held(gpu_weights_of(&absorbed, 0, 1, 128, true), UNSCALED, 128 * 128 * 2, 0);
}

static void each_half_of_an_expert_is_padded(void **state) {
    (void)state;
    const matrix_part half = {.type = DT_FP8, .rows = 160}, halves[] = {half, half, half, half};
    assert_held(gpu_weights_of(halves, 2, 2, 128, false), SCALED_FP8_BLOCKS, 2 * 512 * 128, 2 * 8 * 2 * 4);
    matrix_part pair = {.type = DT_FP8, .rows = 320, .is_pair = true};
    assert_held(gpu_weights_of(&pair, 1, 1, 128, false), SCALED_FP8_BLOCKS, 512 * 128, 8 * 2 * 4);
    pair.rows = 2 * 136;
    assert_held(gpu_weights_of(&pair, 1, 1, 128, false), UNSCALED, 512 * 128 * 2, 0);
}

static void small_blocks_stay_narrow_in_dense_matrices(void **state) {
    (void)state;
    const matrix_part part = {.type = DT_FP8, .rows = 40, .has_small_blocks = true};
    matrix_part parts[] = {part, part};
    assert_held(gpu_weights_of(parts, 0, 1, 136, false), SCALED_FP8_SMALL_BLOCKS, 128 * 256, 4 * 8 * 4);
    assert_held(gpu_weights_of(parts, 0, 2, 96, false), UNSCALED, 80 * 96 * 2, 0);
    assert_held(gpu_weights_of(parts, 2, 1, 96, false), UNSCALED, 2 * 128 * 128 * 2, 0);
    parts[0].rows = 96;
    assert_held(gpu_weights_of(parts, 0, 2, 96, false), SCALED_FP8_SMALL_BLOCKS, 256 * 128, 8 * 4 * 4);
    parts[0].reads_plain = true;
    assert_held(gpu_weights_of(parts, 0, 1, 96, false), UNSCALED, 96 * 96 * 2, 0);
}

enum { SMALL_ROWS = 5 * MX_GROUP, SMALL_COLS = 2 * MX_GROUP };

typedef struct {
    uint8_t codes[SMALL_ROWS][SMALL_COLS], scales[SMALL_ROWS / MX_GROUP][SMALL_COLS / MX_GROUP];
} small_blocks;

/* Every code but NaN, under scales up to the largest that the GPU takes. */
static small_blocks every_code(void) {
    small_blocks m = {.scales = {{134, 127}, {20, 133}, {100, 115}, {128, 126}, {119, 121}}};
    for (int i = 0; i < SMALL_ROWS * SMALL_COLS; i++)
        m.codes[i / SMALL_COLS][i % SMALL_COLS] = (uint8_t)(i % 127 + i / 127 % 2 * 128);
    return m;
}

static const matrix *load_small_blocks(device *d, const small_blocks *m, kaon_error *err) {
    const stored_tensor weight = {.data = m->codes}, scale = {.name = "a.scale", .data = m->scales};
    const matrix_part part = {
        .type = DT_FP8, .rows = SMALL_ROWS, .weight = &weight, .scale = &scale, .has_small_blocks = true};
    return d->ops->load_matrix(d, &part, 1, SMALL_COLS, err);
}

static void cuda_widens_small_blocks_exactly(void **state) {
    (void)state;
    enum { MOST_ROWS = 2 * SMALL_COLS, FIRST_NAN_ROW = 3 * MX_GROUP };
    static float input[MOST_ROWS][SMALL_COLS];
    for (int row = 0; row < MOST_ROWS; row++)
        input[row][row % SMALL_COLS] = 1;
    small_blocks m = every_code();
    m.codes[FIRST_NAN_ROW + 9][5] = 0xff;
    m.scales[FIRST_NAN_ROW / MX_GROUP + 1][1] = MX_NAN;
    device *d = harness_open(MOST_ROWS, 1);
    kaon_error err;
    const matrix *w = load_small_blocks(d, &m, &err);
    for (int n_rows = SMALL_COLS; n_rows <= MOST_ROWS; n_rows += SMALL_COLS) {
        activation *out = new_rows(d, ROWS_LOGITS, n_rows, SMALL_ROWS, NULL);
        d->ops->linear(d, out, new_rows(d, ROWS_INPUT, n_rows, SMALL_COLS, input[0]), w, n_rows);
        float *got = read_back(d, out, FEED_PLAIN, n_rows);
        for (int i = 0; i < n_rows * SMALL_ROWS; i++) {
            int row = i % SMALL_ROWS, column = i / SMALL_ROWS % SMALL_COLS;
            float want;
            dtype_to_float(&want, &m.codes[row][column], DT_FP8, 1);
            want *= mx_scale(m.scales[row / MX_GROUP][column / MX_GROUP]);
            if (row < FIRST_NAN_ROW ? got[i] != want : !isnan(got[i]))
                fail_msg("%d rows: weight [%d][%d] gives %a, and is %a", n_rows, row, column, got[i], want);
        }
        free(got);
    }
    d->ops->close(d);
}

static void cuda_refuses_a_huge_scale_of_a_small_block(void **state) {
    (void)state;
    small_blocks m = every_code();
    m.scales[4][1] = 135;
    device *d = harness_open(1, 1);
    kaon_error err;
    assert_null(load_small_blocks(d, &m, &err));
    assert_non_null(strstr(err.message, "a.scale has a scale of 2^8"));
    d->ops->close(d);
}

static void cuda_refuses_other_fp8_where_it_rounds_as_trained(void **state) {
    (void)state;
    device *d = harness_open_with((device_options){.max_rows = 1, .max_seqs = 1, .rounds_as_trained = true});
    const matrix_part part = {.type = DT_FP8, .rows = 128};
    kaon_error err;
    assert_null(d->ops->load_matrix(d, &part, 1, 128, &err));
    assert_non_null(strstr(err.message, "block of 128 x 128"));
    d->ops->close(d);
}

/* An input of FP8_LIMIT in one column has a scale of 1, so its product shows a weight's two factors exactly.
 */
static void check_weights(device *d, const stored_matrix *m, int32_t at_once) {
    int64_t rows = m->loaded->rows, cols = m->loaded->cols;
    float *input = malloc(sizeof(float) * (size_t)(at_once * cols));
    activation *in = new_rows(d, ROWS_INPUT, at_once, (int32_t)cols, NULL);
    activation *out = new_rows(d, ROWS_LOGITS, at_once, (int32_t)rows, NULL);
    for (int64_t first = 0; first < cols; first += at_once) {
        for (int64_t i = 0; i < at_once * cols; i++)
            input[i] = i % cols == first + i / cols ? FP8_LIMIT : 0;
        d->ops->write_rows(d, in, input, at_once);
        d->ops->linear(d, out, in, m->loaded, at_once);
        float *got = read_back(d, out, FEED_PLAIN, at_once);
        for (int64_t i = 0; i < at_once * rows; i++) {
            int64_t at = i % rows * cols + first + i / rows;
            float want = FP8_LIMIT * m->rounded[at] * m->rounded_scales[at];
            if (got[i] != want)
                fail_msg("%s, %d rows: weight [%d][%d] gives %a, not %a", scaled_name(m->shape.online),
                         at_once, (int)(at / cols), (int)(at % cols), got[i], want);
        }
        free(got);
    }
    free(input);
}

static void cuda_quantises_to_the_bits_of_the_cpu(void **state) {
    (void)state;
    enum { COLS = 384 };
    device *d =
        harness_open_with((device_options){.max_rows = COLS, .max_seqs = 1, .quantises_inputs = true});
    for (scaled_format online = SCALED_FP8_ROWS; online < N_ONLINE_FORMATS; online++) {
        for (dtype type = DT_F32; type <= DT_MXFP4; type++) {
            if (stored_format(&(matrix_part){.type = type}) == online)
                continue;
            const matrix_shape shape = {
                .cols = COLS, .parts = {{type, 160}, {type, 141}}, .online = online, .uneven = true};
            stored_matrix m = stored_matrix_load(d, &shape, type);
            assert_int_equal(m.loaded->bytes, dense(type, online, 160, 141, COLS).value_bytes);
            check_weights(d, &m, 64);
            check_weights(d, &m, COLS);
            stored_matrix_free(&m);
        }
    }
    d->ops->close(d);
}

static void check_experts(device *d, const experts_shape *shape) {
    stored_experts s = stored_experts_make(shape, shape->type);
    stored_experts_load(d, &s);
    int64_t per_part = (int64_t)shape->part_rows * shape->cols, per_expert = shape->n_parts * per_part;
    float *got = malloc(sizeof(float) * (size_t)per_expert),
          *scales = malloc(sizeof(float) * (size_t)per_expert);
    for (int32_t expert = 0; expert < shape->count; expert++) {
        float *want = s.values + expert * per_expert;
        for (int64_t at = 0; at < per_expert; at += per_part)
            round_part(want + at, scales + at, shape->online, shape->part_rows, shape->cols);
        for (int64_t i = 0; i < per_expert; i++)
            want[i] *= scales[i];
        cuda_read_expert(d, got, s.loaded, expert);
        assert_memory_equal(got, want, sizeof(float) * (size_t)per_expert);
    }
    free(got);
    free(scales);
    stored_experts_free(&s);
}

static void cuda_quantises_experts_to_the_bits_of_the_cpu(void **state) {
    (void)state;
    device *d = harness_open_with((device_options){.max_rows = 1, .max_seqs = 1, .quantises_inputs = true});
    for (scaled_format online = SCALED_FP8_ROWS; online < N_ONLINE_FORMATS; online++)
        for (dtype type = DT_F32; type <= DT_FP8; type++)
            for (int32_t n_parts = 1; n_parts <= 2; n_parts++)
                if (stored_format(&(matrix_part){.type = type}) != online)
                    check_experts(d, &(experts_shape){type, online, 3, n_parts, 168, 384});
    d->ops->close(d);
}

int main(int argc, char **argv) {
    harness_init(argc, argv);
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(dense_matrices_stay_narrow_where_products_can_read_them),
        cmocka_unit_test(each_half_of_an_expert_is_padded),
        cmocka_unit_test(small_blocks_stay_narrow_in_dense_matrices),
        cmocka_unit_test(cuda_widens_small_blocks_exactly),
        cmocka_unit_test(cuda_refuses_a_huge_scale_of_a_small_block),
        cmocka_unit_test(cuda_refuses_other_fp8_where_it_rounds_as_trained),
        cmocka_unit_test(cuda_quantises_to_the_bits_of_the_cpu),
        cmocka_unit_test(cuda_quantises_experts_to_the_bits_of_the_cpu),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
