#include "models/layers/decoder.h"

#include "base/memory.h"

#include <string.h>

bool decoder_read_config(decoder_config *c, const json_t *config, const json_t *text, kaon_error *err) {
    const char *activation_name = "silu";
    c->nested = text != config;
    if (!config_size(text, "vocab_size", 400000, &c->vocab_size, err) ||
        !config_size(text, "hidden_size", 20480, &c->hidden, err) ||
        !config_size(text, "intermediate_size", 1 << 18, &c->inner, err) ||
        !config_size(text, "num_hidden_layers", MAX_LAYERS, &c->n_layers, err) ||
        !config_size(text, "max_position_embeddings", 1 << 24, &c->max_positions, err) ||
        !json_get_float(text, "rms_norm_eps", 1e-30, 1, &c->norm.eps, err) ||
        !json_get_bool(text, "tie_word_embeddings", &c->tied, err) ||
        !json_get_bool(config, "tie_word_embeddings", &c->tied, err) ||
        !json_get_string(text, "hidden_act", &activation_name, err) ||
        !config_expect_flag(text, "mlp_bias", false, err))
        return false;
    if (strcmp(activation_name, "silu") != 0 && strcmp(activation_name, "swish") != 0)
        return refuse(err, "hidden_act is '%s', and only silu is supported", activation_name);
    return attention_read_config(&c->attention, text, c->hidden, c->max_positions, err);
}

decoder *decoder_create(const decoder_config *c, const model_ops *ops) {
    decoder *m = xcalloc(1, sizeof *m + (size_t)c->n_layers * sizeof *m->layers);
    m->base = (model){
        .ops = ops,
        .vocab_size = c->vocab_size,
        .max_positions = max_int(c->max_positions, c->attention.rope.max_positions),
    };
    m->config = *c;
    for (int i = 0; i < c->n_layers; i++)
        m->layers[i].is_delta = c->is_delta[i];
    return m;
}

void decoder_free(model *base) {
    free(base);
}

void decoder_declare_caches(model *base, cache_layout *layout) {
    decoder *m = (decoder *)base;
    for (decoder_layer *layer = m->layers; layer < m->layers + m->config.n_layers; layer++) {
        if (layer->is_delta)
            delta_declare_cache(&layer->delta, &m->config.delta, layout);
        else
            attention_declare_cache(&layer->attention, &m->config.attention, layout);
    }
}

void decoder_layer_bind(decoder_layer *layer, binder *b, const decoder_config *c) {
    weight_part gate_up[] = {{"mlp.gate_proj", c->inner}, {"mlp.up_proj", c->inner}};
    layer->mixer_norm = bind_norm(b, "input_layernorm.weight", c->hidden, c->norm);
    if (layer->is_delta)
        delta_bind(&layer->delta, b, &c->delta, c->hidden, c->norm.eps);
    else
        attention_bind(&layer->attention, b, &c->attention, c->hidden, c->norm);
    layer->ffn_norm = bind_norm(b, "post_attention_layernorm.weight", c->hidden, c->norm);
    layer->gate_up = bind_stacked(b, WEIGHT_QUANTISED, gate_up, COUNT_OF(gate_up), c->hidden);
    layer->down = bind_matrix(b, WEIGHT_QUANTISED, "mlp.down_proj", c->hidden, c->inner);
}

static void bind_activations(decoder *m, binder *b) {
    const decoder_config *c = &m->config;
    decoder_scratch *s = &m->scratch;
    int32_t rows = b->sizes.max_rows, outputs = b->sizes.max_outputs;
    s->residual = bind_rows(b, ROWS_PLAIN, rows, c->hidden);
    s->normed = bind_rows(b, ROWS_INPUT, rows, c->hidden);
    s->update = bind_rows(b, ROWS_PRODUCT, rows, c->hidden);
    s->gate_up = bind_rows(b, ROWS_PRODUCT, rows, 2 * c->inner);
    s->inner = bind_rows(b, ROWS_INPUT, rows, c->inner);
    s->picked = bind_rows(b, ROWS_PLAIN, outputs, c->hidden);
    s->head_input = bind_rows(b, ROWS_INPUT, outputs, c->hidden);
    s->attention = attention_bind_scratch(b, &c->attention);
    if (c->delta.n_value_heads)
        s->delta = delta_bind_scratch(b, &c->delta);
    m->base.logits = bind_rows(b, ROWS_LOGITS, outputs, c->vocab_size);
}

/* A text model that was saved on its own may keep the config of the whole, so the checkpoint decides. */
static const char *find_prefix(const decoder *m, binder *b) {
    bind_scope(b, "model.");
    bool nested =
        bind_has(b, "language_model.norm.weight") || (m->config.nested && !bind_has(b, "norm.weight"));
    return nested ? "model.language_model." : "model.";
}

void decoder_bind(model *base, binder *b) {
    decoder *m = (decoder *)base;
    const decoder_config *c = &m->config;
    /* A stored head outranks the config, as in transformers: a fine-tune may have untied it. */
    bind_scope(b, "%s", "");
    bool tied = c->tied && !bind_has(b, "lm_head.weight");
    const char *prefix = find_prefix(m, b);
    bind_scope(b, "%s", prefix);
    m->embedding =
        bind_matrix(b, tied ? WEIGHT_HEAD : WEIGHT_TABLE, "embed_tokens", c->vocab_size, c->hidden);
    m->final_norm = bind_norm(b, "norm.weight", c->hidden, c->norm);
    for (int i = 0; i < c->n_layers; i++) {
        bind_scope(b, "%slayers.%d.", prefix, i);
        decoder_layer_bind(&m->layers[i], b, c);
    }
    bind_scope(b, "%s", "");
    m->head = tied ? m->embedding : bind_matrix(b, WEIGHT_HEAD, "lm_head", c->vocab_size, c->hidden);
    /* Some checkpoints store frequencies that follow from the config. */
    bind_skip(b, "*.rotary_emb.inv_freq");
    bind_activations(m, b);
}

void decoder_layer_forward(device *d, const decoder_layer *layer, const decoder_scratch *s,
                           activation *pending, const batch *b) {
    const device_ops *op = d->ops;
    unsigned feeds =
        layer->is_delta ? layer->delta.qkvz->input | layer->delta.gates->input : layer->attention.qkv->input;
    op->add_norm(d, s->normed, feeds, 0, s->residual, pending, &layer->mixer_norm, b->n_rows);
    if (layer->is_delta)
        delta_forward(d, s->update, s->normed, &layer->delta, &s->delta, b);
    else
        attention_forward(d, s->update, s->normed, &layer->attention, &s->attention, b);
    op->add_norm(d, s->normed, layer->gate_up->input, 0, s->residual, s->update, &layer->ffn_norm, b->n_rows);
    op->linear_swiglu(d, s->inner, layer->down->input, s->gate_up, s->normed, layer->gate_up, b->n_rows);
    op->linear(d, s->update, s->inner, layer->down, b->n_rows);
}

activation *decoder_finish(device *d, const decoder *m, const decoder_scratch *s, const rms_norm *last_norm,
                           int32_t n_rows, const int32_t *picked_rows, int32_t n_picked) {
    const device_ops *op = d->ops;
    unsigned feeds = FEED_PLAIN | m->head->input;
    activation *head_input = n_picked == n_rows ? s->normed : s->head_input;
    op->add_norm(d, s->normed, feeds, 0, s->residual, s->update, last_norm, n_rows);
    if (n_picked == 0)
        return NULL;
    if (n_picked < n_rows) {
        op->gather(d, s->picked, s->residual, picked_rows, n_picked);
        op->add_norm(d, head_input, feeds, 0, s->picked, NULL, last_norm, n_picked);
    }
    return head_input;
}

void decoder_forward(model *base, device *d, const batch *b) {
    const decoder *m = (const decoder *)base;
    const decoder_scratch *s = &m->scratch;
    d->ops->embed(d, s->residual, m->embedding, b->tokens, b->n_rows);
    for (int i = 0; i < m->config.n_layers; i++)
        decoder_layer_forward(d, &m->layers[i], s, i ? s->update : NULL, b);
    activation *picked = decoder_finish(d, m, s, &m->final_norm, b->n_rows, b->output_rows, b->n_outputs);
    if (picked)
        d->ops->linear(d, base->logits, picked, m->head, b->n_outputs);
}

void decoder_fold_records(model *base, device *d, char *slot, int32_t n_records) {
    const decoder *m = (const decoder *)base;
    for (const decoder_layer *layer = m->layers; layer < m->layers + m->config.n_layers; layer++)
        if (layer->is_delta)
            d->ops->delta_fold(d, slot, &layer->delta.core, n_records);
}

const model_ops decoder_ops = {decoder_declare_caches, decoder_bind, decoder_forward,
                               decoder_fold_records,   decoder_free, NULL};
