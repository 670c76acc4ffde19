#include "models/layers/window_attention.h"

#include "models/layers/config.h"

enum { MAX_RANK = 1 << 14, MAX_WINDOW = 1 << 14 };

/* Scaling is for the layers that look past the window, and has no factor of magnitude. */
static bool read_rotations(window_config *c, const json_t *text, int32_t max_positions, kaon_error *err) {
    int32_t dim = 0;
    double plain_theta = 10000, pooled_theta = 160000;
    if (!config_size(text, "qk_rope_head_dim", c->width, &dim, err) ||
        !json_get_double(text, "rope_theta", 1.001, 1e15, &plain_theta, err) ||
        !json_get_double(text, "compress_rope_theta", 1.001, 1e15, &pooled_theta, err))
        return false;
    if (dim % 2)
        return refuse(err, "qk_rope_head_dim is %d, and must be even", dim);
    const json_t *scaling = json_member(text, "rope_scaling");
    if (json_member(text, "rope_parameters"))
        return refuse(
            err, "rope_parameters is not supported: give rope_theta, compress_rope_theta and rope_scaling");
    static const char *const foreign[] = {"rope_theta", "partial_rotary_factor", "attention_factor", "mscale",
                                          "mscale_all_dim"};
    for (int i = 0; i < COUNT_OF(foreign); i++)
        if (json_member(scaling, foreign[i]))
            return refuse(err, "rope_scaling has %s, which this family does not use", foreign[i]);
    json_t *scaled = json_pack("{s:O*}", "rope_scaling", scaling);
    c->plain_rope.theta = plain_theta;
    c->pooled_rope.theta = pooled_theta;
    bool ok = rope_read_config(&c->plain_rope, NULL, dim, max_positions, err) &&
              rope_read_config(&c->pooled_rope, scaled, dim, max_positions, err);
    json_decref(scaled);
    return ok;
}

bool window_read_config(window_config *c, const json_t *text, int32_t max_positions, kaon_error *err) {
    if (!config_size(text, "num_attention_heads", MAX_HEADS, &c->n_heads, err) ||
        !config_expect_size(text, "num_key_value_heads", 1, err) ||
        !config_size(text, "head_dim", MAX_HEAD_DIM, &c->width, err) ||
        !config_size(text, "sliding_window", MAX_WINDOW, &c->window, err) ||
        !config_size(text, "q_lora_rank", MAX_RANK, &c->query_rank, err) ||
        !config_size(text, "o_groups", MAX_HEADS, &c->n_groups, err) ||
        !config_size(text, "o_lora_rank", MAX_RANK, &c->group_rank, err) ||
        !config_expect_flag(text, "attention_bias", false, err))
        return false;
    if (c->width % PACKED_GROUP)
        return refuse(err, "head_dim is %d, and must be a multiple of %d", c->width, PACKED_GROUP);
    if (c->n_heads % c->n_groups)
        return refuse(err, "num_attention_heads (%d) is not a multiple of o_groups (%d)", c->n_heads,
                      c->n_groups);
    return read_rotations(c, text, max_positions, err);
}

/* A group's heads meet in one product, so ranks take whole groups. */
static division groups_of(const window_config *c) {
    return evenly(c->n_groups, "groups of attention heads");
}

static int32_t own_heads(const window_config *c, rank_place place) {
    return own_count(place, groups_of(c)) * (c->n_heads / c->n_groups);
}

static void add_cost(cache_costs *costs, const window_layer *core, row_packing packing, int64_t most_rows,
                     int32_t ratio) {
    int64_t flops = (int64_t)4 * core->n_heads * core->width / ratio;
    int64_t bytes = (int64_t)PAGE_TOKENS / ratio * packed_row_bytes(packing, core->width);
    add_key_cost(costs, (key_cost){most_rows * ratio, 0, bytes, flops, flops});
}

void window_declare_cache(window_block *block, const window_config *c, const window_block *below,
                          cache_layout *layout) {
    const window_kind *kind = &block->kind;
    window_layer *core = &block->core;
    *core = (window_layer){.n_heads = own_heads(c, layout->place),
                           .width = c->width,
                           .window = c->window,
                           .sees_block = kind->sees_block,
                           .packing = packing_in(layout, PACKED_FP8),
                           .n_ring_rows = c->window + layout->decode_rows - 1};
    core->ring_offset =
        claim_slot_bytes(layout, (int64_t)core->n_ring_rows * packed_row_bytes(core->packing, c->width));
    add_cost(&layout->costs, core, core->packing, c->window, 1);
    if (!kind->ratio)
        return;
    if (kind->pools)
        pooling_declare_cache(&block->pooling, &c->pooling, kind->ratio, layout);
    core->pooled = &(kind->pools ? block : below)->pooling.core;
    add_cost(&layout->costs, core, core->pooled->packing, c->pooling.top_k, kind->ratio);
    block->indexer.core = (pooled_indexer){.candidates = kind->makes_candidates   ? CANDIDATES_MADE
                                                         : kind->reads_candidates ? CANDIDATES_READ
                                                                                  : CANDIDATES_UNUSED,
                                           .pooled = core->pooled};
    if (kind->has_indexer)
        pooled_index_declare_costs(&block->indexer, &c->pooling, layout);
}

void window_bind(window_block *block, binder *b, const window_config *c, int32_t hidden, norm_style style) {
    window_layer *core = &block->core;
    const rope_config *rope = block->kind.ratio ? &c->pooled_rope : &c->plain_rope;
    int32_t all_heads = c->n_heads * c->width, low_out = c->n_groups * c->group_rank;
    block->query_down = bind_matrix(b, WEIGHT_QUANTISED, "attn.wq_a", c->query_rank, hidden);
    block->query_norm = bind_norm(b, "attn.q_norm.weight", c->query_rank, style);
    block->query_up = bind_by_rows(b, WEIGHT_QUANTISED, "attn.wq_b", all_heads, c->query_rank, groups_of(c));
    block->key = bind_matrix(b, WEIGHT_QUANTISED, "attn.wkv", c->width, hidden);
    block->out_down =
        bind_by_rows(b, WEIGHT_QUANTISED, "attn.wo_a", low_out, all_heads / c->n_groups, groups_of(c));
    block->out_up = bind_by_columns(b, WEIGHT_QUANTISED, "attn.wo_b", hidden, low_out, groups_of(c));
    bind_sum(b, hidden);
    core->key_norm = bind_norm(b, "attn.kv_norm.weight", c->width, style);
    core->sinks = bind_upload(b, bind_own_floats(b, "attn.attn_sink", c->n_heads, 1, groups_of(c), 0, 1),
                              core->n_heads);
    core->rotation = (end_rotation){rope->dim, rope_bind(b, rope)};
    if (block->kind.pools)
        pooling_bind(&block->pooling, b, hidden, core->rotation, style);
    if (block->kind.has_indexer)
        pooled_index_bind(&block->indexer, b, hidden, c->query_rank);
    if (b->device && !b->failed)
        b->failed = !b->device->ops->prepare_window(b->device, core, b->err);
}

window_scratch window_bind_scratch(binder *b, const window_config *c) {
    int32_t rows = b->sizes.max_rows, all_heads = own_heads(c, b->place) * c->width;
    int32_t low_out = own_count(b->place, groups_of(c)) * c->group_rank;
    window_scratch s = {0};
    s.query_down = bind_rows(b, ROWS_PRODUCT, rows, c->query_rank);
    s.low_query = bind_rows(b, ROWS_INPUT, rows, c->query_rank);
    s.queries = bind_rows(b, ROWS_PRODUCT, rows, all_heads);
    s.keys = bind_rows(b, ROWS_PRODUCT, rows, c->width);
    s.mixed = bind_rows(b, ROWS_INPUT, rows, all_heads);
    s.out_down = bind_rows(b, ROWS_PRODUCT, rows, low_out);
    s.low_out = bind_rows(b, ROWS_INPUT, rows, low_out);
    if (c->pooling.top_k)
        s.pooling = pooling_bind_scratch(b, &c->pooling);
    return s;
}

unsigned window_feeds(const window_block *block) {
    return block->query_down->input | block->key->input |
           (block->kind.pools ? block->pooling.values->input : 0) |
           (block->kind.has_indexer ? block->indexer.head_weights->input : 0);
}

static column_run all_of(activation *rows) {
    return (column_run){rows, 0, rows->width};
}

void window_forward(device *d, activation *out, activation *in, const window_block *block, window_scratch *s,
                    row_set set) {
    const device_ops *op = d->ops;
    const window_kind *kind = &block->kind;
    const batch *b = set.rows;
    column_run query_down = all_of(s->query_down), keys = all_of(s->keys), out_down = all_of(s->out_down);
    unsigned query_feeds = block->query_up->input | (kind->has_indexer ? block->indexer.queries->input : 0);
    two_products(d, s->query_down, s->keys, in, block->query_down, block->key, b->n_rows);
    op->take_columns(d, s->low_query, query_feeds, 0, &query_down, &block->query_norm, b->n_rows);
    op->linear(d, s->queries, s->low_query, block->query_up, b->n_rows);
    if (kind->pools)
        pooling_forward(d, in, &block->pooling, &s->pooling, b);
    if (kind->has_indexer)
        pooled_index_forward(d, in, s->low_query, &block->indexer, &s->pooling, b);
    op->window_attention(d, s->mixed, block->out_down->input, s->queries, &keys,
                         kind->ratio ? &s->pooling.chosen : NULL, set.stretches, &block->core, b);
    if (!kind->sees_block)
        op->write_window(d, &keys, set.stretches, &block->core, b);
    op->linear_groups(d, s->out_down, s->mixed, block->out_down, b->n_rows);
    op->take_columns(d, s->low_out, block->out_up->input, 0, &out_down, NULL, b->n_rows);
    op->linear(d, out, s->low_out, block->out_up, b->n_rows);
    sum_over_ranks(d, out, b->n_rows);
}

void window_write_keys(device *d, activation *in, const window_block *block, const window_scratch *s,
                       row_set set) {
    column_run keys = all_of(s->keys);
    d->ops->linear(d, s->keys, in, block->key, set.rows->n_rows);
    d->ops->write_window(d, &keys, set.stretches, &block->core, set.rows);
}
