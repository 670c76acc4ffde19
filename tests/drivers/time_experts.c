/* drive_time_experts [--profile] [--route] SHAPE:FORMAT... ROWS...
 * Times run_experts on a GPU, with random weights and evenly random routes.
 *     SHAPE      k3, kimi-linear, qwen3.5 (35B-A3B), glm, v4.1 or v4.1-draft; or one rank's share of v4.1:
 *                v4.1-tp2, v4.1-tp4, v4.1-tp8 or v4.1-ep8
 *     FORMAT     bf16, fp8, ptpc or mxfp4
 *     --profile  also prints each kernel's time, and the rate of the grouped products alone
 *     --route    times route_and_run, on logits that choose the same experts
 * It counts the FLOPs of real routes alone, and the bytes of the experts touched. */
#include "base/clock.h"
#include "base/memory.h"
#include "ops/ops.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* Calls take turns with this many sets of routes, so that few weights are found in L2. */
enum { ROUTE_SETS = 32, MOST_ROWS = 1 << 16 };

typedef struct {
    const char *name;
    int32_t n_experts, n_chosen, width, hidden;
    gated_unit unit;
    bool is_v41; /* it routes, weighs and rounds as DeepSeek-V4.1 */
    int32_t n_absent;
} shape;

static const shape shapes[] = {{"k3", 896, 16, 3584, 3072, .unit = {UNIT_SITU, 4, 25}},
                               {"kimi-linear", 256, 8, 2304, 1024, .unit = {.kind = UNIT_SWIGLU}},
                               {"qwen3.5", 256, 8, 2048, 512, .unit = {.kind = UNIT_SWIGLU}},
                               {"glm", 256, 8, 6144, 2048, .unit = {.kind = UNIT_SWIGLU}},
                               {"v4.1", 384, 6, 5120, 2304, {UNIT_CLAMPED, 10, 10}, true, 0},
                               {"v4.1-draft", 128, 3, 5120, 2304, {UNIT_CLAMPED, 10, 10}, true, 0},
                               {"v4.1-tp2", 384, 6, 5120, 1152, {UNIT_CLAMPED, 10, 10}, true, 0},
                               {"v4.1-tp4", 384, 6, 5120, 576, {UNIT_CLAMPED, 10, 10}, true, 0},
                               {"v4.1-tp8", 384, 6, 5120, 288, {UNIT_CLAMPED, 10, 10}, true, 0},
                               {"v4.1-ep8", 384, 6, 5120, 2304, {UNIT_CLAMPED, 10, 10}, true, 336}};

static const struct {
    const char *name;
    matrix_part part;
} formats[] = {{"bf16", {.type = DT_BF16}},
               {"fp8", {.type = DT_FP8}},
               {"ptpc", {.type = DT_BF16, .online = SCALED_FP8_ROWS}},
               {"mxfp4", {.type = DT_MXFP4}}};

typedef struct {
    device *d;
    mixture_layer layer;
    int64_t expert_bytes;
    activation *in, *out, *embedded;
    rms_norm norm;
    routes chosen[ROUTE_SETS];
    int32_t *host_experts;          /* [ROUTE_SETS][max_rows][n_chosen] */
    activation *logits[ROUTE_SETS]; /* NULL unless it routes */
    batch step;
} bench;

static kaon_error failure = {.message = "the GPU's memory is short"};

static void require(bool succeeded) {
    if (succeeded)
        return;
    fprintf(stderr, "%s\n", failure.message);
    exit(1);
}

static double finish(device *d) {
    d->ops->set_fence(d, 0);
    require(d->ops->wait_fence(d, 0, &failure));
    return clock_seconds();
}

static void *upload(device *d, const void *words, int64_t count) {
    void *copy = d->ops->alloc(d, count * 4);
    require(copy);
    d->ops->copy(d, copy, words, count * 4);
    finish(d);
    return copy;
}

static float *upload_ones(device *d, int64_t count) {
    float *ones = xcalloc((size_t)count, sizeof *ones);
    for (int64_t i = 0; i < count; i++)
        ones[i] = 1;
    float *copy = upload(d, ones, count);
    free(ones);
    return copy;
}

static const expert_matrices *load(bench *b, matrix_part part, int32_t n_held, int n_parts, int32_t rows,
                                   int32_t cols) {
    int32_t count = n_held * n_parts;
    matrix_part *parts = xcalloc((size_t)count, sizeof *parts);
    part.rows = rows;
    for (int32_t i = 0; i < count; i++)
        parts[i] = part;
    const expert_matrices *w = b->d->ops->load_experts(b->d, parts, n_held, n_parts, cols, &failure);
    free(parts);
    require(w);
    b->expert_bytes += n_parts * loaded_bytes(&part, cols);
    return w;
}

/* Distinct experts, in rising order. */
static void draw_row(int32_t *experts, const mixture_layer *layer, uint64_t seed) {
    for (int32_t n = 0; n < layer->n_chosen; n++) {
        int32_t pick = (int32_t)(mix64(mix64(seed) + (uint64_t)n) % (uint64_t)(layer->n_experts - n)), at = 0;
        for (; at < n && experts[at] <= pick; at++)
            pick++;
        memmove(experts + at + 1, experts + at, (size_t)(n - at) * sizeof *experts);
        experts[at] = pick;
    }
}

static void make_routes(bench *b, int64_t max_rows) {
    int64_t n_routes = max_rows * b->layer.n_chosen;
    b->host_experts = xcalloc((size_t)(ROUTE_SETS * n_routes), sizeof *b->host_experts);
    for (int64_t row = 0; row < ROUTE_SETS * max_rows; row++)
        draw_row(b->host_experts + row * b->layer.n_chosen, &b->layer, (uint64_t)row);
    int32_t *experts = upload(b->d, b->host_experts, ROUTE_SETS * n_routes);
    float *weights = upload_ones(b->d, n_routes);
    for (int set = 0; set < ROUTE_SETS; set++)
        b->chosen[set] = (routes){experts + set * n_routes, weights};
}

/* All rows are one sequence's. */
static void make_logits(bench *b, int32_t max_rows) {
    device *d = b->d;
    int64_t n = b->layer.n_experts, k = b->layer.n_chosen;
    float *values = xcalloc((size_t)(max_rows * n), sizeof *values);
    b->step.row_seqs = upload(d, values, max_rows);
    b->step.seqs = upload(d, &(step_seq){0}, sizeof(step_seq) / 4);
    for (int set = 0; set < ROUTE_SETS; set++) {
        for (int64_t i = 0; i < max_rows * n; i++)
            values[i] = unit_float(mix64((uint64_t)i));
        for (int64_t i = 0; i < max_rows * k; i++)
            values[i / k * n + b->host_experts[set * k * max_rows + i]] += 1;
        b->logits[set] = d->ops->new_activation(d, ROWS_SCORES, max_rows, (int32_t)n);
        require(b->logits[set]);
        d->ops->write_rows(d, b->logits[set], values, max_rows);
    }
    free(values);
}

/* Random rows, made on the device. */
static void make_rows(bench *b, int32_t max_rows, int32_t width) {
    device *d = b->d;
    const matrix *table =
        d->ops->load_matrix(d, &(matrix_part){.type = DT_BF16, .rows = max_rows}, 1, width, &failure);
    b->embedded = d->ops->new_activation(d, ROWS_PLAIN, max_rows, width);
    b->in = d->ops->new_activation(d, ROWS_INPUT, max_rows, width);
    b->out = d->ops->new_activation(d, ROWS_PRODUCT, max_rows, width);
    require(table && b->embedded && b->in && b->out && d->ops->finish_loading(d, &failure));
    b->norm = (rms_norm){upload_ones(d, width), 1e-6f};
    int32_t *tokens = xcalloc((size_t)max_rows, sizeof *tokens);
    for (int32_t row = 0; row < max_rows; row++)
        tokens[row] = row;
    d->ops->embed(d, b->embedded, table, upload(d, tokens, max_rows), max_rows);
    free(tokens);
}

static bench open_bench(const shape *s, matrix_part part, int32_t max_rows) {
    device_options options = {.max_rows = max_rows,
                              .max_seqs = 1,
                              .quantises_inputs = part.online != UNSCALED,
                              .rounds_as_trained = s->is_v41};
    bench b = {.d = device_open(DEVICE_CUDA, &options, &failure),
               .layer = {.n_experts = s->n_experts,
                         .n_chosen = s->n_chosen,
                         .root_softplus = s->is_v41,
                         .weighs_hidden = s->is_v41,
                         .renormalises = true,
                         .scale = 1,
                         .unit = s->unit}};
    require(b.d);
    b.layer.gate_up = load(&b, part, s->n_experts - s->n_absent, 2, s->hidden, s->width);
    b.layer.down = load(&b, part, s->n_experts - s->n_absent, 1, s->width, s->hidden);
    require(b.d->ops->prepare_mixture(b.d, &b.layer, &failure));
    make_rows(&b, max_rows, s->width);
    make_routes(&b, max_rows);
    return b;
}

typedef struct {
    double routes, experts;
} call_counts;

/* For the mean call, of the experts that are held. */
static call_counts count_held(const bench *b, int32_t n_rows, int n_calls) {
    call_counts total = {0};
    int64_t k = b->layer.n_chosen;
    for (int set = 0; set < n_calls; set++) {
        const int32_t *experts = b->host_experts + set * k * b->in->max_rows;
        bool seen[MAX_EXPERTS] = {0};
        for (int64_t i = 0; i < n_rows * k; i++) {
            if (experts[i] >= b->layer.down->count)
                continue;
            total.routes++;
            total.experts += !seen[experts[i]];
            seen[experts[i]] = true;
        }
    }
    return (call_counts){total.routes / n_calls, total.experts / n_calls};
}

static void run_calls(const bench *b, int32_t n_rows, int n_calls) {
    batch step = b->step;
    step.n_rows = n_rows;
    for (int set = 0; set < n_calls; set++) {
        if (b->logits[set])
            b->d->ops->route_and_run(b->d, b->out, b->in, b->chosen, b->logits[set], &b->layer, &step);
        else
            b->d->ops->run_experts(b->d, b->out, b->in, &b->chosen[set], &b->layer, n_rows);
    }
}

static void print_profile(device *d, void *graph, int n_calls, double flops) {
    kernel_time times[16];
    require(d->ops->begin_profile(d, &failure));
    d->ops->replay(d, graph);
    finish(d);
    for (int i = 0, n = d->ops->end_profile(d, times, COUNT_OF(times)); i < n; i++) {
        double seconds = times[i].seconds / n_calls;
        printf("    %-21s %9.1f us", times[i].name, seconds * 1e6);
        if (strcmp(times[i].name, "grouped_product") == 0)
            printf(" %6.1f TFLOP/s", flops / seconds / 1e12);
        putchar('\n');
    }
}

/* A graph of about 40 ms, timed at its second replay. */
static void time_rows(const bench *b, const char *name, int32_t n_rows, bool profiles) {
    device *d = b->d;
    d->ops->add_norm(d, b->in, b->layer.gate_up->input, 0, b->embedded, NULL, &b->norm, n_rows);
    run_calls(b, n_rows, 1);
    double started = finish(d);
    run_calls(b, n_rows, 1);
    int n_calls = min_int(1 + (int)(0.04 / (finish(d) - started)), ROUTE_SETS);
    d->ops->begin_capture(d);
    run_calls(b, n_rows, n_calls);
    void *graph = d->ops->end_capture(d);
    finish(d);
    d->ops->replay(d, graph);
    started = finish(d);
    d->ops->replay(d, graph);
    double seconds = (finish(d) - started) / n_calls;
    call_counts held = count_held(b, n_rows, n_calls);
    double flops = 6.0 * held.routes * b->layer.down->rows * b->layer.down->cols;
    printf("%-17s %5d rows %9.1f us %6.1f TFLOP/s %6.0f GB/s\n", name, n_rows, seconds * 1e6,
           flops / seconds / 1e12, held.experts * (double)b->expert_bytes / seconds / 1e9);
    if (profiles)
        print_profile(d, graph, n_calls, flops);
}

static int32_t row_count(const char *text) {
    char *end;
    long count = strtol(text, &end, 10);
    require((!*end && count >= 1 && count <= MOST_ROWS) ||
            refuse(&failure, "\"%s\" is not a number of rows from 1 to %d", text, MOST_ROWS));
    return (int32_t)count;
}

static bench open_named(const char *name, int32_t max_rows) {
    for (int i = 0; i < COUNT_OF(shapes) * COUNT_OF(formats); i++) {
        char known[32];
        const shape *s = &shapes[i / COUNT_OF(formats)];
        snprintf(known, sizeof known, "%s:%s", s->name, formats[i % COUNT_OF(formats)].name);
        if (strcmp(name, known) == 0)
            return open_bench(s, formats[i % COUNT_OF(formats)].part, max_rows);
    }
    fprintf(stderr, "\"%s\" is not a shape such as k3 or v4.1, a colon, and bf16, fp8, ptpc or mxfp4\n",
            name);
    exit(1);
}

int main(int argc, char **argv) {
    bool profiles = argc > 1 && strcmp(argv[1], "--profile") == 0;
    bool routes_too = argc > 1 + profiles && strcmp(argv[1 + profiles], "--route") == 0;
    int first_name = 1 + profiles + routes_too, first_count = first_name, max_rows = 0;
    while (first_count < argc && strchr(argv[first_count], ':'))
        first_count++;
    require((first_name < first_count && first_count < argc) ||
            refuse(&failure, "usage: drive_time_experts [--profile] [--route] SHAPE:FORMAT... ROWS..."));
    for (int i = first_count; i < argc; i++)
        max_rows = max_int(max_rows, row_count(argv[i]));
    for (int name = first_name; name < first_count; name++) {
        bench b = open_named(argv[name], max_rows);
        if (routes_too)
            make_logits(&b, max_rows);
        for (int i = first_count; i < argc; i++)
            time_rows(&b, argv[name], row_count(argv[i]), profiles);
        fflush(stdout);
        b.d->ops->close(b.d);
        free(b.host_experts);
    }
    return 0;
}
