/* Where a prefill leaves its state: at the places where a later prompt may part from this one. */
#include "sched/state.h"

#include <string.h>

/* Agents also edit the end of their last message. A long prompt is worth a second checkpoint, a page and a
 * header's few tokens before the first. */
enum { MARGIN_TOKENS = PAGE_TOKENS + 8, MIN_MARGIN_GAP = 1024 };

static const float SURE = 1, UNSURE = 0.25f;

/* The furthest that a prompt with the same whole pages can resume from. No checkpoint lies in the first page.
 */
static int32_t last_page_end(const sequence *seq) {
    int32_t end = (seq->n_prompt - 1) / PAGE_TOKENS * PAGE_TOKENS;
    return end > PAGE_TOKENS ? end - seq->chain.lookahead : end;
}

static int32_t prompt_end(const sequence *seq) {
    return seq->header_at ? seq->header_at : last_page_end(seq);
}

/* Keeps the wishes in order. False if there are too many. */
static bool add_wish(sequence *seq, checkpoint_wish wish) {
    int32_t at = 0;
    while (at < seq->n_wishes && seq->wishes[at].position < wish.position)
        at++;
    if (at < seq->n_wishes && seq->wishes[at].position == wish.position)
        return true;
    if (seq->n_wishes == MAX_WISHES)
        return false;
    memmove(seq->wishes + at + 1, seq->wishes + at, (size_t)(seq->n_wishes++ - at) * sizeof wish);
    seq->wishes[at] = wish;
    return true;
}

/* The last checkpoint at or before a position, made or wished for. */
static int32_t covered_until(const sequence *seq, int32_t position) {
    int32_t covered = seq->last_checkpoint;
    for (int32_t i = 0; i < seq->n_wishes && seq->wishes[i].position <= position; i++)
        covered = seq->wishes[i].position;
    return covered;
}

static void wish_for(sequence *seq, int32_t position, int32_t min_gap, float likelihood) {
    if (position >= PAGE_TOKENS && position - covered_until(seq, position) >= min_gap)
        add_wish(seq, (checkpoint_wish){position, likelihood});
}

void checkpoints_wish(sequence *seq, const cache_hit *hit) {
    seq->n_wishes = 0;
    seq->last_checkpoint = hit->length;
    wish_for(seq, seq->first_user_at, MIN_CHECKPOINT_GAP, SURE);
    wish_for(seq, prompt_end(seq), MIN_CHECKPOINT_GAP, SURE);
    if (last_page_end(seq) > prompt_end(seq))
        wish_for(seq, last_page_end(seq), 2 * PAGE_TOKENS, SURE);
    wish_for(seq, hit->kv_length, 2 * PAGE_TOKENS, UNSURE);
    if (seq->header_at - MARGIN_TOKENS >= max_int(hit->length + 1, MIN_MARGIN_GAP))
        wish_for(seq, seq->header_at - MARGIN_TOKENS, MIN_CHECKPOINT_GAP, SURE);
}

int32_t checkpoints_share(sequence *leader, int32_t position) {
    int32_t covered = covered_until(leader, position);
    if (covered > leader->n_prefilled && position - covered <= PAGE_TOKENS)
        return covered;
    return add_wish(leader, (checkpoint_wish){position, SURE}) ? position : 0;
}

void checkpoints_refresh(scheduler *s, const sequence *seq) {
    int32_t end = prompt_end(seq);
    if (end > 0)
        cache_touch(s->cache, sequence_prefix(seq, end));
    if (seq->header_at >= MIN_MARGIN_GAP)
        cache_touch(s->cache, sequence_prefix(seq, end - MARGIN_TOKENS));
}

/* The first after `position`; it may lie past the prompt's end. */
static checkpoint_wish next_wish(const scheduler *s, const sequence *seq, int32_t position) {
    checkpoint_wish next = {INT32_MAX, UNSURE};
    if (s->limits.checkpoint_interval > 0) {
        int32_t interval = max_int(s->limits.checkpoint_interval, PAGE_TOKENS);
        next.position = (position / interval + 1) * interval;
    }
    for (int32_t i = 0; i < seq->n_wishes; i++)
        if (seq->wishes[i].position > position && seq->wishes[i].position <= next.position)
            return seq->wishes[i];
    return next;
}

static void place_in_chunk(scheduler *s, int32_t index) {
    step_plan *plan = &s->plan;
    sequence *seq = planning_flight(s)->entries[index].seq;
    int32_t end = min_int(seq->n_prefilled, seq->n_tokens - 1);
    for (checkpoint_wish wish = next_wish(s, seq, plan->seqs[index].position); wish.position <= end;
         wish = next_wish(s, seq, wish.position)) {
        int32_t slot = plan->n_checkpoints < s->max_checkpoints ? cache_take_slot(s->cache) : -1;
        if (slot < 0) {
            cache_get_counts(s->cache)->checkpoints_dropped++;
            continue;
        }
        s->likelihoods[plan->n_checkpoints] = wish.likelihood;
        plan->checkpoints[plan->n_checkpoints++] = (step_checkpoint){index, wish.position, slot, -1};
        seq->last_checkpoint = wish.position;
    }
}

void checkpoints_place(scheduler *s) {
    step_plan *plan = &s->plan;
    for (int32_t i = plan->n_decodes; keeps_checkpoints(s) && i < plan->n_seqs; i++)
        place_in_chunk(s, i);
    /* Taking a slot may have moved the pages. */
    for (step_checkpoint *c = plan->checkpoints; c < plan->checkpoints + plan->n_checkpoints; c++)
        c->tail_page = sequence_tail_page(planning_flight(s)->entries[c->seq].seq, c->position);
}

void checkpoints_file(scheduler *s) {
    const step_plan *plan = &s->plan;
    for (int32_t i = 0; i < plan->n_checkpoints; i++) {
        const step_checkpoint *c = &plan->checkpoints[i];
        const sequence *seq = planning_flight(s)->entries[c->seq].seq;
        new_checkpoint made = {sequence_prefix(seq, c->position), seq->origin, c->slot, .tail_page = -1,
                               .likelihood = s->likelihoods[i]};
        made.awaits_check = s->limits.checks_prefills;
        cache_add_checkpoint(s->cache, seq->last_filed, &made);
    }
}

void checkpoints_save(scheduler *s, const flight *f) {
    for (int32_t i = 0; s->limits.checks_prefills && i < f->n_checkpoints; i++) {
        const sequence *seq = f->entries[f->checkpoints[i].seq].seq;
        if (seq)
            cache_save_checkpoint(s->cache, sequence_prefix(seq, f->checkpoints[i].position));
    }
}
