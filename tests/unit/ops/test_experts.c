/* load_experts, prepare_mixture and run_experts, on routes that the tests choose. */
#include "stored_experts.h"
#include "stored_matrix.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

enum { MAX_ROWS = 600, FEW_ROWS = 64 };

#define SITU                                                                                                 \
    { UNIT_SITU, 1.5f, 2.5f }
#define SWIGLU                                                                                               \
    { UNIT_SWIGLU, 0, 0 }

typedef struct {
    dtype type;
    int32_t n_experts, n_chosen, cols, hidden, width;
    gated_unit unit;
    scaled_format online_gate_up, online_down;
} mixture_case;

static mixture_case cases[] = {
    {.type = DT_BF16, .n_experts = 9, .n_chosen = 3, .cols = 45, .hidden = 19, .width = 37, .unit = SITU},
    {.type = DT_BF16, .n_experts = 70, .n_chosen = 8, .cols = 64, .hidden = 32, .width = 64},
    {.type = DT_FP8, .n_experts = 5, .n_chosen = 2, .cols = 264, .hidden = 136, .width = 200},
    {.type = DT_MXFP4, .n_experts = 12, .n_chosen = 4, .cols = 160, .hidden = 96, .width = 160, .unit = SITU},
    {.type = DT_F16, .n_experts = 3, .n_chosen = 3, .cols = 1100, .hidden = 8, .width = 1100},
    {.type = DT_F32, .n_experts = 1, .n_chosen = 1, .cols = 3, .hidden = 1, .width = 5},
};

/* The ways of a GPU's kernels for few rows: several spans of columns, and a last one that is short; more
 * strips than SMs; more choices than partial sums; and every format on either side. */
static const mixture_case wide_cases[] = {
    {DT_BF16, 24, 10, 392, 200, 516, SITU, UNSCALED, UNSCALED},
    {DT_FP8, 20, 9, 640, 384, 384, SWIGLU, UNSCALED, UNSCALED},
    {DT_FP8, 3, 3, 128, 128, 4, SWIGLU, UNSCALED, UNSCALED},
    {DT_MXFP4, 40, 16, 1184, 352, 256, SITU, UNSCALED, UNSCALED},
    {DT_MXFP4, 33, 32, 96, 32, 64, SWIGLU, UNSCALED, UNSCALED},
    {DT_BF16, 7, 2, 384, 1152, 136, SITU, SCALED_FP8_ROWS, SCALED_FP8_ROWS},
    {DT_BF16, 7, 2, 256, 128, 128, SITU, SCALED_FP8_BLOCKS, UNSCALED},
    {DT_BF16, 257, 9, 8, 8, 8, SWIGLU, UNSCALED, UNSCALED},
    {DT_BF16, MAX_EXPERTS, 32, 8, 8, 8, SWIGLU, UNSCALED, UNSCALED},
    {DT_BF16, 513, 11, 8, 8, 8, SWIGLU, UNSCALED, UNSCALED}, /* Qwen3.5-397B's, with its shared expert */
};

typedef struct {
    device *d;
    stored_experts gate_up, down;
    mixture_layer layer;
    activation *in, *out;
    routes on_device;
    float *input, *poison, *weights; /* on the host, for MAX_ROWS */
    int32_t *experts;
} fixture;

/* Expert 0 is in nearly every row, so that it has far more than any other, and the last is seldom taken. */
static void draw_experts(int32_t *experts, const mixture_case *c, uint64_t row) {
    for (int32_t expert = 0, n = 0; n < c->n_chosen; expert++) {
        float chance = (float)(c->n_chosen - n) / (float)(c->n_experts - expert);
        if (unit_float(mix64(row * MAX_EXPERTS + (uint64_t)expert)) <
            (expert ? chance : fmaxf(chance, 0.95f)))
            experts[n++] = expert;
    }
}

/* A test of the CPU alone gives its number of threads. */
static fixture fixture_open(const mixture_case *c, int threads) {
    const device_options options = {.threads = threads,
                                    .max_rows = MAX_ROWS,
                                    .max_seqs = 1,
                                    .quantises_inputs = c->online_gate_up || c->online_down,
                                    .one_launch_layers = TUNING_ON};
    kaon_error err;
    device *d = threads ? device_open(DEVICE_CPU, &options, &err) : harness_open_with(options);
    int64_t n_routes = (int64_t)MAX_ROWS * c->n_chosen;
    fixture f = {.d = d,
                 .gate_up = stored_experts_make(
                     &(experts_shape){c->type, c->online_gate_up, c->n_experts, 2, c->hidden, c->cols}, 1),
                 .down = stored_experts_make(
                     &(experts_shape){c->type, c->online_down, c->n_experts, 1, c->width, c->hidden}, 2),
                 .in = d->ops->new_activation(d, ROWS_INPUT, MAX_ROWS, c->cols),
                 .out = d->ops->new_activation(d, ROWS_PRODUCT, MAX_ROWS, c->width),
                 .on_device = {d->ops->alloc(d, n_routes * 4), d->ops->alloc(d, n_routes * 4)},
                 .input = random_floats(3, (int64_t)MAX_ROWS * c->cols, 0, 3),
                 .poison = random_floats(0, (int64_t)MAX_ROWS * c->width, NAN, 0),
                 .weights = random_floats(4, n_routes, 0.6f, 0.5f),
                 .experts = malloc(sizeof(int32_t) * (size_t)n_routes)};
    round_through(f.input, DT_BF16, (int64_t)MAX_ROWS * c->cols);
    for (int64_t row = 0; row < MAX_ROWS; row++)
        draw_experts(f.experts + row * c->n_chosen, c, (uint64_t)row);
    stored_experts_load(d, &f.gate_up);
    stored_experts_load(d, &f.down);
    stored_experts_round(&f.gate_up, d);
    stored_experts_round(&f.down, d);
    f.layer = (mixture_layer){.n_experts = c->n_experts,
                              .n_chosen = c->n_chosen,
                              .unit = c->unit,
                              .gate_up = f.gate_up.loaded,
                              .down = f.down.loaded};
    if (!d->ops->prepare_mixture(d, &f.layer, &err))
        fail_msg("%s", err.message);
    return f;
}

static void fixture_close(fixture *f) {
    f->d->ops->close(f->d);
    stored_experts_free(&f->gate_up);
    stored_experts_free(&f->down);
    free(f->input);
    free(f->poison);
    free(f->weights);
    free(f->experts);
}

/* Runs the fixture's rows from `first` on as a batch of their own. The caller frees the result. */
static float *run(const fixture *f, int64_t first, int32_t n_rows) {
    device *d = f->d;
    int64_t k = f->layer.n_chosen, width = f->out->width;
    /* A GPU's partial sums have no row after the 64th. */
    int32_t n_guarded = min_int(n_rows + 1, n_rows <= FEW_ROWS ? FEW_ROWS : MAX_ROWS);
    d->ops->write_rows(d, f->in, f->input + first * f->in->width, n_rows);
    d->ops->write_rows(d, f->out, f->poison, n_guarded);
    d->ops->copy(d, f->on_device.experts, f->experts + first * k, n_rows * k * 4);
    d->ops->copy(d, f->on_device.weights, f->weights + first * k, n_rows * k * 4);
    poison_scratch(d);
    d->ops->run_experts(d, f->out, f->in, &f->on_device, &f->layer, n_rows);
    float *got = read_back(d, f->out, FEED_PLAIN, n_guarded);
    assert_poisoned(got + n_rows * width, (int32_t)((n_guarded - n_rows) * width));
    return got;
}

static void check_row(const fixture *f, const float *got, int64_t row) {
    int32_t width = f->out->width, k = f->layer.n_chosen;
    double *sum = calloc((size_t)width, sizeof *sum);
    float *want = malloc(sizeof(float) * (size_t)width);
    int32_t cols = f->in->width;
    float *input =
        memcpy(malloc(sizeof(float) * (size_t)cols), f->input + row * cols, sizeof(float) * (size_t)cols);
    if (f->layer.gate_up->input != FEED_PLAIN)
        round_to_fp8(input, 1, cols, 1, f->layer.gate_up->input == FEED_FP8 ? FP8_BLOCK : cols);
    for (int64_t i = row * k; i < (row + 1) * k; i++)
        add_exact_expert(sum, &f->gate_up, &f->down, &f->layer.unit, f->experts[i], f->weights[i], input);
    free(input);
    for (int32_t i = 0; i < width; i++)
        want[i] = (float)sum[i];
    /* Two products and a unit. A GPU rounds the rows between them, to BF16 or for FP8 products to E4M3, and
     * with many rows each result too. Half a step is 2^-8 or 2^-4 of a value at most, and 0.43 of that in the
     * mean square: this is 7 deviations of a sum. */
    double slack = f->d->kind == DEVICE_CPU ? 1e-5 : f->layer.down->input == FEED_PLAIN ? 0x1p-6 : 0x3p-4;
    assert_row_near(f->d, FEED_PLAIN, got + row * width, want, width, slack);
    free(sum);
    free(want);
}

/* The last row and every `step`th before it. */
static void run_and_check(const fixture *f, int32_t n_rows, int step) {
    float *got = run(f, 0, n_rows);
    for (int32_t row = n_rows - 1; row >= 0; row -= step)
        check_row(f, got, row);
    free(got);
}

static void matches_fp64(void **state) {
    (void)state;
    for (const mixture_case *c = cases; c < cases + COUNT_OF(cases); c++) {
        fixture f = fixture_open(c, 0);
        run_and_check(&f, 1, 1);
        run_and_check(&f, 17, 1);
        run_and_check(&f, MAX_ROWS, 11);
        fixture_close(&f);
    }
}

static void takes_every_row_count(void **state) {
    (void)state;
    fixture f = fixture_open(&cases[0], 0);
    for (int32_t n_rows = 1; n_rows <= 64; n_rows++)
        run_and_check(&f, n_rows, 1);
    fixture_close(&f);
}

static void make_padding(const fixture *f, int64_t row) {
    for (int64_t i = row * f->layer.n_chosen; i < (row + 1) * f->layer.n_chosen; i++) {
        f->experts[i] = NO_EXPERT;
        f->weights[i] = NAN;
    }
    memset(f->input + row * f->in->width, 0xff, sizeof(float) * (size_t)f->in->width);
}

static void padding_is_zero_and_broken_rows_fail_alone(void **state) {
    (void)state;
    enum { N_ROWS = 9, NAN_INPUT = 2, INFINITE_INPUT = 4, NAN_WEIGHT = 6, PADDING = 0x10b };
    for (const mixture_case *c = cases; c < cases + COUNT_OF(cases); c++) {
        fixture f = fixture_open(c, 0);
        for (int row = 0; row < N_ROWS; row++)
            if (PADDING >> row & 1)
                make_padding(&f, row);
        f.input[NAN_INPUT * c->cols] = NAN;
        f.input[INFINITE_INPUT * c->cols] = INFINITY;
        f.weights[NAN_WEIGHT * c->n_chosen] = NAN;
        /* The first batch is padding alone. */
        for (int n_rows = 2; n_rows <= N_ROWS; n_rows++) {
            float *got = run(&f, 0, n_rows);
            for (int64_t row = 0; row < n_rows; row++) {
                for (int32_t i = 0; PADDING >> row & 1 && i < c->width; i++)
                    assert_true(got[row * c->width + i] == 0);
                if (row == NAN_INPUT || row == NAN_WEIGHT)
                    assert_poisoned(got + row * c->width, c->width);
                else if (row != INFINITE_INPUT && !(PADDING >> row & 1))
                    check_row(&f, got, row);
            }
            free(got);
        }
        /* Nothing of it stays behind in the scratch, whose layout changes with the count. */
        memcpy(f.input, f.input + (int64_t)N_ROWS * c->cols, sizeof(float) * (size_t)c->cols);
        draw_experts(f.experts, c, 0);
        memcpy(f.weights, f.weights + (int64_t)N_ROWS * c->n_chosen, sizeof(float) * (size_t)c->n_chosen);
        run_and_check(&f, 1, 1);
        fixture_close(&f);
    }
}

static void reads_no_expert_that_was_not_chosen(void **state) {
    (void)state;
    enum { N_ROWS = 2 };
    for (const mixture_case *c = cases; c < cases + COUNT_OF(cases); c++) {
        fixture f = fixture_open(c, 0);
        for (int32_t expert = 0; expert < c->n_experts; expert++) {
            bool is_chosen = false;
            for (int i = 0; i < N_ROWS * c->n_chosen; i++)
                is_chosen |= f.experts[i] == expert;
            if (!is_chosen) {
                stored_experts_forbid(&f.gate_up, expert);
                stored_experts_forbid(&f.down, expert);
            }
        }
        run_and_check(&f, N_ROWS, 1);
        fixture_close(&f);
    }
}

static void assert_refused(device *d, mixture_layer layer, const char *cause) {
    kaon_error err;
    assert_false(d->ops->prepare_mixture(d, &layer, &err));
    if (!strstr(err.message, cause))
        fail_msg("\"%s\" does not say \"%s\"", err.message, cause);
}

static void refuses_what_does_not_fit_together(void **state) {
    (void)state;
    fixture f = fixture_open(&cases[0], 0);
    mixture_layer bad[] = {f.layer, f.layer, f.layer, f.layer, f.layer};
    bad[0].n_experts = MAX_EXPERTS + 1;
    bad[1].n_chosen = 10;
    bad[2].n_experts = 8;
    bad[3].down = f.layer.gate_up;
    bad[4].unit.up_bound = 0;
    static const char *const causes[] = {"not 4097", "of the 9 experts, not 10", "8 experts has 9", "38 rows",
                                         "positive"};
    for (int i = 0; i < COUNT_OF(bad); i++)
        assert_refused(f.d, bad[i], causes[i]);

    kaon_error err;
    const matrix_part uneven[] = {{.type = DT_BF16, .rows = 8}, {.type = DT_BF16, .rows = 16}};
    assert_null(f.d->ops->load_experts(f.d, uneven, 2, 1, 32, &err));
    assert_non_null(strstr(err.message, "expert 1 differs"));
    fixture_close(&f);
}

static void cpu_rows_do_not_depend_on_neighbours_or_threads(void **state) {
    (void)state;
    for (const mixture_case *c = cases; c < cases + COUNT_OF(cases); c++) {
        fixture whole = fixture_open(c, 1), piece = fixture_open(c, 3);
        float *want = run(&whole, 0, MAX_ROWS);
        for (int32_t first = 0, count = 1; first < MAX_ROWS; first += count, count += 1 + count / 2) {
            count = min_int(count, MAX_ROWS - first);
            float *got = run(&piece, first, count);
            assert_memory_equal(got, want + (int64_t)first * c->width,
                                sizeof(float) * (size_t)count * (size_t)c->width);
            free(got);
        }
        free(want);
        fixture_close(&whole);
        fixture_close(&piece);
    }
}

static void cuda_few_rows_match_fp64_and_stand_alone(void **state) {
    (void)state;
    for (const mixture_case *c = wide_cases; c < wide_cases + COUNT_OF(wide_cases); c++) {
        fixture f = fixture_open(c, 0);
        float *want = run(&f, 0, FEW_ROWS);
        for (int32_t row = 0; row < FEW_ROWS; row += 9)
            check_row(&f, want, row);
        for (int32_t first = 0, count = 1; first < FEW_ROWS; first += count, count = 2 * count + 1) {
            count = min_int(count, FEW_ROWS - first);
            float *got = run(&f, first, count);
            assert_memory_equal(got, want + (int64_t)first * c->width,
                                sizeof(float) * (size_t)count * (size_t)c->width);
            free(got);
        }
        free(want);
        fixture_close(&f);
    }
}

static void cuda_mxfp4_scales_of_any_size_work(void **state) {
    (void)state;
    static const mixture_case c = {DT_MXFP4, 4, 2, 256, 64, 64, SWIGLU, UNSCALED, UNSCALED};
    static const int exponents[] = {-100, 4, 6, 100};
    fixture f = fixture_open(&c, 0);
    float *want = run(&f, 0, 9);
    fixture_close(&f);
    for (const int *exponent = exponents; exponent < exponents + COUNT_OF(exponents); exponent++) {
        f = fixture_open(&c, 0);
        stored_experts_shift_scales(&f.gate_up, *exponent);
        stored_experts_load(f.d, &f.gate_up);
        f.layer.gate_up = f.gate_up.loaded;
        for (int i = 0; i < 9 * c.cols; i++)
            f.input[i] = ldexpf(f.input[i], -*exponent);
        float *got = run(&f, 0, 9);
        assert_memory_equal(got, want, sizeof(float) * 9 * (size_t)c.width);
        free(got);
        fixture_close(&f);
    }
    free(want);
}

/* Every fifth row from `first_padding` on is padding, and holds NaN. */
static void check_route_and_run(const fixture *f, int32_t n_rows, int first_padding) {
    device *d = f->d;
    const mixture_layer *layer = &f->layer;
    int64_t width = f->out->width, n_inputs = (int64_t)n_rows * f->in->width;
    step_seq seqs[FEW_ROWS];
    float *values = random_floats((uint64_t)n_rows, (int64_t)n_rows * layer->n_experts, 0, 3);
    float *input =
        memcpy(malloc(sizeof(float) * (size_t)n_inputs), f->input, sizeof(float) * (size_t)n_inputs);
    for (int64_t row = 0; row < n_rows; row++) {
        seqs[row] =
            (step_seq){.seat = row % 5 == first_padding ? -1 : (int32_t)row, .n_rows = 1, .tokens_at = -1};
        if (seqs[row].seat < 0)
            values[row * layer->n_experts] = input[row * f->in->width] = NAN;
    }
    batch b = harness_batch(d, seqs, n_rows, NULL, 0);
    activation *logits = new_rows(d, ROWS_SCORES, n_rows, layer->n_experts, values);
    d->ops->write_rows(d, f->in, input, n_rows);
    d->ops->route(d, &f->on_device, logits, layer, &b);
    /* Given the routes, a shared expert is like any other. */
    mixture_layer all_alike = *layer;
    all_alike.shared = SHARED_APART;
    d->ops->run_experts(d, f->out, f->in, &f->on_device, &all_alike, n_rows);
    float *want = read_back(d, f->out, FEED_PLAIN, n_rows);
    bool holds_all = layer->down->count == layer->n_experts;
    for (int64_t row = 0; row < n_rows; row++) {
        float size = fabsf(want[row * width]);
        assert_true(seqs[row].seat < 0 ? size == 0 : size > 0 || (size == 0 && !holds_all));
    }
    for (int at_once = 0; at_once < 2; at_once++) {
        d->ops->write_rows(d, f->out, f->poison, n_rows);
        if (at_once)
            d->ops->begin_one_launch(d, &b);
        d->ops->route_and_run(d, f->out, f->in, &f->on_device, logits, layer, &b);
        if (at_once)
            d->ops->end_one_launch(d);
        float *got = read_back(d, f->out, FEED_PLAIN, n_rows);
        assert_memory_equal(got, want, sizeof(float) * (size_t)(n_rows * width));
        free(got);
    }
    free(values);
    free(input);
    free(want);
}

static void cuda_route_and_run_equals_its_two_steps(void **state) {
    (void)state;
    static const int32_t row_counts[] = {1, 3, 9, 16, 17};
    for (int i = 0; i < COUNT_OF(wide_cases); i++) {
        fixture f = fixture_open(&wide_cases[i], 0);
        f.layer.sigmoid = i % 2;
        f.layer.weighs_hidden = f.layer.root_softplus = !f.layer.sigmoid && f.layer.unit.kind == UNIT_SWIGLU;
        f.layer.renormalises = true;
        f.layer.scale = 1.5f;
        f.layer.shared = (shared_place)((i + 1) % 3);
        for (int j = 0; j < COUNT_OF(row_counts); j++)
            check_route_and_run(&f, row_counts[j], 2);
        check_route_and_run(&f, 1, 0);
        fixture_close(&f);
    }
}

static void cuda_refuses_rows_that_it_cannot_copy(void **state) {
    (void)state;
    device *d = harness_open(1, 1);
    kaon_error err;
    const matrix_part parts[] = {{.type = DT_BF16, .rows = 12}, {.type = DT_BF16, .rows = 12}};
    const mixture_layer layer = {.n_experts = 1,
                                 .n_chosen = 1,
                                 .gate_up = d->ops->load_experts(d, parts, 1, 2, 12, &err),
                                 .down = d->ops->load_experts(d, parts, 1, 1, 12, &err)};
    assert_true(layer.gate_up && layer.down);
    assert_refused(d, layer, "multiples of 8");
    d->ops->close(d);
}

static const matrix *load_one(device *d, const stored_experts *s, int64_t expert) {
    kaon_error err;
    const matrix *w =
        d->ops->load_matrix(d, s->parts + expert * s->shape.n_parts, s->shape.n_parts, s->shape.cols, &err);
    assert_non_null(w);
    return w;
}

/* Runs one expert on every row as a dense layer, and adds it to the rows that chose it. */
static void add_dense_expert(float *sums, const fixture *f, int32_t expert, int32_t n_rows) {
    device *d = f->d;
    const matrix *gate_up = load_one(d, &f->gate_up, expert), *down = load_one(d, &f->down, expert);
    activation *hidden = new_rows(d, ROWS_INPUT, n_rows, down->cols, NULL);
    d->ops->linear_gated(d, hidden, down->input, new_rows(d, ROWS_PRODUCT, n_rows, gate_up->rows, NULL),
                         f->in, gate_up, &f->layer.unit, n_rows);
    d->ops->linear(d, f->out, hidden, down, n_rows);
    float *result = read_back(d, f->out, FEED_PLAIN, n_rows);
    for (int64_t visit = 0; visit < (int64_t)n_rows * f->layer.n_chosen; visit++) {
        int64_t start = visit / f->layer.n_chosen * down->rows;
        for (int64_t i = start; f->experts[visit] == expert && i < start + down->rows; i++)
            sums[i] = fmaf(result[i], f->weights[visit], sums[i]);
    }
    free(result);
}

static void cpu_quantised_experts_equal_dense_layers(void **state) {
    (void)state;
    enum { N_ROWS = 21 };
    static const scaled_format formats[][2] = {{SCALED_FP8_ROWS, SCALED_FP8_ROWS},
                                               {SCALED_FP8_BLOCKS, SCALED_FP8_BLOCKS},
                                               {SCALED_FP8_BLOCKS, UNSCALED},
                                               {SCALED_MXFP4, SCALED_FP8_ROWS}};
    static const feed inputs[N_ONLINE_FORMATS] = {FEED_PLAIN, FEED_FP8_ROW, FEED_FP8, FEED_PLAIN};
    for (int i = 0; i < COUNT_OF(formats); i++) {
        mixture_case c = {DT_BF16, 4, 3, 256, 160, 72, SITU, formats[i][0], formats[i][1]};
        fixture f = fixture_open(&c, 2);
        assert_int_equal(f.layer.gate_up->input, inputs[c.online_gate_up]);
        assert_int_equal(f.layer.down->input, inputs[c.online_down]);
        size_t n_values = (size_t)N_ROWS * (size_t)c.width;
        float *got = run(&f, 0, N_ROWS), *want = calloc(n_values, sizeof *want);
        for (int32_t expert = 0; expert < c.n_experts; expert++)
            add_dense_expert(want, &f, expert, N_ROWS);
        assert_memory_equal(got, want, n_values * sizeof *want);
        free(got);
        free(want);
        fixture_close(&f);
    }
}

static void check_clamped(const mixture_case *c) {
    fixture f = fixture_open(c, 0);
    f.layer.unit = (gated_unit){UNIT_CLAMPED, 1, 2};
    f.layer.weighs_hidden = true;
    kaon_error err;
    assert_true(f.d->ops->prepare_mixture(f.d, &f.layer, &err));
    run_and_check(&f, 1, 1);
    run_and_check(&f, MAX_ROWS, 11);
    f.input[0] = f.weights[f.layer.n_chosen] = NAN;
    float *got = run(&f, 0, 3);
    assert_poisoned(got, 2 * f.out->width);
    check_row(&f, got, 2);
    free(got);
    f.layer.unit.gate_bound = 0;
    assert_refused(f.d, f.layer, "clamped SwiGLU's bounds must be positive");
    fixture_close(&f);
}

static void clamped_experts_may_weigh_their_hidden_rows(void **state) {
    (void)state;
    for (int i = 0; i < 4; i++)
        check_clamped(&cases[i]);
}

static void cuda_clamped_experts_may_be_fp8(void **state) {
    (void)state;
    check_clamped(&wide_cases[1]);
    check_clamped(&wide_cases[5]);
}

static const expert_matrices *load_some(device *d, const stored_experts *s, int32_t first, int32_t count) {
    kaon_error err;
    const matrix_part *parts = s->parts + (int64_t)first * s->shape.n_parts;
    return d->ops->load_experts(d, parts, count, s->shape.n_parts, s->shape.cols, &err);
}

static fixture open_rank(const mixture_case *c, int32_t first, int32_t count) {
    fixture f = fixture_open(c, 0);
    f.layer.first_held = first;
    f.layer.gate_up = load_some(f.d, &f.gate_up, first, count);
    f.layer.down = load_some(f.d, &f.down, first, count);
    kaon_error err;
    assert_true(f.d->ops->finish_loading(f.d, &err) && f.d->ops->prepare_mixture(f.d, &f.layer, &err));
    return f;
}

/* With the other experts' weights at 0, the whole layer adds the same terms in the same order. */
static void check_rank(const fixture *rank, const mixture_case *c) {
    fixture whole = fixture_open(c, 0);
    int32_t first = rank->layer.first_held;
    for (int i = 0; i < MAX_ROWS * c->n_chosen; i++)
        if (whole.experts[i] < first || whole.experts[i] >= first + rank->layer.down->count)
            whole.weights[i] = 0;
    for (int32_t n_rows = 1; n_rows <= MAX_ROWS; n_rows *= 24) {
        float *got = run(rank, 0, n_rows), *want = run(&whole, 0, n_rows);
        assert_true(relative_error(got, want, (int64_t)n_rows * c->width) == 0);
        free(got);
        free(want);
    }
    fixture_close(&whole);
}

static void a_rank_adds_only_the_experts_that_it_holds(void **state) {
    (void)state;
    enum { HELD = 4 };
    const mixture_case *c = &cases[3];
    for (int32_t first = 0; first < c->n_experts; first += HELD) {
        fixture rank = open_rank(c, first, HELD);
        check_rank(&rank, c);
        rank.layer.shared = SHARED_LAST;
        assert_refused(rank.d, rank.layer, "must be apart");
        rank.layer.first_held = c->n_experts - HELD + 1;
        assert_refused(rank.d, rank.layer, "4 experts from number 9 on");
        fixture_close(&rank);
    }
}

/* Rows have none, some or all of their experts on the rank. */
static void cuda_ranks_hold_experts_of_any_format(void **state) {
    (void)state;
    for (int i = 0; i < COUNT_OF(wide_cases); i++) {
        const mixture_case *c = &wide_cases[i];
        int32_t count = c->n_experts / (2 + i % 2);
        fixture rank = open_rank(c, (c->n_experts - count) / (1 + i % 3), count);
        check_rank(&rank, c);
        rank.layer.scale = 1;
        for (int32_t n_rows = 1; n_rows <= FEW_ROWS; n_rows *= 7)
            check_route_and_run(&rank, n_rows, 2);
        fixture_close(&rank);
    }
}

static void fit_cases_to_device(void) {
    device *d = harness_open(1, 1);
    for (mixture_case *c = cases; d->kind == DEVICE_CUDA && c < cases + COUNT_OF(cases); c++) {
        c->cols = round_up(c->cols, 8);
        c->width = round_up(c->width, 4);
    }
    d->ops->close(d);
}

int main(int argc, char **argv) {
    harness_init(argc, argv);
    fit_cases_to_device();
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(matches_fp64),
        cmocka_unit_test(takes_every_row_count),
        cmocka_unit_test(padding_is_zero_and_broken_rows_fail_alone),
        cmocka_unit_test(reads_no_expert_that_was_not_chosen),
        cmocka_unit_test(refuses_what_does_not_fit_together),
        cmocka_unit_test(cuda_few_rows_match_fp64_and_stand_alone),
        cmocka_unit_test(cuda_mxfp4_scales_of_any_size_work),
        cmocka_unit_test(cuda_route_and_run_equals_its_two_steps),
        cmocka_unit_test(cuda_refuses_rows_that_it_cannot_copy),
        cmocka_unit_test(cpu_rows_do_not_depend_on_neighbours_or_threads),
        cmocka_unit_test(cpu_quantised_experts_equal_dense_layers),
        cmocka_unit_test(clamped_experts_may_weigh_their_hidden_rows),
        cmocka_unit_test(cuda_clamped_experts_may_be_fp8),
        cmocka_unit_test(a_rank_adds_only_the_experts_that_it_holds),
        cmocka_unit_test(cuda_ranks_hold_experts_of_any_format),
    };
    return HARNESS_HAS(run_experts) ? cmocka_run_group_tests(tests, NULL, NULL) : 0;
}
