#include "split_latent.h"

#include "base/memory.h"
#include "ops/context_share.h"

#include <math.h>
#include <string.h>
#include <unistd.h>

static void load_share(latent_share *share, device *d, const stored_matrix *up, int rank) {
    latent_layer *layer = &share->layer;
    int32_t n_rows = layer->n_heads * (layer->plain_dim + layer->value_dim);
    share->up = xcalloc((size_t)n_rows * layer->rank, sizeof *share->up);
    for (int32_t row = 0; row < n_rows; row++)
        stored_matrix_row(share->up + (int64_t)row * layer->rank, up, rank * n_rows + row);
    stored_tensor weight = as_stored(DT_F32, share->up, n_rows, layer->rank);
    kaon_error err;
    layer->up = d->ops->load_matrix(d, &(matrix_part){.type = DT_F32, .rows = n_rows, .weight = &weight}, 1,
                                    layer->rank, &err);
    if (!layer->up || !d->ops->prepare_latent(d, layer, &err) || !d->ops->finish_loading(d, &err))
        fail_msg("%s", err.message);
    close(weight.fd);
    int32_t max_rows = d->options.max_rows;
    share->queries =
        new_rows(d, ROWS_PRODUCT, max_rows, layer->n_heads * (layer->plain_dim + layer->rotary_dim), NULL);
    share->out = new_rows(d, ROWS_INPUT, max_rows, layer->n_heads * layer->value_dim, NULL);
}

split_latent *split_latent_open(device *d, const latent_layer *whole, const stored_matrix *up, int n_ranks) {
    int64_t share_bytes =
        (int64_t)page_places(n_ranks) * (whole->rank + whole->rotary_dim) * dtype_bytes(whole->kv_type);
    split_latent *s = xcalloc(1, sizeof *s);
    *s = (split_latent){d, thread_ranks_open(n_ranks, n_ranks, d->options), n_ranks,
                        .page_bytes = n_ranks * share_bytes};
    assert_int_equal(whole->n_heads % n_ranks, 0);
    for (int rank = 0; rank < n_ranks; rank++) {
        latent_share *share = &s->shares[rank];
        share->layer = *whole;
        share->layer.n_heads /= n_ranks;
        share->layer.page_offset += rank * share_bytes;
        load_share(share, rank_device(s->ranks, rank), up, rank);
    }
    return s;
}

void split_latent_close(split_latent *s) {
    thread_ranks_close(s->ranks);
    for (int rank = 0; rank < s->n_ranks; rank++)
        free(s->shares[rank].up);
    free(s);
}

void split_latent_write(split_latent *s, activation *latents, const batch *b) {
    harness_wait(s->whole);
    for (int rank = 0; rank < s->n_ranks; rank++) {
        device *d = rank_device(s->ranks, rank);
        d->ops->write_latents(d, latents, &s->shares[rank].layer, b);
        if (!s->fails)
            harness_wait(d);
    }
}

static int32_t *fetch_words(device *d, const int32_t *words, int64_t count) {
    int32_t *copy = xcalloc((size_t)count, sizeof *copy);
    from_device(d, copy, words, count * (int64_t)sizeof *copy);
    return copy;
}

static int32_t position_of(const int32_t *pages, int32_t key) {
    int32_t page = 0;
    while (pages[page] != key / PAGE_TOKENS)
        page++;
    return page * PAGE_TOKENS + key % PAGE_TOKENS;
}

static void keep_stored_of(const selection *lists, device *d, const batch *b, const step_seq *seq) {
    const rank_group *g = d->options.context_ranks;
    int32_t *pages =
        fetch_words(d, b->words + seq->pages_at, ceil_div(seq->position + seq->n_rows, PAGE_TOKENS));
    for (int32_t row = seq->first_row; row < seq->first_row + seq->n_rows; row++) {
        int32_t *list = lists->keys + (int64_t)row * lists->top_k, n_kept = 0;
        for (int32_t i = 0; i < lists->counts[row]; i++)
            if (position_of(pages, list[i]) % g->n_ranks == g->rank)
                list[n_kept++] = list[i];
        lists->counts[row] = n_kept;
    }
    free(pages);
}

static selection keep_stored(device *d, const selection *all, const batch *b) {
    int64_t n_keys = (int64_t)b->n_rows * all->top_k;
    selection lists = {
        .top_k = all->top_k, fetch_words(d, all->counts, b->n_rows), fetch_words(d, all->keys, n_keys)};
    for (const step_seq *seq = b->host_seqs; seq < b->host_seqs + b->n_seqs; seq++)
        if (seq->seat >= 0)
            keep_stored_of(&lists, d, b, seq);
    selection own = {all->top_k, to_device(d, lists.counts, b->n_rows * (int64_t)sizeof(int32_t)),
                     to_device(d, lists.keys, n_keys * (int64_t)sizeof(int32_t)), all->source_rows};
    free(lists.counts);
    free(lists.keys);
    return own;
}

static void copy_columns(float *to, int64_t to_width, const float *from, int64_t from_width, int32_t n_rows) {
    for (int32_t row = 0; row < n_rows; row++)
        memcpy(to + row * to_width, from + row * from_width,
               (size_t)min_i64(to_width, from_width) * sizeof *to);
}

/* The output gets a row of poison more than the step has. */
static void hand_out(latent_share *share, device *d, const float *queries, int32_t whole_width,
                     int32_t n_rows) {
    float *own = xcalloc((size_t)n_rows * share->queries->width, sizeof *own);
    float *poison = random_floats(0, (int64_t)(n_rows + 1) * share->out->width, NAN, 0);
    copy_columns(own, share->queries->width, queries, whole_width, n_rows);
    d->ops->write_rows(d, share->queries, own, n_rows);
    d->ops->write_rows(d, share->out, poison, n_rows + 1);
    poison_scratch(d);
    free(own);
    free(poison);
}

static void collect(const split_latent *s, activation *out, int32_t n_rows) {
    float *all = xcalloc((size_t)n_rows * out->width, sizeof *all);
    for (int64_t rank = 0; rank < s->n_ranks; rank++) {
        activation *own = s->shares[rank].out;
        device *d = rank_device(s->ranks, (int)rank);
        float *got = xcalloc((size_t)(n_rows + 1) * own->width, sizeof *got);
        d->ops->read_rows(d, got, own, FEED_PLAIN, n_rows + 1);
        if (s->fails)
            assert_lost(d, "the test has failed the group");
        else
            harness_wait(d);
        assert_poisoned(got + (int64_t)n_rows * own->width, own->width);
        copy_columns(all + rank * own->width, out->width, got, own->width, n_rows);
        free(got);
    }
    s->whole->ops->write_rows(s->whole, out, all, n_rows);
    free(all);
}

typedef struct {
    const split_latent *s;
    const column_run *gate;
    const batch *b;
} attention_job;

static void attend_on_rank(void *context, device *d, int rank) {
    const attention_job *job = context;
    const latent_share *share = &job->s->shares[rank];
    column_run gate = {0};
    if (job->gate)
        gate = (column_run){job->gate->rows, job->gate->first + rank * share->out->width, share->out->width};
    d->ops->latent_attention(d, share->out, FEED_PLAIN, share->queries, job->gate ? &gate : NULL,
                             share->chosen.top_k ? &share->chosen : NULL, &share->layer, job->b);
}

void split_latent_attend(split_latent *s, activation *out, activation *queries, const column_run *gate,
                         const selection *chosen, const batch *b) {
    float *all_queries = read_back(s->whole, queries, FEED_PLAIN, b->n_rows);
    for (int rank = 0; rank < s->n_ranks; rank++) {
        latent_share *share = &s->shares[rank];
        device *d = rank_device(s->ranks, rank);
        hand_out(share, d, all_queries + (int64_t)rank * share->queries->width, queries->width, b->n_rows);
        share->chosen = chosen ? keep_stored(d, chosen, b) : (selection){0};
    }
    free(all_queries);
    run_on_ranks(s->ranks, attend_on_rank, &(attention_job){s, gate, b});
    collect(s, out, b->n_rows);
}
