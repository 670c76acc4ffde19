#include "models/collectives.h"

#include "ops/select_rules.h"

static void prepare(binder *b, int32_t max_rows, int32_t width) {
    if (b->device && !b->failed)
        b->failed = !b->device->ops->prepare_collective(b->device, max_rows, width, b->err);
}

static void count(binder *b, collective_kind kind, int32_t width) {
    b->counts.collectives[kind].count++;
    b->counts.collectives[kind].values += width;
}

void bind_sum(binder *b, int32_t width) {
    if (b->place.n_ranks <= 1)
        return;
    count(b, SUM_OF_ROWS, width);
    prepare(b, b->sizes.max_rows, width);
}

void sum_over_ranks(device *d, activation *rows, int32_t n_rows) {
    if (d->options.ranks)
        d->ops->sum_ranks(d, rows, n_rows);
}

activation *bind_band(binder *b, rows_kind kind, int32_t max_rows, int32_t whole_width) {
    if (b->place.n_ranks <= 1)
        return NULL;
    prepare(b, max_rows, b->place.n_ranks * band_width(b->place, whole_width));
    return bind_rows(b, kind, max_rows, shard_of(b->place, IN_BANDS, whole_width).count);
}

void bind_join(binder *b, collective_kind kind, int32_t whole_width) {
    if (b->place.n_ranks > 1)
        count(b, kind, whole_width);
}

/* A search takes a pass for each byte of the scores, unless it ends early or they tie. */
void bind_search(binder *b, int32_t top_k) {
    for (int pass = 0; pass < SCORE_BITS / RADIX_BITS; pass++)
        bind_join(b, JOIN_OF_SEARCHES, scoring_ranks(b->place) * RADIX_BINS);
    if (b->place.n_context_ranks <= 1)
        bind_join(b, JOIN_OF_SEARCHES, top_k);
}

void linear_joined(device *d, activation *out, activation *band, activation *in, const matrix *w,
                   int32_t n_rows) {
    d->ops->linear(d, band ? band : out, in, w, n_rows);
    if (!band)
        return;
    rank_place place = {.n_ranks = d->options.ranks->n_ranks};
    d->ops->join_ranks(d, out, band, band_width(place, out->width), n_rows);
}

token_table bind_token_table(binder *b, weight_role role, const char *module, int32_t vocab_size,
                             int32_t width) {
    return (token_table){bind_by_rows(b, role, module, vocab_size, width, IN_BANDS),
                         b->place.rank * band_width(b->place, vocab_size)};
}

void embed_tokens(device *d, activation *out, const token_table *table, const int32_t *tokens,
                  int32_t n_rows) {
    if (!d->options.ranks) {
        d->ops->embed(d, out, table->rows, tokens, n_rows);
        return;
    }
    d->ops->embed_held(d, out, table->rows, table->first_token, tokens, n_rows);
    d->ops->sum_ranks(d, out, n_rows);
}
