/* Times DeepSeek-V4.1's pooling and its three kinds of indexer on a GPU, without their products.
 *
 *     drive_time_pooled SEQSxROWSxCONTEXT[+kernels]...
 *
 * More than 8 rows make a prefill chunk that ends at the context. Calls follow each other in a graph, and
 * take their keys from different parts of the pages, so that those of long contexts do not come from L2. */
#include "timing.h"

enum {
    WIDTH = 512,
    KEY_WIDTH = 128,
    HEADS = 32,
    ROTARY_DIM = 64,
    TOP_K = 512,
    BLOCK_ROWS = 8,
    N_BLOCKS = 2048
};
enum { MAX_CONTEXT = 1 << 20, MAX_ROWS = 16384, MAX_SEQS = 64, SEQ_PAGES = MAX_CONTEXT / PAGE_TOKENS };
enum { KEY_BYTES = 68, PART_BYTES = PAGE_TOKENS * KEY_BYTES, N_PARTS = 4, ROWS_AT = N_PARTS * PART_BYTES };
enum { PAGE_BYTES = 9 * CACHE_ALIGNMENT, N_PAGES = 16 * SEQ_PAGES };

typedef struct {
    device *d;
    pooled_layer pooled;
    selection chosen, blocks;
    char *pool;
    const int32_t *words; /* 0, 1, 2, ... */
} bench;

typedef struct {
    activation *queries, *head_weights, *values, *latents, *keys;
} inputs;

/* No two keys of a sequence are equal: each is a window of its own onto a run of random codes. */
static char *pool_of_keys(device *d) {
    enum { CODE_BYTES = KEY_WIDTH / 2, UNIT_SCALE = 127 };
    int64_t seq_bytes = (int64_t)SEQ_PAGES * PAGE_BYTES, seq_keys = (int64_t)SEQ_PAGES * PAGE_TOKENS;
    uint8_t *codes = xmalloc((size_t)seq_keys + CODE_BYTES), *pages = xcalloc(SEQ_PAGES, PART_BYTES);
    for (int64_t i = 0; i < seq_keys + CODE_BYTES; i++)
        codes[i] = (uint8_t)mix64((uint64_t)i);
    for (int64_t key = 0; key < seq_keys; key++) {
        memcpy(pages + key * KEY_BYTES, codes + key, CODE_BYTES);
        memset(pages + key * KEY_BYTES + CODE_BYTES, UNIT_SCALE - (int)(key % 2), KEY_BYTES - CODE_BYTES);
    }
    free(codes);
    char *parts = upload(d, pages, (int64_t)SEQ_PAGES * PART_BYTES),
         *pool = reserve(d, (int64_t)N_PAGES * PAGE_BYTES);
    for (int64_t page = 0; page < SEQ_PAGES; page++)
        d->ops->copy(d, pool + page * PAGE_BYTES, parts + page % (SEQ_PAGES - N_PARTS) * PART_BYTES, ROWS_AT);
    for (int64_t filled = seq_bytes; filled < (int64_t)N_PAGES * PAGE_BYTES; filled *= 2)
        d->ops->copy(d, pool + filled, pool, filled);
    return pool;
}

static selection new_lists(device *d, int32_t top_k) {
    int64_t bytes = MAX_ROWS * sizeof(int32_t);
    return (selection){top_k, reserve(d, bytes), .keys = reserve(d, bytes * top_k)};
}

static bool open_bench(bench *b, kaon_error *err) {
    device_options options = {.max_rows = MAX_ROWS, .max_context = MAX_CONTEXT, .rounds_as_trained = true};
    device *d = b->d = device_open(DEVICE_CUDA, &options, err);
    if (!d)
        return false;
    float *inv_freq = xcalloc(ROTARY_DIM / 2, sizeof *inv_freq);
    for (int i = 0; i < ROTARY_DIM / 2; i++)
        inv_freq[i] = powf(160000, -2.0f * (float)i / ROTARY_DIM);
    int32_t *words = xcalloc(N_PAGES, sizeof *words);
    for (int32_t i = 0; i < N_PAGES; i++)
        words[i] = i;
    rms_norm norm = {upload(d, random_values(WIDTH), WIDTH * sizeof(float)), 1e-20f};
    b->pooled = (pooled_layer){1,
                               WIDTH,
                               KEY_WIDTH,
                               norm,
                               norm,
                               {ROTARY_DIM, upload(d, inv_freq, ROTARY_DIM / 2 * sizeof(float))},
                               PACKED_FP4_FINELY,
                               PACKED_FP4,
                               ROWS_AT,
                               .n_pending_rows = 2,
                               .pending_offset = ROWS_AT};
    b->words = upload(d, words, N_PAGES * sizeof *words);
    b->chosen = new_lists(d, TOP_K);
    b->blocks = new_lists(d, N_BLOCKS);
    b->pool = pool_of_keys(d);
    return d->ops->prepare_pooled_index(
        d, &(pooled_indexer){HEADS, CANDIDATES_MADE, BLOCK_ROWS, N_BLOCKS, &b->pooled}, err);
}

typedef enum { POOLS, SELECTS } work_kind;

typedef struct {
    const char *name;
    work_kind kind;
    int32_t ratio;
    int candidates;
} work;

static timed_graph capture(const bench *b, const work *w, const inputs *in, const batch *step) {
    device *d = b->d;
    pooled_layer pooled = b->pooled;
    pooled.ratio = w->ratio;
    pooled_indexer layer = {HEADS, w->candidates, BLOCK_ROWS, N_BLOCKS, &pooled};
    timed_graph g = {.n_calls = step->n_decodes ? 3 * N_PARTS : 1, .repeats = step->n_decodes ? 4 : 1};
    d->ops->begin_capture(d);
    for (int i = 0; i < g.n_calls; i++) {
        pooled.key_page_offset = (int64_t)(i % N_PARTS) * PART_BYTES;
        if (w->kind == SELECTS) {
            d->ops->select_pooled(d, &b->chosen, &b->blocks, in->queries, in->head_weights, &layer, step);
        } else {
            d->ops->pool_rows(d, in->latents, FEED_PLAIN, in->values, &pooled, step);
            d->ops->write_pooled_keys(d, in->keys, &pooled, step);
        }
    }
    g.graph = d->ops->end_capture(d);
    return g;
}

static batch make_step(const bench *b, step_seq *seqs, int32_t n_seqs, int32_t seq_rows, int32_t context) {
    bool decodes = seq_rows <= MAX_DECODE_ROWS;
    int32_t n_rows = n_seqs * seq_rows, *row_seqs = xcalloc((size_t)n_rows, sizeof *row_seqs);
    for (int32_t i = 0; i < n_seqs; i++)
        seqs[i] = (step_seq){i,
                             i,
                             i * seq_rows,
                             seq_rows,
                             context - seq_rows,
                             .pages_at = i * ceil_div(context, PAGE_TOKENS),
                             .tokens_at = decodes ? -1 : 0};
    for (int32_t row = 0; row < n_rows; row++)
        row_seqs[row] = row / seq_rows;
    size_t seq_bytes = (size_t)n_seqs * sizeof *seqs;
    return (batch){n_seqs,
                   decodes ? n_seqs : 0,
                   decodes ? seq_rows : 1,
                   n_rows,
                   .host_seqs = seqs,
                   .seqs = upload(b->d, xmemdup(seqs, seq_bytes), (int64_t)seq_bytes),
                   .words = b->words,
                   .row_seqs = upload(b->d, row_seqs, n_rows * (int64_t)sizeof *row_seqs),
                   .pool = b->pool,
                   .page_bytes = PAGE_BYTES,
                   .n_pages = N_PAGES};
}

static bool make_inputs(inputs *in, device *d, int32_t n_rows, kaon_error *err) {
    return (in->queries = random_product(d, n_rows, HEADS * KEY_WIDTH, err)) &&
           (in->head_weights = random_product(d, n_rows, HEADS, err)) &&
           (in->keys = random_product(d, n_rows, KEY_WIDTH, err)) &&
           (in->values = d->ops->new_activation(d, ROWS_SCORES, n_rows, 2 * WIDTH)) &&
           (in->latents = d->ops->new_activation(d, ROWS_INPUT, n_rows, WIDTH));
}

static bool time_case(const char *name, kaon_error *err) {
    static const work works[] = {{"ratio 2", SELECTS, 2, CANDIDATES_UNUSED},
                                 {"makes", SELECTS, 1, CANDIDATES_MADE},
                                 {"reads", SELECTS, 1, CANDIDATES_READ},
                                 {"pools", POOLS, 2, CANDIDATES_UNUSED}};
    static bench b;
    char *end;
    int32_t n_seqs = (int32_t)strtol(name, &end, 10);
    const char *rest = end;
    int32_t seq_rows = read_count(&rest, 'x'), context = read_count(&rest, 'x');
    if (n_seqs < 1 || n_seqs > MAX_SEQS || seq_rows < 1 || seq_rows > context ||
        n_seqs * seq_rows > MAX_ROWS || n_seqs * ceil_div(context, PAGE_TOKENS) > N_PAGES ||
        (*rest && strcmp(rest, "+kernels") != 0))
        return refuse(err, "%s is no case of up to %d sequences, %d rows and %d pages", name, MAX_SEQS,
                      MAX_ROWS, N_PAGES);
    inputs in;
    if ((!b.d && !open_bench(&b, err)) || !make_inputs(&in, b.d, n_seqs * seq_rows, err))
        return false;
    step_seq seqs[MAX_SEQS];
    batch step = make_step(&b, seqs, n_seqs, seq_rows, context);
    printf("%2d x %5d at %7d:", n_seqs, seq_rows, context);
    for (const work *w = works; w < works + COUNT_OF(works); w++) {
        timed_graph g = capture(&b, w, &in, &step);
        double seconds, n_keys = n_seqs * (context - seq_rows / 2.0);
        if (!time_call(b.d, g, &seconds, err))
            return false;
        printf("  %s %.1f us", w->name, seconds * 1e6);
        if (w->candidates == CANDIDATES_MADE)
            printf(" (%.0f GB/s, %.0f TFLOP/s)", n_keys * KEY_BYTES / seconds / 1e9,
                   n_keys * seq_rows * 2 * HEADS * KEY_WIDTH / seconds / 1e12);
        if (*rest && !print_kernels(b.d, g, err))
            return false;
    }
    return printf("\n") > 0 && fflush(stdout) == 0;
}

int main(int argc, char **argv) {
    return time_cases(argc, argv, time_case, "usage: drive_time_pooled SEQSxROWSxCONTEXT[+kernels]...");
}
