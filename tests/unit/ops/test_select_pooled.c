/* select_pooled, for each use of candidates: against FP64 and a full sort, and the same lists in any batch.
 */
#include "cut_steps.h"
#include "host_twin.h"
#include "key_lists.h"
#include "ops/cpu/cpu.h"
#include "pooled_reference.h"
#include "pooled_rig.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

typedef struct {
    float *queries, *head_weights;
    pooled_answer *answers;
} posed_rows;

/* Draws a query until its answer is beyond doubt. Seat 1 is spoiled: its scores are all NaN. */
static pooled_answer pose_row(pooled_rig *r, pooled_question q, const step_seq *seq, float *queries,
                              float *head_weights) {
    enum { MAX_DRAWS = 1000 };
    q.queries = queries;
    q.head_weights = head_weights;
    for (int i = 0; i < MAX_DRAWS; i++) {
        draw_query(r, queries, head_weights);
        head_weights[0] = seq->seat == 1 ? NAN : head_weights[0];
        pooled_answer a = answer_by_sort(&q);
        if (!a.is_close || r->has_exact_scores)
            return a;
        free_answer(&a);
    }
    fail_msg("no query at %d has a clear answer", q.position);
    return (pooled_answer){0};
}

/* `made` has the blocks that a row reads, through `source_rows` unless that is NULL. */
static posed_rows pose_rows(pooled_rig *r, const pooled_indexer *layer, const batch *b,
                            const pooled_answer *made, const int32_t *source_rows) {
    int64_t n_heads = layer->n_heads, width = r->c->key_width;
    posed_rows p = {calloc((size_t)(b->n_rows * n_heads * width), sizeof(float)),
                    calloc((size_t)(b->n_rows * n_heads), sizeof(float)),
                    calloc((size_t)b->n_rows, sizeof *p.answers)};
    for (int32_t row = 0; row < b->n_rows; row++) {
        const step_seq *seq = &b->seqs[b->row_seqs[row]];
        const pooled_answer *source =
            made ? &made[source_rows ? source_rows[row] : row] : &(pooled_answer){0};
        pooled_question q = {layer,
                             r->c->rounds_as_trained,
                             r->c->top_k,
                             .keys = r->keys + seq->pages_at / r->n_pages * r->n_keys * width,
                             .position = b->positions[row],
                             .n_seen = seq->seat < 0 ? 0 : (b->positions[row] + 1) / r->c->ratio,
                             .blocks = source->blocks,
                             .n_blocks = source->n_blocks};
        p.answers[row] =
            pose_row(r, q, seq, p.queries + row * n_heads * width, p.head_weights + row * n_heads);
    }
    return p;
}

static void free_posed(posed_rows *p, int32_t n_rows) {
    for (int32_t row = 0; row < n_rows; row++)
        free_answer(&p->answers[row]);
    free(p->answers);
    free(p->queries);
    free(p->head_weights);
}

static void expect_list(const selection *got, int32_t row, const int32_t *want, int32_t count) {
    assert_int_equal(got->counts[row], count);
    for (int32_t i = 0; i < got->top_k; i++)
        assert_int_equal(got->keys[row * got->top_k + i], i < count ? want[i] : NOT_LISTED);
}

static posed_rows judge_layer(pooled_rig *r, int use, const selection *blocks, const batch *b,
                              const pooled_answer *made) {
    posed_rows p = pose_rows(r, &r->layers[use], b, made, blocks ? blocks->source_rows : NULL);
    selection chosen = run_select(r, blocks, &r->layers[use], b, p.queries, p.head_weights);
    for (int32_t row = 0; row < b->n_rows; row++) {
        pooled_answer *a = &p.answers[row];
        for (int32_t i = 0; i < a->n_rows; i++)
            a->rows[i] = place_of(r, b->seqs[b->row_seqs[row]].pages_at, a->rows[i]);
        expect_list(&chosen, row, a->rows, a->n_rows);
    }
    expect_list(&chosen, b->n_rows, NULL, NOT_LISTED);
    return p;
}

/* Every use of candidates, which are also read from stretches. */
static void judge_batch(pooled_rig *r, step_seq *seqs, int32_t n_seqs) {
    batch b = batch_of(r, seqs, n_seqs);
    selection blocks = new_selection(r->d, b.n_rows, r->c->n_blocks);
    posed_rows unused = judge_layer(r, CANDIDATES_UNUSED, NULL, &b, NULL);
    posed_rows made = judge_layer(r, CANDIDATES_MADE, &blocks, &b, NULL);
    posed_rows read = judge_layer(r, CANDIDATES_READ, &blocks, &b, made.answers);
    cut_step cut;
    cut_tails(&cut, r->d, &b, 9);
    blocks.source_rows = cut.source_rows;
    posed_rows cut_read = judge_layer(r, CANDIDATES_READ, &blocks, &cut.b, made.answers);
    for (int32_t row = 0; row < b.n_rows; row++)
        expect_list(&blocks, row, made.answers[row].blocks, made.answers[row].n_blocks);
    expect_list(&blocks, b.n_rows, NULL, NOT_LISTED);
    free_posed(&unused, b.n_rows);
    free_posed(&made, b.n_rows);
    free_posed(&read, b.n_rows);
    free_posed(&cut_read, cut.b.n_rows);
}

static void judge_mixed_batch(pooled_rig *r, int32_t n_from_start, int32_t n_at_end) {
    int32_t length = r->c->length;
    step_seq seqs[] = {
        {.seat = 0, .n_rows = 3, .position = length - 3, .tokens_at = -1},
        {.seat = -1, .n_rows = 2, .position = length / 2, .tokens_at = -1},
        {.seat = 1, .n_rows = 1, .position = length / 2, .tokens_at = -1},
        {.seat = 2, .n_rows = n_from_start},
        {.seat = 3, .n_rows = n_at_end, .position = (length - n_at_end - 2) | 1, .pages_at = r->n_pages},
    };
    judge_batch(r, seqs, COUNT_OF(seqs));
}

static void chooses_as_a_sort_of_exact_scores_does(void **state) {
    (void)state;
    static const pooled_case cases[] = {
        {1, 32, 128, 64, PACKED_FP4, true, 24, 8, 6, 130, 2},
        {2, 16, 64, 64, PACKED_FP4, true, 10, 4, 5, 300, 1},
        {2, 17, 32, 16, PACKED_F32, false, 7, 3, 2, 900, 3}, /* too few candidates to leave a choice */
        {1, 9, 32, 32, PACKED_F32, true, 50, 7, 4, 800, 2},  /* blocks are ranked before rows are */
        {4, 12, 96, 0, PACKED_FP8, false, 1, 1, 9, 200, 1},
        {1, 12, 32, 2, PACKED_FP4_FINELY, true, 3, 16, 1, 100, 1}, /* only the newest block */
    };
    for (const pooled_case *c = cases; c < cases + COUNT_OF(cases); c++) {
        pooled_rig r;
        open_rig(&r, c);
        store_keys(&r, random_floats(1, N_TABLES * r.n_keys * c->key_width, 0, 2));
        judge_mixed_batch(&r, 90, 20);
        close_rig(&r);
    }
}

static void judge_pattern(const pooled_case *c, score_pattern kind, int32_t nan_period, int32_t n_at_end) {
    pooled_rig r;
    open_rig(&r, c);
    store_pattern(&r, kind, nan_period);
    judge_mixed_batch(&r, 40, n_at_end);
    close_rig(&r);
}

static const score_pattern tying_patterns[] = {ALL_EQUAL, FEW_VALUES, NEGATIVE, ALL_NAN,
                                               LAST_BITS, RISING,     LATE_TIES};

static void ties_go_to_the_earlier_row_and_nan_comes_last(void **state) {
    (void)state;
    static const pooled_case c = {1, 2, 32, 0, PACKED_F32, false, 20, 4, 7, 700, 2};
    for (int i = 0; i < COUNT_OF(tying_patterns); i++) {
        judge_pattern(&c, tying_patterns[i], 0, 5);
        judge_pattern(&c, tying_patterns[i], 3, 5);
    }
}

static void threads_share_long_rows_in_several_waves(void **state) {
    (void)state;
    /* Rows, blocks and candidates are each ranked in parts. */
    static const pooled_case c = {1, 2, 32, 0, PACKED_F32, false, 600, 2, 2500, 12500, 3};
    judge_pattern(&c, FEW_VALUES, 0, 14);
    judge_pattern(&c, SPREAD, 5, 1);
}

static void ranks_choose_as_one_does(void **state) {
    (void)state;
    static const pooled_case cases[] = {{1, 2, 32, 0, PACKED_F32, false, 20, 4, 40, 700, 1},
                                        {2, 2, 32, 0, PACKED_F32, false, 90, 7, 3, 500, 2}};
    static const score_pattern kinds[] = {ALL_EQUAL, FEW_VALUES, LATE_TIES, SPREAD};
    static const int sizes[] = {2, 3, 8};
    for (int i = 0; i < COUNT_OF(cases) * COUNT_OF(kinds) * COUNT_OF(sizes); i++) {
        pooled_rig r;
        open_rig_of_ranks(&r, &cases[i / COUNT_OF(kinds) % COUNT_OF(cases)], sizes[i % COUNT_OF(sizes)]);
        store_pattern(&r, kinds[i % COUNT_OF(kinds)], i % 5);
        judge_mixed_batch(&r, 40, 5);
        assert_true(r.c != cases || last_traffic(r.ranks).n_collectives > 0);
        close_rig(&r);
    }
}

static void lists_stay_valid_when_the_group_fails(void **state) {
    (void)state;
    static const pooled_case c = {1, 2, 32, 0, PACKED_F32, false, 20, 4, 7, 700, 1};
    static const float queries[2 * 32] = {1}, weights[2] = {1};
    pooled_rig r;
    open_rig_of_ranks(&r, &c, 2);
    store_pattern(&r, SPREAD, 0);
    batch b = batch_of(&r, &(step_seq){.n_rows = 1, .position = c.length - 1, .tokens_at = -1}, 1);
    selection blocks = new_selection(r.d, 1, c.n_blocks);
    fail_ranks_after(r.ranks, 1);
    selection chosen = run_select(&r, &blocks, &r.layers[CANDIDATES_MADE], &b, queries, weights);
    expect_list(&blocks, 0, (int32_t[]){0, 1, 2, 3, 4, 5, c.length / c.block_rows - 1}, c.n_blocks);
    for (int32_t i = 0; i < c.top_k; i++)
        assert_int_equal(chosen.keys[i], place_of(&r, 0, i));
    close_rig(&r);
}

static void the_longest_row_fits_the_scratch(void **state) {
    (void)state;
    static const pooled_case c = {1, 2, 32, 0, PACKED_FP4, true, 512, 8, 2048, 270001, 2};
    pooled_rig r;
    open_rig(&r, &c);
    store_pattern(&r, SPREAD, 0);
    judge_batch(&r, &(step_seq){.n_rows = 1, .position = c.length - 1, .tokens_at = -1}, 1);
    close_rig(&r);
}

/* The keys differ in their last bits, so any other order of a sum would change the lists. */
static void lists_do_not_depend_on_the_batch_or_the_threads(void **state) {
    (void)state;
    enum { N_ROWS = 70 };
    pooled_case cases[] = {{2, 20, 64, 32, PACKED_F32, false, 30, 4, 9, 2000, 1}, {0}};
    cases[1] = cases[0];
    cases[1].threads = 3;
    pooled_rig whole, alone;
    open_rig(&whole, &cases[0]);
    open_rig(&alone, &cases[1]);
    int32_t n_values = N_TABLES * whole.n_keys * cases->key_width, first = cases->length - N_ROWS;
    int32_t n_heads = cases->n_heads, width = n_heads * cases->key_width;
    store_keys(&whole, random_floats(1, n_values, 1, 3e-7f));
    store_keys(&alone, random_floats(1, n_values, 1, 3e-7f));
    float *queries = random_floats(2, N_ROWS * width, 0, 1),
          *weights = random_floats(3, N_ROWS * n_heads, 0, 1);
    step_seq seq = {.n_rows = N_ROWS, .position = first};
    batch b = batch_of(&whole, &seq, 1);
    selection blocks = new_selection(whole.d, N_ROWS, cases->n_blocks);
    selection chosen = run_select(&whole, &blocks, &whole.layers[CANDIDATES_MADE], &b, queries, weights);
    for (int32_t row = 0; row < N_ROWS; row++) {
        seq = (step_seq){.n_rows = 1, .position = first + row, .tokens_at = -1};
        b = batch_of(&alone, &seq, 1);
        selection own_blocks = new_selection(alone.d, 1, cases->n_blocks);
        selection own = run_select(&alone, &own_blocks, &alone.layers[CANDIDATES_MADE], &b,
                                   queries + row * width, weights + row * n_heads);
        expect_list(&chosen, row, own.keys, cases->top_k);
        expect_list(&blocks, row, own_blocks.keys, cases->n_blocks);
    }
    free(queries);
    free(weights);
    close_rig(&whole);
    close_rig(&alone);
}

static void scratch_does_not_grow_with_rows_times_context(void **state) {
    (void)state;
    device *d = harness_open_with((device_options){.threads = 2, .max_rows = 16384, .max_context = 1 << 20});
    pooled_layer pooled = {.ratio = 1, .width = 512, .key_width = 128};
    kaon_error err;
    assert_true(
        d->ops->prepare_pooled_index(d, &(pooled_indexer){32, CANDIDATES_MADE, 8, 2048, &pooled}, &err));
    assert_true(as_cpu(d)->shared.bytes < 6 << 20 && as_cpu(d)->per_thread.bytes < 64 << 10);
    d->ops->close(d);
}

typedef struct {
    pooled_indexer layer;
    const char *words;
} refused_case;

static void expect_refusals(const refused_case *cases, int count) {
    device *d = harness_open_with((device_options){.max_rows = 1, .rounds_as_trained = true});
    kaon_error err;
    for (int i = 0; i < count; i++)
        expect_refusal(d->ops->prepare_pooled_index(d, &cases[i].layer, &err), &err, cases[i].words);
    d->ops->close(d);
}

static void refuses_shapes_that_it_cannot_run(void **state) {
    (void)state;
    static const pooled_layer fine = {.ratio = 1, .width = 32, .key_width = 32},
                              odd = {1, 32, .key_width = 33};
    static const refused_case cases[] = {
        {{0, CANDIDATES_UNUSED, 0, 0, &fine}, "at least one head"},
        {{1, CANDIDATES_UNUSED, 0, 0, &odd}, "index keys have 33 dimensions"},
        {{1, CANDIDATES_MADE, 0, 4, &fine}, "candidates has 0 rows"},
        {{1, CANDIDATES_MADE, INT32_MAX, 4, &fine}, "from 1 to 4096"},
        {{1, CANDIDATES_READ, 8, 0, &fine}, "at least one block of candidates, not 0"},
    };
    expect_refusals(cases, COUNT_OF(cases));
}

static void cuda_chooses_as_a_sort_of_exact_scores_does(void **state) {
    (void)state;
    static const pooled_case cases[] = {
        {1, 32, 128, 64, PACKED_FP4, true, 24, 8, 6, 130, 1},
        {2, 16, 128, 64, PACKED_FP4, true, 24, 8, 6, 300, 1},
        {2, 17, 128, 4, PACKED_FP4, true, 50, 8, 4, 800, 1},  /* blocks are ranked before rows are */
        {1, 12, 128, 128, PACKED_FP4, true, 3, 8, 1, 100, 1}, /* only the newest block */
        {1, 32, 128, 64, PACKED_FP4, true, 512, 8, 80, 1500, 1},
    };
    pooled_rig r;
    for (const pooled_case *c = cases; c < cases + COUNT_OF(cases); c++) {
        open_rig_on_gpu(&r, c);
        store_keys(&r, random_floats(1, N_TABLES * r.n_keys * c->key_width, 0, 2));
        judge_mixed_batch(&r, 90, 20);
        close_rig(&r);
    }
    static const pooled_case far = {2, 4, 128, 64, PACKED_FP4, true, 24, 8, 6, 140001, 1};
    open_rig_on_gpu(&r, &far);
    store_keys(&r, random_floats(1, N_TABLES * r.n_keys * far.key_width, 0, 2));
    judge_batch(&r, &(step_seq){.n_rows = 2, .position = far.length - 2, .tokens_at = -1}, 1);
    close_rig(&r);
}

static void cuda_ties_go_to_the_earlier_row_and_nan_comes_last(void **state) {
    (void)state;
    static const pooled_case c = {1, 2, 128, 0, PACKED_FP4, true, 20, 8, 7, 700, 1};
    for (int i = 0; i < 2 * COUNT_OF(tying_patterns); i++) {
        pooled_rig r;
        open_rig_on_gpu(&r, &c);
        store_pattern(&r, tying_patterns[i / 2], i % 2 * 3);
        judge_mixed_batch(&r, 40, 5);
        close_rig(&r);
    }
}

/* Without a turn, and with weights in eighths, no sum rounds. So the lists must be equal, ties and all. */
static void expect_the_cpus_lists(pooled_rig *r, step_seq *seqs, int32_t n_seqs) {
    batch b = batch_of(r, seqs, n_seqs);
    int64_t n_heads = r->c->n_heads, width = n_heads * r->c->key_width;
    float *queries = calloc((size_t)(b.n_rows * width), sizeof(float)),
          *weights = calloc((size_t)(b.n_rows * n_heads), sizeof(float));
    selection blocks = new_selection(r->d, b.n_rows, r->c->n_blocks),
              cpu_blocks = new_selection(r->d, b.n_rows, r->c->n_blocks);
    for (const pooled_indexer *layer = r->layers; layer < r->layers + COUNT_OF(r->layers); layer++) {
        for (int32_t row = 0; row < b.n_rows; row++)
            draw_query(r, queries + row * width, weights + row * n_heads);
        for (int64_t i = 0; i < b.n_rows * n_heads; i++)
            weights[i] = rintf(8 * weights[i]) / 8;
        selection got = run_select(r, &blocks, layer, &b, queries, weights);
        selection want = select_on_cpu(r, &cpu_blocks, layer, &b, queries, weights);
        expect_same_lists(&got, &want, b.n_rows + 1);
        expect_same_lists(&blocks, &cpu_blocks, b.n_rows + 1);
    }
    free(queries);
    free(weights);
}

/* Decodes at the end and on both sides of where searches change their way, and two prefills. */
static void compare_mixed_batch(pooled_rig *r, int32_t n_early, int32_t n_at_end) {
    int32_t length = r->c->length, edge = 16384 * r->c->ratio;
    step_seq seqs[] = {
        {.n_rows = 6, .position = length - 6, .tokens_at = -1},
        {.seat = -1, .n_rows = 2, .position = length / 2, .tokens_at = -1},
        {.n_rows = 7, .position = edge - 3, .tokens_at = -1, .pages_at = r->n_pages},
        {.n_rows = 3, .position = min_int(8 * edge - 2, length / 3), .tokens_at = -1},
        {.n_rows = 1, .position = 300, .tokens_at = -1},
        {.n_rows = n_early, .position = edge - n_early / 2},
        {.n_rows = n_at_end, .position = length - n_at_end - 1, .pages_at = r->n_pages},
    };
    expect_the_cpus_lists(r, seqs, COUNT_OF(seqs));
}

static void cuda_lists_are_the_cpus_in_long_contexts(void **state) {
    (void)state;
    static const struct {
        pooled_case c;
        int32_t n_early, n_at_end;
    } cases[] = {
        {{1, 8, 128, 0, PACKED_FP4, true, 512, 8, 2048, 1 << 20, 8}, 130, 5},
        {{2, 32, 128, 0, PACKED_FP4, true, 512, 8, 2048, 140000, 8}, 2100, 77},
        {{1, 8, 128, 0, PACKED_FP4, true, 3000, 8, 500, 50000, 8}, 9, 9},  /* too many for a shortlist */
        {{1, 8, 128, 0, PACKED_FP4, true, 9000, 8, 8500, 90000, 8}, 9, 9}, /* and for shared memory */
    };
    for (int i = 0; i < COUNT_OF(cases); i++) {
        pooled_rig r;
        open_rig_on_gpu(&r, &cases[i].c);
        store_keys(&r, random_floats(1, N_TABLES * r.n_keys * r.c->key_width, 0, 2));
        compare_mixed_batch(&r, cases[i].n_early, cases[i].n_at_end);
        close_rig(&r);
    }
}

static void cuda_ties_are_the_cpus_in_long_contexts(void **state) {
    (void)state;
    static const pooled_case c = {1, 2, 128, 0, PACKED_FP4, true, 512, 8, 2048, 150000, 8};
    for (int i = 0; i < COUNT_OF(tying_patterns); i++) {
        pooled_rig r;
        open_rig_on_gpu(&r, &c);
        store_pattern(&r, tying_patterns[i], i % 2 * 3);
        compare_mixed_batch(&r, 4, 3);
        close_rig(&r);
    }
}

static void cuda_many_decodes_share_the_gpu(void **state) {
    (void)state;
    static const pooled_case c = {1, 32, 128, 0, PACKED_FP4, true, 64, 8, 300, 6000, 8};
    step_seq seqs[200];
    pooled_rig r;
    open_rig_on_gpu(&r, &c);
    store_keys(&r, random_floats(1, N_TABLES * r.n_keys * c.key_width, 0, 2));
    for (int32_t i = 0; i < COUNT_OF(seqs); i++)
        seqs[i] = (step_seq){.seat = i % 11 - 1,
                             .n_rows = 1 + i % MAX_DECODE_ROWS,
                             .position = i * 2477 % (c.length - MAX_DECODE_ROWS),
                             .pages_at = i % N_TABLES * r.n_pages,
                             .tokens_at = -1};
    for (int32_t n_seqs = 2; n_seqs <= COUNT_OF(seqs); n_seqs *= 10)
        expect_the_cpus_lists(&r, seqs, n_seqs);
    close_rig(&r);
}

static void cuda_refuses_shapes_that_it_cannot_run(void **state) {
    (void)state;
    static const pooled_layer fine = {1, 512, 128, .packing = PACKED_FP4_FINELY, .key_packing = PACKED_FP4},
                              narrow = {1, 512, .key_width = 64};
    static const refused_case cases[] = {
        {{0, CANDIDATES_UNUSED, 0, 0, &fine}, "has 0 heads"},
        {{33, CANDIDATES_UNUSED, 0, 0, &fine}, "has 33 heads"},
        {{1, CANDIDATES_UNUSED, 0, 0, &narrow}, "index keys have 64 dimensions"},
        {{1, CANDIDATES_MADE, 4, 6, &fine}, "6 blocks of 4"},
        {{1, CANDIDATES_READ, 8, 0, &fine}, "0 blocks of 8"},
    };
    expect_refusals(cases, COUNT_OF(cases));
}

int main(int argc, char **argv) {
    harness_init(argc, argv);
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(chooses_as_a_sort_of_exact_scores_does),
        cmocka_unit_test(ties_go_to_the_earlier_row_and_nan_comes_last),
        cmocka_unit_test(threads_share_long_rows_in_several_waves),
        cmocka_unit_test(ranks_choose_as_one_does),
        cmocka_unit_test(lists_stay_valid_when_the_group_fails),
        cmocka_unit_test(the_longest_row_fits_the_scratch),
        cmocka_unit_test(lists_do_not_depend_on_the_batch_or_the_threads),
        cmocka_unit_test(scratch_does_not_grow_with_rows_times_context),
        cmocka_unit_test(refuses_shapes_that_it_cannot_run),
    };
    const struct CMUnitTest gpu_tests[] = {
        cmocka_unit_test(cuda_chooses_as_a_sort_of_exact_scores_does),
        cmocka_unit_test(cuda_ties_go_to_the_earlier_row_and_nan_comes_last),
        cmocka_unit_test(cuda_lists_are_the_cpus_in_long_contexts),
        cmocka_unit_test(cuda_ties_are_the_cpus_in_long_contexts),
        cmocka_unit_test(cuda_many_decodes_share_the_gpu),
        cmocka_unit_test(cuda_refuses_shapes_that_it_cannot_run),
    };
    return tests_a_gpu() ? cmocka_run_group_tests(gpu_tests, NULL, NULL)
                         : cmocka_run_group_tests(tests, NULL, NULL);
}
