/* A sequence's dealings with the prefix cache: what it resumes from, and what it leaves behind. */
#include "sched/state.h"

/* Templates often rewrite a reply, and seldom is the same request sent again after a cancel. */
static const float REPLY_LIKELIHOOD = 0.5f, CUT_OFF_LIKELIHOOD = 0.5f;

/* The last row must run, for its logits. So must every row that has a score to give, and no score may rest on
 * an approximate checkpoint. */
static int32_t reuse_limit(const scheduler *s, const sequence *seq) {
    if (!sequence_is_scoring(seq))
        return sequence_prefill_rows(seq) - 1;
    return s->limits.short_tail_rows ? 0 : seq->n_scored;
}

cache_hit reuse_find(const scheduler *s, const sequence *seq) {
    if (!s->limits.prefix_caching)
        return (cache_hit){0};
    return cache_find(s->cache, sequence_prefix(seq, reuse_limit(s, seq)));
}

void reuse_count(scheduler *s, sequence *seq, const cache_hit *hit) {
    if (seq->admission || !s->limits.prefix_caching)
        return;
    cache_counts *counts = cache_get_counts(s->cache);
    int32_t n_loaded = max_int(min_int(seq->loaded_to, hit->length) - seq->loaded_from, 0);
    seq->n_cached = hit->length;
    counts->requests++;
    counts->prompt_tokens += (uint64_t)seq->n_prompt;
    counts->hit_tokens[TIER_DEVICE] += (uint64_t)(hit->length - n_loaded);
    counts->hit_tokens[TIER_HOST] += (uint64_t)n_loaded;
    counts->lost_to_checkpoint += (uint64_t)max_int(hit->kv_length - hit->length, 0);
}

void reuse_file_pages(scheduler *s, sequence *seq) {
    if (!s->limits.prefix_caching || seq->is_tainted)
        return;
    key_chain_extend(&seq->chain, seq->tokens, seq->n_tokens);
    int32_t n_rows = max_int(seq->n_prefilled, seq->decoding ? seq->n_tokens - 1 : 0);
    int32_t n_final = min_int(n_rows / PAGE_TOKENS, seq->chain.n_pages);
    while (seq->n_filed < n_final &&
           cache_add_page(s->cache, &seq->last_filed, &seq->chain, &seq->pages[seq->n_filed], seq->origin))
        seq->n_filed++;
}

/* Where the slot's state stands, if that is known and worth keeping; else 0. */
static int32_t state_worth_keeping(const sequence *seq) {
    if (!seq->decoding)
        return seq->n_prefilled;
    int32_t length = seq->n_tokens - 1;
    return seq->has_ended && length >= seq->last_checkpoint + MIN_CHECKPOINT_GAP ? length : 0;
}

static void leave_slot(scheduler *s, sequence *seq) {
    int32_t length = keeps_checkpoints(s) && !seq->is_tainted ? state_worth_keeping(seq) : 0;
    if (length < PAGE_TOKENS) {
        cache_give_slot(s->cache, seq->slot);
        return;
    }
    new_checkpoint made = {
        .prefix = sequence_prefix(seq, length),
        .origin = seq->origin,
        .slot = seq->slot,
        .n_records = seq->decoding ? seq->n_records : 0,
        .tail_page = sequence_tail_page(seq, length),
        .likelihood = seq->decoding ? REPLY_LIKELIHOOD : CUT_OFF_LIKELIHOOD,
    };
    cache_add_checkpoint(s->cache, seq->last_filed, &made);
}

void reuse_leave(scheduler *s, sequence *seq) {
    reuse_file_pages(s, seq);
    leave_slot(s, seq);
    if (keeps_checkpoints(s))
        checkpoints_refresh(s, seq);
    else if (!seq->is_tainted)
        cache_save(s->cache, seq->last_filed);
    while (seq->n_pages > seq->n_filed)
        cache_give_page(s->cache, seq->pages[--seq->n_pages]);
    cache_release(s->cache, seq->last_filed);
    seq->last_filed = NULL;
    seq->n_pages = seq->n_filed = 0;
}

static int32_t count_common_tokens(const sequence *a, const sequence *b) {
    int32_t n_pages = key_chains_common_pages(&a->chain, &b->chain);
    if (n_pages < 0)
        return 0;
    int32_t n = n_pages * PAGE_TOKENS, most = min_int(a->n_tokens, b->n_tokens);
    while (n < most && a->tokens[n] == b->tokens[n])
        n++;
    return n;
}

/* How far a follower could resume from the leader's work. */
static int32_t count_shared_rows(const scheduler *s, const sequence *leader, const sequence *follower) {
    int32_t n = count_common_tokens(leader, follower) - leader->chain.lookahead;
    n = min_int(n, min_int(reuse_limit(s, follower), sequence_prefill_rows(leader) - 1));
    return keeps_checkpoints(s) ? n : n / PAGE_TOKENS * PAGE_TOKENS;
}

bool reuse_follow(scheduler *s, sequence *seq, int32_t n_hit) {
    if (!s->limits.prefix_caching)
        return false;
    sequence *best = NULL, *other;
    int32_t best_rows = n_hit + PAGE_TOKENS - 1, longest_ahead = 0;
    TAILQ_FOREACH (other, &s->running, link) {
        if (other->decoding)
            continue;
        /* Waiting for a prefill that stands in a queue would cost a short one its right to overtake. */
        bool is_held_up = !may_overtake(sequence_rows_left(other), longest_ahead) &&
                          may_overtake(sequence_prefill_rows(seq) - n_hit, longest_ahead);
        longest_ahead = max_int(longest_ahead, sequence_rows_left(other));
        int32_t n_rows = is_held_up ? 0 : count_shared_rows(s, other, seq);
        if (n_rows > best_rows && n_rows > other->n_prefilled) {
            best = other;
            best_rows = n_rows;
        }
    }
    if (!best)
        return false;
    int32_t awaited = keeps_checkpoints(s) ? checkpoints_share(best, best_rows) : best_rows;
    if (awaited <= n_hit)
        return false;
    seq->leader = (leader_mark){.admission = best->admission, .seat = best->seat, .rows = awaited};
    return true;
}

bool reuse_awaits_leader(const scheduler *s, const sequence *seq) {
    const sequence *leader = s->seated[seq->leader.seat];
    return leader && leader->admission == seq->leader.admission && leader->n_prefilled < seq->leader.rows;
}
