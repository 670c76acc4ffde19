#include "bench/eval/shots.h"

#include "base/memory.h"
#include "bench/mt19937.h"

#include <stddef.h>

/* Python seeds through the twister's init_by_array, here with a key of one word. */
static void seed_as_python(mt19937 *g, uint32_t seed) {
    mt19937_seed(g, 19650218);
    uint32_t *w = g->words;
    for (uint32_t step = 0, i = 1; step < 2 * MT19937_WORDS - 1; step++) {
        uint32_t before = w[i - 1] ^ (w[i - 1] >> 30);
        w[i] =
            step < MT19937_WORDS ? (w[i] ^ (before * 1664525U)) + seed : (w[i] ^ (before * 1566083941U)) - i;
        if (++i == MT19937_WORDS) {
            w[0] = w[i - 1];
            i = 1;
        }
    }
    w[0] = 0x80000000U;
}

static int32_t draw_below(mt19937 *g, int32_t n) {
    uint32_t drawn;
    do
        drawn = mt19937_next(g) >> __builtin_clz((uint32_t)n);
    while (drawn >= (uint32_t)n);
    return (int32_t)drawn;
}

/* Python shuffles a copy of a population that is smaller than a set of k members would be. */
static bool is_shuffled(int32_t n, int32_t k) {
    int32_t table = 1;
    while (table < 3 * k)
        table *= 4;
    return n <= 21 + (k > 5 ? table : 0);
}

static void sample_by_shuffling(int32_t *out, mt19937 *g, int32_t n, int32_t k) {
    int32_t *left = xcalloc((size_t)n, sizeof *left);
    for (int32_t i = 0; i < n; i++)
        left[i] = i;
    for (int32_t i = 0; i < k; i++) {
        int32_t at = draw_below(g, n - i);
        out[i] = left[at];
        left[at] = left[n - i - 1];
    }
    free(left);
}

static void sample_by_redrawing(int32_t *out, mt19937 *g, int32_t n, int32_t k) {
    for (int32_t i = 0; i < k;) {
        out[i] = draw_below(g, n);
        int32_t first = 0;
        while (out[first] != out[i])
            first++;
        i += first == i;
    }
}

/* k different numbers below n. */
static void sample(int32_t *out, mt19937 *g, int32_t n, int32_t k) {
    (is_shuffled(n, k) ? sample_by_shuffling : sample_by_redrawing)(out, g, n, k);
}

static bool sample_without_copies(int32_t *out, mt19937 *g, const problem_set *set, const problem *asked,
                                  int32_t k) {
    int32_t *others = xcalloc((size_t)set->n, sizeof *others), n_others = 0;
    for (int32_t i = 0; i < set->n; i++)
        if (!problem_equals(&set->items[i], asked))
            others[n_others++] = i;
    if (n_others >= k) {
        sample(out, g, n_others, k);
        for (int32_t i = 0; i < k; i++)
            out[i] = others[out[i]];
    }
    free(others);
    return n_others >= k;
}

/* One spare is drawn. Only if the question itself came up twice is the draw made again. */
static bool sample_others(int32_t *out, mt19937 *g, const problem_set *set, const problem *asked, int32_t k) {
    if (set->n <= k)
        return false;
    int32_t *drawn = xcalloc((size_t)k + 1, sizeof *drawn), n_kept = 0;
    sample(drawn, g, set->n, k + 1);
    for (int32_t i = 0; i <= k && n_kept < k; i++)
        if (!problem_equals(&set->items[drawn[i]], asked))
            out[n_kept++] = drawn[i];
    free(drawn);
    return n_kept == k || sample_without_copies(out, g, set, asked, k);
}

int32_t *shots_draw(const problem_set *questions, int32_t n_questions, const problem_set *pool,
                    int32_t n_shots, uint32_t seed, kaon_error *err) {
    mt19937 g;
    seed_as_python(&g, seed);
    int32_t *shots = xcalloc((size_t)n_questions * (size_t)n_shots + 1, sizeof *shots);
    bool enough = !pool || pool->n >= n_shots;
    for (int32_t i = 0; enough && n_shots && i < n_questions; i++) {
        int32_t *own = shots + (ptrdiff_t)i * n_shots;
        if (pool)
            sample(own, &g, pool->n, n_shots);
        else
            enough = sample_others(own, &g, questions, &questions->items[i], n_shots);
    }
    if (enough)
        return shots;
    error_set(err, KAON_INVALID, "", "%s has too few %sproblems for %d shots; lower --num-fewshot",
              (pool ? pool : questions)->path, pool ? "" : "other ", n_shots);
    free(shots);
    return NULL;
}
