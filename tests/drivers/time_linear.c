/* drive_time_linear FORMAT:WIDTHxDEPTH... ROWS...
 * Times a chain of products on a GPU, with random weights that do not fit L2.
 *     FORMAT  bf16, fp8, small (FP8 in blocks of 32), ptpc, mxfp4, or scores or logits for BF16 with results
 * in FP32 Two matrices of one depth that are joined by + run as a pair. A matrix that ends in /GROUPS runs in
 * groups. */
#include "base/clock.h"
#include "base/memory.h"
#include "ops/ops.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { MOST_COPIES = 128, CYCLED_BYTES = 150 << 20, MOST_CALLS = 256, MOST_SIZE = 1 << 18 };

static const struct {
    const char *name;
    dtype type;
    scaled_format online;
    rows_kind kind;
    bool has_small_blocks;
} formats[] = {{"bf16", DT_BF16, UNSCALED, ROWS_PRODUCT, false},
               {"scores", DT_BF16, UNSCALED, ROWS_SCORES, false},
               {"logits", DT_BF16, UNSCALED, ROWS_LOGITS, false},
               {"fp8", DT_FP8, UNSCALED, ROWS_PRODUCT, false},
               {"ptpc", DT_BF16, SCALED_FP8_ROWS, ROWS_PRODUCT, false},
               {"mxfp4", DT_MXFP4, UNSCALED, ROWS_PRODUCT, false},
               {"small", DT_FP8, UNSCALED, ROWS_PRODUCT, true}};

typedef struct {
    matrix_part part;
    const matrix *copies[MOST_COPIES];
    activation *out;
} product;

typedef struct {
    device *d;
    product products[2];
    int n_products, n_copies;
    int32_t depth, n_groups;
    activation *in;
} chain;

static kaon_error trouble = {.message = "the GPU's memory is short"};

static double time_when_done(device *d) {
    d->ops->set_fence(d, 0);
    d->ops->wait_fence(d, 0, &trouble);
    return clock_seconds();
}

static int32_t read_size(const char *text, char **end) {
    long size = strtol(text, end, 10);
    return size >= 1 && size <= MOST_SIZE ? (int32_t)size : 0;
}

/* The input is a random table's first rows. */
static bool fill_input(chain *c, int32_t n_rows, int32_t depth) {
    device *d = c->d;
    const matrix *table =
        d->ops->load_matrix(d, &(matrix_part){.type = DT_BF16, .rows = n_rows}, 1, depth, &trouble);
    activation *embedded = d->ops->new_activation(d, ROWS_PLAIN, n_rows, depth);
    int32_t *ids = d->ops->alloc_host(d, n_rows * (int64_t)sizeof *ids);
    if (!table || !embedded || !ids)
        return false;
    for (int32_t i = 0; i < n_rows; i++)
        ids[i] = i;
    d->ops->embed(d, embedded, table, ids, n_rows);
    unsigned feeds = c->products[0].copies[0]->input | c->products[c->n_products - 1].copies[0]->input;
    d->ops->take_columns(d, c->in, feeds, 0, &(column_run){embedded, 0, depth}, NULL, n_rows);
    return true;
}

static bool add_product(chain *c, const char *name, int32_t max_rows) {
    int f = 0;
    char *end = strchr(name, ':');
    while (f < COUNT_OF(formats) && strncmp(name, formats[f].name, strlen(formats[f].name)) != 0)
        f++;
    int32_t width = end ? read_size(end + 1, &end) : 0,
            depth = width && *end == 'x' ? read_size(end + 1, &end) : 0;
    c->n_groups = depth && *end == '/' ? read_size(end + 1, &end) : 1;
    if (f == COUNT_OF(formats) || !depth || !c->n_groups || width % c->n_groups ||
        (c->n_groups > 1 && (c->depth || *end)) || depth % FP8_BLOCK || (c->depth && depth != c->depth))
        return refuse(&trouble, "\"%s\" is not like fp8:1024x2048, with one depth in whole blocks", name);
    product *p = &c->products[c->n_products++];
    p->part = (matrix_part){.type = formats[f].type,
                            .rows = width,
                            .has_small_blocks = formats[f].has_small_blocks,
                            .online = formats[f].online};
    c->depth = depth;
    if (!c->n_copies)
        c->n_copies = (int)min_i64(ceil_div_i64(CYCLED_BYTES, loaded_bytes(&p->part, depth)), MOST_COPIES);
    for (int i = 0; i < c->n_copies; i++)
        if (!(p->copies[i] = c->d->ops->load_matrix(c->d, &p->part, 1, depth, &trouble)))
            return false;
    return (p->out = c->d->ops->new_activation(c->d, formats[f].kind, max_rows, width)) != NULL;
}

static bool load_chain(chain *c, const char *name, int32_t max_rows) {
    const char *plus = strchr(name, '+');
    return add_product(c, name, max_rows) && (!plus || add_product(c, plus + 1, max_rows)) &&
           (c->in = c->d->ops->new_activation(c->d, ROWS_INPUT, max_rows, c->n_groups * c->depth)) &&
           fill_input(c, max_rows, c->in->width);
}

static void multiply(const chain *c, int copy, int32_t n_rows) {
    const product *first = c->products, *second = first + 1;
    if (c->n_products == 2)
        c->d->ops->linear_pair(c->d, first->out, second->out, c->in, first->copies[copy],
                               second->copies[copy], n_rows);
    else if (c->n_groups > 1)
        c->d->ops->linear_groups(c->d, first->out, c->in, first->copies[copy], n_rows);
    else
        c->d->ops->linear(c->d, first->out, c->in, first->copies[copy], n_rows);
}

/* A graph of a few milliseconds, timed at its second replay. */
static void time_chain(const chain *c, int32_t n_rows) {
    device *d = c->d;
    double flops = 0, bytes = 0;
    for (const product *p = c->products; p < c->products + c->n_products; p++) {
        flops += 2.0 * n_rows * p->part.rows * c->depth;
        bytes += (double)loaded_bytes(&p->part, c->depth);
    }
    int n_calls = min_int(2 + (int)(0.002 / (2e-6 + bytes / 3e12 + flops / 1e15)), MOST_CALLS);
    multiply(c, 0, n_rows);
    d->ops->begin_capture(d);
    for (int i = 0; i < n_calls; i++)
        multiply(c, i % c->n_copies, n_rows);
    void *graph = d->ops->end_capture(d);
    d->ops->replay(d, graph);
    double started = time_when_done(d);
    d->ops->replay(d, graph);
    double seconds = (time_when_done(d) - started) / n_calls;
    bool is_wide = n_rows > 128;
    printf(" | %d: %6.1f us %4.0f %s", n_rows, seconds * 1e6,
           is_wide ? flops / seconds / 1e12 : bytes / seconds / 1e9, is_wide ? "TFLOP/s" : "GB/s");
}

static bool run(device *d, char **names, char **counts, int32_t max_rows) {
    for (char **name = names; name < counts; name++) {
        chain c = {.d = d};
        if (!load_chain(&c, *name, max_rows))
            return false;
        printf("%-32s", *name);
        for (char **count = counts; *count; count++)
            time_chain(&c, read_size(*count, NULL));
        printf("\n");
        fflush(stdout);
    }
    return d->ops->finish_loading(d, &trouble);
}

int main(int argc, char **argv) {
    char **counts = argv + min_int(argc, 1);
    while (*counts && strchr(*counts, ':'))
        counts++;
    device_options options = {.max_seqs = 1, .quantises_inputs = true};
    bool ok = *counts && counts > argv + 1;
    for (char **count = counts; *count; count++) {
        ok = ok && read_size(*count, NULL);
        options.max_rows = max_int(options.max_rows, read_size(*count, NULL));
    }
    ok = ok || refuse(&trouble, "usage: drive_time_linear FORMAT:WIDTHxDEPTH... ROWS...");
    device *d = ok ? device_open(DEVICE_CUDA, &options, &trouble) : NULL;
    ok = d && run(d, argv + 1, counts, options.max_rows);
    if (!ok)
        fprintf(stderr, "%s\n", trouble.message);
    if (d)
        d->ops->close(d);
    return !ok;
}
