/* The latent cache and attention over it, against the unabsorbed definition, through scripts of steps. */
#include "base/memory.h"
#include "latent_reference.h"
#include "split_latent.h"

#include <math.h>
#include <string.h>

enum { MAX_SEQS = 4, MAX_STEPS = 6, MAX_ROWS_JUDGED = 40, GUARD = CACHE_ALIGNMENT, SPARE_COLUMNS = 8 };

/* Four FP32 sums in a chain, of some hundreds of terms each, with a softmax between them. */
#define FP32_TOLERANCE 2e-5
/* Tensor cores round queries, weights, means and outputs to BF16, each by 1.7e-3. A query's rounding moves a
 * weight in proportion to the scores' spread, so the bound for sharp scores grows with that. */
#define BF16_TOLERANCE 1e-2
#define USUAL_SPREAD 1.3f
#define SHARP_SPREAD 12.0f
/* Three bits of mantissa round by 2.7e-2. */
#define FP8_TOLERANCE 4e-2

/* A sequence's rows in a step. Of a decode's, the first `kept` stand, and the rest are other tokens than
 * those which later take their places. A step whose first turn is a WRITE does not attend. */
typedef struct {
    enum { END, DECODE, PADDING, PREFILL, WRITE } what;
    int seq, n_rows, kept;
} turn;

typedef turn script[MAX_STEPS][MAX_SEQS + 2];

// clang-format off
static const script brief = {{{PREFILL, 0, 66, 0}, {PREFILL, 1, 1, 0}}, {{DECODE, 1, 2, 1}, {DECODE, 0, 2, 2}}};
static const script mixed = {
    {{PREFILL, 0, 200, 0}, {PREFILL, 1, 3, 0}, {PREFILL, 2, 62, 0}},
    {{DECODE, 0, 4, 1}, {PADDING, 0, 4, 0}, {DECODE, 2, 4, 2}, {PREFILL, 1, 9, 0}, {PREFILL, 3, 1, 0}},
    {{DECODE, 2, 8, 3}, {DECODE, 0, 8, 8}, {PREFILL, 3, 130, 0}},
    {{PADDING, 0, 1, 0}, {PADDING, 0, 1, 0}},
    {{DECODE, 3, 1, 1}, {DECODE, 2, 1, 1}, {DECODE, 1, 1, 1}, {DECODE, 0, 1, 1}}};
static const script lengthy = {
    {{WRITE, 0, 16370, 0}, {WRITE, 1, 505, 0}, {WRITE, 2, 1500, 0}},
    {{PREFILL, 1, 12, 0}, {PREFILL, 0, 18, 0}},
    {{DECODE, 2, 1, 1}, {PADDING, 0, 1, 0}, {DECODE, 0, 1, 1}}};
static const script ragged = {
    {{WRITE, 0, 700, 0}, {WRITE, 1, 63, 0}, {WRITE, 2, 127, 0}, {WRITE, 3, 2, 0}},
    {{DECODE, 0, 3, 3}, {DECODE, 1, 1, 1}, {PADDING, 0, 2, 0}, {DECODE, 3, 5, 2}, {DECODE, 2, 7, 1}},
    {{DECODE, 1, 3, 3}, {DECODE, 0, 3, 1}, {DECODE, 2, 3, 3}}, {{DECODE, 0, 1, 1}}, {{PREFILL, 0, 40, 0}}};
static const script sliced = {{{WRITE, 1, 70, 0}}, {{DECODE, 1, 1, 1}, {PREFILL, 2, 3, 0}, {PREFILL, 0, 2100, 0}}};
/* Prefills that are long enough for CUDA's expanded form. With K3's heads, the first script's context takes
 * three pieces of tokens, the last from amid its rows, and the second's rows need two groups of heads. */
static const script long_prefills = {
    {{WRITE, 0, 3825, 0}, {WRITE, 1, 70, 0}, {WRITE, 2, 2, 0}},
    {{DECODE, 1, 2, 1}, {PREFILL, 3, 5, 0}, {PREFILL, 0, 643, 0}, {PREFILL, 2, 385, 0}},
    {{PREFILL, 0, 512, 0}, {PREFILL, 1, 3, 0}}, {{DECODE, 0, 1, 1}}};
static const script longest_prefill = {{{WRITE, 0, 2500, 0}}, {{PREFILL, 0, 2050, 0}}};
static const script one_prefill = {{{PREFILL, 0, 900, 0}}};
/* On two ranks, a wave of the prefill would take a row more on one than on the other. */
static const script uneven_pieces = {{{WRITE, 0, 4070, 0}}, {{PREFILL, 0, 90, 0}}};
/* Three roads through the same tokens. */
static const script at_once = {{{PREFILL, 0, 1100, 0}}};
static const script in_chunks = {
    {{PREFILL, 1, 7, 0}, {PREFILL, 0, 1, 0}}, {{PREFILL, 0, 509, 0}},
    {{DECODE, 1, 4, 1}, {PADDING, 0, 4, 0}, {DECODE, 0, 4, 3}}, {{PREFILL, 0, 587, 0}, {PREFILL, 2, 50, 0}}};
static const script last_rows_alone = {{{WRITE, 0, 1090, 0}}, {{DECODE, 0, 1, 1}}, {{DECODE, 0, 8, 8}}, {{DECODE, 0, 1, 1}}};
// clang-format on

typedef struct {
    int n_heads, rank, plain_dim, rotary_dim, value_dim;
    bool rotates, gated;
} shape;

static const shape k3 = {96, 512, 128, 64, 128, false, true},
                   kimi_linear = {32, 512, 128, 64, 128, false, false},
                   glm = {64, 512, 192, 64, 256, true, false}, small = {4, 128, 32, 16, 32, true, true},
                   awkward = {19, 37, 21, 6, 13, true, true}, many_heads = {101, 24, 8, 3, 9, false, false},
                   wide = {2, 1160, 5, 0, 7, false, true}, narrow = {35, 16, 8, 8, 8, true, true},
                   stubby = {3, 33, 5, 2, 3, true, false};
static const shape divisible = {24, 37, 21, 6, 13, true, true}, long_split = {6, 16, 8, 8, 8, true, true},
                   crowded = {102, 24, 8, 3, 9, false, false};
/* CUDA runs only the published widths, so there these stand in for `small`, `narrow`, `divisible` and
 * `long_split`. */
static const shape few_heads = {4, 512, 128, 64, 128, true, true},
                   odd_heads = {35, 512, 128, 64, 128, true, true},
                   even_heads = {24, 512, 128, 64, 128, true, true},
                   six_heads = {6, 512, 128, 64, 128, true, true};
static const shape nearly_k3 = {95, 512, 128, 64, 128, false, true};

typedef struct {
    const char *name;
    const shape *shape;
    const script *script;
    dtype kv_type, up_type;
    int top_k;        /* 0: dense */
    bool shares_list; /* a sequence's rows read the list of its first */
    bool sees_block;
    bool sharp;     /* scores spread widely, so that a few keys take all the weight */
    bool saturates; /* some latents exceed FP8's range */
    bool nan_key;   /* one value of sequence 0's third token */
    int threads;
    int n_ranks; /* 0, or the size of a context group */
    bool fails;  /* the group does, after one collective */
} latent_case;

static const latent_case cases[] = {
    {"K3", &k3, &brief, DT_FP8, .up_type = DT_BF16},
    {"Kimi-Linear", &kimi_linear, &brief, DT_BF16, .up_type = DT_BF16},
    {"GLM", &glm, &brief, DT_BF16, DT_FP8, .top_k = 20},
    {"cpu: mixed steps in F32", &small, &mixed, DT_F32, .up_type = DT_F32},
    {"mixed steps in BF16", &small, &mixed, DT_BF16, DT_FP8, .sharp = true},
    {"mixed steps in FP8", &small, &mixed, DT_FP8, .up_type = DT_F16},
    {"up in MXFP4", &small, &brief, DT_BF16, .up_type = DT_MXFP4},
    {"FP8 saturates", &small, &brief, DT_FP8, DT_BF16, .saturates = true},
    {"a block sees itself", &small, &mixed, DT_BF16, DT_BF16, .sees_block = true},
    {"chosen keys", &small, &mixed, DT_FP8, DT_BF16, .top_k = 70},
    {"one chosen key", &small, &brief, DT_BF16, DT_BF16, .top_k = 1},
    {"another row's list", &small, &mixed, DT_BF16, DT_BF16, .top_k = 33, .shares_list = true},
    {"long contexts", &narrow, &lengthy, DT_BF16, .up_type = DT_BF16},
    {"cpu: sharp scores in long contexts", &narrow, &lengthy, DT_F32, DT_BF16, .sharp = true},
    {"chosen keys of long contexts", &narrow, &lengthy, DT_FP8, DT_BF16, .top_k = 2048},
    {"cpu: NaN in an F32 cache", &small, &brief, DT_F32, DT_BF16, .nan_key = true},
    {"NaN in a BF16 cache", &small, &brief, DT_BF16, DT_BF16, .nan_key = true},
    {"NaN in an FP8 cache", &small, &brief, DT_FP8, DT_BF16, .nan_key = true},
    {"cpu: awkward sizes in BF16", &awkward, &mixed, DT_BF16, .up_type = DT_FP8},
    {"cpu: awkward sizes in FP8", &awkward, &mixed, DT_FP8, DT_F32, .top_k = 65},
    {"cpu: NaN beyond whole vectors", &awkward, &brief, DT_FP8, DT_BF16, .nan_key = true},
    {"cpu: a key that ends within its latent's last vector", &stubby, &brief, DT_BF16, .up_type = DT_BF16},
    {"cpu: more heads than a task takes", &many_heads, &mixed, DT_BF16, DT_BF16, .threads = 1},
    {"cpu: wide latents and no shared key", &wide, &brief, DT_F32, .up_type = DT_FP8},
    {"K3 on 8 ranks", &k3, &brief, DT_FP8, DT_BF16, .threads = 1, .n_ranks = 8},
    {"cpu: 2 ranks", &divisible, &mixed, DT_F32, DT_F32, .threads = 2, .n_ranks = 2},
    {"3 ranks and sharp scores", &divisible, &mixed, DT_BF16, DT_BF16, .sharp = true, .threads = 1,
     .n_ranks = 3},
    {"a block on 4 ranks", &small, &mixed, DT_FP8, DT_BF16, .sees_block = true, .threads = 1, .n_ranks = 4},
    {"chosen keys on 3 ranks", &divisible, &mixed, DT_FP8, DT_BF16, .top_k = 70, .threads = 1, .n_ranks = 3},
    {"fewer chosen keys than ranks", &divisible, &brief, DT_BF16, DT_BF16, .top_k = 3, .sharp = true,
     .threads = 1, .n_ranks = 8},
    {"another row's list on 2 ranks", &small, &mixed, DT_BF16, DT_BF16, .top_k = 33, .shares_list = true,
     .threads = 1, .n_ranks = 2},
    {"ranks with unequal pieces", &long_split, &uneven_pieces, DT_BF16, DT_BF16, .threads = 2, .n_ranks = 2},
    {"ranks with unequal pieces of chosen keys", &long_split, &uneven_pieces, DT_BF16, DT_BF16, .top_k = 3072,
     .threads = 1, .n_ranks = 2},
    {"cpu: a task's heads from several ranks", &crowded, &brief, DT_BF16, DT_BF16, .threads = 1,
     .n_ranks = 3},
    {"NaN on one of 4 ranks", &small, &brief, DT_BF16, DT_BF16, .nan_key = true, .threads = 1, .n_ranks = 4},
    {"cpu: a failed group", &small, &brief, DT_BF16, DT_BF16, .threads = 1, .n_ranks = 2, .fails = true},
    {"cuda_K3 in mixed steps", &k3, &mixed, DT_BF16, .up_type = DT_BF16},
    {"cuda_K3 with ragged rows", &k3, &ragged, DT_FP8, .up_type = DT_BF16},
    {"cuda_K3 with chosen keys", &k3, &ragged, DT_BF16, DT_BF16, .top_k = 129},
    {"cuda_Kimi-Linear with ragged rows", &kimi_linear, &ragged, DT_FP8, .up_type = DT_BF16},
    {"cuda_GLM in mixed steps", &glm, &mixed, DT_FP8, DT_BF16, .top_k = 128},
    {"cuda_GLM with another row's list", &glm, &ragged, DT_BF16, DT_BF16, .top_k = 600, .shares_list = true},
    {"cuda_a block of many heads", &glm, &ragged, DT_BF16, DT_BF16, .sees_block = true},
    {"cuda_sharp scores in FP8", &odd_heads, &ragged, DT_FP8, DT_BF16, .sharp = true},
    {"cuda_a sequence in two slices", &odd_heads, &sliced, DT_BF16, .up_type = DT_BF16},
    {"cuda_expanded: K3", &k3, &long_prefills, DT_FP8, .up_type = DT_BF16},
    {"cuda_expanded: sharp scores", &k3, &long_prefills, DT_BF16, DT_BF16, .sharp = true},
    {"cuda_expanded: Kimi-Linear", &kimi_linear, &long_prefills, DT_BF16, .up_type = DT_FP8},
    {"cuda_expanded: unequal groups of heads", &nearly_k3, &longest_prefill, DT_BF16, .up_type = DT_BF16},
    {"cuda_expanded: NaN in an FP8 cache", &kimi_linear, &one_prefill, DT_FP8, DT_BF16, .nan_key = true},
    {"cuda_chosen keys in two slices", &few_heads, &sliced, DT_FP8, DT_BF16, .top_k = 200},
    {"cuda_K3 with ragged rows on 4 ranks", &k3, &ragged, DT_FP8, DT_BF16, .n_ranks = 4},
    {"cuda_Kimi-Linear with ragged rows on 2 ranks", &kimi_linear, &ragged, DT_BF16, DT_BF16, .n_ranks = 2},
    {"cuda_GLM on 8 ranks", &glm, &mixed, DT_FP8, DT_BF16, .top_k = 128, .n_ranks = 8},
    {"cuda_mixed steps in FP8 on 3 ranks", &divisible, &mixed, DT_FP8, DT_BF16, .n_ranks = 3},
    {"cuda_long contexts on 6 ranks", &long_split, &lengthy, DT_BF16, DT_BF16, .n_ranks = 6},
    {"cuda_two slices on 2 ranks", &small, &sliced, DT_FP8, DT_BF16, .n_ranks = 2},
    {"cuda_a prefill that one rank would expand, on 2 ranks", &kimi_linear, &one_prefill, DT_BF16, DT_BF16,
     .n_ranks = 2},
};

typedef struct {
    int length;
    double **keys;     /* by position */
    uint64_t *digests; /* by position, of the result; 0 if there was none */
} sequence;

typedef struct {
    latent_case c;
    device *d;
    stored_matrix up;
    latent_reference reference;
    latent_layer layer;
    split_latent *split; /* NULL, or what runs the layer */
    activation *latents, *queries, *gates, *out;

    int max_rows, table_size, n_pages;
    int32_t *tables; /* [MAX_SEQS][table_size] */
    char *pool;
    int64_t page_bytes; /* the layer's share, between two guards */
    sequence seqs[MAX_SEQS];
} rig;

/* One step's inputs and results on the host. */
typedef struct {
    const turn *turns;
    step_seq seqs[MAX_SEQS + 2];
    batch b;
    float *latents, *queries, *gates, *got;
    int32_t *counts, *sources, *chosen; /* chosen is [n_rows][top_k], as positions */
} step;

static void measure_script(rig *r) {
    int reach[MAX_SEQS] = {0};
    for (int i = 0; i < MAX_STEPS; i++) {
        int n_rows = 1; /* a guard */
        for (const turn *t = (*r->c.script)[i]; t->what != END; t++) {
            n_rows += t->n_rows;
            reach[t->seq] += t->n_rows;
            r->table_size = max_int(r->table_size, ceil_div(reach[t->seq], PAGE_TOKENS));
        }
        r->max_rows = max_int(r->max_rows, n_rows);
    }
}

static void make_layer(rig *r) {
    const shape *s = r->c.shape;
    /* Two parts, which meet inside a head. */
    int32_t n_rows = s->n_heads * (s->plain_dim + s->value_dim), n_first = min_int(n_rows - 4, FP8_BLOCK);
    matrix_shape up = {s->rank, .parts = {{r->c.up_type, n_first}, {r->c.up_type, n_rows - n_first}},
                       .reads_plain = true};
    r->up = stored_matrix_load(r->d, &up, 1);
    float *weight = random_floats(2, s->rank, 1, 0.5f), *inv_freq = xcalloc((size_t)s->rotary_dim + 1, 4);
    for (int i = 0; i < s->rotary_dim / 2; i++)
        inv_freq[i] = powf(5e4f, -2.0f * (float)i / (float)s->rotary_dim);
    weight[3] *= r->c.saturates ? 1000 : 1;
    float score_scale = (r->c.sharp       ? SHARP_SPREAD
                         : r->c.saturates ? 0.02f
                                          : USUAL_SPREAD) /
                        sqrtf((float)(s->plain_dim + s->rotary_dim));
    r->layer = (latent_layer){s->n_heads,
                              s->rank,
                              s->plain_dim,
                              s->rotary_dim,
                              s->value_dim,
                              r->up.loaded,
                              .latent_norm = {weight, 0.05f},
                              .inv_freq = s->rotates ? inv_freq : NULL,
                              .rotary_scale = 1.1f,
                              .score_scale = score_scale,
                              .sees_block = r->c.sees_block,
                              .kv_type = r->c.kv_type,
                              .page_offset = GUARD};
    latent_reference_init(&r->reference, &r->layer, &r->up);
    r->layer.latent_norm.weight = to_device(r->d, weight, s->rank * (int64_t)sizeof *weight);
    if (s->rotates)
        r->layer.inv_freq = to_device(r->d, inv_freq, s->rotary_dim / 2 * (int64_t)sizeof *inv_freq);
    else
        free(inv_freq);
}

static void make_pool(rig *r) {
    r->n_pages = MAX_SEQS * r->table_size;
    int64_t whole_bytes = latent_page_bytes(r->layer.rank, r->layer.rotary_dim, dtype_bytes(r->c.kv_type));
    r->page_bytes = (r->split ? r->split->page_bytes : whole_bytes) + 2LL * GUARD;
    r->pool = poisoned_pool(r->d, r->n_pages * r->page_bytes);
    r->tables = xcalloc((size_t)r->n_pages, sizeof *r->tables);
    for (int i = 0; i < r->n_pages; i++) {
        uint64_t other = mix64((uint64_t)i) % (uint64_t)(i + 1);
        r->tables[i] = r->tables[other];
        r->tables[other] = i;
    }
    for (sequence *s = r->seqs; s < r->seqs + MAX_SEQS; s++) {
        s->keys = (double **)xcalloc((size_t)r->table_size * PAGE_TOKENS, sizeof *s->keys);
        s->digests = xcalloc((size_t)r->table_size * PAGE_TOKENS, sizeof *s->digests);
    }
}

static const shape *shape_for_cuda(const shape *s) {
    static const shape *const stand_ins[][2] = {
        {&small, &few_heads}, {&narrow, &odd_heads}, {&divisible, &even_heads}, {&long_split, &six_heads}};
    for (int i = 0; i < COUNT_OF(stand_ins); i++)
        if (stand_ins[i][0] == s)
            return stand_ins[i][1];
    return s;
}

static void open_rig(rig *r, const latent_case *c) {
    *r = (rig){.c = *c};
    measure_script(r);
    kaon_error err;
    device_options options = {c->threads,
                              r->max_rows,
                              MAX_SEQS + 2,
                              r->max_rows,
                              .max_context = r->table_size * PAGE_TOKENS,
                              .quantises_inputs = true};
    r->d = harness_open_with(options);
    if (r->d->kind == DEVICE_CUDA)
        r->c.shape = shape_for_cuda(c->shape);
    make_layer(r);
    if (!r->d->ops->prepare_latent(r->d, &r->layer, &err) || !r->d->ops->finish_loading(r->d, &err))
        fail_msg("%s", err.message);
    if (c->n_ranks)
        r->split = split_latent_open(r->d, &r->layer, &r->up, c->n_ranks);
    if (c->fails) {
        r->split->fails = true;
        fail_ranks_after(r->split->ranks, 1);
    }
    make_pool(r);
    const shape *s = r->c.shape;
    int query_width = s->n_heads * (s->plain_dim + s->rotary_dim), out_width = s->n_heads * s->value_dim;
    r->latents = new_rows(r->d, ROWS_PRODUCT, r->max_rows, s->rank + s->rotary_dim, NULL);
    r->queries = new_rows(r->d, ROWS_PRODUCT, r->max_rows, query_width + SPARE_COLUMNS, NULL);
    r->gates = new_rows(r->d, ROWS_PRODUCT, r->max_rows, SPARE_COLUMNS + out_width, NULL);
    r->out = new_rows(r->d, ROWS_INPUT, r->max_rows, out_width, NULL);
}

static void close_rig(rig *r) {
    for (sequence *s = r->seqs; s < r->seqs + MAX_SEQS; s++) {
        for (int i = 0; i < r->table_size * PAGE_TOKENS; i++)
            free(s->keys[i]);
        free((void *)s->keys);
        free(s->digests);
    }
    if (r->split)
        split_latent_close(r->split);
    r->d->ops->close(r->d);
    stored_matrix_free(&r->up);
    free((void *)r->reference.layer.latent_norm.weight);
    free((void *)r->reference.layer.inv_freq);
    free(r->reference.up);
    free(r->tables);
}

static void plan_step(rig *r, step *s) {
    int n_seqs = 0;
    for (const turn *t = s->turns; t->what != END; t++)
        s->seqs[n_seqs++] = (step_seq){.seat = t->what == PADDING ? -1 : t->seq,
                                       .n_rows = t->n_rows,
                                       .position = r->seqs[t->seq].length,
                                       .pages_at = t->what == PADDING ? 1 << 30 : t->seq * r->table_size,
                                       .tokens_at = t->what == DECODE || t->what == PADDING ? -1 : 0};
    s->b = harness_batch(r->d, s->seqs, n_seqs, r->tables, r->n_pages);
    s->b.pool = r->pool;
    s->b.page_bytes = r->page_bytes;
    s->b.n_pages = r->n_pages;
}

static void take_row(float *rows, const activation *shaped, int64_t row, float *values) {
    round_through(values, DT_BF16, shaped->width);
    memcpy(rows + row * shaped->width, values, (size_t)shaped->width * sizeof *values);
    free(values);
}

static bool stands(const turn *t, int index) {
    return t->what != DECODE || index < t->kept;
}

/* A token that stands depends on its sequence and its position alone. */
static void make_token(rig *r, step *s, const step_seq *seq, int index) {
    const turn *t = &s->turns[seq - s->seqs];
    int row = seq->first_row + index, position = seq->position + index;
    uint64_t seed = mix64(((uint64_t)position * MAX_SEQS + (uint64_t)seq->seat) * 2 + stands(t, index));
    float *input = latent_reference_input(&r->reference, seed, position);
    if (r->c.nan_key && seq->seat == 0 && position == 2)
        input[r->latents->width - 1] = NAN;
    double **key = &r->seqs[seq->seat].keys[position];
    free(*key);
    *key = latent_reference_key(&r->reference, input, position);
    take_row(s->latents, r->latents, row, input);
    if (t->what == WRITE)
        return;
    take_row(s->queries, r->queries, row, random_floats(seed + 1, r->queries->width, 0, 2));
    take_row(s->gates, r->gates, row, random_floats(seed + 2, r->gates->width, 0, 4));
}

/* Seeded positions in rising order. A row that reads another's list has none of its own. */
static void choose_keys(const rig *r, step *s, const step_seq *seq, int index) {
    int row = seq->first_row + index, n_seen = seq->position + index + 1, count = min_int(n_seen, r->c.top_k);
    s->sources[row] = r->c.shares_list ? seq->first_row : row;
    for (int key = 0; s->sources[row] == row && key < n_seen; key++)
        if (mix64(mix64((uint64_t)n_seen) + (uint64_t)key) % (uint64_t)(n_seen - key) <
            (uint64_t)(count - s->counts[row]))
            s->chosen[(int64_t)row * r->c.top_k + s->counts[row]++] = key;
}

static selection upload_selection(const rig *r, const step *s) {
    int64_t top_k = r->c.top_k, row_bytes = s->b.n_rows * (int64_t)sizeof(int32_t);
    int32_t *keys = memset(xmalloc((size_t)(top_k * row_bytes)), 0x7f, (size_t)(top_k * row_bytes));
    for (const step_seq *seq = s->seqs; seq < s->seqs + s->b.n_seqs; seq++)
        for (int row = seq->first_row; row < seq->first_row + seq->n_rows; row++)
            for (int64_t i = row * top_k; i < row * top_k + s->counts[row]; i++)
                keys[i] = r->tables[seq->pages_at + s->chosen[i] / PAGE_TOKENS] * PAGE_TOKENS +
                          s->chosen[i] % PAGE_TOKENS;
    selection made = {r->c.top_k, to_device(r->d, s->counts, row_bytes),
                      to_device(r->d, keys, top_k * row_bytes),
                      r->c.shares_list ? to_device(r->d, s->sources, row_bytes) : NULL};
    free(keys);
    return made;
}

/* Only the layer's share of the pages that got rows may change. */
static void write_and_watch(const rig *r, const step *s) {
    int64_t bytes = r->n_pages * r->page_bytes;
    char *before = xmalloc((size_t)bytes * 2), *after = before + bytes;
    from_device(r->d, before, r->pool, bytes);
    r->d->ops->write_rows(r->d, r->latents, s->latents, s->b.n_rows);
    if (r->split)
        split_latent_write(r->split, r->latents, &s->b);
    else
        r->d->ops->write_latents(r->d, r->latents, &r->layer, &s->b);
    from_device(r->d, after, r->pool, bytes);
    for (const step_seq *seq = s->seqs; seq < s->seqs + s->b.n_seqs; seq++) {
        int end = seq->seat < 0 ? 0 : ceil_div(seq->position + seq->n_rows, PAGE_TOKENS);
        for (int i = seq->position / PAGE_TOKENS; i < end; i++) {
            int64_t at = r->tables[seq->pages_at + i] * r->page_bytes + GUARD;
            memcpy(before + at, after + at, (size_t)(r->page_bytes - 2LL * GUARD));
        }
    }
    assert_int_equal(memcmp(before, after, (size_t)bytes), 0);
    free(before);
}

static void judge_row(const rig *r, const step *s, const step_seq *seq, int row) {
    int position = seq->position + row - seq->first_row, dim = r->layer.value_dim;
    double **all = r->seqs[seq->seat].keys,
           **listed = (double **)xcalloc((size_t)r->c.top_k + 1, sizeof *listed);
    latent_query q = {position, s->queries + (int64_t)row * r->queries->width,
                      r->c.shape->gated ? s->gates + (int64_t)row * r->gates->width + SPARE_COLUMNS : NULL,
                      all, r->c.sees_block ? seq->position + seq->n_rows : position + 1};
    if (r->c.top_k) {
        q.keys = listed;
        q.n_keys = s->counts[s->sources[row]];
        for (int i = 0; i < q.n_keys; i++)
            listed[i] = all[s->chosen[(int64_t)s->sources[row] * r->c.top_k + i]];
    }
    float *want = xcalloc((size_t)dim, sizeof *want);
    double tolerance = r->d->kind == DEVICE_CPU
                           ? FP32_TOLERANCE
                           : BF16_TOLERANCE * (r->c.sharp ? SHARP_SPREAD / USUAL_SPREAD : 1);
    for (int i = 0; i < r->reference.n_judged; i++) {
        int head = r->reference.judged[i];
        latent_reference_attend(want, &r->reference, &q, i);
        double error = relative_error(s->got + (int64_t)row * r->out->width + (int64_t)head * dim, want, dim);
        if (error > tolerance)
            fail_msg("seat %d, position %d, head %d: the error is %.2e", seq->seat, position, head, error);
    }
    free(want);
    free((void *)listed);
}

/* The reference samples the rows of large steps. Every value must at least be of the right sort. */
static void judge_sequence(rig *r, const step *s, const step_seq *seq) {
    int stride = (s->b.n_rows / MAX_ROWS_JUDGED) | 1;
    bool is_empty = seq->seat < 0 || r->c.fails;
    for (int i = 0; i < seq->n_rows; i++) {
        int row = seq->first_row + i, position = seq->position + i;
        bool sees_nan = r->c.nan_key && seq->seat == 0 && position >= 2;
        uint64_t digest = 1;
        for (int column = 0; column < r->out->width; column++) {
            float value = s->got[(int64_t)row * r->out->width + column];
            if (is_empty ? value != 0 : sees_nan ? !isnan(value) : !isfinite(value))
                fail_msg("seat %d, position %d, column %d holds %g", seq->seat, position, column, value);
            uint32_t bits;
            memcpy(&bits, &value, sizeof bits);
            digest = mix64(digest + bits);
        }
        if (is_empty || sees_nan)
            continue;
        if (stands(&s->turns[seq - s->seqs], i))
            r->seqs[seq->seat].digests[position] = digest;
        if (i == 0 || i == seq->n_rows - 1 || row % stride == 0)
            judge_row(r, s, seq, row);
    }
}

static void judge_fp8_form(const rig *r, const step *s) {
    int64_t count = (int64_t)s->b.n_rows * r->out->width;
    float *rounded = xcalloc((size_t)count, sizeof *rounded);
    r->d->ops->read_rows(r->d, rounded, r->out, FEED_FP8, s->b.n_rows);
    assert_true(relative_error(rounded, s->got, count) <= FP8_TOLERANCE);
    free(rounded);
}

static void attend_and_judge(rig *r, step *s) {
    device *d = r->d;
    int n_rows = s->b.n_rows;
    bool feeds_fp8 = r->out->width % FP8_BLOCK == 0 && !r->c.nan_key && !r->split;
    column_run gate = {r->gates, SPARE_COLUMNS, r->out->width};
    selection chosen = r->c.top_k ? upload_selection(r, s) : (selection){0};
    d->ops->write_rows(d, r->queries, s->queries, n_rows);
    d->ops->write_rows(d, r->gates, s->gates, n_rows);
    d->ops->write_rows(d, r->out, s->got, n_rows + 1);
    poison_scratch(d);
    const column_run *gating = r->c.shape->gated ? &gate : NULL;
    const selection *choice = r->c.top_k ? &chosen : NULL;
    if (r->split)
        split_latent_attend(r->split, r->out, r->queries, gating, choice, &s->b);
    else
        d->ops->latent_attention(d, r->out, FEED_PLAIN | (feeds_fp8 ? FEED_FP8 : 0), r->queries, gating,
                                 choice, &r->layer, &s->b);
    d->ops->read_rows(d, s->got, r->out, FEED_PLAIN, n_rows + 1);
    for (const step_seq *seq = s->seqs; seq < s->seqs + s->b.n_seqs; seq++)
        judge_sequence(r, s, seq);
    for (int i = 0; i < r->out->width; i++)
        assert_true(isnan(s->got[(int64_t)n_rows * r->out->width + i]));
    if (feeds_fp8)
        judge_fp8_form(r, s);
}

static float *nan_rows(int64_t n_rows, const activation *shaped) {
    size_t bytes = (size_t)(n_rows * shaped->width) * sizeof(float);
    return memset(xmalloc(bytes), 0xff, bytes);
}

static void run_step(rig *r, const turn *turns) {
    step s = {.turns = turns};
    plan_step(r, &s);
    int64_t n_attending = turns->what == WRITE ? 0 : s.b.n_rows;
    s.latents = nan_rows(s.b.n_rows, r->latents);
    s.queries = nan_rows(n_attending + 1, r->queries);
    s.gates = nan_rows(n_attending + 1, r->gates);
    s.got = nan_rows(n_attending + 1, r->out);
    s.counts = xcalloc((size_t)(n_attending * (2 + r->c.top_k) + 1), sizeof *s.counts);
    s.sources = s.counts + n_attending;
    s.chosen = s.sources + n_attending;
    for (const step_seq *seq = s.seqs; seq < s.seqs + s.b.n_seqs; seq++)
        for (int i = 0; seq->seat >= 0 && i < seq->n_rows; i++) {
            make_token(r, &s, seq, i);
            if (n_attending && r->c.top_k)
                choose_keys(r, &s, seq, i);
        }
    write_and_watch(r, &s);
    if (n_attending)
        attend_and_judge(r, &s);
    for (const turn *t = turns; t->what != END; t++)
        r->seqs[t->seq].length += t->what == DECODE || t->what == PADDING ? t->kept : t->n_rows;
    void *owned[] = {s.latents, s.queries, s.gates, s.got, s.counts};
    for (int i = 0; i < COUNT_OF(owned); i++)
        free(owned[i]);
}

static void run_case(rig *r, const latent_case *c) {
    open_rig(r, c);
    for (int i = 0; i < MAX_STEPS && (*c->script)[i]->what != END; i++)
        run_step(r, (*c->script)[i]);
}

static void matches_the_definition(void **state) {
    rig r;
    run_case(&r, *state);
    close_rig(&r);
}

static void compare_roads(const shape *s, int n_ranks) {
    const latent_case roads[] = {
        {"at once", s, &at_once, DT_BF16, DT_FP8, .threads = 1, .n_ranks = n_ranks},
        {"in chunks", s, &in_chunks, DT_BF16, DT_FP8, .threads = 2, .n_ranks = n_ranks},
        {"alone", s, &last_rows_alone, DT_BF16, DT_FP8, .threads = 5, .n_ranks = n_ranks},
        {"with all keys chosen", s, &in_chunks, DT_BF16, DT_FP8, .top_k = 1100, .threads = 3,
         .n_ranks = n_ranks},
    };
    rig first, other;
    run_case(&first, roads);
    for (const latent_case *c = roads + 1; c < roads + COUNT_OF(roads); c++) {
        run_case(&other, c);
        const turn *start = (*c->script)[0];
        for (int i = start->what == WRITE ? start->n_rows : 0; i < first.seqs[0].length; i++)
            if (other.seqs[0].digests[i] != first.seqs[0].digests[i])
                fail_msg("position %d has other bits %s", i, c->name);
        close_rig(&other);
    }
    close_rig(&first);
}

static void rows_keep_their_bits(void **state) {
    (void)state;
    compare_roads(&narrow, 0);
    compare_roads(&long_split, 2);
}

static void refuses_other_layers(void **state) {
    (void)state;
    static const float inv_freq[1];
    static const struct {
        latent_layer layer;
        const char *cause;
        bool runs_on_cpu;
    } refused[] = {
        {{4, 4096, 8, 8, 8, .kv_type = DT_BF16}, "4096 dimensions", false},
        {{4, 64, 8, 1024, 8, .kv_type = DT_BF16}, "1024 rotary", false},
        {{4, 64, 8, 3, 8, .inv_freq = inv_freq, .kv_type = DT_BF16}, "3 rotary", false},
        {{4, 64, 8, 8, 8, .kv_type = DT_F16}, "not F16", false},
        {{4, 512, 128, 64, 128, .kv_type = DT_F32}, "not F32", true},
        {{4, 512, 96, 64, 128, .kv_type = DT_BF16}, "96 plain", true},
        {{4, 512, 128, 64, 64, .kv_type = DT_BF16}, "64 values", true},
        {{2000, 512, 128, 64, 128, .kv_type = DT_BF16}, "2000 heads", true},
    };
    device *d = harness_open(1, 1);
    for (int i = 0; i < COUNT_OF(refused); i++) {
        kaon_error err;
        if (refused[i].runs_on_cpu && d->kind == DEVICE_CPU)
            continue;
        assert_false(d->ops->prepare_latent(d, &refused[i].layer, &err));
        assert_non_null(strstr(err.message, refused[i].cause));
    }
    d->ops->close(d);
}

/* A second argument picks tests by a pattern of their names. */
int main(int argc, char **argv) {
    harness_init(argc, argv);
    if (!HARNESS_HAS(latent_attention))
        return 0;
    struct CMUnitTest tests[COUNT_OF(cases) + 2] = {
        {.name = "cpu: rows keep their bits", .test_func = rows_keep_their_bits},
        {.name = "refuses other layers", .test_func = refuses_other_layers}};
    for (int i = 0; i < COUNT_OF(cases); i++)
        tests[2 + i] = (struct CMUnitTest){
            .name = cases[i].name, .test_func = matches_the_definition, .initial_state = (void *)&cases[i]};
    device *d = harness_open(1, 1);
    if (d->kind != DEVICE_CPU)
        cmocka_set_skip_filter("cpu:*");
    d->ops->close(d);
    if (argc > 2)
        cmocka_set_test_filter(argv[2]);
    return cmocka_run_group_tests(tests, NULL, NULL);
}
