#include "cache/pool.h"

#include "cache/bitset.h"

#include <assert.h>

enum { RUN_PAGES_WITHOUT_SLOTS = 64 };

struct page_pool {
    int32_t n_pages, slot_pages, n_reserved;
    int32_t run_pages, n_runs; /* the last run may be short, and is then never whole */
    int32_t n_free_pages;      /* outside the reserved runs */
    int32_t *n_free;           /* [n_runs] 0 for a slot that is held */
    bitset untaken;            /* pages not held singly; those of a slot stay members */
    bitset whole_runs;         /* free from end to end */
    bitset broken_runs;        /* the others that have a free page */
    bitset reserved_runs;      /* the free ones among the first n_reserved, which are in neither set above */
};

static int32_t run_length(const page_pool *p, int32_t run) {
    return min_int(p->run_pages, p->n_pages - run * p->run_pages);
}

static void set_free_count(page_pool *p, int32_t run, int32_t n_free) {
    if (run < p->n_reserved) {
        bitset_put(&p->reserved_runs, run, n_free > 0);
    } else {
        p->n_free_pages += n_free - p->n_free[run];
        bitset_put(&p->whole_runs, run, n_free == p->run_pages);
        bitset_put(&p->broken_runs, run, n_free > 0 && n_free < p->run_pages);
    }
    p->n_free[run] = n_free;
}

page_pool *pool_new(int32_t n_pages, int32_t slot_pages, int32_t n_slots) {
    assert((int64_t)n_slots * slot_pages < n_pages);
    page_pool *p = xcalloc(1, sizeof *p);
    p->n_pages = n_pages;
    p->slot_pages = slot_pages;
    p->n_reserved = slot_pages ? n_slots : 0;
    p->run_pages = slot_pages ? slot_pages : RUN_PAGES_WITHOUT_SLOTS;
    p->n_runs = ceil_div(n_pages, p->run_pages);
    p->n_free = xcalloc((size_t)p->n_runs, sizeof *p->n_free);
    p->untaken = bitset_new(n_pages);
    p->whole_runs = bitset_new(p->n_runs);
    p->broken_runs = bitset_new(p->n_runs);
    p->reserved_runs = bitset_new(p->n_reserved);
    for (int32_t page = 0; page < n_pages; page++)
        bitset_put(&p->untaken, page, true);
    for (int32_t run = 0; run < p->n_runs; run++)
        set_free_count(p, run, run_length(p, run));
    return p;
}

void pool_free(page_pool *p) {
    free(p->n_free);
    free(p->untaken.words);
    free(p->whole_runs.words);
    free(p->broken_runs.words);
    free(p->reserved_runs.words);
    free(p);
}

int32_t pool_free_pages(const page_pool *p) {
    return p->n_free_pages;
}

int32_t pool_free_slots(const page_pool *p) {
    return (p->n_reserved ? &p->reserved_runs : &p->whole_runs)->n_members;
}

int32_t pool_take_slot(page_pool *p) {
    if (!p->slot_pages)
        return 0;
    bitset *runs = p->n_reserved ? &p->reserved_runs : &p->whole_runs;
    assert(runs->n_members > 0);
    int32_t run = bitset_lowest(runs);
    set_free_count(p, run, 0);
    return run * p->run_pages;
}

/* Without slots no run is worth keeping whole, so the lowest page wins outright. */
static int32_t run_for_page(page_pool *p) {
    if (p->broken_runs.n_members == 0)
        return bitset_lowest(&p->whole_runs);
    int32_t broken = bitset_lowest(&p->broken_runs);
    if (p->slot_pages || p->whole_runs.n_members == 0)
        return broken;
    return min_int(broken, bitset_lowest(&p->whole_runs));
}

int32_t pool_take_page(page_pool *p) {
    assert(p->n_free_pages > 0);
    int32_t run = run_for_page(p);
    int32_t page = bitset_next(&p->untaken, run * p->run_pages);
    bitset_put(&p->untaken, page, false);
    set_free_count(p, run, p->n_free[run] - 1);
    return page;
}

int32_t pool_vacate_slot(page_pool *p, bool (*may_move)(const void *context, int32_t page),
                         const void *context, int32_t *moved_to) {
    assert(p->slot_pages && !p->n_reserved && p->n_free_pages >= p->slot_pages);
    int32_t best = -1;
    for (int32_t run = 0; run < p->n_pages / p->run_pages; run++) {
        bool is_better = p->n_free[run] > (best < 0 ? 0 : p->n_free[best]);
        for (int32_t i = 0; is_better && i < p->run_pages; i++)
            is_better = may_move(context, run * p->run_pages + i);
        best = is_better ? run : best;
    }
    if (best < 0)
        return -1;
    set_free_count(p, best, 0);
    for (int32_t i = 0; i < p->run_pages; i++) {
        int32_t page = best * p->run_pages + i;
        moved_to[i] = bitset_has(&p->untaken, page) ? -1 : pool_take_page(p);
        bitset_put(&p->untaken, page, true);
    }
    return best * p->run_pages;
}

void pool_give_slot(page_pool *p, int32_t slot) {
    if (!p->slot_pages)
        return;
    assert(slot % p->run_pages == 0 && p->n_free[slot / p->run_pages] == 0 && bitset_has(&p->untaken, slot));
    set_free_count(p, slot / p->run_pages, p->run_pages);
}

void pool_give_page(page_pool *p, int32_t page) {
    assert(!bitset_has(&p->untaken, page));
    bitset_put(&p->untaken, page, true);
    set_free_count(p, page / p->run_pages, p->n_free[page / p->run_pages] + 1);
}

typedef enum { HELD_BY_NONE, HELD_SINGLY, HELD_IN_SLOT } holding;

static bool mark_held(const page_pool *p, uint8_t *held, int32_t page, holding how, kaon_error *err) {
    if (page < 0 || page >= p->n_pages)
        return refuse(err, "page %d is outside the pool", page);
    if (held[page])
        return refuse(err, "page %d is held twice", page);
    if (p->n_reserved && (page < p->n_reserved * p->slot_pages) != (how == HELD_IN_SLOT))
        return refuse(err, "page %d is on the wrong side of the reserved runs", page);
    held[page] = (uint8_t)how;
    return true;
}

static bool mark_slot(const page_pool *p, uint8_t *held, int32_t slot, kaon_error *err) {
    if (slot % p->run_pages)
        return refuse(err, "slot %d does not start a run", slot);
    for (int32_t i = 0; i < p->slot_pages; i++)
        if (!mark_held(p, held, slot + i, HELD_IN_SLOT, err))
            return false;
    return true;
}

static bool audit_run(const page_pool *p, const uint8_t *held, int32_t run, kaon_error *err) {
    int32_t n_free = 0;
    for (int32_t i = 0; i < run_length(p, run); i++) {
        int32_t page = run * p->run_pages + i;
        if (bitset_has(&p->untaken, page) == (held[page] == HELD_SINGLY))
            return refuse(err, "page %d is %s", page, held[page] ? "both held and free" : "lost");
        n_free += held[page] == HELD_BY_NONE;
    }
    if (n_free != p->n_free[run])
        return refuse(err, "run %d has %d free pages, and the books say %d", run, n_free, p->n_free[run]);
    bool shared = run >= p->n_reserved, whole = n_free == p->run_pages;
    if (bitset_has(&p->whole_runs, run) != (shared && whole) ||
        bitset_has(&p->broken_runs, run) != (shared && !whole && n_free > 0) ||
        (!shared && bitset_has(&p->reserved_runs, run) != whole))
        return refuse(err, "run %d is in the wrong set", run);
    return true;
}

bool pool_audit(const page_pool *p, const int32_t *pages, int32_t n_pages, const int32_t *slots,
                int32_t n_slots, kaon_error *err) {
    uint8_t *held = xcalloc((size_t)p->n_pages, 1);
    bool ok = true;
    for (int32_t i = 0; ok && i < n_pages; i++)
        ok = mark_held(p, held, pages[i], HELD_SINGLY, err);
    for (int32_t i = 0; ok && i < n_slots; i++)
        ok = mark_slot(p, held, slots[i], err);
    for (int32_t run = 0; ok && run < p->n_runs; run++)
        ok = audit_run(p, held, run, err);
    free(held);
    int32_t n_free = p->n_pages - n_pages - (p->n_reserved ? p->n_reserved : n_slots) * p->slot_pages;
    if (ok && n_free != p->n_free_pages)
        return refuse(err, "%d pages are free, and the books say %d", n_free, p->n_free_pages);
    return ok;
}
