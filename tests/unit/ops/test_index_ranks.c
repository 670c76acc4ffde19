/* The indexer over several ranks, with and without context parallelism. Every selection is judged by a sort
 * of one rank's scores. */
#include "base/memory.h"
#include "key_lists.h"
#include "ops/context_share.h"
#include "ops/select_rules.h"
#include "score_patterns.h"
#include "thread_ranks.h"

#include <math.h>
#include <string.h>

enum { MAX_SEQS = 16, MAX_ROWS = 5000, N_HEADS = 3, ROTARY_DIM = 6, GUARD = 256 };
enum { CPU_DIM = 16, GPU_DIM = 128, GPU_PASSES = SCORE_BITS / RADIX_BITS };

static bool is_gpu;

typedef struct {
    const char *name;
    int n_ranks, n_context_ranks, threads;
} split;

static const split splits[] = {
    {"2 ranks", 2, 1, 3},         {"3 ranks", 3, 1, 1},         {"4 ranks", 4, 1, 2},
    {"8 ranks", 8, 1, 1},         {"2 context ranks", 2, 2, 3}, {"3 context ranks", 3, 3, 2},
    {"4 context ranks", 4, 4, 1}, {"8 context ranks", 8, 8, 1}, {"two context groups", 4, 2, 1},
};

typedef struct {
    char *pool;
    key_scores scores;
    selection chosen;
} rank_memory;

typedef struct {
    split split;
    thread_ranks *ranks;
    index_layer layer;
    int32_t top_k, max_context, n_pages;
    int32_t *pages; /* sequence i's table starts at i * the pages of max_context */
    int64_t page_bytes;
    rank_memory memory[MAX_THREAD_RANKS];

    step_seq seqs[MAX_SEQS];
    batch b;
    activation *queries, *keys, *head_weights;
    float *scores; /* [n_rows][max_context] */
} rig;

static int64_t share_bytes(const rig *r, int n_context_ranks) {
    return index_page_bytes(r->layer.head_dim, dtype_bytes(r->layer.cache_type)) / PAGE_TOKENS *
           page_places(n_context_ranks);
}

static int64_t guarded_page_bytes(const rig *r, int n_context_ranks) {
    return round_up_i64(r->layer.page_offset + share_bytes(r, n_context_ranks) + GUARD, GUARD);
}

/* A context rank's layer starts at any multiple of 64 bytes. */
static index_layer make_layer(device *d, dtype type, int n_context_ranks) {
    static const float inv_freq[ROTARY_DIM / 2] = {1, 0.1f, 0.003f}, bias[GPU_DIM] = {0.5f};
    float *weight = random_floats(1, GPU_DIM, 2, 1);
    index_layer layer = {N_HEADS,
                         is_gpu ? GPU_DIM : CPU_DIM,
                         ROTARY_DIM,
                         to_device(d, weight, sizeof bias),
                         to_device(d, bias, sizeof bias),
                         1e-6f,
                         to_device(d, inv_freq, sizeof inv_freq),
                         1,
                         is_gpu && type == DT_F32 ? DT_BF16 : type,
                         GUARD + (n_context_ranks > 1 ? 64 : 0)};
    free(weight);
    return layer;
}

static device_options options_for(const rig *r, int threads) {
    return (device_options){.threads = threads,
                            .max_rows = min_int(MAX_SEQS * r->max_context, MAX_ROWS),
                            .max_context = r->max_context};
}

static void open_rig(rig *r, const split *s, dtype type, int32_t top_k, int32_t max_context) {
    *r = (rig){*s, .top_k = top_k, .max_context = round_up(max_context, 4),
               .n_pages = MAX_SEQS * ceil_div(max_context, PAGE_TOKENS)};
    r->ranks = thread_ranks_open(s->n_ranks, s->n_context_ranks, options_for(r, s->threads));
    r->layer = make_layer(rank_device(r->ranks, 0), type, s->n_context_ranks);
    r->page_bytes = guarded_page_bytes(r, s->n_context_ranks);
    r->pages = xcalloc((size_t)r->n_pages, sizeof *r->pages);
    for (int32_t i = 0; i < r->n_pages; i++)
        r->pages[i] = i ^ 5;
    for (int rank = 0; rank < s->n_ranks; rank++) {
        device *d = rank_device(r->ranks, rank);
        kaon_error err;
        assert_true(d->ops->prepare_index(d, &r->layer, &err));
    }
}

static void close_rig(rig *r) {
    thread_ranks_close(r->ranks);
    free(r->pages);
    free(r->scores);
}

/* Sequence i starts at position + i * growth, and every fifth is padding. Few rows make decodes. */
typedef struct {
    int32_t top_k, n_seqs, seq_rows, position, growth;
} step_shape;

static int32_t context_of(const step_shape *s) {
    return s->position + (s->n_seqs - 1) * s->growth + s->seq_rows;
}

static void plan_step(rig *r, const step_shape *s) {
    for (int32_t i = 0; i < s->n_seqs; i++)
        r->seqs[i] = (step_seq){.seat = i % 5 == 4 ? -1 : i,
                                .n_rows = s->seq_rows,
                                .position = s->position + i * s->growth,
                                .pages_at = i * (r->n_pages / MAX_SEQS),
                                .tokens_at = s->seq_rows <= MAX_DECODE_ROWS ? -1 : 0};
    r->b = harness_batch(rank_device(r->ranks, 0), r->seqs, s->n_seqs, r->pages, r->n_pages);
    free(r->scores);
    r->scores = xcalloc((size_t)r->b.n_rows * r->max_context, sizeof *r->scores);
    for (int rank = 0; rank < r->split.n_ranks; rank++) {
        device *d = rank_device(r->ranks, rank);
        r->memory[rank].chosen = new_selection(d, r->b.n_rows, r->top_k);
        poison_scratch(d);
    }
}

static int32_t keys_of_row(const rig *r, int32_t row) {
    const step_seq *seq = &r->seqs[row / r->seqs->n_rows];
    return keys_seen_by(seq, row - seq->first_row);
}

static bool is_scored_by(const split *s, int rank, int32_t position) {
    if (s->n_context_ranks > 1)
        return position % s->n_context_ranks == rank % s->n_context_ranks;
    return position / PAGE_TOKENS % s->n_ranks == rank;
}

/* Rows take the patterns in turn. A score beyond a rank's own would win if it were read. */
static void deal_scores(rig *r, score_pattern first) {
    int64_t stride = r->max_context, count = r->b.n_rows * stride;
    for (int32_t row = 0; row < r->b.n_rows; row++)
        fill_scores(r->scores + row * stride, (first + row) % N_PATTERNS, (uint64_t)row, keys_of_row(r, row));
    float *dealt = xcalloc((size_t)count, sizeof *dealt);
    for (int rank = 0; rank < r->split.n_ranks; rank++) {
        float *own = dealt;
        for (int32_t row = 0; row < r->b.n_rows; row++, own += stride) {
            int32_t n_own = 0;
            for (int32_t position = 0, n_keys = keys_of_row(r, row); position < n_keys; position++)
                if (is_scored_by(&r->split, rank, position))
                    own[n_own++] = r->scores[row * stride + position];
            while (n_own < stride)
                own[n_own++] = INFINITY;
        }
        r->memory[rank].scores = (key_scores){
            to_device(rank_device(r->ranks, rank), dealt, count * (int64_t)sizeof *dealt), stride};
    }
    free(dealt);
}

static void rank_given_scores(void *context, device *d, int rank) {
    rig *r = context;
    d->ops->best_keys(d, &r->memory[rank].chosen, &r->memory[rank].scores, &r->b);
}

static void open_with_scores(rig *r, const split *s, const step_shape *shape, score_pattern first) {
    open_rig(r, s, DT_F32, shape->top_k, context_of(shape));
    plan_step(r, shape);
    deal_scores(r, first);
}

static void judge_ranks(const rig *r) {
    for (int rank = 0; rank < r->split.n_ranks; rank++)
        judge_selection(rank_device(r->ranks, rank), &r->memory[rank].chosen, &r->b, r->pages, r->scores,
                        r->max_context);
}

static void select_given_scores(const split *s, const step_shape *shape, score_pattern first) {
    rig r;
    open_with_scores(&r, s, shape, first);
    run_on_ranks(r.ranks, rank_given_scores, &r);
    judge_ranks(&r);
    close_rig(&r);
}

static bool is_served(const split *s) {
    return !is_gpu || PAGE_TOKENS % s->n_context_ranks == 0;
}

static void selects_from_tricky_scores(void **state) {
    static const step_shape shapes[] = {
        {1, 1, 40, 0, 0},    /* fewer keys than ranks */
        {5, 2, 13, 0, 60},   /* and than ranks times a page */
        {40, 1, 300, 0, 0},  /* several waves */
        {256, 6, 4, 250, 1}, /* rows on both sides of K */
        {700, 1, 12, 1500, 0},
    };
    for (const step_shape *shape = shapes; shape < shapes + COUNT_OF(shapes); shape++)
        select_given_scores(*state, shape, SPREAD);
}

/* Threads share each rank's keys, and the ties take three bytes of position. */
static void selects_from_long_rows(void **state) {
    (void)state;
    static const split long_splits[] = {{"", 3, 1, 3}, {"", 3, 3, 3}};
    for (int i = 0; i < COUNT_OF(long_splits); i++)
        if (is_served(&long_splits[i]))
            select_given_scores(&long_splits[i], &(step_shape){2048, 1, 3, 90000, 0}, LATE_TIES);
}

/* A GPU orders the winners a window of 2^18 positions at a time, and takes a large top_k in more searches. */
static void cuda_selects_from_longer_rows(void **state) {
    (void)state;
    static const split long_splits[] = {{"", 3, 1, 1}, {"", 4, 4, 1}};
    static const step_shape shapes[] = {
        {2048, 1, N_PATTERNS, 600000, 0}, {20000, 1, N_PATTERNS, 70000, 0}, {2048, 1, 1100, 2000, 0}};
    for (int i = 0; i < COUNT_OF(long_splits) * COUNT_OF(shapes); i++)
        select_given_scores(&long_splits[i / COUNT_OF(shapes)], &shapes[i % COUNT_OF(shapes)], SPREAD);
}

/* Graphs need the same collectives whatever the scores and contexts are. */
static void cuda_exchanges_by_the_counts_alone(void **state) {
    enum { N_ROWS = 24, TOP_K = 100, CONTEXT = 9100, HEADER_WORDS = 4 };
    rig r;
    open_rig(&r, *state, DT_FP8, TOP_K, CONTEXT);
    for (int32_t position = 0; position < CONTEXT; position += 9000) {
        plan_step(&r, &(step_shape){TOP_K, 3, N_ROWS / 3, position, 7});
        deal_scores(&r, SPREAD);
        run_on_ranks(r.ranks, rank_given_scores, &r);
        rank_traffic traffic = last_traffic(r.ranks);
        assert_int_equal(traffic.n_collectives, GPU_PASSES + 1);
        assert_int_equal(traffic.bytes, N_ROWS * (GPU_PASSES * sizeof(key_histogram) +
                                                  (HEADER_WORDS + TOP_K) * sizeof(int32_t)));
    }
    close_rig(&r);
}

static void cuda_reports_a_failed_group(void **state) {
    for (int n_collectives = 0; n_collectives <= GPU_PASSES; n_collectives += 2) {
        rig r;
        open_with_scores(&r, *state, &(step_shape){50, 1, 3, 600, 0}, SPREAD);
        fail_ranks_after(r.ranks, n_collectives);
        run_on_ranks(r.ranks, rank_given_scores, &r);
        for (int rank = 0; rank < r.split.n_ranks; rank++)
            assert_lost(rank_device(r.ranks, rank), "the test has failed the group");
        close_rig(&r);
    }
}

static void cuda_refuses_ranks_that_do_not_divide_a_page(void **state) {
    (void)state;
    thread_ranks *ranks = thread_ranks_open(3, 3, (device_options){.max_rows = 1, .max_context = 1});
    device *d = rank_device(ranks, 0);
    index_layer layer = make_layer(d, DT_FP8, 3);
    kaon_error err;
    assert_false(d->ops->prepare_index(d, &layer, &err));
    assert_non_null(strstr(err.message, "size 3 is not served"));
    assert_non_null(strstr(err.message, "1, 2, 4, 8, 16"));
    thread_ranks_close(ranks);
}

static void cpu_exchanges_only_histograms_and_winners(void **state) {
    const split *s = *state;
    enum { N_ROWS = 24, TOP_K = 100, MOST_PASSES = 4 + 2 };
    bool shares_winners = s->n_context_ranks == 1;
    rig r;
    open_with_scores(&r, s, &(step_shape){TOP_K, 3, N_ROWS / 3, 9000, 7}, SPREAD);
    run_on_ranks(r.ranks, rank_given_scores, &r);
    rank_traffic traffic = last_traffic(r.ranks);
    assert_int_equal(traffic.n_collectives, MOST_PASSES + shares_winners);
    assert_in_range(traffic.bytes, N_ROWS * sizeof(key_histogram),
                    N_ROWS *
                        (MOST_PASSES * sizeof(key_histogram) + sizeof(int32_t) * shares_winners * TOP_K));
    close_rig(&r);
}

static void cpu_lists_nothing_once_the_group_has_failed(void **state) {
    enum { N_ROWS = 3, N_PASSES = 4 + 2 };
    const split *s = *state;
    for (int n_collectives = 0; n_collectives < N_PASSES + (s->n_context_ranks == 1); n_collectives++) {
        rig r;
        open_with_scores(&r, s, &(step_shape){50, 1, N_ROWS, 600, 0}, SPREAD);
        fail_ranks_after(r.ranks, n_collectives);
        run_on_ranks(r.ranks, rank_given_scores, &r);
        for (int rank = 0; rank < s->n_ranks; rank++)
            for (int row = 0; row < N_ROWS; row++)
                assert_int_equal(r.memory[rank].chosen.counts[row], 0);
        close_rig(&r);
    }
}

static activation *random_rows(const rig *r, int32_t width) {
    float *values = random_floats((uint64_t)r->seqs[0].position * 64 + (uint64_t)width,
                                  (int64_t)r->b.n_rows * width, 0, 1);
    activation *rows = new_rows(rank_device(r->ranks, 0), ROWS_PRODUCT, r->b.n_rows, width, values);
    free(values);
    return rows;
}

static batch over_pool(const rig *r, char *pool, int64_t page_bytes) {
    batch b = r->b;
    b.pool = pool;
    b.page_bytes = page_bytes;
    b.n_pages = r->n_pages;
    return b;
}

static void rank_cached_keys(void *context, device *d, int rank) {
    rig *r = context;
    batch b = over_pool(r, r->memory[rank].pool, r->page_bytes);
    d->ops->select_keys(d, &r->memory[rank].chosen, r->queries, r->keys, r->head_weights, &r->layer, &b);
}

static void judge_guards(const rig *r, int rank) {
    char untouched[GUARD], *pool = xmalloc((size_t)(r->n_pages * r->page_bytes));
    memset(untouched, 0xff, GUARD);
    from_device(rank_device(r->ranks, rank), pool, r->memory[rank].pool, r->n_pages * r->page_bytes);
    for (const char *page = pool; page < pool + r->n_pages * r->page_bytes; page += r->page_bytes) {
        const char *share = page + r->layer.page_offset;
        assert_memory_equal(share - GUARD, untouched, GUARD);
        assert_memory_equal(share + share_bytes(r, r->split.n_context_ranks), untouched, GUARD);
    }
    free(pool);
}

static void score_alone(rig *r, device *alone, const batch *b) {
    int64_t bytes = (int64_t)b->n_rows * r->max_context * (int64_t)sizeof(float);
    key_scores scores = {to_device(alone, r->scores, bytes), r->max_context};
    selection unused = new_selection(alone, b->n_rows, r->top_k);
    alone->ops->select_keys(alone, &unused, r->queries, r->keys, r->head_weights, &r->layer, b);
    alone->ops->score_keys(alone, &scores, r->queries, r->head_weights, &r->layer, b);
    from_device(alone, r->scores, scores.values, bytes);
}

/* With three heads, an eighth of the scores are 0 and tie. The last step ends the context. */
static void select_beside_one_rank(const split *s, dtype type, const step_shape *steps, int n_steps) {
    rig r;
    kaon_error err;
    open_rig(&r, s, type, steps->top_k, context_of(&steps[n_steps - 1]));
    device *alone = harness_open_with(options_for(&r, 1));
    assert_true(alone->ops->prepare_index(alone, &r.layer, &err));
    int64_t whole_bytes = guarded_page_bytes(&r, 1);
    char *whole_pool = poisoned_pool(alone, r.n_pages * whole_bytes);
    for (int rank = 0; rank < s->n_ranks; rank++)
        r.memory[rank].pool = poisoned_pool(alone, r.n_pages * r.page_bytes);
    for (const step_shape *step = steps; step < steps + n_steps; step++) {
        plan_step(&r, step);
        r.queries = random_rows(&r, N_HEADS * r.layer.head_dim);
        r.keys = random_rows(&r, r.layer.head_dim);
        r.head_weights = random_rows(&r, N_HEADS);
        harness_wait(rank_device(r.ranks, 0));
        batch b = over_pool(&r, whole_pool, whole_bytes);
        score_alone(&r, alone, &b);
        run_on_ranks(r.ranks, rank_cached_keys, &r);
        judge_ranks(&r);
    }
    for (int rank = 0; rank < s->n_ranks; rank++)
        judge_guards(&r, rank);
    alone->ops->close(alone);
    close_rig(&r);
}

static void selects_from_its_own_cache(void **state) {
    static const dtype types[] = {DT_FP8, DT_BF16, DT_F32, DT_FP8};
    static const step_shape steps[] = {
        {37, 5, 61, 0, 0}, {37, 3, 4, 61, 0}, {37, 1, 530, 62, 0}, {37, 1, 8, 590, 0}};
    const split *s = *state;
    select_beside_one_rank(s, types[(s - splits) % COUNT_OF(types)], steps, COUNT_OF(steps));
}

/* A block then has more pages than slots for them. */
static void cuda_selects_from_a_long_prefill(void **state) {
    (void)state;
    static const step_shape steps[] = {{300, 1, 4200, 0, 0}, {300, 1, 2, 4200, 0}};
    select_beside_one_rank(&(split){"", 2, 1, 1}, DT_FP8, steps, COUNT_OF(steps));
    select_beside_one_rank(&(split){"", 2, 2, 1}, DT_FP8, steps, COUNT_OF(steps));
    select_beside_one_rank(&(split){"", 8, 8, 1}, DT_BF16, steps, COUNT_OF(steps));
}

int main(int argc, char **argv) {
    harness_init(argc, argv);
    if (!HARNESS_HAS(sum_ranks))
        return 0;
    device *d = harness_open(1, 1);
    is_gpu = d->kind == DEVICE_CUDA;
    d->ops->close(d);
    if (is_gpu)
        cmocka_set_skip_filter("cpu_*");
    const struct CMUnitTest long_tests[] = {cmocka_unit_test(selects_from_long_rows),
                                            cmocka_unit_test(cuda_selects_from_longer_rows),
                                            cmocka_unit_test(cuda_selects_from_a_long_prefill),
                                            cmocka_unit_test(cuda_refuses_ranks_that_do_not_divide_a_page)};
    int n_failed = cmocka_run_group_tests(long_tests, NULL, NULL);
    for (const split *s = splits; s < splits + COUNT_OF(splits); s++) {
        if (!is_served(s))
            continue;
        const struct CMUnitTest tests[] = {
            cmocka_unit_test_prestate(selects_from_tricky_scores, (void *)s),
            cmocka_unit_test_prestate(selects_from_its_own_cache, (void *)s),
            cmocka_unit_test_prestate(cpu_exchanges_only_histograms_and_winners, (void *)s),
            cmocka_unit_test_prestate(cpu_lists_nothing_once_the_group_has_failed, (void *)s),
            cmocka_unit_test_prestate(cuda_exchanges_by_the_counts_alone, (void *)s),
            cmocka_unit_test_prestate(cuda_reports_a_failed_group, (void *)s)};
        print_message("%s\n", s->name);
        n_failed += cmocka_run_group_tests(tests, NULL, NULL);
    }
    return n_failed;
}
