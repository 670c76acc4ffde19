/* The scheduler's life, and how results reach its sequences. */
#include "base/memory.h"
#include "sched/state.h"

#include <assert.h>
#include <string.h>

scheduler *sched_new(const step_limits *limits, int32_t max_chunk_rows) {
    scheduler *s = xcalloc(1, sizeof *s);
    s->limits = *limits;
    s->max_chunk_rows = max_chunk_rows > 0 ? max_chunk_rows : limits->max_rows;
    s->cache = cache_new(limits, admission_follow_moves, s);
    TAILQ_INIT(&s->running);
    TAILQ_INIT(&s->waiting);
    TAILQ_INIT(&s->ending);

    /* All that run must be able to decode in one step. */
    int32_t max_decodes = min_int(limits->max_rows, limits->max_outputs) / (1 + limits->n_drafts);
    s->n_seats = min_int(limits->max_seqs, max_decodes);
    assert(s->n_seats > 0);
    size_t n_seats = (size_t)s->n_seats;
    s->max_pages = pages_for_rows(s, sequence_length_limit(limits) + 2 * limits->n_drafts);
    s->seated = (sequence **)xcalloc(n_seats, sizeof(sequence *));
    s->free_seats = xcalloc(n_seats, sizeof *s->free_seats);
    for (int32_t i = 0; i < s->n_seats; i++)
        s->free_seats[i] = s->n_seats - 1 - i;

    s->max_checkpoints = limits->max_rows / PAGE_TOKENS + MAX_WISHES + s->n_seats;
    for (int i = 0; i < MAX_STEPS_IN_FLIGHT; i++) {
        s->flights[i].entries = xcalloc(n_seats, sizeof(flight_entry));
        s->flights[i].checkpoints = xcalloc((size_t)s->max_checkpoints, sizeof(step_checkpoint));
    }
    s->plan.seqs = xcalloc(n_seats, sizeof *s->plan.seqs);
    s->plan.words = xcalloc((size_t)limits->max_words, sizeof *s->plan.words);
    s->likelihoods = xcalloc((size_t)s->max_checkpoints, sizeof *s->likelihoods);
    s->prefills = (sequence **)xcalloc(n_seats, sizeof(sequence *));
    s->offers = xcalloc(n_seats * MAX_DRAFTS, sizeof *s->offers);
    s->updates = xcalloc(n_seats, sizeof *s->updates);
    return s;
}

void sched_free(scheduler *s) {
    cache_free(s->cache);
    free((void *)s->seated);
    free(s->free_seats);
    for (int i = 0; i < MAX_STEPS_IN_FLIGHT; i++) {
        free(s->flights[i].entries);
        free(s->flights[i].checkpoints);
    }
    free(s->plan.seqs);
    free(s->plan.words);
    free(s->likelihoods);
    free((void *)s->prefills);
    free(s->offers);
    free(s->updates);
    free(s);
}

void sched_add(scheduler *s, sequence *seq) {
    assert(seq->state == SEQ_DETACHED && !sequence_is_empty(seq));
    seq->state = SEQ_WAITING;
    TAILQ_INSERT_TAIL(&s->waiting, seq, link);
}

void sched_remove(scheduler *s, sequence *seq) {
    admission_detach(s, seq);
    for (int age = 0; age < s->n_in_flight; age++) {
        flight *f = &s->flights[flight_index(s, age)];
        for (int32_t i = 0; i < f->n_entries; i++)
            if (f->entries[i].seq == seq)
                f->entries[i].seq = NULL;
    }
}

static bool is_stop_token(const sequence *seq, int32_t token) {
    return seq->n_tokens >= seq->sampling.banned_until && token_list_has(&seq->stop_tokens, token);
}

/* It cuts the tokens where the seat does. */
static void take_tokens(sched_update *update, int32_t n_standing) {
    sequence *seq = update->seq;
    while (update->n_tokens < n_standing && !seq->has_ended) {
        int32_t token = update->tokens[update->n_tokens].token;
        update->broke_guide = token != NO_TOKEN && seq->guide && !seq->guide->advance(seq->guide, token);
        update->failed = token == NO_TOKEN || update->broke_guide;
        if (update->failed)
            return;
        seq->has_ended = is_stop_token(seq, token) || seq->n_tokens + 1 == seq->max_length;
        seq->tokens[seq->n_tokens++] = token;
        update->n_tokens++;
    }
}

static sched_update commit_entry(const flight_entry *entry, const kaon_token *outputs, int32_t n_kept,
                                 bool tainted) {
    sequence *seq = entry->seq;
    assert((n_kept > 0 || tainted) && n_kept <= entry->n_scores + entry->max_picks);
    seq->min_pending -= entry->max_picks > 0;
    seq->max_pending -= entry->max_picks;
    sched_update update = {.seq = seq,
                           .scored = outputs,
                           .tokens = outputs + entry->n_scores,
                           .n_verified = entry->decode ? entry->max_picks - 1 : 0,
                           .n_accepted = entry->decode ? n_kept - 1 : -1};
    while (update.n_scored < entry->n_scores && outputs[update.n_scored].token != NO_TOKEN)
        update.n_scored++;
    update.failed = tainted || update.n_scored < entry->n_scores;
    if (!update.failed)
        take_tokens(&update, n_kept - entry->n_scores);
    update.complete = !update.failed && (sequence_generates(seq) ? seq->has_ended : entry->ends_scoring);
    return update;
}

static void take_drafts(sequence *seq, const step_result *result, int64_t index, int32_t n_drafts) {
    if (seq->guide && result->drafts)
        memcpy(seq->drafts, result->drafts + index * n_drafts, (size_t)n_drafts * sizeof *seq->drafts);
    if (result->confidences)
        memcpy(seq->confidences, result->confidences + index * n_drafts, (size_t)n_drafts * sizeof(float));
}

/* Keeps up with what the step did to the sequence's seat and pages. */
static void follow_device(scheduler *s, const sched_update *update, bool decode) {
    sequence *seq = update->seq;
    const step_limits *l = &s->limits;
    seq->n_records =
        decode ? delta_first_record(seq->n_records, 1 + update->n_verified, l->max_records) + update->n_tokens
               : 0;
    if (!l->prefix_caching)
        return;
    if (update->failed && !update->broke_guide) {
        seq->is_tainted = true;
        admission_detach(s, seq);
        cache_forget_unproven(s->cache, sequence_prefix(seq, seq->n_tokens - seq->chain.lookahead));
        return;
    }
    if (seq->state == SEQ_RUNNING)
        reuse_file_pages(s, seq);
    if (update->n_tokens > 0 && !seq->has_output)
        cache_prove(s->cache, sequence_prefix(seq, seq->n_tokens - 1));
    seq->has_output |= update->n_tokens > 0;
}

static bool is_tainted(const scheduler *s, const step_result *result, int32_t index) {
    return s->limits.checks_prefills && result->is_tainted[index];
}

/* A sequence that has been removed may have left entries too. */
static void check_entries(scheduler *s, const flight *f, const step_result *result) {
    for (int32_t i = 0; i < f->n_entries; i++)
        if (is_tainted(s, result, i))
            cache_forget_unchecked(s->cache, f->entries[i].admission);
    cache_mark_checked(s->cache, f->step);
}

const sched_update *sched_commit(scheduler *s, const step_result *result, int32_t *n_updates) {
    assert(s->n_in_flight > 0);
    const flight *f = &s->flights[s->oldest_flight];
    s->oldest_flight = flight_index(s, 1);
    s->n_in_flight--;
    check_entries(s, f, result);
    int32_t n = 0;
    for (int32_t i = 0; i < f->n_entries; i++) {
        const flight_entry *entry = &f->entries[i];
        bool tainted = is_tainted(s, result, i);
        if (!entry->seq || (entry->n_scores + entry->max_picks == 0 && !tainted))
            continue;
        s->updates[n] =
            commit_entry(entry, result->outputs + entry->first_output, result->n_kept[i], tainted);
        take_drafts(entry->seq, result, i, s->limits.n_drafts);
        follow_device(s, &s->updates[n++], entry->decode);
    }
    checkpoints_save(s, f);
    *n_updates = n;
    return s->updates;
}

cache *sched_cache(const scheduler *s) {
    return s->cache;
}

sched_load sched_get_load(const scheduler *s) {
    return (sched_load){
        .n_running = s->n_running,
        .n_in_flight = s->n_in_flight,
        .cache_usage = cache_usage(s->cache),
        .cache = cache_read_counts(s->cache),
        .preemptions = s->preemptions,
    };
}

static bool audit_seats(const scheduler *s, kaon_error *err) {
    int32_t *n_holders = xcalloc((size_t)s->n_seats, sizeof *n_holders);
    const sequence *seq;
    TAILQ_FOREACH (seq, &s->running, link)
        n_holders[seq->seat]++;
    for (int32_t i = 0; i < s->n_seats - s->n_running; i++)
        n_holders[s->free_seats[i]]++;
    int32_t seat = 0;
    while (seat < s->n_seats && n_holders[seat] == 1)
        seat++;
    free(n_holders);
    return seat == s->n_seats || refuse(err, "seat %d is lost, or held twice", seat);
}

static void add_claims(cache_claims *claims, const struct sequence_queue *queue) {
    const sequence *seq;
    TAILQ_FOREACH (seq, queue, link) {
        token_list_append(&claims->pages, seq->pages + seq->n_filed, seq->n_pages - seq->n_filed);
        token_list_push(&claims->slots, seq->slot);
        claims->holds[claims->n_holds++] = seq->last_filed;
    }
}

bool sched_audit(const scheduler *s, kaon_error *err) {
    size_t most = (size_t)s->n_seats * (1 + MAX_STEPS_IN_FLIGHT);
    cache_claims claims = {.holds = (cache_entry **)xcalloc(most, sizeof(cache_entry *))};
    add_claims(&claims, &s->running);
    add_claims(&claims, &s->ending);
    bool ok = audit_seats(s, err) && cache_audit(s->cache, &claims, err);
    token_list_free(&claims.pages);
    token_list_free(&claims.slots);
    free((void *)claims.holds);
    return ok;
}
