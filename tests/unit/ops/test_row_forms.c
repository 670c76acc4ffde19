/* An op that makes the quantised forms in its own pass gives the bits of its plain result, quantised after.
 */
#include "harness.h"

#include <stdlib.h>

enum { N_ROWS = 70, WIDTH = 3 * FP8_BLOCK, ALL_FORMS = FEED_PLAIN | FEED_FP8 | FEED_FP8_ROW };

typedef enum { ADD_NORM, ADD_NORM_BY_HALVES, TAKE_COLUMNS, MIX_NORM, SWIGLU, SITU, N_OPS } feeding_op;

static activation *seeded_rows(device *d, rows_kind kind, int32_t width, uint64_t seed) {
    float *values = random_floats(seed, (int64_t)N_ROWS * width, 0, 2);
    activation *rows = new_rows(d, kind, N_ROWS, width, values);
    free(values);
    return rows;
}

static void run(device *d, feeding_op op, activation *out) {
    float *weight = random_floats(1, WIDTH, 1, 0.5f);
    rms_norm norm = {to_device(d, weight, WIDTH * sizeof *weight), 1e-5f};
    free(weight);
    activation *in = seeded_rows(d, ROWS_INPUT, WIDTH, 2), *wide = seeded_rows(d, ROWS_PRODUCT, 2 * WIDTH, 3);
    kaon_error err;
    const matrix *w =
        d->ops->load_matrix(d, &(matrix_part){.type = DT_BF16, .rows = 2 * WIDTH}, 1, WIDTH, &err);
    assert_true(w && d->ops->finish_loading(d, &err));
    if (op == ADD_NORM)
        d->ops->add_norm(d, out, ALL_FORMS, 0, in, seeded_rows(d, ROWS_PRODUCT, WIDTH, 4), &norm, N_ROWS);
    for (int32_t column = 0; op == ADD_NORM_BY_HALVES && column < WIDTH; column += WIDTH / 2)
        d->ops->add_norm(d, out, ALL_FORMS, column, seeded_rows(d, ROWS_PLAIN, WIDTH / 2, (uint64_t)column),
                         NULL, &norm, N_ROWS);
    if (op == TAKE_COLUMNS)
        d->ops->take_columns(d, out, ALL_FORMS, 0, &(column_run){wide, 5, WIDTH}, &norm, N_ROWS);
    if (op == MIX_NORM)
        d->ops->mix_norm(d, out, ALL_FORMS, in, NULL, &(residual_mix){wide, 2, false, norm.weight, 1e-5f},
                         &norm, N_ROWS);
    if (op == SWIGLU)
        d->ops->linear_swiglu(d, out, ALL_FORMS, wide, in, w, N_ROWS);
    if (op == SITU)
        d->ops->linear_gated(d, out, ALL_FORMS, wide, in, w, &(gated_unit){UNIT_SITU, 4, 25}, N_ROWS);
}

static void cpu_forms_are_the_plain_result_quantised(void **state) {
    (void)state;
    const size_t bytes = sizeof(float) * N_ROWS * WIDTH;
    device *d =
        harness_open_with((device_options){.max_rows = N_ROWS, .max_seqs = 1, .quantises_inputs = true});
    for (feeding_op op = 0; op < N_OPS; op++) {
        activation *out = new_rows(d, ROWS_INPUT, N_ROWS, WIDTH, NULL);
        run(d, op, out);
        float *plain = read_back(d, out, FEED_PLAIN, N_ROWS);
        activation *quantised_after = new_rows(d, ROWS_INPUT, N_ROWS, WIDTH, plain);
        for (feed form = FEED_FP8; form <= FEED_FP8_ROW; form *= 2) {
            float *got = read_back(d, out, form, N_ROWS), *want = read_back(d, quantised_after, form, N_ROWS);
            assert_memory_equal(got, want, bytes);
            /* E4M3 has four bits. */
            double error = relative_error(got, plain, (int64_t)N_ROWS * WIDTH);
            assert_true(error > 0x1p-8 && error < 0x1p-4);
            free(got);
            free(want);
        }
        free(plain);
    }
    d->ops->close(d);
}

int main(int argc, char **argv) {
    harness_init(argc, argv);
    const struct CMUnitTest tests[] = {cmocka_unit_test(cpu_forms_are_the_plain_result_quantised)};
    return HARNESS_HAS(mix_norm) ? cmocka_run_group_tests(tests, NULL, NULL) : 0;
}
