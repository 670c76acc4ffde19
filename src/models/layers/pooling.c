#include "models/layers/pooling.h"

enum { ROW_ALIGNMENT = 16 };

row_packing packing_in(const cache_layout *layout, row_packing packing) {
    return layout->kv_type == DT_F32 ? PACKED_F32 : packing;
}

static int64_t claim_rows(cache_layout *layout, int32_t ratio, row_packing packing, int32_t width) {
    int64_t offset = layout->page_bytes;
    layout->page_bytes += round_up(PAGE_TOKENS / ratio * packed_row_bytes(packing, width), ROW_ALIGNMENT);
    return offset;
}

void pooling_declare_cache(pooling_block *block, const pooling_config *c, int32_t ratio,
                           cache_layout *layout) {
    pooled_layer *core = &block->core;
    *core = (pooled_layer){.ratio = ratio,
                           .width = c->width,
                           .key_width = c->key_width,
                           .packing = packing_in(layout, PACKED_FP4_FINELY),
                           .key_packing = packing_in(layout, PACKED_FP4),
                           .n_pending_rows = ratio > 1 ? ratio - 1 + layout->decode_rows : 0};
    core->page_offset = claim_rows(layout, ratio, core->packing, c->width);
    core->key_page_offset = claim_rows(layout, ratio, core->key_packing, c->key_width);
    core->pending_offset =
        claim_slot_bytes(layout, (int64_t)core->n_pending_rows * 2 * c->width * (int64_t)sizeof(float));
}

void pooling_bind(pooling_block *block, binder *b, int32_t hidden, end_rotation rotation, norm_style style) {
    pooled_layer *core = &block->core;
    weight_part values[] = {{"attn.compressor.wkv", core->width, UNDIVIDED},
                            {"attn.compressor.wgate", core->width, UNDIVIDED}};
    block->values = bind_stacked(b, WEIGHT_WIDE, values, 1 + (core->ratio > 1), hidden);
    block->keys = bind_matrix(b, WEIGHT_WIDE, "attn.indexer.wk", core->key_width, core->width);
    core->norm = bind_norm(b, "attn.compressor.norm.weight", core->width, style);
    core->key_norm = bind_norm(b, "attn.indexer.k_norm.weight", core->key_width, style);
    core->rotation = rotation;
    if (b->device && !b->failed)
        b->failed = !b->device->ops->prepare_pooling(b->device, core, b->err);
}

pooling_scratch pooling_bind_scratch(binder *b, const pooling_config *c) {
    int32_t rows = b->sizes.max_rows;
    pooling_scratch s = {0};
    s.values = bind_rows(b, ROWS_PRODUCT, rows, c->width);
    s.gated_values = bind_rows(b, ROWS_SCORES, rows, 2 * c->width);
    s.latents = bind_rows(b, ROWS_INPUT, rows, c->width);
    s.keys = bind_rows(b, ROWS_PRODUCT, rows, c->key_width);
    s.queries = bind_rows(b, ROWS_PRODUCT, rows, c->n_index_heads * c->key_width);
    s.head_weights = bind_rows(b, ROWS_PRODUCT, rows, c->n_index_heads);
    s.chosen = bind_selection(b, c->top_k);
    if (c->n_blocks)
        s.blocks = bind_selection(b, c->n_blocks);
    return s;
}

void pooling_forward(device *d, activation *in, const pooling_block *block, const pooling_scratch *s,
                     const batch *b) {
    const device_ops *op = d->ops;
    activation *values = block->core.ratio > 1 ? s->gated_values : s->values;
    op->linear(d, values, in, block->values, b->n_rows);
    op->pool_rows(d, s->latents, block->keys->input, values, &block->core, b);
    op->linear(d, s->keys, s->latents, block->keys, b->n_rows);
    op->write_pooled_keys(d, s->keys, &block->core, b);
}

void pooled_index_declare_costs(pooled_index_block *block, const pooling_config *c, cache_layout *layout) {
    pooled_indexer *core = &block->core;
    cache_costs *costs = &layout->costs;
    int32_t ratio = core->pooled->ratio, n_scoring = scoring_ranks(layout->place);
    int64_t bytes = (int64_t)PAGE_TOKENS / ratio * packed_row_bytes(core->pooled->key_packing, c->key_width);
    int64_t flops = (int64_t)2 * c->n_index_heads * c->key_width / ratio;
    core->n_heads = c->n_index_heads;
    core->block_rows = c->block_rows;
    core->n_blocks = c->n_blocks;
    block->top_k = c->top_k;
    costs->top_k = c->top_k;
    int64_t most_rows = core->candidates == CANDIDATES_READ ? (int64_t)c->n_blocks * c->block_rows : 0;
    add_key_cost(costs, (key_cost){most_rows * ratio, (int64_t)c->top_k * ratio, bytes / n_scoring,
                                   flops / n_scoring, flops / n_scoring});
}

void pooled_index_bind(pooled_index_block *block, binder *b, int32_t hidden, int32_t query_rank) {
    const pooled_indexer *core = &block->core;
    block->queries = bind_matrix(b, WEIGHT_QUANTISED, "attn.indexer.wq_b",
                                 core->n_heads * core->pooled->key_width, query_rank);
    block->head_weights = bind_matrix(b, WEIGHT_WIDE, "attn.indexer.weights_proj", core->n_heads, hidden);
    bind_search(b, block->top_k + (core->candidates == CANDIDATES_MADE ? core->n_blocks : 0));
    if (b->device && !b->failed)
        b->failed = !b->device->ops->prepare_pooled_index(b->device, core, b->err);
}

void pooled_index_forward(device *d, activation *in, activation *low_query, const pooled_index_block *block,
                          pooling_scratch *s, const batch *b) {
    s->chosen.source_rows = NULL;
    if (block->core.candidates == CANDIDATES_MADE)
        s->blocks.source_rows = NULL;
    d->ops->linear(d, s->head_weights, in, block->head_weights, b->n_rows);
    d->ops->linear(d, s->queries, low_query, block->queries, b->n_rows);
    d->ops->select_pooled(d, &s->chosen, &s->blocks, s->queries, s->head_weights, &block->core, b);
}
