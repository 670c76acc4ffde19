/* Who holds memory: admission in order of arrival, growth, and preemption of the youngest. */
#include "base/memory.h"
#include "sched/state.h"

#include <assert.h>

/* A newcomer must leave each sequence room to grow. Recomputing a long one costs more, so it gets more. */
enum { HEADROOM_DIVISOR = 4, MAX_HEADROOM_PAGES = 16 };

/* What is promised to the running sequences, and to those that wait for a load or a check. */
typedef struct {
    int32_t n_seats, n_pages;
} promises;

typedef enum { ADMITTED, STEPS_ASIDE, BLOCKS_THE_QUEUE } verdict;

static void take_pages(scheduler *s, sequence *seq, int32_t n_pages) {
    assert(n_pages <= s->max_pages);
    if (n_pages <= seq->n_pages)
        return;
    cache_take_pages(s->cache, seq->pages + seq->n_pages, n_pages - seq->n_pages);
    seq->n_pages = n_pages;
}

static void leave_seat(scheduler *s, sequence *seq) {
    TAILQ_REMOVE(&s->running, seq, link);
    s->seated[seq->seat] = NULL;
    s->free_seats[s->n_seats - s->n_running--] = seq->seat;
}

void admission_detach(scheduler *s, sequence *seq) {
    if (seq->state == SEQ_WAITING)
        TAILQ_REMOVE(&s->waiting, seq, link);
    if (seq->state == SEQ_ENDING)
        TAILQ_REMOVE(&s->ending, seq, link);
    if (seq->state == SEQ_RUNNING)
        leave_seat(s, seq);
    if (seq->state == SEQ_RUNNING || seq->state == SEQ_ENDING)
        reuse_leave(s, seq);
    seq->state = SEQ_DETACHED;
}

static void follow_moves_in(const struct sequence_queue *queue, int32_t first, int32_t n,
                            const int32_t *moved_to) {
    sequence *seq;
    TAILQ_FOREACH (seq, queue, link)
        for (int32_t *page = seq->pages; page < seq->pages + seq->n_pages; page++)
            if (*page >= first && *page < first + n)
                *page = moved_to[*page - first];
}

void admission_follow_moves(void *user, int32_t first, const int32_t *moved_to) {
    const scheduler *s = user;
    follow_moves_in(&s->running, first, s->limits.slot_pages, moved_to);
    follow_moves_in(&s->ending, first, s->limits.slot_pages, moved_to);
}

/* Its step in flight still counts: that runs before any step that reuses the memory. */
static void preempt(scheduler *s, sequence *seq) {
    s->preemptions += seq->n_prefilled > 0;
    admission_detach(s, seq);
    seq->n_prefilled = 0;
    seq->decoding = false;
    seq->state = SEQ_WAITING;
    TAILQ_INSERT_HEAD(&s->waiting, seq, link);
}

static bool is_fully_planned(const sequence *seq) {
    if (!sequence_generates(seq))
        return seq->n_scored == seq->n_to_score;
    return seq->n_tokens + seq->min_pending >= seq->max_length;
}

/* Those that are sure to end with the step in flight make room a step early. What they leave in the prefix
 * cache is named by their last tokens, so with one they give up only the seat. */
static void retire_fully_planned(scheduler *s) {
    for (sequence *seq = TAILQ_FIRST(&s->running), *next; seq; seq = next) {
        next = TAILQ_NEXT(seq, link);
        if (!is_fully_planned(seq))
            continue;
        leave_seat(s, seq);
        seq->state = SEQ_ENDING;
        TAILQ_INSERT_TAIL(&s->ending, seq, link);
        if (!s->limits.prefix_caching)
            admission_detach(s, seq);
    }
}

static bool memory_returns_soon(const scheduler *s) {
    return !TAILQ_EMPTY(&s->ending) || cache_pins_memory(s->cache);
}

/* The oldest gets its pages in the end, since a sequence alone fits the pool. So some request always
 * advances. False if one must sit this step out. */
static bool grow_decodes(scheduler *s) {
    bool all_have_room = true;
    for (sequence *seq = TAILQ_FIRST(&s->running); seq; seq = TAILQ_NEXT(seq, link)) {
        int32_t n_pages = seq->decoding ? pages_for_decode(s, seq) : 0;
        while (!cache_fits(s->cache, 0, n_pages - seq->n_pages) && !memory_returns_soon(s)) {
            sequence *youngest = TAILQ_LAST(&s->running, sequence_queue);
            preempt(s, youngest);
            if (youngest == seq)
                return all_have_room;
        }
        if (cache_fits(s->cache, 0, n_pages - seq->n_pages))
            take_pages(s, seq, n_pages);
        else
            all_have_room = false;
    }
    return all_have_room;
}

static int32_t headroom_pages(const scheduler *s, const sequence *seq, int32_t n_held) {
    int32_t wanted = min_int(1 + n_held / HEADROOM_DIVISOR, MAX_HEADROOM_PAGES);
    return max_int(min_int(wanted, final_pages(s, seq) - n_held), 0);
}

static int32_t prefill_pages(const scheduler *s, const sequence *seq) {
    return pages_for_rows(s, sequence_prefill_rows(seq));
}

/* The pages that it needs beyond those of its hit. */
static int32_t count_own_pages(const scheduler *s, const sequence *seq, const cache_hit *hit) {
    int32_t n_pages = prefill_pages(s, seq);
    return n_pages + headroom_pages(s, seq, n_pages) - hit->length / PAGE_TOKENS;
}

/* Those who only wait stay small, and after this a step allocates nothing for the sequence. */
static void make_room_to_grow(const scheduler *s, sequence *seq) {
    seq->tokens = xrealloc(seq->tokens, (size_t)seq->max_length * sizeof *seq->tokens);
    seq->pages = xrealloc(seq->pages, (size_t)final_pages(s, seq) * sizeof *seq->pages);
    if (s->limits.prefix_caching)
        key_chain_reserve(&seq->chain, seq->max_length);
}

/* The whole prefill's pages are taken now, so that prefills cannot run each other out of memory. It ends the
 * caller's hold on the hit. With a slot of -1 the sequence takes over that of its checkpoint. */
static void admit(scheduler *s, sequence *seq, const cache_hit *hit, int32_t slot) {
    TAILQ_REMOVE(&s->waiting, seq, link);
    TAILQ_INSERT_TAIL(&s->running, seq, link);
    reuse_count(s, seq, hit);
    seq->state = SEQ_RUNNING;
    seq->admission = ++s->n_admissions;
    seq->seat = s->free_seats[s->n_seats - ++s->n_running];
    s->seated[seq->seat] = seq;
    make_room_to_grow(s, seq);

    seq->last_filed = cache_share_pages(s->cache, hit->end, seq->pages);
    seq->n_pages = seq->n_filed = hit->length / PAGE_TOKENS;
    seq->n_prefilled = hit->length;
    take_pages(s, seq, prefill_pages(s, seq));
    seq->slot = slot;
    if (hit->end && keeps_checkpoints(s))
        seq->slot = cache_resume(s->cache, hit->end, slot, seq->pages[seq->n_filed]);
    else
        cache_release(s->cache, hit->end);
    if (keeps_checkpoints(s))
        checkpoints_wish(seq, hit);
}

static bool try_to_start(scheduler *s, sequence *seq, const cache_hit *hit, int32_t n_pages) {
    cache_hold(s->cache, hit->end);
    int32_t slot = cache_fits(s->cache, 1, n_pages) ? cache_take_slot(s->cache) : -1;
    bool takes_over = slot < 0 && hit->end && keeps_checkpoints(s) && cache_may_take_over(hit->end) &&
                      cache_fits(s->cache, 0, n_pages);
    if (slot >= 0 || takes_over)
        admit(s, seq, hit, slot);
    else
        cache_release(s->cache, hit->end);
    return slot >= 0 || takes_over;
}

static bool try_to_load(scheduler *s, sequence *seq, const cache_hit *hit, int32_t n_pages) {
    cache_hold(s->cache, hit->resident);
    bool started = cache_fits(s->cache, 1, hit->n_absent_pages + n_pages) && cache_load(s->cache, hit);
    cache_release(s->cache, hit->resident);
    if (started) {
        seq->loaded_from = hit->device_length;
        seq->loaded_to = hit->length;
    }
    return started;
}

/* Others may pass it, but not into the room that it will need. */
static verdict keep_room(promises *promised, int32_t n_pages) {
    promised->n_seats++;
    promised->n_pages += n_pages;
    return STEPS_ASIDE;
}

static verdict consider(scheduler *s, sequence *seq, promises *promised) {
    if (seq->load.n_pages && seq->load.epoch == cache_load_epoch(s->cache))
        return keep_room(promised, seq->load.n_pages);
    if (reuse_awaits_leader(s, seq))
        return STEPS_ASIDE;
    cache_hit hit = reuse_find(s, seq);
    if (reuse_follow(s, seq, hit.length))
        return STEPS_ASIDE;
    int32_t n_own = count_own_pages(s, seq, &hit);
    if (hit.is_unchecked)
        return keep_room(promised, n_own);
    if (hit.length == hit.device_length) {
        if (!try_to_start(s, seq, &hit, n_own + promised->n_pages))
            return BLOCKS_THE_QUEUE;
        promised->n_pages += headroom_pages(s, seq, seq->n_pages);
        return ADMITTED;
    }
    if (!hit.is_arriving && !try_to_load(s, seq, &hit, n_own + promised->n_pages))
        return BLOCKS_THE_QUEUE;
    seq->load = (load_mark){.epoch = cache_load_epoch(s->cache), .n_pages = n_own};
    return keep_room(promised, n_own);
}

static void admit_waiting(scheduler *s) {
    if (TAILQ_EMPTY(&s->waiting))
        return;
    promises promised = {0};
    sequence *seq, *next;
    TAILQ_FOREACH (seq, &s->running, link)
        promised.n_pages += headroom_pages(s, seq, seq->n_pages);
    /* One that was preempted can only restart once all its tokens are known. */
    for (seq = TAILQ_FIRST(&s->waiting);
         seq && !seq->max_pending && s->n_running + promised.n_seats < s->n_seats; seq = next) {
        next = TAILQ_NEXT(seq, link);
        if (consider(s, seq, &promised) == BLOCKS_THE_QUEUE)
            return;
    }
}

void admission_update(scheduler *s) {
    retire_fully_planned(s);
    if (grow_decodes(s))
        admit_waiting(s);
}
