/* The one-launch indexer against the separate kernels, bit for bit, and its lists against a full sort. */
#include "index_fixture.h"
#include "score_patterns.h"
#include "stored_matrix.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static fixture fixture_alone(const index_case *c) {
    return new_fixture(harness_open_with(fixture_options(c)), c);
}

static void judge_scores(const key_scores *want, const key_scores *got, const batch *b) {
    for (const step_seq *seq = b->host_seqs; seq < b->host_seqs + b->n_seqs; seq++) {
        for (int32_t i = 0; i < seq->n_rows; i++) {
            int64_t n_keys = keys_seen_by(seq, i), at = (seq->first_row + i) * got->stride;
            if (n_keys <= TOP_K)
                continue;
            assert_same(want->values + at, got->values + at, n_keys * (int64_t)sizeof(float),
                        "a row's scores", b->n_rows);
            assert_false(isnan(got->values[at + n_keys - 1]));
        }
    }
}

/* The old pages are compared only at the most rows, which come last. */
static void judge_step(const fixture *f, const batch *b) {
    const results *want = &f->ways[SEPARATE].on_host, *got = &f->ways[AT_ONCE].on_host;
    int64_t at = (b->n_rows == MAX_ROWS ? 0 : f->c->n_old_pages) * f->page_bytes;
    for (const way *w = f->ways; w < f->ways + N_WAYS; w++)
        fetch_results(f, w, at, b->n_rows);
    harness_wait(f->d);
    assert_same(want->pool + at, got->pool + at, f->n_pages * f->page_bytes - at, "the caches", b->n_rows);
    judge_scores(&want->scores, &got->scores, b);
    assert_same(want->chosen.counts, got->chosen.counts, COUNT_BYTES, "the counts", b->n_rows);
    assert_same(want->chosen.keys, got->chosen.keys, (int64_t)COUNT_BYTES * TOP_K, "the lists", b->n_rows);
}

/* The one launch goes first, so it finds none of the other's results in the scratch memory. It runs twice:
 * for its scores, and then as in a model, overlapping the kernel before it. */
static void run_step(fixture *f, int32_t n_rows, int32_t seq_rows) {
    device *d = f->d;
    step_seq seqs[MAX_ROWS];
    batch b = make_batch(f, seqs, plan_decodes(seqs, f, n_rows, seq_rows));
    const index_inputs *in = &f->inputs[f->n_steps++ % N_INPUTS];
    const results *r = &f->ways[AT_ONCE].on_device;
    assert_true(d->ops->index_at_once(d, &r->chosen, &r->scores, in, &f->layer, &b));
    assert_true(d->ops->index_at_once(d, &r->chosen, NULL, in, &f->layer, &b));
    r = &f->ways[SEPARATE].on_device;
    b.pool = r->pool;
    d->ops->linear(d, in->queries, in->low_query, in->query_up, n_rows);
    d->ops->select_keys(d, &r->chosen, in->queries, in->keys, in->head_weights, &f->layer, &b);
    d->ops->score_keys(d, &r->scores, in->queries, in->head_weights, &f->layer, &b);
    judge_step(f, &b);
}

static const index_case cases[] = {
    {"cuda_128K with an FP8 matrix", 1 << 17, DT_FP8, DT_FP8, 2048, 1, false, 0, 1, 0},
    {"cuda_1M with an FP8 matrix", 1 << 20, DT_FP8, DT_FP8, 16384, 1, false, 0, 1, 0},
    {"cuda_128K with a BF16 matrix", 1 << 17, DT_BF16, DT_FP8, 2048, 1, false, 1, 0.5f, 0},
    {"cuda_1M with a BF16 matrix", 1 << 20, DT_BF16, DT_FP8, 16384, 1, false, 1, 0.5f, 0},
    {"cuda_ragged", 1 << 18, DT_FP8, DT_FP8, 1024, 1, true, 0, 1, 0},
    {"cuda_ragged with a BF16 cache", 1 << 18, DT_BF16, DT_BF16, 1024, 3, true, 0, 1, 0},
    {"cuda_held rows of 19 heads", 40960, DT_FP8, DT_FP8, 512, 5, true, 0, 1, 13},
    {"cuda_one shared row", 50000, DT_FP8, DT_FP8, 64, MAX_ROWS, false, 0, 1, 0},
    {"cuda_one held row", 5001, DT_FP8, DT_FP8, 64, MAX_ROWS, false, 0, 1, 0},
    {"cuda_short", TOP_K + 1, DT_FP8, DT_FP8, 64, 3, true, 0, 1, 0},
    {"cuda_ties at the threshold", 1 << 18, DT_FP8, DT_FP8, 1, 7, false, -1, 0.5f, 0},
    {"cuda_all equal", 1 << 18, DT_FP8, DT_FP8, 64, 7, false, 0, 0, 0},
};

static void close_fixture(fixture *f) {
    free(f->tables);
    f->d->ops->close(f->d);
}

/* Each row count runs as plain decodes, and as verifies of 2 to 8 rows. */
static void test_case(void **state) {
    fixture f = fixture_alone(*state);
    for (int32_t n_rows = 1; n_rows <= MAX_ROWS; n_rows += f.c->row_step) {
        run_step(&f, n_rows, 1);
        run_step(&f, n_rows, 2 + mix64((uint64_t)n_rows) % (MAX_DECODE_ROWS - 1));
    }
    close_fixture(&f);
}

/* With this matrix, inputs of 1 and no rotation, a key whose values are all 2^-6 scores just its scale. */
static const matrix *load_averaging_matrix(device *d) {
    const int64_t count = (int64_t)HEADS * DIM * RANK;
    float *values = random_floats(0, count, 1.0f / RANK, 0);
    uint16_t *stored = malloc((size_t)count * sizeof *stored);
    dtype_from_float(stored, values, DT_BF16, count);
    stored_tensor weight = as_stored(DT_BF16, stored, HEADS * DIM, RANK);
    kaon_error err;
    const matrix *w =
        d->ops->load_matrix(d, &(matrix_part){DT_BF16, HEADS * DIM, .weight = &weight}, 1, RANK, &err);
    if (!w || !d->ops->finish_loading(d, &err))
        fail_msg("%s", err.message);
    close(weight.fd);
    free(stored);
    free(values);
    return w;
}

static void cache_scores(const fixture *f, const float *scores) {
    enum { KEY_BYTES = PAGE_TOKENS * DIM, FP8_64TH = 0x08 };
    const way *w = &f->ways[AT_ONCE];
    for (int64_t page = 0; page < f->n_pages; page++) {
        char *keys = memset(w->on_host.pool + page * f->page_bytes, FP8_64TH, KEY_BYTES);
        memcpy(keys + KEY_BYTES, scores + page % f->c->n_old_pages * PAGE_TOKENS, sizeof(float[PAGE_TOKENS]));
    }
    f->d->ops->copy(f->d, w->on_device.pool, w->on_host.pool, f->n_pages * f->page_bytes);
    harness_wait(f->d);
}

static void select_given_scores(const fixture *f, const float *given, const int32_t *ends, int32_t n_seqs,
                                int32_t seq_rows) {
    device *d = f->d;
    step_seq seqs[MAX_ROWS];
    for (int32_t i = 0; i < n_seqs; i++)
        seqs[i] = place_decode(f, i, seq_rows, ends[i], 0, 1);
    batch b = make_batch(f, seqs, n_seqs);
    const key_scores *scored = &f->ways[AT_ONCE].on_device.scores;
    selection chosen = new_selection(d, b.n_rows, TOP_K);
    assert_true(d->ops->index_at_once(d, &chosen, scored, f->inputs, &f->layer, &b));

    float *scores = f->ways[AT_ONCE].on_host.scores.values;
    from_device(d, scores, scored->values, b.n_rows * scored->stride * (int64_t)sizeof *scores);
    for (const step_seq *seq = seqs; seq < seqs + n_seqs; seq++) {
        const float *got = scores + seq->first_row * scored->stride;
        for (int32_t i = 0; seq->position >= TOP_K && i < seq->position / PAGE_TOKENS * PAGE_TOKENS; i++)
            if (isnan(given[i]) ? !isnan(got[i])
                                : got[i] != given[i] || !signbit(got[i]) != !signbit(given[i]))
                fail_msg("key %d scores %a, not %a", i, got[i], given[i]);
    }
    judge_selection(d, &chosen, &b, f->tables, scores, scored->stride);
}

/* A row has all blocks, several or one. */
static void cuda_selects_as_a_sort_does(void **state) {
    (void)state;
    enum { LONGEST = 1 << 20 };
    static const int32_t longest[] = {LONGEST}, verifies[] = {TOP_K + 4, 50000};
    static const int32_t ends[] = {1,    TOP_K - 1, TOP_K, TOP_K + 1, TOP_K + 2, TOP_K + 65, 4096,   4097,
                                   8192, 8193,      16384, 16385,     40960,     40961,      1 << 17};
    fixture f = fixture_alone(
        &(index_case){"", LONGEST, DT_BF16, DT_FP8, .n_old_pages = LONGEST / PAGE_TOKENS, .head_weight = 1});
    f.layer.inv_freq = NULL;
    f.layer.rotary_dim = 0;
    f.inputs->query_up = load_averaging_matrix(f.d);
    f.inputs->low_query = random_inputs(f.d, 0, ROWS_INPUT, RANK, 1, 0);
    float *given = calloc(LONGEST, sizeof *given);
    for (score_pattern kind = 0; kind < N_PATTERNS; kind++) {
        fill_scores(given, kind, kind, LONGEST);
        cache_scores(&f, given);
        select_given_scores(&f, given, longest, 1, 1);
        select_given_scores(&f, given, ends, COUNT_OF(ends), 1);
        select_given_scores(&f, given, verifies, COUNT_OF(verifies), MAX_DECODE_ROWS);
    }
    /* A block that took NaN for mail still to come would wait for ever. */
    f.inputs->low_query = random_inputs(f.d, 0, ROWS_INPUT, RANK, -NAN, 0);
    fill_scores(given, ALL_NAN, 0, LONGEST);
    select_given_scores(&f, given, ends, COUNT_OF(ends), 1);
    free(given);
    close_fixture(&f);
}

static void assert_refused(const fixture *f, matrix_part query_up, int32_t top_k, const char *reason) {
    kaon_error why;
    const matrix *w = f->d->ops->load_matrix(f->d, &query_up, 1, RANK, &why);
    assert_non_null(w);
    assert_false(f->d->ops->admits_index(f->d, &f->layer, w, top_k, &why));
    assert_non_null(strstr(why.message, reason));
}

static void cuda_leaves_other_work_to_the_separate_kernels(void **state) {
    (void)state;
    fixture f = fixture_alone(&(index_case){"", TOP_K, DT_FP8, DT_FP8, .n_old_pages = 1});
    const device_ops *op = f.d->ops;
    const batch prefill = {.n_seqs = 2, .n_decodes = 1, .n_rows = 9};
    const batch many = {.n_seqs = 13, .n_decodes = 13, .n_rows = MAX_ROWS + 1};
    assert_false(op->index_at_once(f.d, &f.ways->on_device.chosen, NULL, f.inputs, &f.layer, &prefill));
    assert_false(op->index_at_once(f.d, &f.ways->on_device.chosen, NULL, f.inputs, &f.layer, &many));
    assert_refused(&f, (matrix_part){.type = DT_FP8, .rows = HEADS * DIM}, 10000, "index_topk is 10000");
    assert_refused(&f, (matrix_part){.type = DT_MXFP4, .rows = HEADS * DIM}, TOP_K, "MXFP4");
    assert_refused(&f, (matrix_part){.type = DT_BF16, .rows = DIM}, TOP_K, "only 128 rows");
    close_fixture(&f);
}

int main(int argc, char **argv) {
    harness_init(argc, argv);
    if (!HARNESS_HAS(index_at_once))
        return 0;
    struct CMUnitTest tests[2 + COUNT_OF(cases)] = {
        cmocka_unit_test(cuda_selects_as_a_sort_does),
        cmocka_unit_test(cuda_leaves_other_work_to_the_separate_kernels)};
    for (int i = 0; i < COUNT_OF(cases); i++)
        tests[2 + i] = (struct CMUnitTest){
            .name = cases[i].name, .test_func = test_case, .initial_state = (void *)&cases[i]};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
