/* What the scheduler's own files share. */
#pragma once
#include "base/numbers.h"
#include "sched/sched.h"

enum {
    OVERTAKE_RATIO = 4, /* a prefill is short beside an older one that has this many times its rows left */
    MIN_CHECKPOINT_GAP = 32 /* tokens; a checkpoint that saves fewer is not worth a slot */
};

/* What must be remembered of a step_seq to read its result. */
typedef struct {
    sequence *seq; /* NULL once removed */
    uint64_t admission;
    int32_t first_output;
    int32_t n_scores, max_picks; /* its outputs: scores first, then rows that may each give a token */
    int32_t n_pages;
    bool decode;
    bool ends_scoring;
} flight_entry;

typedef struct {
    uint64_t step;
    flight_entry *entries; /* [n_seats] */
    int32_t n_entries;
    step_checkpoint *checkpoints; /* [max_checkpoints] */
    int32_t n_checkpoints;
} flight;

/* A draft, and the chance that it and those before it stand. */
typedef struct {
    sequence *seq;
    int32_t index;
    float chance;
} draft_offer;

TAILQ_HEAD(sequence_queue, sequence);

struct scheduler {
    step_limits limits;
    int32_t max_chunk_rows;
    cache *cache;
    struct sequence_queue running, waiting, ending; /* in the order of joining, but the preempted go first */
    int32_t n_running;
    uint64_t n_steps, n_admissions, preemptions;

    int32_t n_seats, max_pages;
    int32_t *free_seats; /* a stack of n_seats - n_running */
    sequence **seated;   /* [n_seats] */

    flight flights[MAX_STEPS_IN_FLIGHT]; /* a ring */
    int32_t oldest_flight, n_in_flight;
    step_plan plan;
    int32_t max_checkpoints;
    float *likelihoods;    /* of the plan's checkpoints */
    sequence **prefills;   /* [n_seats] scratch of the planner */
    draft_offer *offers;   /* [n_seats][MAX_DRAFTS] likewise */
    sched_update *updates; /* [n_seats] */
};

/* Counted from the oldest. */
static inline int flight_index(const scheduler *s, int age) {
    return (s->oldest_flight + age) % MAX_STEPS_IN_FLIGHT;
}

static inline flight *planning_flight(scheduler *s) {
    return &s->flights[flight_index(s, s->n_in_flight)];
}

static inline bool keeps_checkpoints(const scheduler *s) {
    return s->limits.prefix_caching && s->limits.slot_pages > 0;
}

static inline bool may_overtake(int32_t n_rows, int32_t longest_ahead) {
    return n_rows <= longest_ahead / OVERTAKE_RATIO;
}

/* The pages for rows before `end`, and for the drafts that follow them. */
static inline int32_t pages_for_rows(const scheduler *s, int32_t end) {
    return ceil_div(end + s->limits.n_drafts, PAGE_TOKENS);
}

/* The next decode starts at the newest token, which steps in flight may have moved on. */
static inline int32_t pages_for_decode(const scheduler *s, const sequence *seq) {
    return pages_for_rows(s, seq->n_tokens + seq->max_pending + s->limits.n_drafts);
}

/* The most that it can come to hold. */
static inline int32_t final_pages(const scheduler *s, const sequence *seq) {
    return pages_for_rows(s, seq->max_length - 1 + 2 * s->limits.n_drafts);
}

/* admission.c */

/* Afterwards each running sequence has work to plan. A decode may lack the pages for it, if some return soon.
 */
void admission_update(scheduler *s);
/* Takes a sequence out of its queue, and frees what it holds. */
void admission_detach(scheduler *s, sequence *seq);
page_mover admission_follow_moves;

/* verify_lengths.c */

/* Sets n_verified of each running sequence. */
void verify_lengths_choose(scheduler *s);

/* reuse.c */

cache_hit reuse_find(const scheduler *s, const sequence *seq);
/* Before it is admitted. Only the first time counts. */
void reuse_count(scheduler *s, sequence *seq, const cache_hit *hit);
/* Whether it should wait for a running prefill, which will take it well past its n_hit tokens. */
bool reuse_follow(scheduler *s, sequence *seq, int32_t n_hit);
bool reuse_awaits_leader(const scheduler *s, const sequence *seq);
/* Hands the cache each page that is full and planned. */
void reuse_file_pages(scheduler *s, sequence *seq);
/* Hands it whatever else is worth keeping, and frees the rest. */
void reuse_leave(scheduler *s, sequence *seq);

/* checkpoints.c */

void checkpoints_wish(sequence *seq, const cache_hit *hit);
/* Has the leader leave a checkpoint at this position or a little before. Returns where, or 0. */
int32_t checkpoints_share(sequence *leader, int32_t position);
/* Gives the plan its checkpoints, which may move pages. */
void checkpoints_place(scheduler *s);
/* Once the plan's pages are filed. */
void checkpoints_file(scheduler *s);
/* Where prefills are checked, a step's checkpoints go to the host tier only with its result. */
void checkpoints_save(scheduler *s, const flight *f);
/* Those at its prompt's end are needed after the reply, so they age from then on. */
void checkpoints_refresh(scheduler *s, const sequence *seq);
