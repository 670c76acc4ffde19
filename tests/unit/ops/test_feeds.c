/* The quantised forms of inputs on the CPU. */
#include "harness.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

enum { N_ROWS = 70, WIDTH = 333, N_VALUES = N_ROWS * WIDTH, BOTH_FORMS = FEED_FP8 | FEED_FP8_ROW };

static device *open_cpu(bool quantises_inputs) {
    kaon_error err;
    return device_open(DEVICE_CPU, &(device_options){.threads = 3, .quantises_inputs = quantises_inputs},
                       &err);
}

static void quantise_apart(float *values, int32_t columns_per_scale) {
    for (float *row = values; row < values + N_VALUES; row += WIDTH) {
        for (int32_t first = 0; first < WIDTH; first += columns_per_scale) {
            int32_t end = min_int(first + columns_per_scale, WIDTH);
            float largest = 1e-10f;
            for (int32_t i = first; i < end; i++)
                largest = fmaxf(largest, fabsf(row[i]));
            for (int32_t i = first; i < end; i++)
                row[i] /= largest / 448;
            round_through(row + first, DT_FP8, end - first);
            for (int32_t i = first; i < end; i++)
                row[i] *= largest / 448;
        }
    }
}

static void read_norm(float *values, device *d, unsigned feeds, feed form) {
    float *residual = random_floats(1, N_VALUES, 0, 3), *delta = random_floats(2, N_VALUES, 0, 1),
          *weight = random_floats(3, WIDTH, 1, 0.9f);
    memset(residual, 0, WIDTH * sizeof *residual);
    memset(delta, 0, WIDTH * sizeof *delta);
    activation *out = new_rows(d, ROWS_INPUT, N_ROWS, WIDTH, NULL);
    d->ops->add_norm(d, out, feeds, 0, new_rows(d, ROWS_PLAIN, N_ROWS, WIDTH, residual),
                     new_rows(d, ROWS_PRODUCT, N_ROWS, WIDTH, delta), &(rms_norm){weight, 1e-6f}, N_ROWS);
    d->ops->read_rows(d, values, out, form, N_ROWS);
    free(residual);
    free(delta);
    free(weight);
}

static void the_fused_norm_gives_the_bits_of_norm_then_quantise(void **state) {
    (void)state;
    static float want[N_VALUES], got[N_VALUES];
    device *d = open_cpu(true);
    for (unsigned feeds = FEED_PLAIN; feeds <= (FEED_PLAIN | BOTH_FORMS); feeds++) {
        for (unsigned form = FEED_PLAIN; form <= FEED_FP8_ROW; form *= 2) {
            if (!(feeds & form))
                continue;
            read_norm(want, d, FEED_PLAIN, FEED_PLAIN);
            if (form != FEED_PLAIN)
                quantise_apart(want, form == FEED_FP8 ? FP8_BLOCK : WIDTH);
            read_norm(got, d, feeds, (feed)form);
            assert_memory_equal(got, want, sizeof want);
        }
    }
    d->ops->close(d);
}

static void without_the_option_fp8_weights_read_plain_rows(void **state) {
    (void)state;
    for (int quantises = 0; quantises <= 1; quantises++) {
        device *d = open_cpu(quantises);
        kaon_error err;
        const matrix_part online = {.type = DT_BF16, .rows = 4, .online = SCALED_FP8_ROWS},
                          stored = {.type = DT_FP8, .rows = 4};
        assert_int_equal(d->ops->load_matrix(d, &online, 1, WIDTH, &err)->input,
                         quantises ? FEED_FP8_ROW : FEED_PLAIN);
        assert_int_equal(d->ops->load_matrix(d, &stored, 1, WIDTH, &err)->input, FEED_PLAIN);
        d->ops->close(d);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_fused_norm_gives_the_bits_of_norm_then_quantise),
        cmocka_unit_test(without_the_option_fp8_weights_read_plain_rows),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
