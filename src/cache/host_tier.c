/* Transfers between the tiers. An entry is saved as soon as it is filed, so evicting it never waits for a
 * copy. Pages travel only with the checkpoint that ends them, which the host keeps as so many single pages.
 */
#include "cache/state.h"

#include <assert.h>

static tier target_of(transfer_direction direction) {
    return direction == TO_HOST ? TIER_HOST : TIER_DEVICE;
}

/* The last of an entry and the pages before it that the tier has, and how many pages come after that. */
static cache_entry *find_present(const cache *c, cache_entry *e, tier t, int32_t *n_absent) {
    for (*n_absent = 0; e && !e->in[t].is_present; e = e->parent)
        *n_absent += pages_of(c, e);
    return e;
}

static int32_t page_in(const cache_entry *e, tier t, int32_t index) {
    return t == TIER_HOST && e->is_checkpoint ? e->host_pages[index] : e->in[t].place + index;
}

/* Gives the entry its room in the target tier, where enough is free. `slot` is for a checkpoint on the
 * device. */
static void place_arriving(cache *c, cache_entry *e, tier target, int32_t slot) {
    page_pool *pool = c->tiers[target].pool;
    for (int32_t i = 0; e->is_checkpoint && target == TIER_HOST && i < c->limits.slot_pages; i++)
        e->host_pages[i] = pool_take_page(pool);
    entry_place(c, e, target, e->is_checkpoint ? slot : pool_take_page(pool));
    e->in[target].is_arriving = true;
    e->in[target].n_records = e->in[target == TIER_HOST ? TIER_DEVICE : TIER_HOST].n_records;
}

/* The caller holds `last` in the source tier, and that hold passes to the transfer. */
static void queue_transfer(cache *c, transfer_direction direction, cache_entry *last, int32_t n_pages,
                           int32_t slot) {
    tier target = target_of(direction);
    cache_entry **path = (cache_entry **)xcalloc((size_t)n_pages, sizeof(cache_entry *));
    int32_t n_entries = 0;
    for (cache_entry *e = last; e && !e->in[target].is_present; e = e->parent)
        path[n_entries++] = e;

    transfer *x = xmalloc(sizeof *x + 2 * (size_t)n_pages * sizeof *x->lists);
    int32_t *pages = x->lists, *host_pages = x->lists + n_pages;
    *x = (transfer){
        .copy = {direction, n_pages, pages, host_pages}, .first = path[n_entries - 1], .last = last};
    while (n_entries > 0) {
        cache_entry *e = path[--n_entries];
        place_arriving(c, e, target, slot);
        for (int32_t i = 0; i < pages_of(c, e); i++) {
            *pages++ = page_in(e, TIER_DEVICE, i);
            *host_pages++ = page_in(e, TIER_HOST, i);
        }
    }
    free((void *)path);
    entry_hold(c, last, target);

    transfer_queue *queue = &c->transfers[direction];
    STAILQ_INSERT_TAIL(&queue->all, x, link);
    queue->next_to_start = queue->next_to_start ? queue->next_to_start : x;
    c->counts.n_transfers++;
}

void cache_save(cache *c, cache_entry *e) {
    if (!c->limits.n_host_pages || !e || e->is_forgotten || e->in[TIER_HOST].is_present)
        return;
    /* Nothing piles up behind a save that was given up. */
    const transfer *oldest = STAILQ_FIRST(&c->transfers[TO_HOST].all);
    if (oldest && !oldest->last)
        return;
    int32_t n_pages;
    cache_entry *saved = find_present(c, e, TIER_HOST, &n_pages);
    entry_hold(c, saved, TIER_HOST);
    if (n_pages <= available_pages(c, TIER_HOST)) {
        free_up_pages(c, TIER_HOST, n_pages);
        entry_hold(c, e, TIER_DEVICE);
        queue_transfer(c, TO_HOST, e, n_pages, 0);
    }
    entry_release(c, saved, TIER_HOST);
}

bool cache_load(cache *c, const cache_hit *hit) {
    int32_t slot = cache_take_slot(c);
    if (slot < 0)
        return false;
    free_up_pages(c, TIER_DEVICE, hit->n_absent_pages);
    entry_hold(c, hit->end, TIER_HOST);
    queue_transfer(c, FROM_HOST, hit->end, hit->n_absent_pages + c->limits.slot_pages, slot);
    return true;
}

uint64_t cache_load_epoch(const cache *c) {
    return c->load_epoch;
}

bool cache_pins_memory(const cache *c) {
    const transfer *x;
    for (int i = 0; i < N_DIRECTIONS; i++)
        STAILQ_FOREACH (x, &c->transfers[i].all, link)
            if (x->last && (i == TO_HOST || !x->first->is_forgotten))
                return true;
    return false;
}

const host_transfer *cache_next_transfer(cache *c, transfer_direction direction) {
    transfer *x = c->transfers[direction].next_to_start;
    if (!x)
        return NULL;
    c->transfers[direction].next_to_start = STAILQ_NEXT(x, link);
    return &x->copy;
}

bool cache_awaits_transfer(const cache *c, transfer_direction direction) {
    return STAILQ_FIRST(&c->transfers[direction].all) != c->transfers[direction].next_to_start;
}

static void release_both(cache *c, transfer *x) {
    /* A forgotten entry outlives the first release, since the second tier still has it. */
    entry_release(c, x->last, TIER_HOST);
    entry_release(c, x->last, TIER_DEVICE);
    x->first = x->last = NULL;
}

/* Later saves may build on earlier ones, so they all go. Their host pages can be reused at once, because the
 * next save to write one runs after them; and what they read from now on does not matter. */
static void void_saves(cache *c) {
    transfer *x;
    STAILQ_FOREACH (x, &c->transfers[TO_HOST].all, link)
        if (x->last) {
            c->counts.transfers_abandoned++;
            release_both(c, x);
        }
    for (cache_entry *e = TAILQ_LAST(&c->entries, entry_queue); e; e = TAILQ_PREV(e, entry_queue, age_link))
        if (e->in[TIER_HOST].is_arriving)
            entry_evict(c, e, TIER_HOST);
}

void cache_end_transfer(cache *c, transfer_direction direction, bool succeeded) {
    assert(cache_awaits_transfer(c, direction));
    transfer *x = STAILQ_FIRST(&c->transfers[direction].all);
    STAILQ_REMOVE_HEAD(&c->transfers[direction].all, link);
    c->counts.n_transfers--;
    c->counts.transfers_failed += !succeeded;
    c->load_epoch += direction == FROM_HOST;
    if (x->last && succeeded) {
        for (cache_entry *e = x->last; e != x->first->parent; e = e->parent)
            e->in[target_of(direction)].is_arriving = false;
        *(direction == TO_HOST ? &c->counts.pages_saved : &c->counts.pages_loaded) +=
            (uint64_t)x->copy.n_pages;
    } else if (x->last && direction == FROM_HOST) {
        x->first->is_forgotten = true;
        entries_sweep(c);
    }
    bool spoils_saves = x->last && !succeeded && direction == TO_HOST;
    release_both(c, x);
    free(x);
    if (spoils_saves)
        void_saves(c);
}

void cache_abandon_transfers(cache *c, transfer_direction direction) {
    if (direction == TO_HOST) {
        void_saves(c);
        return;
    }
    /* A load may still write to its pages, so it keeps them until it ends. */
    transfer *x;
    STAILQ_FOREACH (x, &c->transfers[FROM_HOST].all, link) {
        c->counts.transfers_abandoned += !x->first->is_forgotten;
        x->first->is_forgotten = true;
    }
    entries_sweep(c);
}
