#include "models/layers/indexer.h"

#include "base/log.h"
#include "models/layers/config.h"
#include "ops/context_share.h"

enum { MAX_TOP_K = 1 << 16 };

bool indexer_read_config(indexer_config *c, const json_t *text, const rope_config *rope, kaon_error *err) {
    return config_size(text, "index_n_heads", MAX_HEADS, &c->n_heads, err) &&
           config_size(text, "index_head_dim", MAX_HEAD_DIM, &c->head_dim, err) &&
           config_size(text, "index_topk", MAX_TOP_K, &c->top_k, err) &&
           config_expect_flag(text, "indexer_rope_interleave", true, err) &&
           (c->head_dim >= rope->dim ||
            refuse(err, "index_head_dim is %d, less than the %d rotary dimensions", c->head_dim, rope->dim));
}

/* An indexer that was not announced, such as a drafter's, gets a run of its own. */
static int64_t claim_keys(cache_layout *layout, int64_t bytes) {
    int64_t offset = layout->index_offset;
    if (offset == 0) {
        offset = layout->page_bytes;
        layout->page_bytes += round_up_i64(bytes * max_int(layout->n_indexers, 1), CACHE_ALIGNMENT);
    }
    layout->n_indexers = max_int(layout->n_indexers - 1, 0);
    layout->index_offset = layout->n_indexers ? offset + bytes : 0;
    return offset;
}

void indexer_declare_cache(indexer_block *block, const indexer_config *c, const rope_config *rope,
                           cache_layout *layout) {
    int64_t whole_bytes = index_page_bytes(c->head_dim, dtype_bytes(layout->index_type));
    int64_t bytes = page_share_bytes(whole_bytes / PAGE_TOKENS, layout->place.n_context_ranks);
    block->core = (index_layer){.n_heads = c->n_heads,
                                .head_dim = c->head_dim,
                                .rotary_dim = rope->dim,
                                .eps = 1e-6f,
                                .rotary_scale = rope->scale,
                                .cache_type = layout->index_type,
                                .page_offset = claim_keys(layout, bytes)};
    block->top_k = c->top_k;
    int32_t n_scoring = scoring_ranks(layout->place), flops = 2 * c->n_heads * c->head_dim / n_scoring;
    add_key_cost(&layout->costs, (key_cost){0, c->top_k, whole_bytes / n_scoring, flops, flops});
    layout->costs.top_k = c->top_k;
}

static bool can_run_at_once(device *d, const indexer_block *block) {
    kaon_error why;
    if (!d->ops->index_at_once || d->options.one_launch_indexer == TUNING_OFF)
        return false;
    if (d->ops->admits_index(d, &block->core, block->queries, block->top_k, &why))
        return true;
    log_warning("an indexer runs as separate kernels: %s", why.message);
    return false;
}

void indexer_bind(indexer_block *block, binder *b, int32_t hidden, int32_t query_rank,
                  const float *inv_freq) {
    index_layer *core = &block->core;
    int32_t dim = core->head_dim;
    block->queries =
        bind_matrix(b, WEIGHT_QUANTISED, "self_attn.indexer.wq_b", core->n_heads * dim, query_rank);
    block->keys = bind_matrix(b, WEIGHT_QUANTISED, "self_attn.indexer.wk", dim, hidden);
    block->head_weights =
        bind_matrix(b, WEIGHT_WIDE, "self_attn.indexer.weights_proj", core->n_heads, hidden);
    core->key_weight =
        bind_upload(b, bind_floats(b, "self_attn.indexer.k_norm.weight", dim, 1, 1, 0.1f), dim);
    core->key_bias = bind_upload(b, bind_floats(b, "self_attn.indexer.k_norm.bias", dim, 1, 0, 0.1f), dim);
    core->inv_freq = inv_freq;
    bind_search(b, block->top_k);
    if (b->device && !b->failed)
        b->failed = !b->device->ops->prepare_index(b->device, core, b->err);
    block->runs_at_once = b->device && !b->failed && can_run_at_once(b->device, block);
}

indexer_scratch indexer_bind_scratch(binder *b, const indexer_config *c) {
    int32_t rows = b->sizes.max_rows;
    indexer_scratch s = {0};
    s.queries = bind_rows(b, ROWS_PRODUCT, rows, c->n_heads * c->head_dim);
    s.keys = bind_rows(b, ROWS_PRODUCT, rows, c->head_dim);
    s.head_weights = bind_rows(b, ROWS_PRODUCT, rows, c->n_heads);
    s.chosen = bind_selection(b, c->top_k);
    return s;
}

void indexer_forward(device *d, activation *in, activation *low_query, const indexer_block *block,
                     const indexer_scratch *s, const batch *b) {
    index_inputs inputs = {low_query, block->queries, s->queries, s->keys, s->head_weights};
    two_products(d, s->keys, s->head_weights, in, block->keys, block->head_weights, b->n_rows);
    if (block->runs_at_once && d->ops->index_at_once(d, &s->chosen, NULL, &inputs, &block->core, b))
        return;
    d->ops->linear(d, s->queries, low_query, block->queries, b->n_rows);
    d->ops->select_keys(d, &s->chosen, s->queries, s->keys, s->head_weights, &block->core, b);
}
