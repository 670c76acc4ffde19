/* Shares a step's rows among the running sequences, and writes the plan. */
#include "ops/step_rules.h"
#include "sched/state.h"

#include <assert.h>
#include <string.h>

/* How far the plan may be filled. */
typedef struct {
    int32_t n_rows, n_outputs;
} ceiling;

static_assert(sizeof(kaon_logit_bias) == 2 * sizeof(int32_t), "a bias is copied as two words");

static int32_t reserve_words(scheduler *s, int32_t n) {
    assert(n <= s->limits.max_words - s->plan.n_words);
    s->plan.n_words += n;
    return s->plan.n_words - n;
}

static int32_t put_words(scheduler *s, const void *words, int32_t n) {
    int32_t at = reserve_words(s, n);
    if (n)
        memcpy(s->plan.words + at, words, (size_t)n * sizeof(int32_t));
    return at;
}

static bool needs_masks(const sequence *seq, int32_t n_picks) {
    return n_picks > 0 && seq->guide && seq->guide->count_free(seq->guide) < seq->max_pending + n_picks;
}

static void put_masks(scheduler *s, step_sampling *sampling, const sequence *seq, int32_t n_picks) {
    assert(seq->max_pending == 0);
    int32_t n_words = mask_words(s->limits.vocab_size);
    sampling->masks_at = reserve_words(s, n_picks * n_words);
    uint32_t *masks = (uint32_t *)s->plan.words + sampling->masks_at;
    sampling->n_masks = seq->guide->write_masks(seq->guide, masks, seq->drafts, n_picks - 1);
    s->plan.n_words = sampling->masks_at + sampling->n_masks * n_words;
}

static step_seq *put_sequence(scheduler *s, flight_entry entry, int32_t n_rows) {
    step_plan *plan = &s->plan;
    sequence *seq = entry.seq;
    assert(entry.n_pages <= seq->n_pages);
    step_seq *out = &plan->seqs[plan->n_seqs];
    *out = (step_seq){
        .seat = seq->seat,
        .slot = seq->slot,
        .first_row = plan->n_rows,
        .n_rows = n_rows,
        .pages_at = reserve_words(s, entry.n_pages),
        .tokens_at = -1,
        .first_output = plan->n_outputs,
        .n_outputs = entry.n_scores + entry.max_picks,
        .n_prompt = seq->n_prompt,
        .n_stops = entry.max_picks ? seq->stop_tokens.n : 0,
        .max_length = seq->max_length,
        .sampling = seq->sampling,
    };
    step_sampling *sampling = &out->sampling;
    sampling->n_bias = entry.max_picks ? sampling->n_bias : 0;
    sampling->bias_at = put_words(s, seq->bias, 2 * sampling->n_bias);
    sampling->n_banned = seq->n_tokens < sampling->banned_until ? out->n_stops : 0;
    sampling->banned_at = out->stops_at = put_words(s, seq->stop_tokens.ids, out->n_stops);
    if (needs_masks(seq, entry.max_picks))
        put_masks(s, sampling, seq, entry.max_picks);
    if (entry.n_scores)
        sampling->top_logprobs = max_int(sampling->top_logprobs, 0);

    seq->min_pending += entry.max_picks > 0;
    seq->max_pending += entry.max_picks;
    entry.admission = seq->admission;
    entry.first_output = plan->n_outputs;
    planning_flight(s)->entries[plan->n_seqs++] = entry;
    plan->n_rows += n_rows;
    plan->n_outputs += out->n_outputs;
    return out;
}

static void put_decode(scheduler *s, sequence *seq) {
    int32_t n_rows = 1 + seq->n_verified;
    /* Only an upper bound; the device takes the true one from the seat. */
    int32_t position = seq->n_tokens + seq->max_pending - 1;
    flight_entry entry = {
        .seq = seq, .max_picks = n_rows, .n_pages = pages_for_decode(s, seq), .decode = true};
    if (entry.n_pages > seq->n_pages)
        return;
    put_sequence(s, entry, n_rows)->position = position;
    s->plan.n_decodes++;
}

static int32_t count_history(const sequence *seq) {
    return has_penalties(&seq->sampling) ? seq->n_tokens : 0;
}

static bool chunk_picks(const sequence *seq, int32_t end) {
    return sequence_generates(seq) && end == seq->n_tokens;
}

static int64_t chunk_words(const scheduler *s, const sequence *seq, int32_t end) {
    int64_t n_words = pages_for_rows(s, end) + (end - seq->n_prefilled) + 1;
    if (chunk_picks(seq, end))
        n_words += count_history(seq) + 2 * seq->sampling.n_bias + seq->stop_tokens.n +
                   (needs_masks(seq, 1) ? mask_words(s->limits.vocab_size) : 0);
    return n_words;
}

/* Where the longest chunk that fits would end. */
static int32_t chunk_end(const scheduler *s, const sequence *seq, ceiling top) {
    int32_t n_rows = min_int(top.n_rows - s->plan.n_rows, s->max_chunk_rows);
    int32_t n_outputs = top.n_outputs - s->plan.n_outputs;
    int32_t n_words = s->limits.max_words - s->plan.n_words;
    int32_t end = min_int(sequence_prefill_rows(seq), seq->n_prefilled + n_rows);
    if (sequence_is_scoring(seq))
        end = min_int(end, seq->n_scored + n_outputs);
    /* Rows that run again after a preemption have no outputs, and the scores after them must stay exact. */
    if (sequence_is_scoring(seq) && seq->n_prefilled < seq->n_scored && s->limits.short_tail_rows)
        end = min_int(end, seq->n_prefilled + s->limits.short_tail_rows);
    if (chunk_picks(seq, end) && (n_outputs == 0 || chunk_words(s, seq, end) > n_words))
        end--;
    return chunk_words(s, seq, end) <= n_words ? end : seq->n_prefilled;
}

static void put_chunk(scheduler *s, sequence *seq, ceiling top) {
    int32_t start = seq->n_prefilled, end = chunk_end(s, seq, top);
    if (end <= start)
        return;
    bool picks = chunk_picks(seq, end);
    int32_t n_scores = max_int(min_int(end, seq->n_to_score) - seq->n_scored, 0);
    seq->n_scored += n_scores;
    seq->n_prefilled = end;
    seq->decoding = picks;
    seq->origin = (cache_origin){seq->admission, s->n_steps + 1};

    flight_entry entry = {
        .seq = seq, .n_scores = n_scores, .max_picks = picks, .n_pages = pages_for_rows(s, end)};
    entry.ends_scoring = n_scores > 0 && !sequence_is_scoring(seq);
    step_seq *out = put_sequence(s, entry, end - start);
    int32_t next = picks ? NO_TOKEN : seq->tokens[end];
    out->position = start;
    out->tokens_at = put_words(s, seq->tokens + start, end - start);
    put_words(s, &next, 1);
    out->n_history = picks ? count_history(seq) : 0;
    out->history_at = put_words(s, seq->tokens, out->n_history);
}

/* Takes the shortest prefill that stands behind a much longer one out of the list, or returns NULL. */
static sequence *take_overtaker(sequence **prefills, int32_t n) {
    int32_t best = -1, best_rows = INT32_MAX, longest_ahead = 0;
    for (int32_t i = 0; i < n; i++) {
        if (!prefills[i])
            continue;
        int32_t n_rows = sequence_rows_left(prefills[i]);
        if (may_overtake(n_rows, longest_ahead) && n_rows < best_rows) {
            best = i;
            best_rows = n_rows;
        }
        longest_ahead = max_int(longest_ahead, n_rows);
    }
    if (best < 0)
        return NULL;
    sequence *seq = prefills[best];
    prefills[best] = NULL;
    return seq;
}

/* First come, first served gives the earliest first tokens to prompts of like size. Much shorter ones may
 * overtake, but within half of the step, so that the long ones keep moving. */
static void put_prefills(scheduler *s, int32_t n) {
    const step_plan *plan = &s->plan;
    ceiling full = {s->limits.max_rows, s->limits.max_outputs};
    ceiling half = {(plan->n_rows + full.n_rows) / 2, (plan->n_outputs + full.n_outputs) / 2};
    for (sequence *seq; plan->n_rows < half.n_rows && (seq = take_overtaker(s->prefills, n));)
        put_chunk(s, seq, half);
    for (int32_t i = 0; i < n && plan->n_rows < full.n_rows; i++)
        if (s->prefills[i])
            put_chunk(s, s->prefills[i], full);
}

/* Placing checkpoints may move pages, and filing swaps them, so the tables are written between the two. */
static void finish_plan(scheduler *s) {
    const step_plan *plan = &s->plan;
    flight *f = planning_flight(s);
    f->step = ++s->n_steps;
    f->n_entries = plan->n_seqs;
    checkpoints_place(s);
    f->n_checkpoints = plan->n_checkpoints;
    for (int32_t i = 0; i < plan->n_seqs; i++)
        memcpy(plan->words + plan->seqs[i].pages_at, f->entries[i].seq->pages,
               (size_t)f->entries[i].n_pages * sizeof *plan->words);
    for (int32_t i = plan->n_decodes; i < plan->n_seqs; i++)
        reuse_file_pages(s, f->entries[i].seq);
    checkpoints_file(s);
}

bool sched_can_plan(const scheduler *s) {
    const sequence *seq;
    TAILQ_FOREACH (seq, &s->running, link)
        if (seq->max_pending > 0 && (s->limits.schedules_drafts || needs_masks(seq, 1 + s->limits.n_drafts)))
            return false;
    return s->n_in_flight < MAX_STEPS_IN_FLIGHT;
}

const step_plan *sched_plan(scheduler *s) {
    assert(s->n_in_flight < MAX_STEPS_IN_FLIGHT);
    admission_update(s);
    s->plan = (step_plan){
        .seqs = s->plan.seqs, .words = s->plan.words, .checkpoints = planning_flight(s)->checkpoints};
    verify_lengths_choose(s);
    int32_t n_prefills = 0;
    sequence *seq;
    TAILQ_FOREACH (seq, &s->running, link) {
        if (seq->decoding)
            put_decode(s, seq);
        else
            s->prefills[n_prefills++] = seq;
    }
    put_prefills(s, n_prefills);
    if (s->plan.n_seqs == 0) {
        assert(s->n_in_flight > 0 || cache_get_counts(s->cache)->n_transfers > 0 ||
               (s->n_running == 0 && TAILQ_EMPTY(&s->waiting)));
        return NULL;
    }
    finish_plan(s);
    s->n_in_flight++;
    return &s->plan;
}

sequence *sched_planned(const scheduler *s, int32_t index) {
    return s->flights[flight_index(s, s->n_in_flight - 1)].entries[index].seq;
}
