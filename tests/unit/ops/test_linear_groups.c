/* linear_groups against sums in FP64. */
#include "stored_matrix.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

enum { MAX_ROWS = 300, MOST_CHECKED_WEIGHTS = 1 << 18 };

typedef struct {
    int32_t n_groups;
    matrix_shape shape;
} groups_case;

/* Groups end within bands, panels, parts and scales. */
static const groups_case cases[] = {
    {1, {.cols = 32, .parts = {{DT_BF16, 5}}}},
    {7, {.cols = 96, .parts = {{DT_BF16, 10}, {DT_F32, 11}}}},
    {3, {.cols = 1120, .parts = {{DT_FP8, 3 * 75}}, .has_small_blocks = true}},
    {2, {.cols = 64, .parts = {{DT_MXFP4, 2 * 150}}}},
};

/* A GPU has other kernels for groups of whole bands. */
static const groups_case for_gpus[] = {
    {2, {.cols = 1024, .parts = {{DT_FP8, 2 * 128}}, .has_small_blocks = true}},
    {8, {.cols = 4096, .parts = {{DT_FP8, 8 * 1024}}, .has_small_blocks = true}},
    {3, {.cols = 160, .parts = {{DT_FP8, 3 * 384}}, .has_small_blocks = true}},
    {3, {.cols = 96, .parts = {{DT_FP8, 3 * 200}}, .has_small_blocks = true}},
    {3, {.cols = 416, .parts = {{DT_MXFP4, 3 * 128}}}},
    {2, {.cols = 1024, .parts = {{DT_BF16, 2 * 128}}}},
};

static void check_rows(device *d, const stored_matrix *m, activation *in, rows_kind kind, int32_t n_rows) {
    const matrix *w = m->loaded;
    int64_t cols = w->cols, group_rows = w->rows / (in->width / cols);
    /* A GPU may write the rows that pad a product. */
    int32_t n_guards = d->kind == DEVICE_CPU;
    activation *out = new_rows(d, kind, n_rows + n_guards, w->rows, NULL);
    d->ops->linear_groups(d, out, in, w, n_rows);
    float *got = read_back(d, out, FEED_PLAIN, n_rows + n_guards),
          *input = read_back(d, in, w->input, n_rows);
    float *weights = malloc(sizeof(float) * (size_t)cols);
    for (int32_t column = 0; column < w->rows;
         column += ceil_div(w->rows * w->cols, MOST_CHECKED_WEIGHTS) | 1) {
        stored_matrix_row(weights, m, column);
        for (int64_t row = 0; row < n_rows; row++) {
            const float *run = input + row * in->width + column / group_rows * cols;
            double sum = 0, squares = 0;
            for (int64_t i = 0; i < cols; i++) {
                double term = (double)run[i] * weights[i];
                sum += term;
                squares += term * term;
            }
            double limit = sum_limit(d, w) * sqrt(squares);
            if (kind == ROWS_PRODUCT)
                limit += rounding_limit(d, FEED_PLAIN, fabs(sum) + limit, 0);
            if (!(fabs(got[row * w->rows + column] - sum) <= limit))
                fail_msg("%d x %d, %d rows: [%d][%d] is %g, not within %g of %g", w->rows, w->cols, n_rows,
                         (int)row, column, got[row * w->rows + column], limit, sum);
        }
    }
    assert_poisoned(got + (int64_t)n_rows * w->rows, n_guards * w->rows);
    free(got);
    free(input);
    free(weights);
}

static void check_case(const groups_case *c, bool rounds) {
    static const int32_t row_counts[] = {1, 2, 7, 70, 16, 24, 64, 128, 192, MAX_ROWS};
    device *d = harness_open_with((device_options){.threads = 1 + 2 * rounds, .rounds_as_trained = rounds});
    stored_matrix m = stored_matrix_load(d, &c->shape, 1);
    int32_t width = c->n_groups * c->shape.cols;
    float *input = random_floats(2, (int64_t)MAX_ROWS * width, 0, 2);
    activation *in = new_rows(d, ROWS_INPUT, MAX_ROWS, width, input);
    /* The later counts and the kind of result matter only to a GPU. */
    for (int i = 0; i < (d->kind == DEVICE_CPU ? 4 : COUNT_OF(row_counts)); i++) {
        check_rows(d, &m, in, ROWS_SCORES, row_counts[i]);
        if (d->kind != DEVICE_CPU)
            check_rows(d, &m, in, ROWS_PRODUCT, row_counts[i]);
    }
    free(input);
    stored_matrix_free(&m);
    d->ops->close(d);
}

static void each_group_reads_its_own_columns(void **state) {
    (void)state;
    for (const groups_case *c = cases; c < cases + COUNT_OF(cases); c++) {
        check_case(c, false);
        check_case(c, true);
    }
}

static void cuda_groups_of_many_tiles_read_their_own_columns(void **state) {
    (void)state;
    for (const groups_case *c = for_gpus; c < for_gpus + COUNT_OF(for_gpus); c++)
        check_case(c, true);
}

static void cuda_refuses_groups_in_large_blocks(void **state) {
    (void)state;
    device *d = harness_open(1, 1);
    stored_matrix m = stored_matrix_load(d, &(matrix_shape){.cols = 128, .parts = {{DT_FP8, 256}}}, 1);
    d->ops->linear_groups(d, new_rows(d, ROWS_PRODUCT, 1, 256, NULL), new_rows(d, ROWS_INPUT, 1, 256, NULL),
                          m.loaded, 1);
    kaon_error err;
    d->ops->set_fence(d, 0);
    assert_false(d->ops->wait_fence(d, 0, &err));
    assert_non_null(strstr(err.message, "a product in groups"));
    stored_matrix_free(&m);
    d->ops->close(d);
}

int main(int argc, char **argv) {
    harness_init(argc, argv);
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(each_group_reads_its_own_columns),
        cmocka_unit_test(cuda_groups_of_many_tiles_read_their_own_columns),
        cmocka_unit_test(cuda_refuses_groups_in_large_blocks),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
