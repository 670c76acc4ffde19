/* A device that rounds as trained gives the bits of one that does not, with the roundings put between its
 * ops. */
#include "stored_experts.h"
#include "stored_matrix.h"
#include "weights/packed_rows.h"

#include <stdlib.h>
#include <string.h>

enum { N_ROWS = 23, COLS = 1056, HIDDEN = 96, N_EXPERTS = 3, N_CHOSEN = 2, N_INPUTS = N_ROWS * COLS };

static const gated_unit clamped = {UNIT_CLAMPED, 2, 3};

typedef struct {
    device *d, *plain;
    float *input;
} devices;

static int open_devices(void **state) {
    static devices both;
    both.d = harness_open_with((device_options){.threads = 3, .max_rows = N_ROWS, .rounds_as_trained = true});
    both.plain = harness_open(N_ROWS, 1);
    both.input = random_floats(1, N_INPUTS, 0, 3);
    *state = &both;
    return 0;
}

static int close_devices(void **state) {
    devices *both = *state;
    both->d->ops->close(both->d);
    both->plain->ops->close(both->plain);
    free(both->input);
    return 0;
}

static float *rounded(float *values, int32_t width, feed form) {
    round_through(values, DT_BF16, (int64_t)N_ROWS * width);
    for (int64_t row = 0; form == FEED_FP8_GROUP && row < N_ROWS; row++)
        round_through_packing(values + row * width, values + row * width, PACKED_FP8, width);
    return values;
}

/* Frees `want`. */
static void assert_rows_are(device *d, activation *rows, feed form, float *want) {
    float *got = read_back(d, rows, form, N_ROWS);
    assert_true(relative_error(got, want, (int64_t)N_ROWS * rows->width) == 0);
    free(got);
    free(want);
}

static float *plain_product(device *plain, const matrix *w, const float *input) {
    activation *out = new_rows(plain, ROWS_PRODUCT, N_ROWS, w->rows, NULL);
    plain->ops->linear(plain, out, new_rows(plain, ROWS_INPUT, N_ROWS, w->cols, input), w, N_ROWS);
    return read_back(plain, out, FEED_PLAIN, N_ROWS);
}

static const matrix *load(device *d, const matrix_part *parts, int n_parts, int32_t cols) {
    kaon_error err;
    const matrix *w = d->ops->load_matrix(d, parts, n_parts, cols, &err);
    if (!w)
        fail_msg("%s", err.message);
    return w;
}

/* The unit of the rounded product, which a second product, with the identity, hands to it unchanged. */
static float *plain_hidden(device *plain, const matrix *gate_up, const float *input) {
    enum { WIDTH = 2 * HIDDEN };
    static float identity[WIDTH][WIDTH];
    for (int i = 0; i < WIDTH; i++)
        identity[i][i] = 1;
    const stored_tensor stored = {.data = identity};
    const matrix *w = load(plain, &(matrix_part){.type = DT_F32, .rows = WIDTH, .weight = &stored}, 1, WIDTH);
    float *product = rounded(plain_product(plain, gate_up, input), WIDTH, FEED_PLAIN);
    activation *out = new_rows(plain, ROWS_INPUT, N_ROWS, HIDDEN, NULL);
    plain->ops->linear_gated(plain, out, FEED_PLAIN, new_rows(plain, ROWS_PRODUCT, N_ROWS, WIDTH, NULL),
                             new_rows(plain, ROWS_INPUT, N_ROWS, WIDTH, product), w, &clamped, N_ROWS);
    free(product);
    return read_back(plain, out, FEED_PLAIN, N_ROWS);
}

static void matrices_with_scales_for_32_columns_read_fp8(void **state) {
    (void)state;
    static const struct {
        matrix_part part;
        feed input;
    } cases[] = {
        {{.type = DT_FP8, .rows = 1, .has_small_blocks = true}, FEED_FP8_GROUP},
        {{.type = DT_MXFP4, .rows = 1}, FEED_FP8_GROUP},
        {{.type = DT_BF16, .rows = 1, .online = SCALED_MXFP4}, FEED_FP8_GROUP},
        {{.type = DT_FP8, .rows = 1, .has_small_blocks = true, .online = SCALED_FP8_ROWS}, FEED_FP8_ROW},
        {{.type = DT_MXFP4, .rows = 1, .reads_plain = true}, FEED_PLAIN},
        {{.type = DT_BF16, .rows = 1, .has_small_blocks = true}, FEED_PLAIN},
        {{.type = DT_FP8, .rows = 1}, FEED_PLAIN},
    };
    device *d = harness_open_with((device_options){.quantises_inputs = true, .rounds_as_trained = true});
    for (int i = 0; i < COUNT_OF(cases); i++)
        assert_int_equal(load(d, &cases[i].part, 1, COLS)->input, cases[i].input);
    kaon_error err;
    const matrix_part mixed[] = {{.type = DT_BF16, .rows = 1}, {.type = DT_MXFP4, .rows = 1}};
    assert_null(d->ops->load_matrix(d, mixed, 2, COLS, &err));
    assert_non_null(strstr(err.message, "only some have a scale"));
    d->ops->close(d);
}

static activation *run_norm(device *d, unsigned feeds, const float *input) {
    enum { WIDTH = 77 };
    activation *out = new_rows(d, ROWS_INPUT, N_ROWS, WIDTH, NULL);
    d->ops->add_norm(d, out, feeds, 0, new_rows(d, ROWS_PLAIN, N_ROWS, WIDTH, input), NULL,
                     &(rms_norm){input + COLS, 1e-20f}, N_ROWS);
    return out;
}

static void inputs_round_to_bf16_and_then_to_fp8(void **state) {
    const devices *both = *state;
    activation *unrounded = run_norm(both->plain, FEED_PLAIN, both->input);
    static const feed forms[] = {FEED_PLAIN, FEED_FP8_GROUP};
    for (const feed *asked = forms; asked < forms + COUNT_OF(forms); asked++) {
        activation *out = run_norm(both->d, *asked, both->input);
        for (const feed *form = forms; form <= asked; form++)
            assert_rows_are(
                both->d, out, *form,
                rounded(read_back(both->plain, unrounded, FEED_PLAIN, N_ROWS), out->width, *form));
    }
}

static void products_round_but_logits_and_scores_do_not(void **state) {
    const devices *both = *state;
    device *d = both->d;
    const matrix_shape shape = {
        .cols = COLS, .parts = {{DT_FP8, 45}, {DT_MXFP4, 130}}, .has_small_blocks = true};
    stored_matrix m = stored_matrix_load(d, &shape, 1), same = stored_matrix_load(both->plain, &shape, 1);
    activation *in = new_rows(d, ROWS_INPUT, N_ROWS, COLS, both->input);
    rounded(both->input, COLS, FEED_FP8_GROUP);
    for (rows_kind kind = ROWS_PRODUCT; kind <= ROWS_SCORES; kind++) {
        activation *out = new_rows(d, kind, N_ROWS, m.loaded->rows, NULL);
        d->ops->linear(d, out, in, m.loaded, N_ROWS);
        float *want = plain_product(both->plain, same.loaded, both->input);
        assert_rows_are(d, out, FEED_PLAIN,
                        kind == ROWS_PRODUCT ? rounded(want, out->width, FEED_PLAIN) : want);
    }
    stored_matrix_free(&m);
    stored_matrix_free(&same);
}

static void a_unit_reads_and_writes_rounded_rows(void **state) {
    const devices *both = *state;
    device *d = both->d;
    const matrix_shape shape = {.cols = COLS, .parts = {{DT_BF16, HIDDEN}, {DT_BF16, HIDDEN}}};
    stored_matrix m = stored_matrix_load(d, &shape, 1), same = stored_matrix_load(both->plain, &shape, 1);
    activation *in = new_rows(d, ROWS_INPUT, N_ROWS, COLS, both->input);
    rounded(both->input, COLS, FEED_PLAIN);
    static const feed forms[] = {FEED_PLAIN, FEED_FP8_GROUP};
    for (const feed *form = forms; form < forms + COUNT_OF(forms); form++) {
        activation *out = new_rows(d, ROWS_INPUT, N_ROWS, HIDDEN, NULL);
        d->ops->linear_gated(d, out, *form, new_rows(d, ROWS_PRODUCT, N_ROWS, 2 * HIDDEN, NULL), in, m.loaded,
                             &clamped, N_ROWS);
        assert_rows_are(d, out, *form,
                        rounded(plain_hidden(both->plain, same.loaded, both->input), HIDDEN, *form));
    }
    stored_matrix_free(&m);
    stored_matrix_free(&same);
}

/* `weights` has each row's for this expert, and 0 where it is not chosen. */
static void add_plain_expert(float *sums, const devices *both, const matrix *gate_up, const matrix *down,
                             const float *weights, feed form) {
    float *hidden = plain_hidden(both->plain, gate_up, both->input);
    for (int i = 0; i < N_ROWS * HIDDEN; i++)
        hidden[i] *= weights[i / HIDDEN];
    float *result =
        rounded(plain_product(both->plain, down, rounded(hidden, HIDDEN, form)), COLS, FEED_PLAIN);
    for (int i = 0; i < N_INPUTS; i++)
        sums[i] += result[i];
    free(hidden);
    free(result);
}

static void check_experts(const devices *both, dtype type, feed form) {
    device *d = both->d;
    stored_experts gate_up =
        stored_experts_make(&(experts_shape){type, UNSCALED, N_EXPERTS, 2, HIDDEN, COLS}, 1);
    stored_experts down =
        stored_experts_make(&(experts_shape){type, UNSCALED, N_EXPERTS, 1, COLS, HIDDEN}, 2);
    stored_experts_load(d, &gate_up);
    stored_experts_load(d, &down);
    const mixture_layer layer = {.n_experts = N_EXPERTS,
                                 .n_chosen = N_CHOSEN,
                                 .weighs_hidden = true,
                                 .unit = clamped,
                                 .gate_up = gate_up.loaded,
                                 .down = down.loaded};
    int32_t experts[N_ROWS * N_CHOSEN];
    float *weights = random_floats(3, COUNT_OF(experts), 0.6f, 0.5f), by_expert[N_EXPERTS][N_ROWS] = {0};
    for (int visit = 0; visit < COUNT_OF(experts); visit++) {
        int row = visit / N_CHOSEN, place = visit % N_CHOSEN;
        experts[visit] = place + (place >= row % N_EXPERTS);
        by_expert[experts[visit]][row] = weights[visit];
    }
    kaon_error err;
    assert_true(d->ops->prepare_mixture(d, &layer, &err));
    poison_scratch(d);
    activation *out = new_rows(d, ROWS_PRODUCT, N_ROWS, COLS, NULL);
    d->ops->run_experts(d, out, new_rows(d, ROWS_INPUT, N_ROWS, COLS, both->input),
                        &(routes){experts, weights}, &layer, N_ROWS);

    rounded(both->input, COLS, form);
    float *want = calloc(N_INPUTS, sizeof *want);
    for (int64_t i = 0; i < N_EXPERTS; i++)
        add_plain_expert(want, both, load(both->plain, gate_up.parts + 2 * i, 2, COLS),
                         load(both->plain, down.parts + i, 1, HIDDEN), by_expert[i], form);
    assert_rows_are(d, out, FEED_PLAIN, want);
    free(weights);
    stored_experts_free(&gate_up);
    stored_experts_free(&down);
}

static void experts_round_each_result_and_sum_in_fp32(void **state) {
    check_experts(*state, DT_BF16, FEED_PLAIN);
    check_experts(*state, DT_MXFP4, FEED_FP8_GROUP);
}

#define WITH_DEVICES(test) cmocka_unit_test_setup_teardown(test, open_devices, close_devices)

/* Only the CPU's sums keep one order whatever is rounded. */
int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(matrices_with_scales_for_32_columns_read_fp8),
        WITH_DEVICES(inputs_round_to_bf16_and_then_to_fp8),
        WITH_DEVICES(products_round_but_logits_and_scores_do_not),
        WITH_DEVICES(a_unit_reads_and_writes_rounded_rows),
        WITH_DEVICES(experts_round_each_result_and_sum_in_fp32),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
