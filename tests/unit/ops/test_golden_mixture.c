/* A layer's mixture of experts, with all its roundings, against DeepSeek's reference on a tiny V4.1. */
#include "harness.h"
#include "weights/safetensors.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define GOLDEN KAON_SOURCE_DIR "/../shared/models/golden/deepseek-v4.1-tiny/"

enum { N_ROWS = 64, WIDTH = 256, HIDDEN = 128, N_EXPERTS = 8, N_CHOSEN = 3, MAX_NAME = 64 };

static const gated_unit unit = {UNIT_CLAMPED, 10, 10};

static const stored_tensor *find(const safetensors_file *file, const char *module, const char *suffix) {
    char name[2 * MAX_NAME];
    snprintf(name, sizeof name, "%s.%s", module, suffix);
    const stored_tensor *t = file->tensors;
    while (t < file->tensors + file->n_tensors - 1 && strcmp(t->name, name) != 0)
        t++;
    assert_string_equal(t->name, name);
    return t;
}

static void read_floats(float *values, const stored_tensor *t, int count) {
    assert_int_equal(t->bytes, count * dtype_bytes(t->type));
    dtype_to_float(values, t->data, t->type, count);
}

/* The expert after the last is the shared one. */
static matrix_part expert_part(const safetensors_file *model, int expert, const char *name) {
    char module[MAX_NAME];
    if (expert < N_EXPERTS)
        snprintf(module, sizeof module, "layers.2.ffn.experts.%d.%s", expert, name);
    else
        snprintf(module, sizeof module, "layers.2.ffn.shared_experts.%s", name);
    const stored_tensor *weight = find(model, module, "weight");
    return (matrix_part){.type = expert < N_EXPERTS ? DT_MXFP4 : DT_FP8,
                         .rows = (int32_t)weight->shape[0],
                         .weight = weight,
                         .scale = find(model, module, "scale"),
                         .has_small_blocks = true};
}

static void route(device *d, const routes *chosen, activation *in, mixture_layer layer,
                  const safetensors_file *model) {
    kaon_error err;
    float bias[N_EXPERTS];
    read_floats(bias, find(model, "layers.2.ffn.gate", "bias"), N_EXPERTS);
    layer.bias = to_device(d, bias, sizeof bias);
    const matrix_part gate = {
        .type = DT_BF16, .rows = N_EXPERTS, .weight = find(model, "layers.2.ffn.gate", "weight")};
    activation *logits = new_rows(d, ROWS_SCORES, N_ROWS, N_EXPERTS, NULL);
    d->ops->linear(d, logits, in, d->ops->load_matrix(d, &gate, 1, WIDTH, &err), N_ROWS);
    step_seq prefill = {.n_rows = N_ROWS};
    batch b = harness_batch(d, &prefill, 1, NULL, 0);
    d->ops->route(d, chosen, logits, &layer, &b);
}

static void add_shared(device *d, activation *sum, activation *in, const matrix_part *gate_up,
                       const matrix_part *down) {
    kaon_error err;
    activation *hidden = new_rows(d, ROWS_INPUT, N_ROWS, HIDDEN, NULL);
    activation *result = new_rows(d, ROWS_PRODUCT, N_ROWS, WIDTH, NULL);
    d->ops->linear_gated(d, hidden, FEED_FP8_GROUP, new_rows(d, ROWS_PRODUCT, N_ROWS, 2 * HIDDEN, NULL), in,
                         d->ops->load_matrix(d, gate_up, 2, WIDTH, &err), &unit, N_ROWS);
    d->ops->linear(d, result, hidden, d->ops->load_matrix(d, down, 1, HIDDEN, &err), N_ROWS);
    d->ops->add_rows(d, sum, result, NULL, N_ROWS);
}

static float *run_mixture(device *d, const safetensors_file *model, const float *input) {
    matrix_part gate_up[N_EXPERTS + 1][2], down[N_EXPERTS + 1];
    for (int i = 0; i <= N_EXPERTS; i++) {
        gate_up[i][0] = expert_part(model, i, "w1");
        gate_up[i][1] = expert_part(model, i, "w3");
        down[i] = expert_part(model, i, "w2");
    }
    kaon_error err;
    const mixture_layer layer = {.n_experts = N_EXPERTS,
                                 .n_chosen = N_CHOSEN,
                                 .root_softplus = true,
                                 .weighs_hidden = true,
                                 .renormalises = true,
                                 .scale = 1.5f,
                                 .unit = unit,
                                 .gate_up = d->ops->load_experts(d, gate_up[0], N_EXPERTS, 2, WIDTH, &err),
                                 .down = d->ops->load_experts(d, down, N_EXPERTS, 1, HIDDEN, &err)};
    assert_true(d->ops->prepare_mixture(d, &layer, &err));
    activation *in = new_rows(d, ROWS_INPUT, N_ROWS, WIDTH, input);
    activation *out = new_rows(d, ROWS_PRODUCT, N_ROWS, WIDTH, NULL);
    const int64_t route_bytes = (int64_t)N_ROWS * N_CHOSEN * 4;
    const routes chosen = {d->ops->alloc(d, route_bytes), d->ops->alloc(d, route_bytes)};
    route(d, &chosen, in, layer, model);
    d->ops->run_experts(d, out, in, &chosen, &layer, N_ROWS);
    add_shared(d, out, in, gate_up[N_EXPERTS], &down[N_EXPERTS]);
    return read_back(d, out, FEED_PLAIN, N_ROWS);
}

/* The order of a sum may flip a rounding, so a few rows may differ. Without any one rounding, all do. */
static void most_rows_have_the_bits_of_the_reference(void **state) {
    (void)state;
    if (access(GOLDEN, R_OK) != 0)
        skip();
    safetensors_file model, expected;
    kaon_error err;
    assert_true(safetensors_open(&model, GOLDEN "model.safetensors", &err));
    assert_true(safetensors_open(&expected, GOLDEN "expected.safetensors", &err));
    static float input[N_ROWS * WIDTH], want[N_ROWS * WIDTH];
    read_floats(input, find(&expected, "b.layer2", "ffn_in"), COUNT_OF(input));
    read_floats(want, find(&expected, "b.layer2", "ffn_out"), COUNT_OF(want));
    device *d = harness_open_with((device_options){.max_rows = N_ROWS, .rounds_as_trained = true});
    float *got = run_mixture(d, &model, input);
    int n_equal = 0;
    for (int64_t row = 0; row < N_ROWS; row++) {
        double error = relative_error(got + row * WIDTH, want + row * WIDTH, WIDTH);
        assert_true(error < 0.02);
        n_equal += error == 0;
    }
    assert_true(n_equal > N_ROWS * 3 / 4);
    free(got);
    d->ops->close(d);
    safetensors_close(&model);
    safetensors_close(&expected);
}

int main(int argc, char **argv) {
    harness_init(argc, argv);
    const struct CMUnitTest tests[] = {cmocka_unit_test(most_rows_have_the_bits_of_the_reference)};
    return HARNESS_HAS(linear_groups) ? cmocka_run_group_tests(tests, NULL, NULL) : 0;
}
