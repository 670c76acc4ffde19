/* Turns scores into lists of keys. Threads share a long row as ranks would, by the rules of select_rules.h.
 */
#include "ops/cpu/indexer.h"
#include "ops/select_rules.h"

enum { MIN_PART_KEYS = 4096 };

typedef struct {
    key_histogram histogram;
    key_part keys;
    int32_t row; /* of the wave */
    int32_t n_winners, first_winner;
} row_part;

typedef struct {
    const selection *out;
    const batch *b;
    const wave *w;
    row_part *parts;
    int32_t n_parts;
    key_search searches[WAVE_ROWS];
} select_job;

static int32_t place_in_pool(const batch *b, const step_seq *seq, int32_t position) {
    return b->words[seq->pages_at + position / PAGE_TOKENS] * PAGE_TOKENS + position % PAGE_TOKENS;
}

static int32_t *list_of(const selection *out, int32_t row) {
    return out->keys + (int64_t)row * out->top_k;
}

static void list_row(const void *context, int32_t row) {
    const select_job *job = context;
    const step_seq *seq = &job->b->seqs[job->b->row_seqs[row]];
    int32_t n_keys = keys_seen(seq, row), top_k = job->out->top_k, *list = list_of(job->out, row);
    job->out->counts[row] = min_int(n_keys, top_k);
    for (int32_t position = 0; n_keys <= top_k && position < n_keys; position++)
        list[position] = place_in_pool(job->b, seq, position);
}

void list_short_rows(device *d, const selection *out, const batch *b) {
    for_each_row(d, b->n_rows, CACHED_ROW_COST, list_row, &(select_job){.out = out, .b = b});
}

int64_t selecting_bytes(const device *d) {
    return (int64_t)WAVE_ROWS * d->options.threads * (int64_t)sizeof(row_part);
}

/* Each part is one run, so its scores lie together and so do its winners. */
static void cut_row(select_job *job, int32_t row, int32_t max_parts) {
    int32_t n_keys = job->w->rows[row].n_keys;
    int32_t run = max_int(ceil_div(n_keys, max_parts), MIN_PART_KEYS), n_parts = ceil_div(n_keys, run);
    job->searches[row] = begin_search(n_keys, job->out->top_k);
    for (int32_t i = 0; i < n_parts; i++)
        job->parts[job->n_parts++] = (row_part){.keys = {i, n_parts, run, n_keys}, .row = row};
}

static const float *scores_of(const select_job *job, const row_part *part) {
    return job->w->rows[part->row].scores + run_start(&part->keys, 0);
}

static void count_keys(const void *context, int task, int thread) {
    (void)thread;
    const select_job *job = context;
    row_part *part = &job->parts[task];
    if (!job->searches[part->row].has_ended)
        count_part(&part->histogram, job->searches[part->row], &part->keys, scores_of(job, part));
}

static void narrow_row(key_search *search, row_part *parts, int32_t n_parts) {
    key_histogram sum = {0};
    for (int32_t i = 0; i < n_parts; i++)
        add_histogram(&sum, &parts[i].histogram);
    picked_bin pick = pick_bin(search, &sum);
    narrow_search(search, &pick);
    for (int32_t i = 0, n_earlier = 0; i < n_parts; i++) {
        parts[i].n_winners += part_quota(&pick, &parts[i].histogram);
        parts[i].first_winner = n_earlier;
        n_earlier += parts[i].n_winners;
    }
}

/* True if every search has ended. */
static bool narrow_rows(select_job *job) {
    bool have_ended = true;
    for (row_part *first = job->parts; first < job->parts + job->n_parts; first += first->keys.n_parts) {
        key_search *search = &job->searches[first->row];
        if (!search->has_ended)
            narrow_row(search, first, first->keys.n_parts);
        have_ended &= search->has_ended;
    }
    return have_ended;
}

static void emit_keys(const void *context, int task, int thread) {
    (void)thread;
    const select_job *job = context;
    const row_part *part = &job->parts[task];
    const wave_row *row = &job->w->rows[part->row];
    int32_t *list = list_of(job->out, row->row) + part->first_winner;
    int32_t count = emit_part(list, job->searches[part->row], &part->keys, scores_of(job, part));
    for (int32_t i = 0; i < count; i++)
        list[i] = place_in_pool(job->b, row->seq, list[i]);
}

void select_wave(device *d, const selection *out, const wave *w, void *scratch) {
    select_job job = {.out = out, .b = w->b, .w = w, .parts = scratch};
    for (int32_t row = 0; row < w->n_rows; row++)
        cut_row(&job, row, d->options.threads);
    do
        parallel_for(d, job.n_parts, count_keys, &job);
    while (!narrow_rows(&job));
    parallel_for(d, job.n_parts, emit_keys, &job);
}
