#include "pooled_rig.h"

#include "host_twin.h"
#include "key_lists.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

int32_t place_of(const pooled_rig *r, int32_t pages_at, int32_t key) {
    int32_t position = key * r->c->ratio;
    return r->words[pages_at + position / PAGE_TOKENS] * PAGE_TOKENS + position % PAGE_TOKENS / r->c->ratio;
}

static device *device_of(const pooled_rig *r, int rank) {
    return rank ? rank_device(r->ranks, rank) : r->d;
}

void open_rig_of_ranks(pooled_rig *r, const pooled_case *c, int n_ranks) {
    device_options options = {.threads = c->threads, .max_context = c->length};
    options.rounds_as_trained = c->rounds_as_trained;
    *r = (pooled_rig){c, .n_ranks = n_ranks, .n_keys = c->length / c->ratio};
    r->ranks = n_ranks > 1 ? thread_ranks_open(n_ranks, 1, options) : NULL;
    r->d = r->ranks ? rank_device(r->ranks, 0) : open_cpu(options);
    r->pooled = (pooled_layer){.ratio = c->ratio,
                               .width = MAX_EXACT_WIDTH,
                               .key_width = c->key_width,
                               .rotation = falling_rotation(r->d, c->rotary_dim),
                               .packing = PACKED_FP4_FINELY,
                               .key_packing = c->packing,
                               .key_page_offset = KEY_OFFSET,
                               .n_pending_rows = c->ratio};
    for (int use = 0; use < COUNT_OF(r->layers); use++) {
        kaon_error err;
        bool has_blocks = use != CANDIDATES_UNUSED;
        r->layers[use] = (pooled_indexer){c->n_heads, use, has_blocks * c->block_rows,
                                          has_blocks * c->n_blocks, &r->pooled};
        for (int rank = 0; rank < n_ranks; rank++)
            assert_true(r->d->ops->prepare_pooled_index(device_of(r, rank), &r->layers[use], &err));
    }
    r->n_pages = ceil_div(c->length, PAGE_TOKENS);
    r->words = calloc((size_t)r->n_pages * N_TABLES, sizeof *r->words);
    for (int32_t i = 0; i < r->n_pages * N_TABLES; i++)
        r->words[i] = (r->n_pages - 1 - i % r->n_pages) * N_TABLES + i / r->n_pages;
    r->page_bytes =
        round_up_i64(KEY_OFFSET + PAGE_TOKENS * packed_row_bytes(c->packing, c->key_width), CACHE_ALIGNMENT);
    r->pool = poisoned_pool(r->d, r->n_pages * N_TABLES * r->page_bytes);
}

void open_rig(pooled_rig *r, const pooled_case *c) {
    open_rig_of_ranks(r, c, 1);
}

void open_rig_on_gpu(pooled_rig *r, const pooled_case *c) {
    open_rig(r, c);
    r->gpu = harness_open_with(
        (device_options){.max_rows = MOST_GPU_ROWS, .max_context = c->length, .rounds_as_trained = true});
    r->gpu_pooled = r->pooled;
    r->gpu_pooled.rotation = falling_rotation(r->gpu, c->rotary_dim);
    for (int use = 0; use < COUNT_OF(r->layers); use++) {
        kaon_error err;
        assert_true(r->gpu->ops->prepare_pooled_index(r->gpu, &r->layers[use], &err));
    }
}

void close_rig(pooled_rig *r) {
    if (r->gpu)
        r->gpu->ops->close(r->gpu);
    if (r->ranks)
        thread_ranks_close(r->ranks);
    else
        r->d->ops->close(r->d);
    free(r->words);
    free(r->keys);
}

void store_keys(pooled_rig *r, float *keys) {
    int32_t width = r->c->key_width, bytes = packed_row_bytes(r->c->packing, width);
    r->keys = keys;
    for (int32_t i = 0; i < N_TABLES * r->n_keys; i++, keys += width) {
        int32_t place = place_of(r, i / r->n_keys * r->n_pages, i % r->n_keys);
        char *row = r->pool + place / PAGE_TOKENS * r->page_bytes + KEY_OFFSET + place % PAGE_TOKENS * bytes;
        pack_row(row, keys, r->c->packing, width);
        unpack_row(keys, row, r->c->packing, width);
    }
    if (r->gpu)
        r->gpu_pool = to_device(r->gpu, r->pool, r->n_pages * N_TABLES * r->page_bytes);
}

void store_pattern(pooled_rig *r, score_pattern kind, int32_t nan_period) {
    int64_t width = r->c->key_width;
    float *keys = calloc((size_t)(N_TABLES * r->n_keys * width), sizeof *keys);
    float *scores = calloc((size_t)r->n_keys, sizeof *scores);
    for (int64_t table = 0; table < N_TABLES; table++) {
        fill_scores(scores, kind, (uint64_t)table, r->n_keys);
        for (int32_t i = 0; i < r->n_keys; i++)
            keys[(table * r->n_keys + i) * width] = nan_period && i % nan_period == 0 ? NAN : scores[i];
    }
    free(scores);
    store_keys(r, keys);
    r->has_exact_scores = true;
}

void draw_query(pooled_rig *r, float *queries, float *head_weights) {
    int32_t n_heads = r->c->n_heads, n_values = n_heads * r->c->key_width;
    float *drawn = random_floats(++r->n_draws, n_values + n_heads, 0, 2);
    round_through(drawn, DT_BF16, n_values + n_heads);
    memcpy(queries, drawn, (size_t)n_values * sizeof *drawn);
    memcpy(head_weights, drawn + n_values, (size_t)n_heads * sizeof *drawn);
    free(drawn);
    if (!r->has_exact_scores)
        return;
    /* relu(x) - relu(-x), from two heads of 32. */
    float sign = r->n_draws % 3 ? 1 : -1;
    memset(queries, 0, (size_t)n_values * sizeof *queries);
    queries[0] = sign;
    queries[r->c->key_width] = -sign;
    head_weights[0] = 8;
    head_weights[1] = -8;
}

/* The ranks read the same inputs and pool. */
typedef struct {
    selection chosen[MAX_THREAD_RANKS], blocks[MAX_THREAD_RANKS];
    activation *queries, *head_weights;
    const pooled_indexer *layer;
    const batch *b;
} select_job;

static void select_on_rank(void *context, device *d, int rank) {
    const select_job *job = context;
    const selection *blocks = job->layer->candidates == CANDIDATES_UNUSED ? NULL : &job->blocks[rank];
    d->ops->select_pooled(d, &job->chosen[rank], blocks, job->queries, job->head_weights, job->layer, job->b);
}

void expect_same_lists(const selection *got, const selection *want, int32_t n_rows) {
    for (int32_t row = 0; row < n_rows; row++)
        assert_int_equal(got->counts[row], want->counts[row]);
    for (int32_t i = 0; i < n_rows * want->top_k; i++)
        if (got->keys[i] != want->keys[i])
            fail_msg("row %d lists %d at place %d, not %d", i / want->top_k, got->keys[i], i % want->top_k,
                     want->keys[i]);
}

selection select_on_cpu(pooled_rig *r, const selection *blocks, const pooled_indexer *layer, const batch *b,
                        const float *queries, const float *head_weights) {
    device *d = r->d;
    bool makes_blocks = layer->candidates == CANDIDATES_MADE;
    select_job job = {.layer = layer, .b = b};
    job.queries = new_rows(d, ROWS_PRODUCT, b->n_rows, layer->n_heads * r->c->key_width, queries);
    job.head_weights = new_rows(d, ROWS_SCORES, b->n_rows, layer->n_heads, head_weights);
    for (int rank = 0; rank < r->n_ranks; rank++) {
        job.chosen[rank] = new_selection(d, b->n_rows, r->c->top_k);
        if (blocks)
            job.blocks[rank] = rank && makes_blocks ? new_selection(d, b->n_rows, blocks->top_k) : *blocks;
        poison_scratch(device_of(r, rank));
    }
    if (r->ranks)
        run_on_ranks(r->ranks, select_on_rank, &job);
    else
        select_on_rank(&job, d, 0);
    for (int rank = 1; rank < r->n_ranks; rank++) {
        expect_same_lists(&job.chosen[rank], job.chosen, b->n_rows);
        if (makes_blocks)
            expect_same_lists(&job.blocks[rank], job.blocks, b->n_rows);
    }
    return job.chosen[0];
}

batch batch_of(const pooled_rig *r, step_seq *seqs, int32_t n_seqs) {
    batch b = harness_batch(r->d, seqs, n_seqs, r->words, N_TABLES * r->n_pages);
    b.pool = r->pool;
    b.page_bytes = r->page_bytes;
    return b;
}

static int64_t column_bytes(int32_t n_rows) {
    return n_rows * (int64_t)sizeof(int32_t);
}

static selection upload_lists(device *d, const selection *s, int32_t n_rows) {
    return (selection){s->top_k, to_device(d, s->counts, column_bytes(n_rows)),
                       .keys = to_device(d, s->keys, column_bytes(n_rows) * s->top_k)};
}

static void download_lists(device *d, const selection *to, const selection *from, int32_t n_rows) {
    from_device(d, to->counts, from->counts, column_bytes(n_rows));
    from_device(d, to->keys, from->keys, column_bytes(n_rows) * to->top_k);
}

selection run_select(pooled_rig *r, const selection *blocks, const pooled_indexer *layer, const batch *b,
                     const float *queries, const float *head_weights) {
    device *d = r->gpu;
    if (!d)
        return select_on_cpu(r, blocks, layer, b, queries, head_weights);
    pooled_indexer gpu_layer = *layer;
    gpu_layer.pooled = &r->gpu_pooled;
    batch step = batch_on(d, b, N_TABLES * r->n_pages, r->gpu_pool);
    const int32_t *sources = blocks ? blocks->source_rows : NULL;
    int32_t n_lists = 1 + (sources ? sources[b->n_rows - 1] + 1 : b->n_rows);
    selection gpu_blocks = blocks ? upload_lists(d, blocks, n_lists) : (selection){0};
    gpu_blocks.source_rows = sources ? to_device(d, sources, column_bytes(b->n_rows)) : NULL;
    selection chosen = new_selection(r->d, b->n_rows, r->c->top_k),
              gpu_chosen = new_selection(d, b->n_rows, r->c->top_k);
    d->ops->select_pooled(d, &gpu_chosen, blocks ? &gpu_blocks : NULL,
                          new_rows(d, ROWS_PRODUCT, b->n_rows, layer->n_heads * r->c->key_width, queries),
                          new_rows(d, ROWS_PRODUCT, b->n_rows, layer->n_heads, head_weights), &gpu_layer,
                          &step);
    download_lists(d, &chosen, &gpu_chosen, b->n_rows + 1);
    if (blocks)
        download_lists(d, blocks, &gpu_blocks, n_lists);
    return chosen;
}
