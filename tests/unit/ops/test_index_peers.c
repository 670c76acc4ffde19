/* The one-launch indexer of two ranks, whose blocks stand side by side on one card and reach each other's
 * memory. Its lists, and those of the ranks' separate kernels, are judged by a sort of one rank's scores. */
#include "base/memory.h"
#include "index_fixture.h"
#include "thread_ranks.h"

#include <string.h>

enum { N_RANKS = 2, RANK_SMS = 64, SHORT_PATIENCE_MS = 100 };

typedef struct {
    index_case c;
    int n_context_ranks;
} peers_case;

typedef struct {
    thread_ranks *ranks;
    fixture alone, of_rank[N_RANKS];
    step_seq seqs[MAX_ROWS];
    batch b;
    selection chosen[N_RANKS];
    int input; /* which of the fixtures' inputs the step takes */
} rig;

/* Moves a rank's share of the things in a page to `to`, which may be where they start. */
static char *keep_share(char *to, const char *things, int64_t bytes, const rank_group *g) {
    for (int token = g->rank; token < PAGE_TOKENS; token += g->n_ranks, to += bytes)
        memmove(to, things + token * bytes, (size_t)bytes);
    return to;
}

/* Cuts the whole pages of the fixture down to the context rank's keys. */
static void deal_pages(const fixture *f, const rank_group *g) {
    int64_t key_bytes = (int64_t)DIM * dtype_bytes(f->c->cache_type), bytes = f->n_pages * f->page_bytes;
    char *pool = f->ways->on_host.pool;
    for (char *page = pool; page < pool + bytes; page += f->page_bytes) {
        char *end = keep_share(page, page, key_bytes, g);
        if (f->c->cache_type == DT_FP8)
            keep_share(end, page + PAGE_TOKENS * key_bytes, sizeof(float), g);
    }
    for (const way *w = f->ways; w < f->ways + N_WAYS; w++)
        f->d->ops->copy(f->d, w->on_device.pool, pool, bytes);
}

/* The rank that is alone has as few SMs, since they decide how the queries' sums are split. */
static void open_rig(rig *r, const peers_case *p, device_options options) {
    options.n_sms = RANK_SMS;
    *r = (rig){.ranks = thread_ranks_open(N_RANKS, p->n_context_ranks, options),
               .alone = new_fixture(harness_open_with(options), &p->c)};
    for (int rank = 0; rank < N_RANKS; rank++) {
        fixture f = new_fixture(rank_device(r->ranks, rank), &p->c);
        if (f.d->options.context_ranks)
            deal_pages(&f, f.d->options.context_ranks);
        r->of_rank[rank] = f;
    }
}

static device_options with_peers(const peers_case *p) {
    device_options options = fixture_options(&p->c);
    options.one_launch_collectives = true;
    return options;
}

static void close_rig(rig *r) {
    for (int rank = 0; rank < N_RANKS; rank++)
        free(r->of_rank[rank].tables);
    free(r->alone.tables);
    r->alone.d->ops->close(r->alone.d);
    thread_ranks_close(r->ranks);
}

static void poison_lists(rig *r) {
    for (int rank = 0; rank < N_RANKS; rank++)
        r->chosen[rank] = new_selection(r->of_rank[rank].d, r->b.n_rows, TOP_K);
}

static void plan_step(rig *r, int32_t n_rows, int32_t seq_rows) {
    r->b = make_batch(&r->alone, r->seqs, plan_decodes(r->seqs, &r->alone, n_rows, seq_rows));
    r->input = (r->input + 1) % N_INPUTS;
    poison_lists(r);
}

static batch batch_of(const rig *r, const fixture *f, int which) {
    batch b = r->b;
    b.pool = f->ways[which].on_device.pool;
    return b;
}

static void select_separately(const rig *r, const fixture *f, const selection *out) {
    const index_inputs *in = &f->inputs[r->input];
    batch b = batch_of(r, f, SEPARATE);
    f->d->ops->linear(f->d, in->queries, in->low_query, in->query_up, b.n_rows);
    f->d->ops->select_keys(f->d, out, in->queries, in->keys, in->head_weights, &f->layer, &b);
}

static void select_on_rank(void *context, device *d, int rank) {
    (void)d;
    const rig *r = context;
    select_separately(r, &r->of_rank[rank], &r->chosen[rank]);
}

/* It only queues, so one thread can start both ranks. */
static bool launch_on_rank(const rig *r, int rank) {
    const fixture *f = &r->of_rank[rank];
    batch b = batch_of(r, f, AT_ONCE);
    return f->d->ops->index_at_once(f->d, &r->chosen[rank], NULL, &f->inputs[r->input], &f->layer, &b);
}

static void score_alone(const rig *r) {
    const fixture *f = &r->alone;
    const index_inputs *in = &f->inputs[r->input];
    const way *w = &f->ways[SEPARATE];
    batch b = batch_of(r, f, SEPARATE);
    select_separately(r, f, &w->on_device.chosen);
    f->d->ops->score_keys(f->d, &w->on_device.scores, in->queries, in->head_weights, &f->layer, &b);
    fetch_results(f, w, f->n_pages * f->page_bytes, b.n_rows);
    harness_wait(f->d);
}

static void judge_ranks(const rig *r) {
    const key_scores *scores = &r->alone.ways[SEPARATE].on_host.scores;
    for (int rank = 0; rank < N_RANKS; rank++)
        harness_wait(r->of_rank[rank].d);
    for (int rank = 0; rank < N_RANKS; rank++)
        judge_selection(r->of_rank[rank].d, &r->chosen[rank], &r->b, r->alone.tables, scores->values,
                        scores->stride);
}

/* One rank queues all its launches before the other has begun, and the two take turns at being first. */
static void run_step(rig *r, int32_t n_rows, int32_t seq_rows) {
    enum { N_LAUNCHES = 3 };
    plan_step(r, n_rows, seq_rows);
    score_alone(r);
    run_on_ranks(r->ranks, select_on_rank, r);
    judge_ranks(r);
    poison_lists(r);
    for (int i = 0; i < N_RANKS * N_LAUNCHES; i++)
        assert_true(launch_on_rank(r, (i / N_LAUNCHES + r->input) % N_RANKS));
    judge_ranks(r);
}

static void selects_as_one_rank(void **state) {
    const peers_case *p = *state;
    rig r;
    open_rig(&r, p, with_peers(p));
    for (int32_t n_rows = 1; n_rows <= MAX_ROWS; n_rows += p->c.row_step) {
        run_step(&r, n_rows, 1);
        run_step(&r, n_rows, 2 + mix64((uint64_t)n_rows) % (MAX_DECODE_ROWS - 1));
    }
    close_rig(&r);
}

static const peers_case cases[] = {
    {{"cuda_ragged", 1 << 17, DT_FP8, DT_FP8, 256, 21, true, 0, 1, 0}, 1},
    {{"cuda_ragged on context ranks", 1 << 17, DT_FP8, DT_FP8, 256, 21, true, 0, 1, 0}, 2},
    {{"cuda_a BF16 cache", 20000, DT_BF16, DT_BF16, 128, 21, true, 0, 1, 13}, 1},
    {{"cuda_a BF16 cache on context ranks", 20000, DT_BF16, DT_BF16, 128, 21, true, 0, 1, 13}, 2},
    {{"cuda_one rank shares a row that the other holds", 81921, DT_FP8, DT_FP8, 512, MAX_ROWS, false, 0, 1,
      0},
     2},
    {{"cuda_a long row", 600000, DT_FP8, DT_FP8, 2048, MAX_ROWS, false, 0, 1, 0}, 2},
    {{"cuda_short", TOP_K + 1, DT_FP8, DT_FP8, 64, 7, true, 0, 1, 0}, 2},
    {{"cuda_ties at the threshold", 100000, DT_FP8, DT_FP8, 1, 40, false, -1, 0.5f, 0}, 1},
    {{"cuda_ties on context ranks", 30000, DT_FP8, DT_FP8, 1, 40, false, -1, 0.5f, 0}, 2},
    {{"cuda_all equal", 100000, DT_FP8, DT_FP8, 64, MAX_ROWS, false, 0, 0, 0}, 2},
};

static const peers_case plain = {{"", 5000, DT_FP8, DT_FP8, 64, .weight_spread = 1}, 1};

static void cuda_gives_up_on_a_peer_that_never_comes(void **state) {
    (void)state;
    device_options options = with_peers(&plain);
    options.peer_patience_ms = SHORT_PATIENCE_MS;
    rig r;
    open_rig(&r, &plain, options);
    plan_step(&r, 5, 1);
    run_on_ranks(r.ranks, select_on_rank, &r);
    assert_true(launch_on_rank(&r, 0));
    assert_true(launch_on_rank(&r, 0));
    assert_lost(r.of_rank[0].d, "waited in vain for another rank");
    close_rig(&r);
}

static void cuda_splits_the_launch_by_default(void **state) {
    (void)state;
    rig r;
    open_rig(&r, &plain, fixture_options(&plain.c));
    plan_step(&r, 1, 1);
    run_on_ranks(r.ranks, select_on_rank, &r);
    assert_false(launch_on_rank(&r, 0));
    close_rig(&r);
}

int main(int argc, char **argv) {
    harness_init(argc, argv);
    if (!HARNESS_HAS(index_at_once))
        return 0;
    struct CMUnitTest tests[2 + COUNT_OF(cases)] = {
        cmocka_unit_test(cuda_gives_up_on_a_peer_that_never_comes),
        cmocka_unit_test(cuda_splits_the_launch_by_default)};
    for (int i = 0; i < COUNT_OF(cases); i++)
        tests[2 + i] = (struct CMUnitTest){
            .name = cases[i].c.name, .test_func = selects_as_one_rank, .initial_state = (void *)&cases[i]};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
