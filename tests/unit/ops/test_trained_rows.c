/* The row ops of a device that rounds as trained, against FP64, at widths that every back end takes. */
#include "harness.h"
#include "stored_matrix.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

enum { FIRST = 64, BOTH_FORMS = FEED_PLAIN | FEED_FP8_GROUP };

static const int32_t widths[] = {32, 1280, 5120}, row_counts[] = {3, 70};

static device *open_device(void) {
    return harness_open_with((device_options){.max_rows = 70, .rounds_as_trained = true});
}

/* FP32 and FP64 round to different BF16 only next to a tie. A rounding that is left out costs 1.5e-3.
 * Frees `want`. */
static void assert_both_forms(device *d, activation *out, float *want, int32_t n_rows) {
    int64_t count = (int64_t)n_rows * out->width;
    float *plain = read_back(d, out, FEED_PLAIN, n_rows),
          *grouped = read_back(d, out, FEED_FP8_GROUP, n_rows);
    round_through(want, DT_BF16, count);
    assert_true(relative_error(plain, want, count) < 5e-4);
    round_through_packing(plain, plain, PACKED_FP8, (int32_t)count);
    assert_true(relative_error(grouped, plain, count) == 0);
    free(plain);
    free(grouped);
    free(want);
}

static void exact_norm(float *values, const float *weight, int32_t width) {
    double squares = 0;
    for (int32_t i = 0; i < width; i++)
        squares += (double)values[i] * values[i];
    for (int32_t i = 0; i < width; i++)
        values[i] = (float)(values[i] / sqrt(squares / width + 0.1) * weight[i]);
}

static void check_take(device *d, int32_t n_rows, int32_t width, bool norms) {
    int64_t all = FIRST + width;
    float *in = random_floats(1, n_rows * all, 0.1f, 3), *weight = random_floats(2, width, 1, 0.5f);
    /* The CPU rounds a product as it writes it, and the GPU as it reads it. */
    if (!harness_on_cuda())
        round_through(in, DT_BF16, n_rows * all);
    activation *rows = new_rows(d, ROWS_PRODUCT, n_rows, (int32_t)all, in);
    activation *out = new_rows(d, ROWS_INPUT, n_rows, width, NULL);
    const rms_norm norm = {to_device(d, weight, width * (int64_t)sizeof *weight), 0.1f};
    d->ops->take_columns(d, out, BOTH_FORMS, 0, &(column_run){rows, FIRST, width}, norms ? &norm : NULL,
                         n_rows);
    round_through(in, DT_BF16, n_rows * all);
    for (int64_t row = 0; row < n_rows; row++) {
        memmove(in + row * width, in + row * all + FIRST, (size_t)width * sizeof *in);
        if (norms)
            exact_norm(in + row * width, weight, width);
    }
    assert_both_forms(d, out, in, n_rows);
    free(weight);
}

static void columns_and_norms_come_in_both_forms(void **state) {
    (void)state;
    device *d = open_device();
    for (int i = 0; i < COUNT_OF(widths) * COUNT_OF(row_counts) * 2; i++)
        check_take(d, row_counts[i / 2 % 2], widths[i / 4], i % 2);
    d->ops->close(d);
}

static void a_unit_takes_the_rounded_product(void **state) {
    (void)state;
    enum { COLS = 256, HIDDEN = 1056 };
    device *d = open_device();
    stored_matrix m = stored_matrix_load(
        d, &(matrix_shape){.cols = COLS, .parts = {{DT_BF16, HIDDEN}, {DT_BF16, HIDDEN}}}, 1);
    for (const int32_t *n_rows = row_counts; n_rows < row_counts + COUNT_OF(row_counts); n_rows++) {
        float *values = random_floats(1, (int64_t)*n_rows * COLS, 0, 3);
        activation *in = new_rows(d, ROWS_INPUT, *n_rows, COLS, values);
        activation *out = new_rows(d, ROWS_INPUT, *n_rows, HIDDEN, NULL);
        activation *scratch = new_rows(d, ROWS_PRODUCT, *n_rows, 2 * HIDDEN, NULL);
        d->ops->linear_gated(d, out, BOTH_FORMS, scratch, in, m.loaded, &(gated_unit){UNIT_CLAMPED, 1, 2},
                             *n_rows);
        d->ops->linear(d, scratch, in, m.loaded, *n_rows);
        float *want = read_back(d, scratch, FEED_PLAIN, *n_rows);
        for (int64_t i = 0; i < (int64_t)*n_rows * HIDDEN; i++) {
            const float *pair = want + i / HIDDEN * 2 * HIDDEN + i % HIDDEN;
            double gate = fminf(pair[0], 1), up = fmaxf(fminf(pair[HIDDEN], 2), -2);
            want[i] = (float)(gate / (1 + exp(-gate)) * up);
        }
        assert_both_forms(d, out, want, *n_rows);
        free(values);
    }
    stored_matrix_free(&m);
    d->ops->close(d);
}

int main(int argc, char **argv) {
    harness_init(argc, argv);
    const struct CMUnitTest tests[] = {cmocka_unit_test(columns_and_norms_come_in_both_forms),
                                       cmocka_unit_test(a_unit_takes_the_rounded_product)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
