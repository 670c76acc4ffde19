#include "models/layers/engram.h"

#include "base/memory.h"
#include "models/bind_tables.h"
#include "models/layers/config.h"
#include "models/layers/engram_constants.h"

#include <assert.h>
#include <inttypes.h>

enum { MAX_ROW_WIDTH = 1 << 16 };

static bool read_layer_ids(engram_config *c, const json_t *text, kaon_error *err) {
    if (!config_integers(text, "engram_layer_ids", MAX_LAYERS - 1, c->layers, MAX_ENGRAM_LAYERS, &c->n_layers,
                         err))
        return false;
    for (int i = 0; i < c->n_layers; i++)
        for (int j = 0; j < i; j++)
            if (c->layers[j] == c->layers[i])
                return refuse(err, "engram_layer_ids lists layer %d twice", c->layers[i]);
    return true;
}

static bool read_sizes(engram_config *c, const json_t *text, int32_t vocab_size, kaon_error *err) {
    c->pad_token = NO_TOKEN;
    if (!config_size(text, "engram_compressed_vocab_size", min_int(vocab_size, MAX_TOKEN_CLASSES),
                     &c->n_classes, err) ||
        !config_size(text, "engram_max_ngram_size", MAX_NGRAM, &c->longest_ngram, err) ||
        !config_size(text, "engram_head_dim", MAX_ROW_WIDTH, &c->row_width, err) ||
        !json_get_int(text, "engram_pad_token_id", 0, vocab_size - 1, &c->pad_token, err))
        return false;
    if (c->pad_token == NO_TOKEN)
        return refuse(err, "engram_pad_token_id is missing");
    if (c->longest_ngram < 2)
        return refuse(err, "engram_max_ngram_size must be at least 2, not %d", c->longest_ngram);
    return c->row_width % MX_GROUP == 0 ||
           refuse(err, "engram_head_dim must be a multiple of %d, not %d", MX_GROUP, c->row_width);
}

/* Each layer's primes go on from those of the one listed before it. */
static bool make_hashes(engram_config *c, const json_t *text, kaon_error *err) {
    int32_t n_heads = 0, least_prime = 0, n_lengths = c->longest_ngram - 1;
    if (!config_size(text, "engram_n_heads", MAX_NGRAM_COLUMNS / n_lengths, &n_heads, err) ||
        !config_size(text, "engram_vocab_size", INT32_MAX, &least_prime, err))
        return false;
    for (int64_t i = 0, least = least_prime; i < c->n_layers; i++) {
        engram_layer *hash = &c->hashes[i];
        *hash = (engram_layer){.n_heads = n_heads, .n_columns = n_heads * n_lengths};
        engram_multipliers(hash->multipliers, c->longest_ngram, c->layers[i], c->n_classes);
        engram_primes(hash->primes, hash->n_columns, least);
        least = hash->primes[hash->n_columns - 1] + 1;
    }
    return true;
}

static int64_t n_table_rows(const engram_layer *hash) {
    int64_t sum = 0;
    for (int i = 0; i < hash->n_columns; i++)
        sum += hash->primes[i];
    return sum;
}

static bool check_table_sizes(const engram_config *c, const json_t *text, kaon_error *err) {
    int32_t sizes[MAX_ENGRAM_LAYERS], n_sizes;
    if (!config_integers(text, "engram_num_embeddings", INT32_MAX, sizes, MAX_ENGRAM_LAYERS, &n_sizes, err))
        return false;
    if (n_sizes != c->n_layers)
        return refuse(err, "engram_num_embeddings lists %d sizes for %d engram_layer_ids", n_sizes,
                      c->n_layers);
    for (int i = 0; i < c->n_layers; i++)
        if (sizes[i] != n_table_rows(&c->hashes[i]))
            return refuse(
                err,
                "engram_num_embeddings[%d] is %d, and that layer's %d primes from engram_vocab_size on "
                "add up to %" PRId64,
                i, sizes[i], c->hashes[i].n_columns, n_table_rows(&c->hashes[i]));
    return true;
}

static void drop_layers_from(engram_config *c, int32_t end) {
    int32_t n_kept = 0;
    for (int i = 0; i < c->n_layers; i++) {
        if (c->layers[i] >= end)
            continue;
        c->layers[n_kept] = c->layers[i];
        c->hashes[n_kept++] = c->hashes[i];
    }
    c->n_layers = n_kept;
    c->n_classes = n_kept ? c->n_classes : 0;
}

bool engram_read_config(engram_config *c, const json_t *text, int32_t n_model_layers, int32_t vocab_size,
                        kaon_error *err) {
    *c = (engram_config){0};
    if (!read_layer_ids(c, text, err))
        return false;
    if (c->n_layers && (!read_sizes(c, text, vocab_size, err) || !make_hashes(c, text, err) ||
                        !check_table_sizes(c, text, err)))
        return false;
    drop_layers_from(c, n_model_layers);
    return true;
}

void engram_declare_cache(engram_stack *e, const engram_config *c, cache_layout *layout) {
    *e = (engram_stack){.n_blocks = c->n_layers};
    if (!c->n_layers)
        return;
    ngram_history *history = &e->history;
    history->longest = c->longest_ngram;
    history->n_ring_rows = c->longest_ngram - 1 + layout->decode_rows;
    history->ring_offset = claim_slot_bytes(layout, history->n_ring_rows * (int64_t)sizeof(int32_t));
}

static int32_t *bind_integers(binder *b, int64_t count) {
    return bind_scratch(b, count * (int64_t)sizeof(int32_t));
}

static void bind_classes(ngram_history *history, binder *b, const engram_config *c, int32_t vocab_size) {
    int32_t *on_device = bind_integers(b, vocab_size);
    if (!on_device)
        return;
    int32_t *classes = xcalloc((size_t)vocab_size, sizeof *classes);
    for (int32_t id = 0; id < vocab_size; id++)
        classes[id] = b->token_classes ? b->token_classes[id] : id % c->n_classes;
    b->device->ops->copy(b->device, on_device, classes, vocab_size * (int64_t)sizeof *classes);
    history->classes = on_device;
    history->pad_class = classes[c->pad_token];
    free(classes);
}

static const float *bind_gate_weights(binder *b, int32_t hidden) {
    float *weights = bind_floats(b, "engram.q_weight", N_STREAMS, hidden, 1, 0.1f);
    float *key_weights = bind_floats(b, "engram.k_weight", N_STREAMS, hidden, 1, 0.1f);
    int64_t count = (int64_t)N_STREAMS * hidden;
    for (int64_t i = 0; i < count; i++)
        weights[i] *= key_weights[i];
    free(key_weights);
    return bind_upload(b, weights, count);
}

void engram_bind(engram_stack *e, binder *b, const engram_config *c, int32_t vocab_size, int32_t hidden,
                 float rms_eps) {
    if (!c->n_layers)
        return;
    int32_t max_rows = b->sizes.max_rows, n_columns = c->hashes[0].n_columns;
    int32_t fetched_width = n_columns * c->row_width, projected_width = (N_STREAMS + 1) * hidden;
    for (int i = 0; i < c->n_layers; i++) {
        engram_block *block = &e->blocks[i];
        *block = (engram_block){.layer = c->layers[i], .core = c->hashes[i]};
        bind_scope(b, "layers.%d.", block->layer);
        block->core.table = bind_host_table(b, "engram.embed", n_table_rows(&block->core), c->row_width);
        block->core.gate_weights = bind_gate_weights(b, hidden);
        block->core.rms_eps = rms_eps;
        block->keys_and_value =
            bind_by_rows(b, WEIGHT_QUANTISED, "engram.wkv", projected_width, fetched_width, IN_BANDS);
        bind_join(b, JOIN_OF_ROWS, projected_width);
        block->table_rows = bind_integers(b, (int64_t)max_rows * n_columns);
        if (b->device && !b->failed && b->device->ops->prepare_engram)
            b->failed = !b->device->ops->prepare_engram(b->device, &block->core, b->err);
    }
    bind_classes(&e->history, b, c, vocab_size);
    e->ngrams = bind_integers(b, (int64_t)max_rows * c->longest_ngram);
    e->fetched = bind_rows(b, ROWS_INPUT, max_rows, fetched_width);
    e->projected = bind_rows(b, ROWS_PRODUCT, max_rows, projected_width);
    e->own_projected = bind_band(b, ROWS_PRODUCT, max_rows, projected_width);
}

void engram_fetch(device *d, const engram_stack *e, const batch *b) {
    if (e->n_blocks)
        d->ops->recall_classes(d, e->ngrams, &e->history, b);
    for (const engram_block *block = e->blocks; block < e->blocks + e->n_blocks; block++)
        d->ops->fetch_engrams(d, block->table_rows, e->ngrams, &block->core, b->n_rows);
}

static const engram_block *block_before(const engram_stack *e, int32_t layer) {
    for (const engram_block *block = e->blocks; block < e->blocks + e->n_blocks; block++)
        if (block->layer == layer)
            return block;
    return NULL;
}

bool engram_precedes(const engram_stack *e, int32_t layer) {
    return block_before(e, layer) != NULL;
}

void engram_forward(device *d, const residual_streams *s, const engram_stack *e, int32_t layer,
                    int32_t n_rows) {
    const engram_block *block = block_before(e, layer);
    assert(block);
    d->ops->take_engrams(d, e->fetched, block->keys_and_value->input, block->table_rows, &block->core,
                         n_rows);
    linear_joined(d, e->projected, e->own_projected, e->fetched, block->keys_and_value, n_rows);
    d->ops->add_engrams(d, s, e->projected, &block->core, n_rows);
}
