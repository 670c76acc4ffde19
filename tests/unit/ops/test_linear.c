/* linear, linear_pair and linear_swiglu against sums in FP64. */
#include "stored_matrix.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { MAX_ROWS = 700, GUARD_ROWS = 8, CHECKED_PRODUCTS = 1 << 20 };

static const int32_t row_counts[] = {1, 2, 3, 8, 9, 17, 33, 64, 65, 100, 128, 200, 256, 300, MAX_ROWS};

typedef enum { PRODUCT, LOGITS, SCORES, SWIGLU } linear_op;

typedef struct {
    linear_op op;
    matrix_shape shape;
} linear_case;

static const linear_case cases[] = {
    {PRODUCT, {.cols = 256, .parts = {{DT_BF16, 256}}}},
    {PRODUCT, {.cols = 576, .parts = {{DT_BF16, 576}, {DT_BF16, 192}, {DT_BF16, 192}}}},
    {PRODUCT, {.cols = 200, .parts = {{DT_F16, 132}}}},
    {PRODUCT, {.cols = 1088, .parts = {{DT_F16, 68}}}},
    {PRODUCT, {.cols = 1120, .parts = {{DT_F32, 36}}}},
    {PRODUCT, {.cols = 5120, .parts = {{DT_BF16, 48}, {DT_BF16, 48}}}},
    {PRODUCT, {.cols = 256, .parts = {{DT_BF16, 6}, {DT_BF16, 6}}}},
    {PRODUCT, {.cols = 128, .parts = {{DT_FP8, 128}}}},
    {PRODUCT, {.cols = 1152, .parts = {{DT_FP8, 384}, {DT_FP8, 128}, {DT_FP8, 128}}, .bf16_scales = true}},
    {PRODUCT, {.cols = 328, .parts = {{DT_FP8, 140}, {DT_FP8, 132}}}},
    {PRODUCT, {.cols = 384, .parts = {{DT_FP8, 128}, {DT_BF16, 20}, {DT_F32, 8}}}},
    {PRODUCT, {.cols = 1061, .parts = {{DT_BF16, 7}, {DT_FP8, 131}, {DT_F16, 1}}}},
    {PRODUCT, {.cols = 3, .parts = {{DT_F32, 5}}}},
    {PRODUCT, {.cols = 6144, .parts = {{DT_FP8, 5120}}, .bf16_scales = true}},
    {PRODUCT, {.cols = 6144, .parts = {{DT_BF16, 5120}}}},
    {PRODUCT, {.cols = 32, .parts = {{DT_MXFP4, 5}}}},
    {PRODUCT, {.cols = 1184, .parts = {{DT_MXFP4, 133}, {DT_BF16, 9}, {DT_MXFP4, 2}}}},
    {SWIGLU, {.cols = 3584, .parts = {{DT_MXFP4, 70}, {DT_MXFP4, 70}}}},
    {LOGITS, {.cols = 256, .parts = {{DT_BF16, 1004}}}},
    {LOGITS, {.cols = 576, .parts = {{DT_BF16, 20036}}}},
    {LOGITS, {.cols = 256, .parts = {{DT_FP8, 640}}}},
    {SWIGLU, {.cols = 576, .parts = {{DT_BF16, 1536}, {DT_BF16, 1536}}}},
    {SWIGLU, {.cols = 136, .parts = {{DT_F16, 100}, {DT_F32, 100}}}},
    {SWIGLU, {.cols = 77, .parts = {{DT_BF16, 38}}}},
    {SWIGLU, {.cols = 384, .parts = {{DT_FP8, 640}, {DT_FP8, 640}}}},
    {SWIGLU, {.cols = 5120, .parts = {{DT_FP8, 4352}, {DT_FP8, 4352}}, .bf16_scales = true}},
    {PRODUCT, {.cols = 512, .parts = {{DT_FP8, 576}}}},
    {PRODUCT, {.cols = 1024, .parts = {{DT_FP8, 96}, {DT_FP8, 192}, {DT_FP8, 130}}}},
    {PRODUCT, {.cols = 256, .parts = {{DT_FP8, 6}, {DT_FP8, 130}}}},
    {PRODUCT, {.cols = 256, .parts = {{DT_FP8, 256}}, .reads_plain = true}},
    {PRODUCT, {.cols = 128, .parts = {{DT_BF16, 12288}}}},
    {PRODUCT, {.cols = 33792, .parts = {{DT_FP8, 257}}}},
    {PRODUCT, {.cols = 33792, .parts = {{DT_MXFP4, 2050}}}},
    {PRODUCT, {.cols = 1152, .parts = {{DT_BF16, 6}, {DT_FP8, 300}}, .online = SCALED_FP8_ROWS}},
    {PRODUCT, {.cols = 384, .parts = {{DT_BF16, 96}, {DT_F16, 200}}, .online = SCALED_FP8_BLOCKS}},
    {PRODUCT, {.cols = 416, .parts = {{DT_BF16, 9}, {DT_FP8, 263}}, .online = SCALED_MXFP4}},
    {SWIGLU, {.cols = 256, .parts = {{DT_BF16, 256}, {DT_BF16, 256}}, .online = SCALED_FP8_ROWS}},
    {PRODUCT, {.cols = 1184, .parts = {{DT_MXFP4, 328}}}},
    {SCORES, {.cols = 2048, .parts = {{DT_BF16, 256}, {DT_BF16, 1}}}},
    {SCORES, {.cols = 7168, .parts = {{DT_BF16, 896}}}},
    {SCORES, {.cols = 2312, .parts = {{DT_BF16, 1}}}},
    {SCORES, {.cols = 1024, .parts = {{DT_FP8, 130}}}},
    {SCORES, {.cols = 128, .parts = {{DT_MXFP4, 8705}}}},
    {PRODUCT, {.cols = 1184, .parts = {{DT_FP8, 70}, {DT_MXFP4, 3}, {DT_FP8, 33}}, .has_small_blocks = true}},
    {SWIGLU, {.cols = 77, .parts = {{DT_FP8, 40}, {DT_FP8, 40}}, .has_small_blocks = true}},
    {PRODUCT, {.cols = 328, .parts = {{DT_FP8, 96}, {DT_FP8, 77}}, .has_small_blocks = true, .uneven = true}},
    {PRODUCT, {.cols = 416, .parts = {{DT_FP8, 264}}, .has_small_blocks = true, .as_trained = true}},
    {LOGITS, {.cols = 160, .parts = {{DT_FP8, 130}}, .has_small_blocks = true, .as_trained = true}},
    {SCORES,
     {.cols = 96, .parts = {{DT_FP8, 70}, {DT_FP8, 9}}, .has_small_blocks = true, .as_trained = true}},
    {PRODUCT, {.cols = 160, .parts = {{DT_MXFP4, 136}}, .as_trained = true}},
};

static const linear_case of_deepseek[] = {
    {PRODUCT, {.cols = 1280, .parts = {{DT_FP8, 32768}}, .has_small_blocks = true, .as_trained = true}},
    {PRODUCT, {.cols = 8192, .parts = {{DT_FP8, 5120}}, .has_small_blocks = true, .as_trained = true}},
    {PRODUCT,
     {.cols = 5120, .parts = {{DT_FP8, 2304}, {DT_FP8, 2304}}, .has_small_blocks = true, .as_trained = true}},
    {SCORES, {.cols = 5120, .parts = {{DT_BF16, 384}}, .as_trained = true}},
    {PRODUCT, {.cols = 5120, .parts = {{DT_BF16, 32}}, .as_trained = true}},
    {PRODUCT, {.cols = 5120, .parts = {{DT_BF16, 512}}, .as_trained = true}},
    {SCORES, {.cols = 5120, .parts = {{DT_BF16, 512}, {DT_BF16, 512}}, .as_trained = true}},
    {PRODUCT, {.cols = 512, .parts = {{DT_BF16, 128}}, .as_trained = true}},
    {SCORES, {.cols = 5376, .parts = {{DT_BF16, 1}}, .as_trained = true}},
    {SCORES, {.cols = 256, .parts = {{DT_BF16, 129280}}, .as_trained = true}},
};

static int32_t out_width(linear_op op, const matrix *w) {
    return op == SWIGLU ? w->rows / 2 : w->rows;
}

/* Blocks of an input differ in size, so that one block's scale used for another shows. */
static float *random_input(int32_t cols) {
    float *values = random_floats(1, (int64_t)MAX_ROWS * cols, 0, 1.7f);
    for (int64_t i = 0; i < (int64_t)MAX_ROWS * cols; i++)
        values[i] *= 0.5f + unit_float(mix64((uint64_t)(i / cols * 1000 + i % cols / FP8_BLOCK)));
    return values;
}

typedef struct {
    double value, limit;
} estimate;

static estimate exact_dot(const float *x, const float *weights, int32_t cols, double limit) {
    double sum = 0, squares = 0;
    for (int32_t i = 0; i < cols; i++) {
        double term = (double)x[i] * weights[i];
        sum += term;
        squares += term * term;
    }
    return (estimate){sum, limit * sqrt(squares)};
}

/* A back end may round gate and up as it rounds any product. SiLU's slope is under 1.1. */
static estimate exact_swiglu(const device *d, estimate gate, estimate up) {
    double silu = gate.value / (1 + exp(-gate.value));
    double silu_limit = 1.1 * (gate.limit + rounding_limit(d, FEED_PLAIN, gate.value, 0));
    double up_limit = up.limit + rounding_limit(d, FEED_PLAIN, up.value, 0);
    return (estimate){silu * up.value, silu_limit * (fabs(up.value) + up_limit) + fabs(silu) * up_limit};
}

static float block_largest(const float *row, int32_t width, int32_t column) {
    float largest = 0;
    for (int32_t i = column / FP8_BLOCK * FP8_BLOCK; i < min_int(round_up(column + 1, FP8_BLOCK), width); i++)
        largest = fmaxf(largest, fabsf(row[i]));
    return largest;
}

/* Every value must be finite. Of a large result, a sample is compared that meets every tile. */
static void check_result(device *d, linear_op op, const stored_matrix *m, activation *in, activation *out,
                         feed form, int32_t n_rows) {
    const matrix *w = m->loaded;
    int32_t width = out->width, cols = w->cols;
    float *x = malloc(sizeof(float) * (size_t)n_rows * (size_t)cols),
          *weights = malloc(sizeof(float) * 2 * (size_t)cols);
    float *got = malloc(sizeof(float) * (size_t)n_rows * (size_t)width);
    d->ops->read_rows(d, x, in, w->input, n_rows);
    d->ops->read_rows(d, got, out, form, n_rows);
    for (int64_t i = 0; i < (int64_t)n_rows * width; i++)
        if (!isfinite(got[i]))
            fail_msg("of %d rows, [%d][%d] is %g", n_rows, (int)(i / width), (int)(i % width), got[i]);

    int column_step = min_int(ceil_div(width * cols, CHECKED_PRODUCTS / 8), 61) | 1;
    int row_step =
        (int)min_i64(ceil_div_i64((int64_t)n_rows * cols * (width / column_step + 1), CHECKED_PRODUCTS), 61);
    for (int32_t column = width - 1, turn = 0; column >= 0; column -= column_step, turn++) {
        stored_matrix_row(weights, m, column);
        if (op == SWIGLU)
            stored_matrix_row(weights + cols, m, width + column);
        for (int64_t row = n_rows - 1 - turn % min_int(row_step, n_rows); row >= 0; row -= row_step) {
            estimate want = exact_dot(x + row * cols, weights, cols, sum_limit(d, w));
            if (op == SWIGLU)
                want =
                    exact_swiglu(d, want, exact_dot(x + row * cols, weights + cols, cols, sum_limit(d, w)));
            const float *result = got + row * width;
            if (op == PRODUCT && d->options.rounds_as_trained)
                want.limit += (fabs(want.value) + want.limit) * 0x1p-8; /* to BF16, on any back end */
            else if (op != LOGITS && op != SCORES)
                want.limit += rounding_limit(d, form, fabs(want.value) + want.limit,
                                             block_largest(result, width, column));
            if (fabs(result[column] - want.value) > want.limit)
                fail_msg("%d x %d, %d rows, form %d: [%d][%d] is %g, not within %g of %g", w->rows, cols,
                         n_rows, form, (int)row, column, result[column], want.limit, want.value);
        }
    }
    free(x);
    free(weights);
    free(got);
}

typedef struct {
    device *d;
    linear_op op;
    stored_matrix m;
    activation *in, *out, *scratch;
    float *input, *poison;
} fixture;

static fixture fixture_on(device *d, const linear_case *c) {
    fixture f = {.d = d, .op = c->op, .m = stored_matrix_load(d, &c->shape, (uint64_t)c->shape.cols)};
    const matrix *w = f.m.loaded;
    static const rows_kind kinds[] = {
        [PRODUCT] = ROWS_PRODUCT, [LOGITS] = ROWS_LOGITS, [SCORES] = ROWS_SCORES, [SWIGLU] = ROWS_INPUT};
    f.input = random_input(w->cols);
    f.poison = random_floats(0, (int64_t)MAX_ROWS * out_width(c->op, w), NAN, 0);
    f.in = d->ops->new_activation(d, ROWS_INPUT, MAX_ROWS, w->cols);
    f.out = d->ops->new_activation(d, kinds[c->op], MAX_ROWS, out_width(c->op, w));
    f.scratch = d->ops->new_activation(d, ROWS_PRODUCT, MAX_ROWS, w->rows);
    return f;
}

static void fixture_free(fixture *f) {
    stored_matrix_free(&f->m);
    free(f->input);
    free(f->poison);
}

/* A GPU's tiles take in rows behind the real ones. */
static void poison_input(const fixture *f, int32_t n_rows) {
    n_rows = min_int(n_rows + GUARD_ROWS, MAX_ROWS);
    float *poison = random_floats(0, (int64_t)n_rows * f->in->width, NAN, 0);
    f->d->ops->write_rows(f->d, f->in, poison, n_rows);
    free(poison);
}

static void run(const fixture *f, unsigned feeds, int64_t first_row, int32_t n_rows) {
    device *d = f->d;
    if (d->kind == DEVICE_CUDA)
        poison_input(f, n_rows);
    d->ops->write_rows(d, f->in, f->input + first_row * f->in->width, n_rows);
    d->ops->write_rows(d, f->out, f->poison, min_int(n_rows + GUARD_ROWS, MAX_ROWS));
    if (f->op == SWIGLU)
        d->ops->linear_swiglu(d, f->out, feeds, f->scratch, f->in, f->m.loaded, n_rows);
    else
        d->ops->linear(d, f->out, f->in, f->m.loaded, n_rows);
    harness_wait(d);
}

static void run_in_every_form(const fixture *f, int32_t n_rows) {
    bool has_fp8 = f->op == SWIGLU && f->d->kind == DEVICE_CUDA && f->out->width % FP8_BLOCK == 0;
    for (unsigned feeds = FEED_PLAIN; feeds <= (has_fp8 ? FEED_PLAIN | FEED_FP8 : FEED_PLAIN); feeds++) {
        run(f, feeds, 0, n_rows);
        for (feed form = FEED_PLAIN; form <= FEED_FP8; form++)
            if (feeds & form)
                check_result(f->d, f->op, &f->m, f->in, f->out, form, n_rows);
    }
}

static device *open_for(const linear_case *c) {
    return harness_open_with((device_options){.max_rows = MAX_ROWS,
                                              .max_seqs = 1,
                                              .quantises_inputs = c->shape.online != UNSCALED,
                                              .rounds_as_trained = c->shape.as_trained});
}

static void matches_fp64(void **state) {
    const linear_case *c = *state;
    device *d = open_for(c);
    /* A GPU's gated unit takes four columns at a time. */
    bool has_unit = c->op != SWIGLU || d->kind == DEVICE_CPU || c->shape.parts[0].rows % 4 == 0;
    if (device_takes(d, &c->shape) && has_unit) {
        fixture f = fixture_on(d, c);
        assert_int_equal(f.m.loaded->input == FEED_FP8_GROUP,
                         c->shape.as_trained && c->shape.parts[0].type != DT_BF16);
        /* The large shapes are there for a GPU's many tiles. */
        int64_t max_work = d->kind == DEVICE_CPU ? (int64_t)1 << 29 : INT64_MAX;
        for (int i = 0; i < COUNT_OF(row_counts); i++)
            if ((int64_t)row_counts[i] * f.m.loaded->rows * c->shape.cols <= max_work)
                run_in_every_form(&f, row_counts[i]);
        fixture_free(&f);
    }
    d->ops->close(d);
}

static void check_pair(const linear_case *wide, const linear_case *narrow, const int32_t *counts,
                       int n_counts) {
    device *d = open_for(wide);
    assert_non_null(d->ops->linear_pair);
    fixture first = fixture_on(d, wide), second = fixture_on(d, narrow);
    for (int i = 0; i < n_counts; i++) {
        int32_t n_rows = counts[i];
        d->ops->write_rows(d, first.in, first.input, n_rows);
        d->ops->write_rows(d, first.out, first.poison, n_rows);
        d->ops->write_rows(d, second.out, second.poison, n_rows);
        d->ops->linear_pair(d, first.out, second.out, first.in, first.m.loaded, second.m.loaded, n_rows);
        check_result(d, PRODUCT, &first.m, first.in, first.out, FEED_PLAIN, n_rows);
        check_result(d, PRODUCT, &second.m, first.in, second.out, FEED_PLAIN, n_rows);
    }
    fixture_free(&first);
    fixture_free(&second);
    d->ops->close(d);
}

/* Narrow and deep, so that each block of few rows uses its stages again. It is small enough for racecheck. */
static void cuda_deep_products_match_fp64(void **state) {
    (void)state;
    enum { COLS = 9216 };
    device *d =
        harness_open_with((device_options){.max_rows = MAX_ROWS, .max_seqs = 1, .quantises_inputs = true});
    for (scaled_format format = UNSCALED; format <= SCALED_FP8_SMALL_BLOCKS; format++) {
        const matrix_shape online = {COLS, {{DT_BF16, 264}}, .online = format},
                           stored = {COLS, {{DT_FP8, 264}}, .has_small_blocks = true};
        fixture f = fixture_on(d, &(linear_case){PRODUCT, format < N_ONLINE_FORMATS ? online : stored});
        run_in_every_form(&f, 3);
        run_in_every_form(&f, 33);
        fixture_free(&f);
    }
    d->ops->close(d);
}

static void cuda_pair_matches_fp64(void **state) {
    (void)state;
    static const linear_case pairs[][2] = {
        {{PRODUCT, {.cols = 1024, .parts = {{DT_FP8, 1280}, {DT_FP8, 768}}}},
         {PRODUCT, {.cols = 1024, .parts = {{DT_BF16, 48}, {DT_BF16, 48}}}}},
        {{PRODUCT, {.cols = 5120, .parts = {{DT_FP8, 1280}}, .has_small_blocks = true, .as_trained = true}},
         {PRODUCT, {.cols = 5120, .parts = {{DT_FP8, 512}}, .has_small_blocks = true, .uneven = true}}},
        {{PRODUCT, {.cols = 416, .parts = {{DT_MXFP4, 300}}}},
         {PRODUCT, {.cols = 416, .parts = {{DT_MXFP4, 40}}}}},
        {{PRODUCT, {.cols = 416, .parts = {{DT_FP8, 300}}, .has_small_blocks = true, .as_trained = true}},
         {PRODUCT, {.cols = 416, .parts = {{DT_MXFP4, 40}}}}},
    };
    for (int i = 0; i < COUNT_OF(pairs); i++)
        check_pair(&pairs[i][0], &pairs[i][1], row_counts, COUNT_OF(row_counts));
    /* Two blocks share an SM for this one. */
    static const linear_case doubled[] = {{PRODUCT, {.cols = 2048, .parts = {{DT_FP8, 12288}}}},
                                          {PRODUCT, {.cols = 2048, .parts = {{DT_BF16, 48}, {DT_BF16, 48}}}}};
    check_pair(doubled, doubled + 1, (int32_t[]){1}, 1);
}

static void dummy_weights_keep_the_variance(void **state) {
    (void)state;
    enum { ROWS = 512, COLS = 384, N_ROWS = 16 };
    static float got[N_ROWS * ROWS];
    device *d = harness_open(N_ROWS, 1);
    float *input = random_floats(3, (int64_t)N_ROWS * COLS, 0, sqrtf(3));
    static const matrix_part formats[] = {{.type = DT_F32},   {.type = DT_F16},
                                          {.type = DT_BF16},  {.type = DT_FP8},
                                          {.type = DT_MXFP4}, {.type = DT_FP8, .has_small_blocks = true}};
    for (const matrix_part *format = formats; format < formats + COUNT_OF(formats); format++) {
        kaon_error err;
        matrix_part parts[] = {*format, *format};
        parts[0].rows = parts[1].rows = ROWS / 2;
        const matrix *w = d->ops->load_matrix(d, parts, 2, COLS, &err);
        assert_true(w && d->ops->finish_loading(d, &err));
        activation *out = new_rows(d, ROWS_PRODUCT, N_ROWS, ROWS, NULL);
        d->ops->linear(d, out, new_rows(d, ROWS_INPUT, N_ROWS, COLS, input), w, N_ROWS);
        d->ops->read_rows(d, got, out, FEED_PLAIN, N_ROWS);
        double squares = 0;
        for (int i = 0; i < N_ROWS * ROWS; i++)
            squares += got[i] * got[i];
        assert_true(fabs(squares / (N_ROWS * ROWS) - 1) < 0.1);
        assert_memory_not_equal(got, got + ROWS / 2, ROWS / 2 * sizeof *got);
    }
    free(input);
    d->ops->close(d);
}

static device *open_cpu(int threads) {
    kaon_error err;
    return device_open(DEVICE_CPU, &(device_options){.threads = threads, .max_rows = MAX_ROWS, .max_seqs = 1},
                       &err);
}

static void cpu_rows_do_not_depend_on_neighbours_or_threads(void **state) {
    (void)state;
    enum { N_ROWS = 200 };
    for (const linear_case *c = cases; c < cases + COUNT_OF(cases); c++) {
        if (c->shape.cols * c->shape.parts[0].rows > 1 << 19)
            continue;
        fixture whole = fixture_on(open_cpu(1), c), piece = fixture_on(open_cpu(3), c);
        size_t width = (size_t)whole.out->width;
        float *want = malloc(sizeof(float) * N_ROWS * width), *got = malloc(sizeof(float) * N_ROWS * width);
        run(&whole, FEED_PLAIN, 0, N_ROWS);
        whole.d->ops->read_rows(whole.d, want, whole.out, FEED_PLAIN, N_ROWS);
        for (int32_t first = 0, count = 1; first + count + 1 < N_ROWS; first += count++) {
            run(&piece, FEED_PLAIN, first, count);
            piece.d->ops->read_rows(piece.d, got, piece.out, FEED_PLAIN, count + 1);
            assert_memory_equal(got, want + (size_t)first * width, sizeof(float) * (size_t)count * width);
            assert_memory_equal(got + (size_t)count * width, piece.poison, sizeof(float) * width);
        }
        free(want);
        free(got);
        whole.d->ops->close(whole.d);
        piece.d->ops->close(piece.d);
        fixture_free(&whole);
        fixture_free(&piece);
    }
}

static void cpu_mxfp4_scale_255_is_nan(void **state) {
    (void)state;
    enum { ROWS = 3, COLS = 64, MOST_TOKENS = 7 };
    static const uint8_t zeros[ROWS][COLS / 2], scale_bytes[ROWS][2] = {{0, 254}, {127, 255}, {127, 127}};
    const stored_tensor weight = {.data = zeros}, scale = {.data = scale_bytes};
    device *d = open_cpu(1);
    kaon_error err;
    const matrix *w = d->ops->load_matrix(
        d, &(matrix_part){.type = DT_MXFP4, .rows = ROWS, .weight = &weight, .scale = &scale}, 1, COLS, &err);
    assert_int_equal(w->bytes, sizeof zeros + sizeof scale_bytes);
    float *input = random_floats(1, (int64_t)MOST_TOKENS * COLS, 0, 1), got[MOST_TOKENS][ROWS];
    for (int n_rows = 1; n_rows <= MOST_TOKENS; n_rows++) {
        activation *out = new_rows(d, ROWS_PRODUCT, n_rows, ROWS, NULL);
        d->ops->linear(d, out, new_rows(d, ROWS_INPUT, n_rows, COLS, input), w, n_rows);
        d->ops->read_rows(d, got[0], out, FEED_PLAIN, n_rows);
        for (int row = 0; row < n_rows; row++)
            assert_true(got[row][0] == 0 && isnan(got[row][1]) && got[row][2] == 0);
    }
    free(input);
    d->ops->close(d);
}

int main(int argc, char **argv) {
    harness_init(argc, argv);
    enum { N_OTHERS = 5, N_CASES = COUNT_OF(cases) + COUNT_OF(of_deepseek) };
    struct CMUnitTest tests[N_OTHERS + N_CASES] = {
        cmocka_unit_test(cuda_pair_matches_fp64),
        cmocka_unit_test(cuda_deep_products_match_fp64),
        cmocka_unit_test(dummy_weights_keep_the_variance),
        cmocka_unit_test(cpu_rows_do_not_depend_on_neighbours_or_threads),
        cmocka_unit_test(cpu_mxfp4_scale_255_is_nan),
    };
    char names[N_CASES][32];
    for (int i = 0; i < N_CASES; i++) {
        bool is_common = i < COUNT_OF(cases);
        snprintf(names[i], sizeof names[i], "%smatches_fp64_%02d", is_common ? "" : "cuda_", i);
        const linear_case *c = is_common ? &cases[i] : &of_deepseek[i - COUNT_OF(cases)];
        tests[N_OTHERS + i] =
            (struct CMUnitTest){.name = names[i], .test_func = matches_fp64, .initial_state = (void *)c};
    }
    return cmocka_run_group_tests(tests, NULL, NULL);
}
