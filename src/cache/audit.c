/* Counts everything afresh, and compares it with the books. */
#include "cache/state.h"

typedef struct {
    const cache_entry *entry;
    int32_t n_holds, n_pages_after, n_checkpoints_after;
} tally;

typedef struct {
    tally *tallies; /* by the entry's address */
    size_t n;
} recount;

static int by_address(const void *a, const void *b) {
    uintptr_t x = (uintptr_t)((const tally *)a)->entry, y = (uintptr_t)((const tally *)b)->entry;
    return (x > y) - (x < y);
}

static tally *tally_of(const recount *r, const cache_entry *e) {
    return bsearch(&(tally){.entry = e}, r->tallies, r->n, sizeof(tally), by_address);
}

static void count_hold(const recount *r, const cache_entry *e) {
    for (; e && tally_of(r, e)->n_holds++ == 0; e = e->parent)
        continue;
}

static recount count_afresh(const cache *c, tier t, const cache_claims *claims) {
    recount r = {0};
    const cache_entry *e;
    TAILQ_FOREACH (e, &c->entries, age_link)
        r.n++;
    r.tallies = xcalloc(r.n, sizeof(tally));
    tally *next = r.tallies;
    TAILQ_FOREACH (e, &c->entries, age_link)
        next++->entry = e;
    qsort(r.tallies, r.n, sizeof(tally), by_address);

    TAILQ_FOREACH (e, &c->entries, age_link)
        if (e->parent && e->in[t].is_present) {
            tally *before = tally_of(&r, e->parent);
            *(e->is_checkpoint ? &before->n_checkpoints_after : &before->n_pages_after) += 1;
        }
    for (int32_t i = 0; t == TIER_DEVICE && i < claims->n_holds; i++)
        count_hold(&r, claims->holds[i]);
    const transfer *x;
    for (int i = 0; i < N_DIRECTIONS; i++)
        STAILQ_FOREACH (x, &c->transfers[i].all, link)
            count_hold(&r, x->last);
    return r;
}

static const char *find_fault(const cache *c, const tally *counted, tier t) {
    const cache_entry *e = counted->entry;
    const residence *r = &e->in[t];
    bool is_needed = r->n_holds || r->n_pages_after || r->n_checkpoints_after;
    if (r->n_holds != counted->n_holds)
        return "has a wrong count of holds";
    if (r->n_pages_after != counted->n_pages_after || r->n_checkpoints_after != counted->n_checkpoints_after)
        return "has a wrong count of children";
    if (is_needed && !r->is_present)
        return "is needed and absent";
    if (r->is_candidate != (r->is_present && !is_needed))
        return "is wrongly listed for eviction";
    if ((r->is_arriving || (e->is_forgotten && r->is_present)) && !r->n_holds)
        return "should have gone with its last hold";
    const cache_entry *next =
        r->is_candidate && !e->is_checkpoint ? TAILQ_NEXT(e, in[t].candidate_link) : NULL;
    if (next && next->last_used < e->last_used)
        return "would be evicted before an older one";
    if (!e->is_forgotten && (entry_find(c, &e->key) != e || (e->parent && e->parent->is_forgotten)))
        return "cannot be found";
    if (t == TIER_DEVICE && r->is_present && !e->is_checkpoint && c->entry_of_page[r->place] != e)
        return "is not known by its page";
    return NULL;
}

static void claim_memory(const cache *c, cache_claims *claims, const cache_entry *e, tier t) {
    if (e->is_checkpoint && t == TIER_HOST)
        token_list_append(&claims->pages, e->host_pages, c->limits.slot_pages);
    else
        token_list_push(e->is_checkpoint ? &claims->slots : &claims->pages, e->in[t].place);
}

static bool audit_tier(const cache *c, tier t, cache_claims *claims, kaon_error *err) {
    recount r = count_afresh(c, t, claims);
    int32_t n_present[2] = {0}, n_held[2] = {0}; /* pages, then checkpoints */
    bool ok = true;
    for (size_t i = 0; ok && i < r.n; i++) {
        const cache_entry *e = r.tallies[i].entry;
        const char *fault = find_fault(c, &r.tallies[i], t);
        ok = !fault || refuse(err, "in tier %d, the entry at %d tokens %s", t, e->length, fault);
        n_present[e->is_checkpoint] += e->in[t].is_present;
        n_held[e->is_checkpoint] += e->in[t].n_holds > 0;
        if (e->in[t].is_present)
            claim_memory(c, claims, e, t);
    }
    free(r.tallies);
    const tier_books *books = &c->tiers[t];
    if (ok && (n_present[0] != c->counts.n_pages[t] || n_present[1] != c->counts.n_checkpoints[t] ||
               n_held[0] != books->n_held_pages || n_held[1] != books->n_held_checkpoints))
        return refuse(err, "the totals of tier %d are wrong", t);
    return ok && pool_audit(books->pool, claims->pages.ids, claims->pages.n, claims->slots.ids,
                            claims->slots.n, err);
}

bool cache_audit(const cache *c, cache_claims *claims, kaon_error *err) {
    cache_claims in_host = {0};
    bool ok = audit_tier(c, TIER_DEVICE, claims, err) &&
              (!c->limits.n_host_pages || audit_tier(c, TIER_HOST, &in_host, err));
    token_list_free(&in_host.pages);
    return ok;
}
