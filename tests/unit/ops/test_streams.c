/* Hyper-connections and Engram's gate, against FP64. */
#include "harness.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

enum { N_ROWS = 7, PRE = N_STREAMS, POST = 2 * N_STREAMS, MIXING = 3 * N_STREAMS };

typedef struct {
    int32_t width;
    bool rounds;
    int32_t n_rounds;
} stream_case;

/* With few rounds the matrix has not settled, so their order and number show. */
static const stream_case cases[] = {
    {256, true, 20}, {5120, true, 20}, {160, true, 2},    {32, true, 1}, {256, false, 20},
    {45, false, 2},  {3, false, 1},    {5120, false, 20}, {45, true, 3},
};

/* The GPU takes the first few: it always rounds, and needs whole groups. */
static int n_cases(void) {
    return harness_on_cuda() ? 4 : COUNT_OF(cases);
}

/* The device's rows have one more, which is poisoned. */
typedef struct {
    stream_case c;
    device *d;
    residual_streams s;
    float *values, *weights; /* what the device was given */
} fixture;

/* Exact in BF16. Row 0 is all zeros, as padding may be, and the others shrink to below an epsilon of 1e-6. */
static float *random_rows(uint64_t seed, int32_t width) {
    float *values = random_floats(seed, (int64_t)(N_ROWS + 1) * width, 0.2f, 3);
    for (int64_t i = 0; i < (int64_t)(N_ROWS + 1) * width; i++) {
        int row = (int)(i / width);
        values[i] = row == 0 ? 0 : row == N_ROWS ? NAN : ldexpf(values[i], 3 - 3 * row);
    }
    round_through(values, DT_BF16, (int64_t)N_ROWS * width);
    return values;
}

static void prepare(device *d, int32_t width) {
    kaon_error err;
    assert_true(!d->ops->prepare_streams || d->ops->prepare_streams(d, width, &err));
}

static fixture open_fixture(stream_case c) {
    fixture f = {.c = c, .values = random_rows(1, N_STREAMS * c.width)};
    f.d = harness_open_with(
        (device_options){.threads = 3, .max_rows = N_ROWS + 1, .rounds_as_trained = c.rounds});
    prepare(f.d, c.width);
    f.weights = random_floats(2, (int64_t)(N_ROWS + 1) * N_STREAM_WEIGHTS, 0.5f, 0.5f);
    f.s.values = new_rows(f.d, ROWS_PLAIN, N_ROWS + 1, N_STREAMS * c.width, f.values);
    f.s.weights = new_rows(f.d, ROWS_SCORES, N_ROWS + 1, N_STREAM_WEIGHTS, f.weights);
    return f;
}

static void close_fixture(fixture *f) {
    f->d->ops->close(f->d);
    free(f->values);
    free(f->weights);
}

static const float *upload(const fixture *f, const float *values, int64_t count) {
    return to_device(f->d, values, count * (int64_t)sizeof *values);
}

static void round_if_trained(const fixture *f, float *values, int32_t count) {
    if (f->c.rounds)
        round_through(values, DT_BF16, count);
}

/* FP32 sums of a few terms are within 1e-6. They round to another BF16 than FP64's only next to a tie, which
 * leaves a row within 5e-4; one rounding that is left out costs 1.5e-3. */
static void assert_rows_near(const fixture *f, activation *rows, const float *want) {
    float *got = read_back(f->d, rows, FEED_PLAIN, N_ROWS + 1);
    for (int64_t row = 0, width = rows->width; row < N_ROWS; row++)
        assert_true(relative_error(got + row * width, want + row * width, width) <
                    (f->c.rounds ? 5e-4 : 1e-6));
    assert_poisoned(got + (int64_t)N_ROWS * rows->width, rows->width);
    free(got);
}

static double exact_inverse_rms(const float *values, int32_t count, double eps) {
    double squares = 0;
    for (int32_t i = 0; i < count; i++)
        squares += (double)values[i] * values[i];
    return 1 / sqrt(squares / count + eps);
}

static double exact_sigmoid(double x) {
    return 1 / (1 + exp(-x));
}

static void exact_update(const fixture *f, float *streams, float *weights, const float *update) {
    for (int64_t i = 0, width = f->c.width; i < width; i++) {
        double sums[N_STREAMS];
        for (int k = 0; k < N_STREAMS; k++) {
            sums[k] = (double)weights[POST + k] * update[i];
            for (int j = 0; j < N_STREAMS; j++)
                sums[k] += (double)weights[MIXING + j * N_STREAMS + k] * streams[j * width + i];
        }
        for (int k = 0; k < N_STREAMS; k++)
            streams[k * width + i] = (float)sums[k];
    }
    round_if_trained(f, streams, N_STREAMS * f->c.width);
    memcpy(weights, weights + PRE, N_STREAMS * sizeof *weights);
}

static void exact_sum(const fixture *f, float *out, const float *streams, const float *shares) {
    for (int64_t i = 0, width = f->c.width; i < width; i++) {
        double sum = 0;
        for (int j = 0; j < N_STREAMS; j++)
            sum += (double)shares[j] * streams[j * width + i];
        out[i] = (float)sum;
    }
    round_if_trained(f, out, f->c.width);
}

static void exact_norm(const fixture *f, float *values, const rms_norm *norm) {
    double scale = exact_inverse_rms(values, f->c.width, norm->eps);
    for (int32_t i = 0; i < f->c.width; i++)
        values[i] = (float)(values[i] * scale * norm->weight[i]);
    round_if_trained(f, values, f->c.width);
}

static void divide_by_sums(double m[N_STREAMS][N_STREAMS], bool of_columns, double eps) {
    double sums[N_STREAMS] = {0};
    for (int j = 0; j < N_STREAMS; j++)
        for (int k = 0; k < N_STREAMS; k++)
            sums[of_columns ? k : j] += m[j][k];
    for (int j = 0; j < N_STREAMS; j++)
        for (int k = 0; k < N_STREAMS; k++)
            m[j][k] /= sums[of_columns ? k : j] + eps;
}

static void exact_weights(float *weights, const float *streams, int32_t count, const stream_site *site) {
    double m[N_STREAM_LOGITS] = {0}, mixing[N_STREAMS][N_STREAMS];
    double scale = exact_inverse_rms(streams, count, site->rms_eps);
    for (int64_t n = 0; n < N_STREAM_LOGITS; n++)
        for (int32_t i = 0; i < count; i++)
            m[n] += (double)site->projection[n * count + i] * streams[i] * scale;
    for (int j = 0; j < N_STREAMS; j++) {
        weights[PRE + j] = (float)(exact_sigmoid(site->scales[0] * m[j] + site->bias[j]) + site->eps);
        weights[POST + j] = (float)(2 * exact_sigmoid(site->scales[1] * m[4 + j] + site->bias[4 + j]));
        for (int k = 0; k < N_STREAMS; k++)
            mixing[j][k] = exp(site->scales[2] * m[8 + 4 * j + k] + site->bias[8 + 4 * j + k]);
    }
    divide_by_sums(mixing, false, 0);
    for (int i = 0; i < N_STREAMS * N_STREAMS; i++)
        mixing[i / N_STREAMS][i % N_STREAMS] += site->eps;
    divide_by_sums(mixing, true, site->eps);
    for (int round = 1; round < site->n_rounds; round++) {
        divide_by_sums(mixing, false, site->eps);
        divide_by_sums(mixing, true, site->eps);
    }
    for (int i = 0; i < N_STREAMS * N_STREAMS; i++)
        weights[MIXING + i] = (float)mixing[i / N_STREAMS][i % N_STREAMS];
}

static float *streams_of(const fixture *f, int64_t row) {
    return f->values + row * N_STREAMS * f->c.width;
}

static float *weights_of(const fixture *f, int64_t row) {
    return f->weights + row * N_STREAM_WEIGHTS;
}

/* Logits are FP32 sums of up to 20,480 terms. */
static void assert_weights_near(const fixture *f) {
    float *got = read_back(f->d, f->s.weights, FEED_PLAIN, N_ROWS + 1);
    for (int i = 0; i < (N_ROWS + 1) * N_STREAM_WEIGHTS; i++)
        assert_true(fabsf(got[i] - f->weights[i]) < 1e-5f);
    free(got);
}

static void streams_begin_as_copies(void **state) {
    (void)state;
    for (const stream_case *c = cases; c < cases + n_cases(); c++) {
        fixture f = open_fixture(*c);
        float *in = random_rows(3, c->width);
        f.d->ops->begin_streams(f.d, &f.s, new_rows(f.d, ROWS_PLAIN, N_ROWS, c->width, in), N_ROWS);
        for (int64_t row = 0; row < N_ROWS; row++) {
            for (int32_t i = 0; i < N_STREAMS * c->width; i++)
                streams_of(&f, row)[i] = in[row * c->width + i % c->width];
            memcpy(weights_of(&f, row), (float[N_STREAMS]){1}, sizeof(float[N_STREAMS]));
        }
        assert_rows_near(&f, f.s.values, f.values);
        assert_weights_near(&f);
        free(in);
        close_fixture(&f);
    }
}

/* Applies a random update to the fixture's own copy, and returns it for the device. */
static activation *expect_update(const fixture *f) {
    float *update = random_rows(4, f->c.width);
    for (int64_t row = 0; row < N_ROWS; row++)
        exact_update(f, streams_of(f, row), weights_of(f, row), update + row * f->c.width);
    activation *rows = new_rows(f->d, ROWS_PRODUCT, N_ROWS, f->c.width, update);
    free(update);
    return rows;
}

static void updates_match_fp64(void **state) {
    (void)state;
    for (const stream_case *c = cases; c < cases + n_cases(); c++) {
        fixture f = open_fixture(*c);
        f.d->ops->add_to_streams(f.d, &f.s, expect_update(&f), N_ROWS);
        assert_rows_near(&f, f.s.values, f.values);
        assert_weights_near(&f);
        close_fixture(&f);
    }
}

static void check_read(stream_case c, bool updates, bool projects, bool norms) {
    fixture f = open_fixture(c);
    int32_t all = N_STREAMS * c.width;
    float *projection = random_floats(5, (int64_t)N_STREAM_LOGITS * all, 0, 2 / sqrtf((float)all));
    float *bias = random_floats(6, N_STREAM_LOGITS, 0, 1), *norm = random_floats(7, c.width, 1, 0.5f);
    const float scales[] = {0.7f, 1.3f, 2.1f};
    /* Large epsilons that differ, so that each shows. */
    stream_site host = {projection, bias, scales, 1e-6f, 1e-3f, c.n_rounds, {norm, 1e-5f}}, site = host;
    site.projection = projects ? upload(&f, projection, (int64_t)N_STREAM_LOGITS * all) : NULL;
    site.bias = upload(&f, bias, N_STREAM_LOGITS);
    site.scales = upload(&f, scales, COUNT_OF(scales));
    site.norm.weight = norms ? upload(&f, norm, c.width) : NULL;
    activation *out = new_rows(f.d, ROWS_INPUT, N_ROWS + 1, c.width, NULL);
    f.d->ops->read_streams(f.d, out, FEED_PLAIN, &f.s, updates ? expect_update(&f) : NULL, &site, N_ROWS);
    assert_rows_near(&f, f.s.values, f.values);

    /* From the device's own streams, in case one rounded the other way. */
    free(f.values);
    f.values = read_back(f.d, f.s.values, FEED_PLAIN, N_ROWS);
    float *want = malloc(sizeof(float) * N_ROWS * (size_t)c.width);
    for (int64_t row = 0; row < N_ROWS; row++) {
        exact_sum(&f, want + row * c.width, streams_of(&f, row), weights_of(&f, row));
        if (norms)
            exact_norm(&f, want + row * c.width, &host.norm);
        if (projects)
            exact_weights(weights_of(&f, row), streams_of(&f, row), all, &host);
    }
    assert_rows_near(&f, out, want);
    assert_weights_near(&f);
    free(want);
    free(projection);
    free(bias);
    free(norm);
    close_fixture(&f);
}

static void reads_match_fp64(void **state) {
    (void)state;
    for (const stream_case *c = cases; c < cases + n_cases(); c++)
        for (int form = 0; form < 8; form++)
            check_read(*c, form & 1, form & 2, form & 4);
}

/* Rows of `width` that repeat after N_ROWS. */
static activation *repeating_rows(device *d, rows_kind kind, int32_t n_rows, int32_t width) {
    float *values = random_floats((uint64_t)width, (int64_t)n_rows * width, 0.3f, 1);
    round_through(values, DT_BF16, (int64_t)N_ROWS * width);
    for (int64_t i = (int64_t)N_ROWS * width; i < (int64_t)n_rows * width; i++)
        values[i] = values[i - (int64_t)N_ROWS * width];
    activation *rows = new_rows(d, kind, n_rows, width, values);
    free(values);
    return rows;
}

/* The streams, their weights and both forms of what was read. */
static void read_repeating(device *d, float *results[4], int32_t n_rows, int32_t width,
                           const stream_site *site) {
    const residual_streams s = {repeating_rows(d, ROWS_PLAIN, n_rows, N_STREAMS * width),
                                repeating_rows(d, ROWS_SCORES, n_rows, N_STREAM_WEIGHTS)};
    activation *out = new_rows(d, ROWS_INPUT, n_rows, width, NULL);
    d->ops->read_streams(d, out, FEED_PLAIN | FEED_FP8_GROUP, &s,
                         repeating_rows(d, ROWS_PRODUCT, n_rows, width), site, n_rows);
    results[0] = read_back(d, s.values, FEED_PLAIN, n_rows);
    results[1] = read_back(d, s.weights, FEED_PLAIN, n_rows);
    results[2] = read_back(d, out, FEED_PLAIN, n_rows);
    results[3] = read_back(d, out, FEED_FP8_GROUP, n_rows);
}

static void cuda_many_rows_give_the_bits_of_few(void **state) {
    (void)state;
    enum { MANY = 2100, WIDTH = 1056, COUNT = N_STREAM_LOGITS * N_STREAMS * WIDTH };
    const int32_t widths[] = {N_STREAMS * WIDTH, N_STREAM_WEIGHTS, WIDTH, WIDTH};
    device *d = harness_open_with((device_options){.max_rows = MANY, .rounds_as_trained = true});
    prepare(d, WIDTH);
    float *values = random_floats(1, COUNT, 0, 0.1f), *few[4], *many[4];
    const float *weights = to_device(d, values, COUNT * sizeof *values);
    const stream_site site = {weights, weights, weights, 1e-20f, 1e-6f, 20, {weights, 1e-20f}};
    read_repeating(d, few, N_ROWS, WIDTH, &site);
    read_repeating(d, many, MANY, WIDTH, &site);
    round_through_packing(few[3], few[2], PACKED_FP8, N_ROWS * WIDTH);
    for (int i = 0; i < COUNT_OF(widths); i++) {
        for (int64_t row = 0; row < MANY; row += N_ROWS)
            assert_true(relative_error(many[i] + row * widths[i], few[i], (int64_t)N_ROWS * widths[i]) == 0);
        free(few[i]);
        free(many[i]);
    }
    free(values);
    d->ops->close(d);
}

static void averages_fill_only_their_columns(void **state) {
    (void)state;
    for (const stream_case *c = cases; c < cases + n_cases(); c++) {
        fixture f = open_fixture(*c);
        float *want = random_rows(8, 3 * c->width);
        activation *out = new_rows(f.d, ROWS_INPUT, N_ROWS + 1, 3 * c->width, want);
        f.d->ops->average_streams(f.d, out, c->width, &f.s, N_ROWS);
        for (int64_t row = 0; row < N_ROWS; row++)
            exact_sum(&f, want + (3 * row + 1) * c->width, streams_of(&f, row),
                      (float[]){0.25f, 0.25f, 0.25f, 0.25f});
        assert_rows_near(&f, out, want);
        free(want);
        close_fixture(&f);
    }
}

static void exact_engram(const fixture *f, float *stream, const float *key, const float *value,
                         const float *weights, double eps) {
    int32_t width = f->c.width;
    double match = 0;
    for (int32_t i = 0; i < width; i++)
        match += (double)stream[i] * weights[i] * key[i];
    match *= exact_inverse_rms(stream, width, eps) * exact_inverse_rms(key, width, eps) / sqrt(width);
    double gate = exact_sigmoid(copysign(sqrt(fmax(fabs(match), 1e-6)), match));
    for (int32_t i = 0; i < width; i++)
        stream[i] = (float)(stream[i] + gate * value[i]);
    round_if_trained(f, stream, width);
}

static void engrams_pass_their_gates(void **state) {
    (void)state;
    for (const stream_case *c = cases; c < cases + n_cases(); c++) {
        fixture f = open_fixture(*c);
        int32_t all = N_STREAMS * c->width, in_width = all + c->width;
        float *in = random_rows(9, in_width), *weights = random_floats(10, all, 0.5f, 1);
        /* The last stream's match is 0, which is raised to the floor. */
        memset(weights + all - c->width, 0, sizeof(float) * (size_t)c->width);
        engram_layer layer = {.gate_weights = upload(&f, weights, all), .rms_eps = 1e-6f};
        f.d->ops->add_engrams(f.d, &f.s, new_rows(f.d, ROWS_PRODUCT, N_ROWS, in_width, in), &layer, N_ROWS);
        for (int64_t row = 0; row < N_ROWS; row++)
            for (int32_t at = 0; at < all; at += c->width)
                exact_engram(&f, streams_of(&f, row) + at, in + row * in_width + at,
                             in + row * in_width + all, weights + at, layer.rms_eps);
        assert_rows_near(&f, f.s.values, f.values);
        free(in);
        free(weights);
        close_fixture(&f);
    }
}

int main(int argc, char **argv) {
    harness_init(argc, argv);
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(streams_begin_as_copies),  cmocka_unit_test(updates_match_fp64),
        cmocka_unit_test(reads_match_fp64),         cmocka_unit_test(averages_fill_only_their_columns),
        cmocka_unit_test(engrams_pass_their_gates), cmocka_unit_test(cuda_many_rows_give_the_bits_of_few),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
