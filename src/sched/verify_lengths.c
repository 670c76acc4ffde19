/* Chooses how many drafts each decode verifies. Every draft costs a row, and gains the chance that it and all
 * before it stand. So drafts are added from the likeliest down, while the tokens expected in a second rise.
 */
#include "sched/state.h"

#include <stdlib.h>

static double cost_at(const float *seconds, int32_t count) {
    int below = 0;
    while (below + 2 < COST_POINTS && count >= 2 << below)
        below++;
    double along = (double)count / (1 << below) - 1;
    return seconds[below] + along * (seconds[below + 1] - seconds[below]);
}

/* Equal chances keep each sequence's drafts in order, and share the rows evenly. */
static int likelier_first(const void *left, const void *right) {
    const draft_offer *a = left, *b = right;
    if (a->chance != b->chance)
        return a->chance > b->chance ? -1 : 1;
    return a->index != b->index ? a->index - b->index : a->seq->seat - b->seq->seat;
}

static int32_t offer_drafts(draft_offer *offers, sequence *seq, int32_t n_drafts) {
    int32_t n_useful = min_int(n_drafts, seq->max_length - seq->n_tokens - 1), n = 0;
    for (float chance = 1; n < n_useful && seq->confidences[n] > 0; n++) {
        chance *= seq->confidences[n];
        offers[n] = (draft_offer){seq, n, chance};
    }
    return n;
}

void verify_lengths_choose(scheduler *s) {
    const step_limits *l = &s->limits;
    int32_t n_seqs = 0, n_offers = 0;
    sequence *seq;
    TAILQ_FOREACH (seq, &s->running, link) {
        seq->n_verified = l->schedules_drafts ? 0 : l->n_drafts;
        if (l->schedules_drafts && seq->decoding) {
            n_seqs++;
            n_offers += offer_drafts(s->offers + n_offers, seq, l->n_drafts);
        }
    }
    if (n_offers == 0)
        return;
    qsort(s->offers, (size_t)n_offers, sizeof *s->offers, likelier_first);
    double fixed = cost_at(l->costs.of_seqs, n_seqs), tokens = n_seqs;
    double best = tokens / (fixed + cost_at(l->costs.of_rows, n_seqs));
    for (int32_t i = 0; i < n_offers; i++) {
        tokens += s->offers[i].chance;
        double rate = tokens / (fixed + cost_at(l->costs.of_rows, n_seqs + i + 1));
        if (rate < best)
            return;
        best = rate;
        s->offers[i].seq->n_verified++;
    }
}
