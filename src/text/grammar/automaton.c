#include "text/grammar/automaton.h"

#include "text/grammar/hashing.h"

automaton *automaton_new(void) {
    automaton *a = xcalloc(1, sizeof *a);
    APPEND(a->states, (automaton_state){.shortest = NEVER});
    return a;
}

void automaton_free(automaton *a) {
    if (a)
        free(a->states.at);
    free(a);
}

bool automaton_add_state(automaton *a, bool accepts, bool between_chars, effort *e) {
    if (a->states.n == MAX_STATES)
        return refuse(e->err, "it needs more than %d states", MAX_STATES);
    APPEND(a->states, (automaton_state){.shortest = accepts ? 0 : NEVER,
                                        .accepts = accepts,
                                        .between_chars = between_chars});
    return effort_spend(e, 4 * sizeof(automaton_state));
}

static bool shorten(const automaton *a, automaton_state *s) {
    int32_t before = s->shortest;
    for (int byte = 0; byte < 256; byte++)
        s->shortest = min_int(s->shortest, a->states.at[s->next[byte]].shortest + s->between_chars);
    return s->shortest < before;
}

bool automaton_finish(automaton *a, effort *e) {
    /* States are numbered outwards from the start, so going backwards settles most in one round. */
    for (bool changed = true; changed;) {
        if (!effort_spend(e, 256 * a->states.n))
            return false;
        changed = false;
        for (int32_t i = a->states.n - 1; i >= STATE_START; i--)
            changed |= shorten(a, &a->states.at[i]);
    }
    for (int32_t i = STATE_START; i < a->states.n; i++) {
        automaton_state *s = &a->states.at[i];
        if (s->shortest < NEVER)
            a->farthest = max_int(a->farthest, s->shortest);
        for (int byte = 0; byte < 256; byte++)
            if (a->states.at[s->next[byte]].shortest == NEVER)
                s->next[byte] = STATE_DEAD;
    }
    return true;
}

typedef struct {
    uint16_t a, b;
} state_pair;

typedef struct {
    const automaton *a, *b;
    bool b_must_accept; /* else it must not */
    automaton *out;
    GROWING(state_pair) pairs; /* by state of `out`, less one */
    hash_map known;
    effort *effort;
} product;

/* -1 on failure. */
static int32_t state_for(product *p, state_pair pair) {
    if (pair.a == STATE_DEAD || (p->b_must_accept && pair.b == STATE_DEAD))
        return STATE_DEAD;
    uint64_t key = (uint64_t)pair.a << 16 | pair.b;
    int32_t state = hash_map_get(&p->known, key);
    if (state >= 0)
        return state;
    const automaton_state *a = &p->a->states.at[pair.a];
    bool accepts = a->accepts && p->b->states.at[pair.b].accepts == p->b_must_accept;
    if (!automaton_add_state(p->out, accepts, a->between_chars, p->effort))
        return -1;
    state = APPEND(p->pairs, pair) + 1;
    hash_map_set(&p->known, key, state);
    return state;
}

static bool explore(product *p) {
    if (state_for(p, (state_pair){STATE_START, STATE_START}) < 0)
        return false;
    for (int32_t i = 0; i < p->pairs.n; i++) {
        const uint16_t *a = p->a->states.at[p->pairs.at[i].a].next,
                       *b = p->b->states.at[p->pairs.at[i].b].next;
        for (int byte = 0; byte < 256; byte++) {
            int32_t next = state_for(p, (state_pair){a[byte], b[byte]});
            if (next < 0)
                return false;
            p->out->states.at[i + 1].next[byte] = next;
        }
    }
    return automaton_finish(p->out, p->effort);
}

static automaton *combine(automaton *a, automaton *b, bool b_must_accept, effort *e) {
    product p = {.a = a, .b = b, .b_must_accept = b_must_accept, .out = automaton_new(), .effort = e};
    if (!a || !b || !explore(&p)) {
        automaton_free(p.out);
        p.out = NULL;
    }
    free(p.pairs.at);
    hash_map_free(&p.known);
    automaton_free(a);
    automaton_free(b);
    return p.out;
}

automaton *automaton_intersect(automaton *a, automaton *b, effort *e) {
    return combine(a, b, true, e);
}

automaton *automaton_subtract(automaton *a, automaton *b, effort *e) {
    return combine(a, b, false, e);
}
