/* What the cache's own files share. */
#pragma once
#include "base/memory.h"
#include "cache/cache.h"
#include "cache/pool.h"

#include <sys/queue.h>

/* An entry's copy in one tier. A tier that has an entry also has its parent. */
typedef struct {
    bool is_present;
    bool is_arriving;  /* a transfer is still writing it */
    bool is_candidate; /* it could be evicted now */
    int32_t place;     /* a page or a slot. The host tier has no slots: see host_pages */
    int32_t n_holds;   /* a child that is held counts as one */
    int32_t n_pages_after, n_checkpoints_after; /* among its children */
    int32_t n_records, saved_tokens;            /* of a checkpoint */
    TAILQ_ENTRY(cache_entry) candidate_link;
} residence;

struct cache_entry {
    prefix_key key;
    cache_entry *parent;
    int32_t length; /* in tokens, from the start */
    bool is_checkpoint;
    bool is_proven;
    bool is_forgotten;   /* it is never found, and goes with its last hold */
    cache_origin origin; /* of the newest copy that a step wrote */
    uint64_t last_used;
    residence in[N_TIERS];
    LIST_ENTRY(cache_entry) bucket_link;
    TAILQ_ENTRY(cache_entry) age_link;

    uint64_t tails; /* of a page: bit i is set if there has been a checkpoint i tokens past it */

    float likelihood; /* of a checkpoint, like the next two */
    int32_t n_hits;
    int32_t *host_pages; /* [slot_pages] */
};

TAILQ_HEAD(entry_queue, cache_entry);

typedef struct {
    page_pool *pool;
    int32_t n_held_pages, n_held_checkpoints;
    struct entry_queue spare_pages, spare_checkpoints; /* the candidates; the pages by rising last_used */
} tier_books;

typedef struct transfer {
    host_transfer copy;
    cache_entry *first, *last; /* it holds `last` in both tiers; NULL once a save is abandoned */
    STAILQ_ENTRY(transfer) link;
    int32_t lists[]; /* what `copy` points to */
} transfer;

typedef struct {
    STAILQ_HEAD(, transfer) all;
    transfer *next_to_start;
} transfer_queue;

LIST_HEAD(bucket, cache_entry);

struct cache {
    step_limits limits;
    tier_books tiers[N_TIERS];
    cache_counts counts;
    uint64_t clock; /* ticks when a sequence starts */
    uint64_t checked_step;

    struct bucket *buckets;
    uint64_t n_buckets;          /* a power of two */
    struct entry_queue entries;  /* oldest first, so a parent comes before its children */
    cache_entry **entry_of_page; /* [n_pages] NULL for slots, and for pages that are not filed */

    page_mover *on_move;
    void *user;
    int32_t *moved_to; /* [slot_pages] */

    pool_copy *copies;
    int32_t n_copies, copies_capacity;
    transfer_queue transfers[N_DIRECTIONS];
    uint64_t load_epoch;
};

static inline bool has_state(const cache *c) {
    return c->limits.slot_pages > 0;
}

static inline int32_t pages_of(const cache *c, const cache_entry *e) {
    return e->is_checkpoint ? c->limits.slot_pages : 1;
}

/* entries.c */

/* NULL if there is none, or only a forgotten one. */
cache_entry *entry_find(const cache *c, const prefix_key *key);
/* It must be placed at once. */
cache_entry *entry_new(cache *c, const prefix_key *key, cache_entry *parent, int32_t length,
                       bool is_checkpoint);
void entry_place(cache *c, cache_entry *e, tier t, int32_t place);
/* Takes it out of the tier, and frees it if it is then in neither. Evicting also gives its memory back. */
void entry_unplace(cache *c, cache_entry *e, tier t);
void entry_evict(cache *c, cache_entry *e, tier t);
void entry_hold(cache *c, cache_entry *e, tier t);
void entry_release(cache *c, cache_entry *e, tier t);
/* Forgets the descendants of all that is marked as forgotten, and evicts those that nobody holds. */
void entries_sweep(cache *c);

/* eviction.c */

/* How many tokens would have to run again if this checkpoint went. */
int32_t count_saved_tokens(const cache_entry *checkpoint, tier t);
int64_t available_pages(const cache *c, tier t);
/* Evicts until that many are free. They must be available. */
void free_up_pages(cache *c, tier t, int32_t n_pages);
/* Evicts the least useful checkpoint from the device. False if all are held. */
bool evict_checkpoint(cache *c);
/* Leaves the device only what is held. */
void evict_all_unheld(cache *c);

/* cache.c */

void queue_copy(cache *c, pool_copy copy);
