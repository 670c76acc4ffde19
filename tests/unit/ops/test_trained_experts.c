/* Experts that route, weigh and round as DeepSeek-V4.1's, against the CPU's, which golden data holds. */
#include "stored_experts.h"

#include <math.h>
#include <stdlib.h>

/* A GPU keeps the sums of up to EXACT_ROWS in FP32. */
enum { MAX_ROWS = 700, EXACT_ROWS = 576 };

typedef struct {
    const char *name;
    dtype type;
    int32_t n_experts, n_chosen, width, hidden;
    int32_t first_held, n_held;
    bool is_unclamped, weighs_results;
} trained_case;

static const trained_case cases[] = {
    {"cuda_golden_shape", DT_MXFP4, 8, 3, 256, 128, .n_held = 8},
    {"cuda_several_spans", DT_MXFP4, 4, 3, 1184, 576, .n_held = 4},
    {"cuda_a_rank_of_many_experts", DT_MXFP4, 384, 6, 160, 288, .first_held = 96, .n_held = 96},
    {"cuda_a_rank_of_the_draft", DT_MXFP4, 128, 3, 128, 32, .first_held = 64, .n_held = 64},
    {"cuda_unclamped", DT_MXFP4, 8, 2, 128, 96, .n_held = 8, .is_unclamped = true},
    {"cuda_weighing_results", DT_MXFP4, 8, 2, 128, 96, .n_held = 8, .weighs_results = true},
    {"cuda_bf16_weights", DT_BF16, 8, 3, 160, 96, .n_held = 8},
};

typedef struct {
    device *d;
    mixture_layer layer;
    routes chosen;
} side;

static side side_open(device *d, const trained_case *c, stored_experts *gate_up, stored_experts *down) {
    stored_experts_load(d, gate_up);
    stored_experts_load(d, down);
    float *bias = random_floats(5, c->n_experts, 0, 0.2f);
    int64_t route_bytes = (int64_t)MAX_ROWS * c->n_chosen * 4;
    side s = {d,
              {.n_experts = c->n_experts,
               .n_chosen = c->n_chosen,
               .root_softplus = true,
               .weighs_hidden = !c->weighs_results,
               .bias = to_device(d, bias, c->n_experts * (int64_t)sizeof *bias),
               .renormalises = true,
               .scale = 1.5f,
               .unit = {c->is_unclamped ? UNIT_SWIGLU : UNIT_CLAMPED, 1, 2},
               .gate_up = gate_up->loaded,
               .down = down->loaded,
               .first_held = c->first_held},
              {d->ops->alloc(d, route_bytes), d->ops->alloc(d, route_bytes)}};
    free(bias);
    kaon_error err;
    if (!d->ops->prepare_mixture(d, &s.layer, &err))
        fail_msg("%s", err.message);
    return s;
}

/* The sums plus `extra`, unless that is NULL, in BF16. The caller frees them. */
static float *run(const side *s, int32_t n_rows, const float *extra) {
    device *d = s->d;
    int32_t width = s->layer.down->rows, n_experts = s->layer.n_experts;
    float *input = random_floats((uint64_t)n_rows, (int64_t)n_rows * width, 0, 3);
    float *scores = random_floats(~(uint64_t)n_rows, (int64_t)n_rows * n_experts, 0, 4);
    round_through(input, DT_BF16, (int64_t)n_rows * width);
    step_seq prefill = {.n_rows = n_rows};
    batch b = harness_batch(d, &prefill, 1, NULL, 0);
    activation *in = new_rows(d, ROWS_INPUT, n_rows, width, input);
    activation *logits = new_rows(d, ROWS_SCORES, n_rows, n_experts, scores);
    activation *out = new_rows(d, ROWS_PRODUCT, n_rows, width, NULL);
    if (d->ops->route_and_run) {
        d->ops->route_and_run(d, out, in, &s->chosen, logits, &s->layer, &b);
    } else {
        d->ops->route(d, &s->chosen, logits, &s->layer, &b);
        d->ops->run_experts(d, out, in, &s->chosen, &s->layer, n_rows);
    }
    if (extra)
        d->ops->add_rows(d, out, new_rows(d, ROWS_PRODUCT, n_rows, width, extra), NULL, n_rows);
    float *got = read_back(d, out, FEED_PLAIN, n_rows);
    round_through(got, DT_BF16, (int64_t)n_rows * width);
    free(input);
    free(scores);
    return got;
}

/* The order of a sum may flip a rounding, which then moves a whole row. Without any one rounding, most values
 * of all rows differ. */
static void assert_mostly_equal(const float *got, const float *want, int32_t n_rows, int32_t width) {
    int64_t count = (int64_t)n_rows * width, n_moved = 0;
    for (int64_t i = 0; i < count; i++) {
        assert_true(isfinite(got[i]));
        n_moved += got[i] != want[i];
    }
    if (n_moved > count / 16)
        fail_msg("of %d rows, %.1f %% of the values differ", n_rows, 100 * (double)n_moved / (double)count);
}

static void compare(const side *tested, const side *cpu, int32_t n_rows) {
    int32_t width = cpu->layer.down->rows;
    float *got = run(tested, n_rows, NULL), *want = run(cpu, n_rows, NULL);
    assert_mostly_equal(got, want, n_rows, width);
    /* A flip moves one hidden value by 2^-3 of itself at most. */
    for (int64_t at = 0; at < (int64_t)n_rows * width; at += width)
        assert_true(relative_error(got + at, want + at, width) <= 0x1p-5);
    /* Taking the rounded sums away leaves the bits that BF16 would have lost. */
    if (n_rows <= EXACT_ROWS && cpu->layer.weighs_hidden) {
        for (int64_t i = 0; i < (int64_t)n_rows * width; i++)
            want[i] = -want[i];
        float *got_rest = run(tested, n_rows, want), *want_rest = run(cpu, n_rows, want);
        assert_mostly_equal(got_rest, want_rest, n_rows, width);
        free(got_rest);
        free(want_rest);
    }
    free(got);
    free(want);
}

static void most_values_have_the_bits_of_the_cpu(void **state) {
    const trained_case *c = *state;
    static const int32_t row_counts[] = {1, 5, 16, 17, 64, 65, 150, EXACT_ROWS, EXACT_ROWS + 1, MAX_ROWS};
    const device_options options = {
        .threads = 1, .max_rows = MAX_ROWS, .max_seqs = 1, .rounds_as_trained = true};
    stored_experts gate_up =
        stored_experts_make(&(experts_shape){c->type, UNSCALED, c->n_held, 2, c->hidden, c->width}, 1);
    stored_experts down =
        stored_experts_make(&(experts_shape){c->type, UNSCALED, c->n_held, 1, c->width, c->hidden}, 2);
    kaon_error err;
    side cpu = side_open(device_open(DEVICE_CPU, &options, &err), c, &gate_up, &down);
    side tested = side_open(harness_open_with(options), c, &gate_up, &down);
    assert_int_equal(tested.layer.down->input, cpu.layer.down->input);
    for (int i = 0; i < COUNT_OF(row_counts); i++)
        compare(&tested, &cpu, row_counts[i]);
    tested.d->ops->close(tested.d);
    cpu.d->ops->close(cpu.d);
    stored_experts_free(&gate_up);
    stored_experts_free(&down);
}

int main(int argc, char **argv) {
    harness_init(argc, argv);
    struct CMUnitTest tests[COUNT_OF(cases)];
    for (int i = 0; i < COUNT_OF(cases); i++)
        tests[i] = (struct CMUnitTest){cases[i].name, most_values_have_the_bits_of_the_cpu,
                                       .initial_state = (void *)&cases[i]};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
