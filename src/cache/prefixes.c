/* Finding, using, filing and forgetting prefixes. */
#include "cache/state.h"

#include <assert.h>

/* The last page of the prefix that the cache has, in either tier. */
static cache_entry *find_last_page(const cache *c, prefix p) {
    cache_entry *last = NULL;
    int32_t n_found = 0, n_missing = min_int(p.chain->n_pages, p.length / PAGE_TOKENS) + 1;
    /* A page is there only if all before it are. */
    while (n_missing - n_found > 1) {
        int32_t middle = (n_found + n_missing) / 2;
        cache_entry *e = entry_find(c, &p.chain->keys[middle]);
        *(e ? &n_found : &n_missing) = middle;
        last = e ? e : last;
    }
    return last;
}

static bool is_usable(const cache_entry *e, bool on_device) {
    return e && (!on_device || (e->in[TIER_DEVICE].is_present && !e->in[TIER_DEVICE].is_arriving));
}

static cache_entry *find_checkpoint_after(const cache *c, const cache_entry *page, prefix p, bool on_device) {
    for (int32_t tail = min_int(p.length - page->length, PAGE_TOKENS - 1); page->tails && tail >= 0; tail--) {
        if (!(page->tails >> tail & 1))
            continue;
        prefix_key key = key_of_state(p.chain, p.tokens, page->length + tail);
        cache_entry *e = entry_find(c, &key);
        if (is_usable(e, on_device))
            return e;
    }
    return NULL;
}

static cache_entry *find_end(const cache *c, cache_entry *page, prefix p, bool on_device) {
    for (; page; page = page->parent) {
        if (!is_usable(page, on_device))
            continue;
        if (!has_state(c))
            return page;
        if (!page->in[TIER_DEVICE].n_checkpoints_after && !page->in[TIER_HOST].n_checkpoints_after)
            continue;
        cache_entry *checkpoint = find_checkpoint_after(c, page, p, on_device);
        if (checkpoint)
            return checkpoint;
    }
    return NULL;
}

static int32_t length_of(const cache_entry *e) {
    return e ? e->length : 0;
}

static bool is_unchecked(const cache *c, const cache_entry *e) {
    return e && e->origin.step > c->checked_step;
}

cache_hit cache_find(const cache *c, prefix p) {
    cache_entry *page = find_last_page(c, p), *end = find_end(c, page, p, false);
    cache_entry *on_device = !end || is_usable(end, true) ? end : find_end(c, page, p, true);
    /* Loading a state takes about as long as running a page of tokens. */
    if (length_of(end) - length_of(on_device) < PAGE_TOKENS)
        end = on_device;
    cache_hit hit = {.end = end,
                     .length = length_of(end),
                     .device_length = length_of(on_device),
                     .kv_length = length_of(page),
                     .resident = end};
    for (; hit.resident && !hit.resident->in[TIER_DEVICE].is_present; hit.resident = hit.resident->parent)
        hit.n_absent_pages += !hit.resident->is_checkpoint;
    hit.is_arriving = hit.resident && hit.resident->in[TIER_DEVICE].is_arriving;
    hit.is_unchecked = is_unchecked(c, page) || is_unchecked(c, end) || is_unchecked(c, hit.resident);
    return hit;
}

void cache_hold(cache *c, cache_entry *e) {
    entry_hold(c, e, TIER_DEVICE);
}

void cache_release(cache *c, cache_entry *e) {
    entry_release(c, e, TIER_DEVICE);
}

cache_entry *cache_share_pages(cache *c, cache_entry *end, int32_t *pages) {
    cache_entry *last = end && end->is_checkpoint ? end->parent : end;
    for (const cache_entry *e = last; e; e = e->parent)
        pages[e->length / PAGE_TOKENS - 1] = e->in[TIER_DEVICE].place;
    cache_hold(c, last);
    c->clock++;
    return last;
}

bool cache_may_take_over(const cache_entry *checkpoint) {
    return checkpoint->in[TIER_DEVICE].n_holds == 1;
}

int32_t cache_resume(cache *c, cache_entry *checkpoint, int32_t slot, int32_t tail_page) {
    const residence *from = &checkpoint->in[TIER_DEVICE];
    int32_t state_pages = c->limits.slot_pages - 1, to = slot < 0 ? from->place : slot;
    if (checkpoint->length % PAGE_TOKENS)
        queue_copy(c, (pool_copy){.from = from->place + state_pages, .to = tail_page, .n_pages = 1});
    queue_copy(c, (pool_copy){from->place, to, state_pages, from->n_records});
    checkpoint->n_hits = min_int(checkpoint->n_hits + 1, 2);
    checkpoint->last_used = c->clock;
    cache_release(c, checkpoint);
    if (slot < 0) {
        c->counts.checkpoints_evicted++;
        entry_unplace(c, checkpoint, TIER_DEVICE);
    }
    return to;
}

bool cache_add_page(cache *c, cache_entry **last, const key_chain *chain, int32_t *page,
                    cache_origin origin) {
    int32_t length = length_of(*last) + PAGE_TOKENS;
    const prefix_key *key = &chain->keys[length / PAGE_TOKENS];
    cache_entry *e = entry_find(c, key);
    if ((*last && (*last)->is_forgotten) || (e && e->in[TIER_DEVICE].is_arriving) || is_unchecked(c, e))
        return false;
    if (!e)
        e = entry_new(c, key, *last, length, false);
    if (e->in[TIER_DEVICE].is_present) {
        cache_give_page(c, *page);
        *page = e->in[TIER_DEVICE].place;
    } else {
        entry_place(c, e, TIER_DEVICE, *page);
        e->origin = origin;
    }
    cache_hold(c, e);
    cache_release(c, *last);
    *last = e;
    return true;
}

void cache_add_checkpoint(cache *c, cache_entry *last, const new_checkpoint *made) {
    prefix p = made->prefix;
    assert(p.length >= PAGE_TOKENS);
    if (length_of(last) <= p.length - PAGE_TOKENS || last->is_forgotten) {
        c->counts.checkpoints_dropped++;
        cache_give_slot(c, made->slot);
        return;
    }
    prefix_key key = key_of_state(p.chain, p.tokens, p.length);
    cache_entry *e = entry_find(c, &key);
    if (!e) {
        e = entry_new(c, &key, entry_find(c, &p.chain->keys[p.length / PAGE_TOKENS]), p.length, true);
        e->likelihood = made->likelihood;
    }
    e->last_used = c->clock;
    if (e->in[TIER_DEVICE].is_present || is_unchecked(c, e)) {
        cache_give_slot(c, made->slot);
        return;
    }
    if (made->tail_page >= 0)
        queue_copy(c, (pool_copy){made->tail_page, made->slot + c->limits.slot_pages - 1, .n_pages = 1});
    entry_place(c, e, TIER_DEVICE, made->slot);
    e->origin = made->origin;
    e->in[TIER_DEVICE].n_records = made->n_records;
    c->counts.checkpoints_kept++;
    if (!made->awaits_check)
        cache_save(c, e);
}

void cache_save_checkpoint(cache *c, prefix p) {
    prefix_key key = key_of_state(p.chain, p.tokens, p.length);
    cache_save(c, entry_find(c, &key));
}

void cache_touch(cache *c, prefix p) {
    cache_entry *e = find_end(c, find_last_page(c, p), p, false);
    if (e)
        e->last_used = c->clock;
}

void cache_forget_unchecked(cache *c, uint64_t writer) {
    cache_entry *e;
    TAILQ_FOREACH (e, &c->entries, age_link)
        e->is_forgotten |= is_unchecked(c, e) && e->origin.writer == writer;
    entries_sweep(c);
}

void cache_mark_checked(cache *c, uint64_t step) {
    c->checked_step = step;
}

/* Steps through the prefix's checkpoints that end just after a page, longest first. Start with NULL. */
static cache_entry *next_checkpoint(const cache *c, const cache_entry *page, prefix p,
                                    const cache_entry *last) {
    p.length = last ? last->length - 1 : p.length;
    return page ? find_checkpoint_after(c, page, p, false) : NULL;
}

void cache_prove(cache *c, prefix p) {
    for (cache_entry *page = find_last_page(c, p); page; page = page->parent) {
        for (cache_entry *e = NULL; (e = next_checkpoint(c, page, p, e));)
            e->is_proven = true;
        if (page->is_proven)
            return;
        page->is_proven = true;
    }
}

void cache_forget_unproven(cache *c, prefix p) {
    cache_entry *page = find_last_page(c, p);
    for (; page && !page->is_proven; page = page->parent)
        page->is_forgotten = true;
    for (cache_entry *e = NULL; (e = next_checkpoint(c, page, p, e));)
        e->is_forgotten = !e->is_proven;
    entries_sweep(c);
}

void cache_reset(cache *c, bool keep_host_tier) {
    if (keep_host_tier) {
        evict_all_unheld(c);
        return;
    }
    cache_entry *e;
    TAILQ_FOREACH (e, &c->entries, age_link)
        e->is_forgotten = true;
    entries_sweep(c);
}
