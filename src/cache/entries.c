/* The tree of entries: their index, their copies in each tier, and who holds them. */
#include "cache/state.h"

#include <assert.h>

static struct bucket *bucket_of(const cache *c, const prefix_key *key) {
    return &c->buckets[key->words[0] & (c->n_buckets - 1)];
}

cache_entry *entry_find(const cache *c, const prefix_key *key) {
    cache_entry *e;
    LIST_FOREACH (e, bucket_of(c, key), bucket_link)
        if (!e->is_forgotten && keys_equal(&e->key, key))
            return e;
    return NULL;
}

cache_entry *entry_new(cache *c, const prefix_key *key, cache_entry *parent, int32_t length,
                       bool is_checkpoint) {
    cache_entry *e = xmalloc(sizeof *e);
    *e = (cache_entry){.key = *key, .parent = parent, .length = length, .is_checkpoint = is_checkpoint};
    if (is_checkpoint) {
        parent->tails |= (uint64_t)1 << (length % PAGE_TOKENS);
        if (c->limits.n_host_pages)
            e->host_pages = xcalloc((size_t)c->limits.slot_pages, sizeof *e->host_pages);
    }
    LIST_INSERT_HEAD(bucket_of(c, key), e, bucket_link);
    TAILQ_INSERT_TAIL(&c->entries, e, age_link);
    return e;
}

static void free_entry(cache *c, cache_entry *e) {
    LIST_REMOVE(e, bucket_link);
    TAILQ_REMOVE(&c->entries, e, age_link);
    free(e->host_pages);
    free(e);
}

static struct entry_queue *candidates_like(cache *c, const cache_entry *e, tier t) {
    return e->is_checkpoint ? &c->tiers[t].spare_checkpoints : &c->tiers[t].spare_pages;
}

/* Nearly every page is either just released, or as old as the child that was just evicted. */
static void list_candidate(cache *c, cache_entry *e, tier t) {
    struct entry_queue *queue = candidates_like(c, e, t);
    cache_entry *older = TAILQ_LAST(queue, entry_queue);
    if (!older || e->is_checkpoint || e->last_used <= TAILQ_FIRST(queue)->last_used) {
        TAILQ_INSERT_HEAD(queue, e, in[t].candidate_link);
        return;
    }
    while (older->last_used > e->last_used)
        older = TAILQ_PREV(older, entry_queue, in[t].candidate_link);
    TAILQ_INSERT_AFTER(queue, older, e, in[t].candidate_link);
}

static void mark_used(cache *c, cache_entry *e) {
    e->last_used = c->clock;
    for (tier t = 0; t < N_TIERS; t++)
        if (e->in[t].is_candidate) {
            TAILQ_REMOVE(candidates_like(c, e, t), e, in[t].candidate_link);
            list_candidate(c, e, t);
        }
}

static void update_candidate(cache *c, cache_entry *e, tier t) {
    residence *r = &e->in[t];
    bool is_candidate = r->is_present && !r->n_holds && !r->n_pages_after && !r->n_checkpoints_after;
    if (is_candidate && !r->is_candidate)
        list_candidate(c, e, t);
    if (!is_candidate && r->is_candidate)
        TAILQ_REMOVE(candidates_like(c, e, t), e, in[t].candidate_link);
    r->is_candidate = is_candidate;
}

static void set_present(cache *c, cache_entry *e, tier t, bool is_present) {
    int change = is_present ? 1 : -1;
    e->in[t].is_present = is_present;
    (e->is_checkpoint ? c->counts.n_checkpoints : c->counts.n_pages)[t] += change;
    if (t == TIER_DEVICE && !e->is_checkpoint)
        c->entry_of_page[e->in[t].place] = is_present ? e : NULL;
    update_candidate(c, e, t);
    if (!e->parent)
        return;
    residence *before = &e->parent->in[t];
    *(e->is_checkpoint ? &before->n_checkpoints_after : &before->n_pages_after) += change;
    update_candidate(c, e->parent, t);
}

void entry_place(cache *c, cache_entry *e, tier t, int32_t place) {
    assert(!e->in[t].is_present && (!e->parent || e->parent->in[t].is_present));
    mark_used(c, e);
    e->in[t] = (residence){.place = place};
    set_present(c, e, t, true);
    if (e->is_checkpoint)
        e->in[t].saved_tokens = count_saved_tokens(e, t);
}

void entry_unplace(cache *c, cache_entry *e, tier t) {
    assert(e->in[t].is_candidate);
    e->in[t].is_arriving = false;
    set_present(c, e, t, false);
    if (!e->in[TIER_DEVICE].is_present && !e->in[TIER_HOST].is_present)
        free_entry(c, e);
}

void entry_evict(cache *c, cache_entry *e, tier t) {
    page_pool *pool = c->tiers[t].pool;
    if (!e->is_checkpoint)
        pool_give_page(pool, e->in[t].place);
    else if (t == TIER_DEVICE)
        pool_give_slot(pool, e->in[t].place);
    else
        for (int32_t i = 0; i < c->limits.slot_pages; i++)
            pool_give_page(pool, e->host_pages[i]);
    entry_unplace(c, e, t);
}

static void count_held(cache *c, cache_entry *e, tier t, int change) {
    tier_books *books = &c->tiers[t];
    *(e->is_checkpoint ? &books->n_held_checkpoints : &books->n_held_pages) += change;
    update_candidate(c, e, t);
}

void entry_hold(cache *c, cache_entry *e, tier t) {
    for (; e && e->in[t].n_holds++ == 0; e = e->parent)
        count_held(c, e, t, 1);
}

void entry_release(cache *c, cache_entry *e, tier t) {
    for (cache_entry *parent; e && --e->in[t].n_holds == 0; e = parent) {
        parent = e->parent;
        mark_used(c, e);
        count_held(c, e, t, -1);
        if (e->is_forgotten)
            entry_evict(c, e, t);
    }
}

void entries_sweep(cache *c) {
    cache_entry *e, *older;
    TAILQ_FOREACH (e, &c->entries, age_link)
        e->is_forgotten |= e->parent && e->parent->is_forgotten;
    for (tier t = 0; t < N_TIERS; t++)
        for (e = TAILQ_LAST(&c->entries, entry_queue); e; e = older) {
            older = TAILQ_PREV(e, entry_queue, age_link);
            if (e->is_forgotten && e->in[t].is_candidate)
                entry_evict(c, e, t);
        }
    c->load_epoch++;
}
