/* What goes when room is needed: the entry that is least likely to save work, for its bytes.
 *
 * A page can go only once nothing comes after it. With state, pages are useless without a checkpoint behind
 * them, so those go first, and all others stand or fall with their checkpoints. */
#include "cache/state.h"

#include <assert.h>

/* A checkpoint that was resumed from once has been overtaken by that request's own. One that was resumed from
 * again is a start that conversations share. */
static const float AFTER_ONE_HIT = 0.25f, AFTER_MORE_HITS = 2;

typedef enum { FOR_PAGES, FOR_SLOT } need;

int32_t count_saved_tokens(const cache_entry *checkpoint, tier t) {
    for (const cache_entry *page = checkpoint->parent; page; page = page->parent)
        if (page->in[t].n_checkpoints_after > (page == checkpoint->parent))
            return max_int(checkpoint->length - page->length, 1);
    return checkpoint->length;
}

static bool has_reserved_slots(const cache *c, tier t) {
    return t == TIER_DEVICE && c->limits.n_slots > 0;
}

/* Whether the pages before it would lose their use with it. */
static bool ends_its_branch(const cache_entry *checkpoint, tier t) {
    const residence *page = &checkpoint->parent->in[t];
    return !page->n_pages_after && !page->n_holds;
}

static double worth(const cache *c, const cache_entry *e, tier t) {
    double age = (double)(c->clock - e->last_used) + 1;
    double saved_pages = (double)e->in[t].saved_tokens / PAGE_TOKENS;
    double own_pages = c->limits.slot_pages + (ends_its_branch(e, t) ? saved_pages : 0);
    /* No checkpoint saves more for its bytes than the pages that it needs. */
    double saved_per_page = saved_pages < own_pages ? saved_pages / own_pages : 1;
    float likelihood = e->n_hits == 0 ? e->likelihood : e->n_hits == 1 ? AFTER_ONE_HIT : AFTER_MORE_HITS;
    return likelihood * saved_per_page / age;
}

static bool helps(const cache *c, const cache_entry *e, tier t, need wanted) {
    return wanted == FOR_SLOT || !has_reserved_slots(c, t) || ends_its_branch(e, t);
}

static cache_entry *least_worth(const cache *c, tier t, need wanted) {
    cache_entry *least = NULL, *e;
    double lowest = 0;
    TAILQ_FOREACH (e, &c->tiers[t].spare_checkpoints, in[t].candidate_link) {
        double value = worth(c, e, t);
        if ((!least || value < lowest) && helps(c, e, t, wanted)) {
            least = e;
            lowest = value;
        }
    }
    return least;
}

/* A checkpoint saves more once those before it have gone. That is looked up only when it is next in line. */
static cache_entry *choose_checkpoint(const cache *c, tier t, need wanted) {
    for (;;) {
        cache_entry *e = least_worth(c, t, wanted);
        int32_t saved_tokens = e ? count_saved_tokens(e, t) : 0;
        if (!e || saved_tokens <= e->in[t].saved_tokens)
            return e;
        e->in[t].saved_tokens = saved_tokens;
    }
}

static void evict(cache *c, cache_entry *e, tier t) {
    c->counts.checkpoints_evicted += e->is_checkpoint && t == TIER_DEVICE;
    entry_evict(c, e, t);
}

int64_t available_pages(const cache *c, tier t) {
    const tier_books *books = &c->tiers[t];
    int64_t n_checkpoints =
        has_reserved_slots(c, t) ? 0 : c->counts.n_checkpoints[t] - books->n_held_checkpoints;
    return (int64_t)pool_free_pages(books->pool) + c->counts.n_pages[t] - books->n_held_pages +
           n_checkpoints * c->limits.slot_pages;
}

void free_up_pages(cache *c, tier t, int32_t n_pages) {
    while (pool_free_pages(c->tiers[t].pool) < n_pages) {
        cache_entry *page = TAILQ_FIRST(&c->tiers[t].spare_pages);
        cache_entry *e = page ? page : choose_checkpoint(c, t, FOR_PAGES);
        assert(e);
        evict(c, e, t);
    }
}

bool evict_checkpoint(cache *c) {
    cache_entry *e = choose_checkpoint(c, TIER_DEVICE, FOR_SLOT);
    if (e)
        evict(c, e, TIER_DEVICE);
    return e != NULL;
}

void evict_all_unheld(cache *c) {
    const tier_books *books = &c->tiers[TIER_DEVICE];
    for (cache_entry *e;
         (e = TAILQ_FIRST(&books->spare_pages)) || (e = TAILQ_FIRST(&books->spare_checkpoints));)
        entry_evict(c, e, TIER_DEVICE);
}
