/* route against a full sort in FP64. */
#include "harness.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

enum { MAX_ROWS = 64, OTHER_COLUMNS = 3, UNWRITTEN = 0x7f7f7f7f };

static const mixture_layer layers[] = {
    {.n_experts = 256, .n_chosen = 8, .renormalises = true, .scale = 1},
    {.n_experts = 896, .n_chosen = 16, .sigmoid = true, .renormalises = true, .scale = 2.5f},
    {.n_experts = 61, .n_chosen = 3, .scale = 1.5f},
    {.n_experts = 13, .n_chosen = 5, .sigmoid = true, .scale = 1},
    {.n_experts = 7, .n_chosen = 7, .renormalises = true, .scale = 1},
    {.n_experts = 1, .n_chosen = 1, .sigmoid = true, .scale = 1},
    {.n_experts = MAX_EXPERTS, .n_chosen = MAX_CHOSEN_EXPERTS, .sigmoid = true, .scale = 1},
    {.n_experts = 128, .n_chosen = 3, .root_softplus = true, .renormalises = true, .scale = 1.5f},
};

typedef struct {
    int32_t experts[(MAX_ROWS + 1) * MAX_CHOSEN_EXPERTS];
    float weights[(MAX_ROWS + 1) * MAX_CHOSEN_EXPERTS];
} host_routes;

/* The layer's bias is on the host. Bit i of `padding` marks row i. */
static host_routes route(device *d, mixture_layer layer, const float *logits, int32_t n_rows,
                         uint64_t padding) {
    int64_t n = layer.n_experts, width = n + OTHER_COLUMNS;
    float *wide = random_floats(0, n_rows * width, NAN, 0);
    step_seq seqs[MAX_ROWS];
    for (int row = 0; row < n_rows; row++) {
        memcpy(wide + row * width, logits + row * n, sizeof(float) * (size_t)n);
        seqs[row] = (step_seq){.seat = padding >> row & 1 ? -1 : row, .n_rows = 1, .tokens_at = -1};
    }
    batch b = harness_batch(d, seqs, n_rows, NULL, 0);
    layer.bias = layer.bias ? to_device(d, layer.bias, n * (int64_t)sizeof(float)) : NULL;
    host_routes got;
    memset(&got, UNWRITTEN & 0xff, sizeof got);
    routes out = {to_device(d, got.experts, sizeof got.experts),
                  to_device(d, got.weights, sizeof got.weights)};
    d->ops->route(d, &out, new_rows(d, ROWS_SCORES, n_rows, (int32_t)width, wide), &layer, &b);
    from_device(d, got.experts, out.experts, sizeof got.experts);
    from_device(d, got.weights, out.weights, sizeof got.weights);
    assert_int_equal(got.experts[n_rows * layer.n_chosen], UNWRITTEN);
    free(wide);
    return got;
}

typedef struct {
    double key, score;
    int32_t expert;
} candidate;

static int by_expert(const void *a, const void *b) {
    return ((const candidate *)a)->expert - ((const candidate *)b)->expert;
}

static int by_merit(const void *a, const void *b) {
    double left = ((const candidate *)a)->key, right = ((const candidate *)b)->key;
    return left == right ? by_expert(a, b) : left > right ? -1 : 1;
}

static void check_row(const mixture_layer *layer, const float *logits, const host_routes *got, int64_t row) {
    static candidate all[MAX_EXPERTS];
    int32_t n = layer->n_experts, k = layer->n_chosen;
    logits += row * n;
    double total = 0, chosen_total = 0;
    for (int32_t i = 0; i < n; i++)
        total += exp((double)logits[i]);
    for (int32_t i = 0; i < n; i++) {
        double score = layer->sigmoid ? 1 / (1 + exp(-(double)logits[i])) : exp((double)logits[i]) / total;
        if (layer->root_softplus)
            score = sqrt(log1p(exp((double)logits[i])));
        all[i] = (candidate){score + (layer->bias ? layer->bias[i] : 0), score, i};
    }
    qsort(all, (size_t)n, sizeof *all, by_merit);
    qsort(all, (size_t)k, sizeof *all, by_expert);
    for (int32_t i = 0; i < k; i++)
        chosen_total += all[i].score;
    for (int32_t i = 0; i < k; i++) {
        double want = all[i].score / (layer->renormalises ? chosen_total : 1) * layer->scale;
        assert_int_equal(got->experts[row * k + i], all[i].expert);
        /* An exponential, a sum of hundreds of terms and two divisions, in FP32. */
        assert_true(fabs(got->weights[row * k + i] - want) <= 2e-6 * want);
    }
}

/* Multiples of `step`: two scores are equal or else too far apart for FP32 to swap them. */
static float *coarse_logits(uint64_t seed, int64_t count, float mean, float step) {
    float *logits = random_floats(seed, count, mean, 4);
    for (int64_t i = 0; i < count; i++)
        logits[i] = roundf(logits[i] / step) * step;
    return logits;
}

static void check_layer(const mixture_layer *layer, int32_t n_rows, float mean, float step) {
    device *d = harness_open(MAX_ROWS, MAX_ROWS);
    float *logits = coarse_logits((uint64_t)n_rows, (int64_t)n_rows * layer->n_experts, mean, step);
    host_routes got = route(d, *layer, logits, n_rows, 0);
    for (int32_t row = 0; row < n_rows; row++)
        check_row(layer, logits, &got, row);
    free(logits);
    d->ops->close(d);
}

static void takes_the_best_and_the_lowest_among_equals(void **state) {
    (void)state;
    /* Few ties, ties at every cut-off, and all equal. */
    static const float steps[] = {0x1p-10f, 1, 64};
    for (const mixture_layer *layer = layers; layer < layers + COUNT_OF(layers); layer++)
        for (int i = 0; i < COUNT_OF(steps); i++)
            check_layer(layer, 19, 0, steps[i]);
}

static void takes_every_row_count(void **state) {
    (void)state;
    for (int32_t n_rows = 1; n_rows <= MAX_ROWS; n_rows++)
        check_layer(&layers[2 + n_rows % 2], n_rows, 0, 0x1p-4f);
}

static void softmax_takes_logits_far_from_zero(void **state) {
    (void)state;
    check_layer(&layers[2], 5, 300, 0x1p-4f);
    check_layer(&layers[2], 5, -300, 0x1p-4f);
}

static void bias_chooses_but_does_not_weigh(void **state) {
    (void)state;
    for (int i = 0; i < COUNT_OF(layers); i++) {
        mixture_layer layer = layers[i];
        float *bias = random_floats(9, layer.n_experts, -1, 1);
        layer.bias = bias;
        check_layer(&layer, 19, 0, 0x1p-4f);
        free(bias);
    }
}

static void roots_of_softplus_match_near_zero_and_far(void **state) {
    (void)state;
    mixture_layer layer = {
        .n_experts = 381, .n_chosen = 6, .root_softplus = true, .renormalises = true, .scale = 1.5f};
    static const float means[] = {0, -40, 17, 200};
    for (int i = 0; i < COUNT_OF(means); i++)
        check_layer(&layer, 19, means[i], 0x1p-4f);
    float *bias = random_floats(9, layer.n_experts, 0, 1);
    layer.bias = bias;
    check_layer(&layer, 19, 0, 0x1p-4f);
    free(bias);
}

static void sigmoids_that_all_vanish_weigh_nothing(void **state) {
    (void)state;
    const mixture_layer layer = {
        .n_experts = 3, .n_chosen = 2, .sigmoid = true, .renormalises = true, .scale = 1};
    device *d = harness_open(MAX_ROWS, MAX_ROWS);
    host_routes got = route(d, layer, (float[]){-200, -200, -200}, 1, 0);
    assert_true(got.weights[0] < 1e-15f && got.weights[1] < 1e-15f);
    d->ops->close(d);
}

static void assert_valid(const mixture_layer *layer, const int32_t *experts) {
    for (int i = 0; i < layer->n_chosen; i++)
        assert_in_range(experts[i], i ? experts[i - 1] + 1 : 0, layer->n_experts - 1);
}

static void padding_and_broken_rows_stand_alone(void **state) {
    (void)state;
    enum { N_ROWS = 12, FIRST_BROKEN = 2, END_BROKEN = 8, PADDING = 0x8a1 };
    static const float broken[] = {NAN, INFINITY, -INFINITY};
    device *d = harness_open(MAX_ROWS, MAX_ROWS);
    for (const mixture_layer *layer = layers; layer < layers + COUNT_OF(layers); layer++) {
        int64_t n = layer->n_experts, k = layer->n_chosen;
        float *logits = coarse_logits(1, N_ROWS * n, 0, 0x1p-4f);
        for (int row = FIRST_BROKEN; row < END_BROKEN; row++)
            logits[row * n + (row % 2 ? n - 1 : n / 2)] = broken[row % 3];
        host_routes got = route(d, *layer, logits, N_ROWS, PADDING);
        for (int row = 0; row < N_ROWS; row++) {
            if (PADDING >> row & 1) {
                for (int64_t i = row * k; i < (row + 1) * k; i++)
                    assert_true(got.experts[i] == NO_EXPERT && got.weights[i] == 0);
            } else if (row >= FIRST_BROKEN && row < END_BROKEN) {
                assert_valid(layer, got.experts + row * k);
                assert_poisoned(got.weights + row * k, (int32_t)k);
            } else {
                check_row(layer, logits, &got, row);
            }
        }
        free(logits);
    }
    d->ops->close(d);
}

static void a_shared_expert_comes_last_and_changes_no_choice(void **state) {
    (void)state;
    enum { N_ROWS = 6, PADDING_ROW = 4 };
    device *d = harness_open(MAX_ROWS, MAX_ROWS);
    for (int i = 0; i < 6; i++) {
        mixture_layer apart = layers[i], joined = apart;
        int64_t n = apart.n_experts, k = apart.n_chosen;
        joined.shared = i % 2 ? SHARED_LAST : SHARED_LAST_GATED;
        joined.n_experts++;
        joined.n_chosen++;
        float *logits = coarse_logits(1, N_ROWS * n, 0, 0x1p-4f);
        float *wider = random_floats(2, N_ROWS * (n + 1), i % 2 ? NAN : 2, 4);
        for (int64_t row = 0; row < N_ROWS; row++)
            memcpy(wider + row * (n + 1), logits + row * n, sizeof(float) * (size_t)n);
        host_routes want = route(d, apart, logits, N_ROWS, 1 << PADDING_ROW);
        host_routes got = route(d, joined, wider, N_ROWS, 1 << PADDING_ROW);
        for (int64_t row = 0, first = 0; row < N_ROWS; row++, first += k + 1) {
            assert_memory_equal(got.experts + first, want.experts + row * k, (size_t)k * 4);
            assert_memory_equal(got.weights + first, want.weights + row * k, (size_t)k * 4);
            double share = row == PADDING_ROW ? 0
                           : i % 2            ? 1
                                              : 1 / (1 + exp(-(double)wider[row * (n + 1) + n]));
            assert_int_equal(got.experts[first + k], row == PADDING_ROW ? NO_EXPERT : n);
            assert_true(fabs(got.weights[first + k] - share) <= 2e-6 * share);
        }
        free(logits);
        free(wider);
    }
    d->ops->close(d);
}

static void a_broken_bias_still_gives_valid_experts(void **state) {
    (void)state;
    device *d = harness_open(MAX_ROWS, MAX_ROWS);
    mixture_layer layer = layers[3];
    float *logits = coarse_logits(1, layer.n_experts, 0, 1), *bias = random_floats(2, layer.n_experts, 0, 1);
    layer.bias = bias;
    for (int i = 0; i < layer.n_experts; i++) {
        bias[i * 5 % layer.n_experts] = NAN;
        host_routes got = route(d, layer, logits, 1, 0);
        assert_valid(&layer, got.experts);
    }
    free(logits);
    free(bias);
    d->ops->close(d);
}

int main(int argc, char **argv) {
    harness_init(argc, argv);
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(takes_the_best_and_the_lowest_among_equals),
        cmocka_unit_test(takes_every_row_count),
        cmocka_unit_test(softmax_takes_logits_far_from_zero),
        cmocka_unit_test(bias_chooses_but_does_not_weigh),
        cmocka_unit_test(roots_of_softplus_match_near_zero_and_far),
        cmocka_unit_test(sigmoids_that_all_vanish_weigh_nothing),
        cmocka_unit_test(padding_and_broken_rows_stand_alone),
        cmocka_unit_test(a_shared_expert_comes_last_and_changes_no_choice),
        cmocka_unit_test(a_broken_bias_still_gives_valid_experts),
    };
    return HARNESS_HAS(route) ? cmocka_run_group_tests(tests, NULL, NULL) : 0;
}
