#include "models/layers/stream_decoder.h"

#include "base/memory.h"
#include "models/layers/stream_draft.h"

static void declare_caches(model *base, cache_layout *layout) {
    stream_decoder *m = (stream_decoder *)base;
    const window_block *pooling = NULL;
    for (int i = 0; i < m->config.n_layers; i++) {
        window_block *block = &m->layers[i].attention;
        if (i == m->n_lower)
            base->lower.costs = layout->costs;
        window_declare_cache(block, &m->config.layer.window, pooling, layout);
        pooling = block->kind.pools ? block : pooling;
    }
    engram_declare_cache(&m->engram, &m->config.engram, layout);
}

static void bind_tails(stream_decoder *m, binder *b) {
    const stream_layer_config *c = &m->config.layer;
    int32_t length = m->base.tail == TAIL_SHORT
                         ? m->base.short_tail_rows
                         : exact_tail_length(m->config.n_layers - m->n_lower, c->window.window);
    if (m->base.tail == TAIL_OFF || length >= b->sizes.max_rows)
        return;
    m->base.lower.tail_length = length;
    prefill_tails_bind(&m->tails, b, length);
    m->tail_streams = stream_layer_bind_streams(b, c->hidden);
}

void stream_decoder_bind_ends(const stream_decoder *m, binder *b) {
    bind_sum(b, m->config.layer.hidden);
    bind_join(b, JOIN_OF_OUTPUTS, m->config.vocab_size);
}

static void bind(model *base, binder *b) {
    static const char *const of_images[] = {"vision.*",  "aligner.*",     "image_start",
                                            "image_end", "image_newline", "*.ffn.gate.bias_vl"};
    stream_decoder *m = (stream_decoder *)base;
    const stream_decoder_config *c = &m->config;
    int32_t hidden = c->layer.hidden, outputs = b->sizes.max_outputs;
    bind_scope(b, "%s", "");
    m->embedding = bind_token_table(b, WEIGHT_TABLE, "embed", c->vocab_size, hidden);
    m->head = bind_by_rows(b, WEIGHT_HEAD, "head", c->vocab_size, hidden, IN_BANDS);
    stream_decoder_bind_ends(m, b);
    m->final_site.norm = bind_norm(b, "norm.weight", hidden, c->layer.norm);
    engram_bind(&m->engram, b, &c->engram, c->vocab_size, hidden, c->layer.norm.eps);
    for (int i = 0; i < c->n_layers; i++) {
        if (i == m->n_lower)
            base->lower.weights = b->counts;
        bind_scope(b, "layers.%d.", i);
        stream_layer_bind(&m->layers[i], b, &c->layer);
    }
    for (int i = 0; i < COUNT_OF(of_images); i++)
        bind_skip(b, of_images[i]);
    m->scratch = stream_layer_bind_scratch(b, &c->layer);
    m->embedded = bind_rows(b, ROWS_PLAIN, b->sizes.max_rows, hidden);
    m->picked = bind_rows(b, ROWS_PLAIN, outputs, hidden);
    m->head_input = bind_rows(b, ROWS_INPUT, outputs, hidden);
    base->logits = bind_rows(b, ROWS_LOGITS, outputs, c->vocab_size);
    m->own_logits = bind_band(b, ROWS_SCORES, outputs, c->vocab_size);
    bind_tails(m, b);
}

void stream_decoder_embed(device *d, const stream_decoder *m, const stream_scratch *s, const batch *b) {
    embed_tokens(d, m->embedded, &m->embedding, b->tokens, b->n_rows);
    d->ops->begin_streams(d, &s->streams, m->embedded, b->n_rows);
}

void stream_decoder_score(device *d, const stream_decoder *m, activation *normed, int32_t n_rows) {
    linear_joined(d, m->base.logits, m->own_logits, normed, m->head, n_rows);
}

/* A forward pass on its way. */
typedef struct {
    stream_decoder *m;
    stream_scratch s;
    row_set set;
    activation *pending;
} pass;

static void settle(device *d, pass *p) {
    if (p->pending)
        d->ops->add_to_streams(d, &p->s.streams, p->pending, p->set.rows->n_rows);
    p->pending = NULL;
}

/* The selections stay where the lower layers left them. */
static void go_on_with_tails(device *d, pass *p) {
    stream_decoder *m = p->m;
    const prefill_tails *t = &m->tails;
    settle(d, p);
    check_prefills(&m->base, d, p->s.streams.values, p->set.rows);
    d->ops->gather(d, m->tail_streams.values, p->s.streams.values, t->source_rows, t->rows.n_rows);
    d->ops->gather(d, m->tail_streams.weights, p->s.streams.weights, t->source_rows, t->rows.n_rows);
    p->s.streams = m->tail_streams;
    p->s.attention.pooling.chosen.source_rows = p->s.attention.pooling.blocks.source_rows = t->source_rows;
    p->set = (row_set){&t->rows, t->stretches};
    if (!m->taps || m->config.draft.tapped_layers[0] >= m->n_lower)
        return;
    activation *all = m->taps;
    d->ops->gather(d, m->spare_taps, all, t->source_rows, t->rows.n_rows);
    m->taps = m->spare_taps;
    m->spare_taps = all;
}

static void enter_layer(device *d, pass *p, int32_t layer) {
    const stream_decoder *m = p->m;
    const stream_draft_config *draft = &m->config.draft;
    int32_t n_rows = p->set.rows->n_rows;
    if (engram_precedes(&m->engram, layer)) {
        settle(d, p);
        engram_forward(d, &p->s.streams, &m->engram, layer, n_rows);
    }
    for (int i = 0; m->taps && i < draft->n_taps; i++) {
        if (min_int(draft->tapped_layers[i], m->config.n_layers - 1) != layer)
            continue;
        settle(d, p);
        d->ops->average_streams(d, m->taps, i * m->config.layer.hidden, &p->s.streams, n_rows);
    }
}

static void score_outputs(device *d, const pass *p) {
    const stream_decoder *m = p->m;
    const batch *b = p->set.rows;
    activation *normed = p->s.normed;
    unsigned feeds = m->head->input;
    d->ops->read_streams(d, normed, FEED_PLAIN | feeds, &p->s.streams, p->pending, &m->final_site, b->n_rows);
    if (b->n_outputs < b->n_rows) {
        d->ops->gather(d, m->picked, normed, b->output_rows, b->n_outputs);
        normed = m->head_input;
        d->ops->take_columns(d, normed, feeds, 0, &(column_run){m->picked, 0, normed->width}, NULL,
                             b->n_outputs);
    }
    stream_decoder_score(d, m, normed, b->n_outputs);
}

static void forward(model *base, device *d, const batch *b) {
    stream_decoder *m = (stream_decoder *)base;
    pass p = {.m = m, .s = m->scratch, .set.rows = b};
    engram_fetch(d, &m->engram, b);
    stream_decoder_embed(d, m, &p.s, b);
    for (int i = 0; i < m->config.n_layers; i++) {
        if (i == m->n_lower && m->tails.length && prefill_tails_cut(&m->tails, d, b))
            go_on_with_tails(d, &p);
        enter_layer(d, &p, i);
        stream_layer_forward(d, &m->layers[i], &p.s, p.pending, p.set);
        p.pending = p.s.update;
    }
    /* What tails leave is a ring, and the next row reads all of that. */
    if (p.set.rows == b)
        check_prefills(base, d, p.s.streams.values, b);
    m->last_rows = p.set;
    if (b->n_outputs)
        score_outputs(d, &p);
}

/* Rings are written as the rows come, so no record waits. */
static void fold_records(model *base, device *d, char *slot, int32_t n_records) {
    (void)base, (void)d, (void)slot, (void)n_records;
}

static void free_decoder(model *base) {
    prefill_tails_free(&((stream_decoder *)base)->tails);
    free(base);
}

static drafter *create_mtp(model *target, bool is_apart, kaon_error *err) {
    (void)is_apart;
    error_set(err, KAON_INVALID, "method",
              "--method mtp: the draft of %s models is a block; use --method dspark", target->family);
    return NULL;
}

static const model_ops ops = {.declare_caches = declare_caches,
                              .bind = bind,
                              .forward = forward,
                              .fold_records = fold_records,
                              .free = free_decoder,
                              .create_mtp = create_mtp,
                              .create_dspark = stream_draft_create};

/* Up to the last layer that leaves something of every token. */
static int32_t count_lower_layers(const stream_decoder_config *c) {
    int32_t n = 0;
    for (int i = 0; i < c->n_layers; i++)
        n = c->kinds[i].pools ? i + 1 : n;
    for (int i = 0; i < c->engram.n_layers; i++)
        n = max_int(n, c->engram.layers[i] + 1);
    return n;
}

model *stream_decoder_create(const stream_decoder_config *c) {
    stream_decoder *m = xcalloc(1, sizeof *m + (size_t)c->n_layers * sizeof *m->layers);
    m->config = *c;
    m->n_lower = count_lower_layers(c);
    m->base = (model){.ops = &ops,
                      .vocab_size = c->vocab_size,
                      .max_positions = c->max_positions,
                      .draft_prefix = "mtp.",
                      .has_shared_experts = c->layer.moe.shared_inner > 0,
                      .has_trained_roundings = true,
                      .n_token_classes = c->engram.n_classes,
                      /* It takes no other draft, so create_dspark is left to say that it has none. */
                      .own_block_drafts = c->draft.n_layers ? c->draft.block_size : MAX_DRAFTS,
                      .short_tail_rows = c->layer.window.window,
                      .may_cut_prefills = m->n_lower < c->n_layers};
    for (int i = 0; i < c->n_layers; i++)
        m->layers[i].attention.kind = c->kinds[i];
    return &m->base;
}
