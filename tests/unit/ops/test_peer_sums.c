/* Sums inside one-launch layers, with the ranks' blocks side by side on one card. */
#include "thread_ranks.h"

#include <stdlib.h>
#include <string.h>

enum { MAX_ROWS = 64, COLS = 256, N_SUMS = 3, N_REPLAYS = 10, SHARED_SMS = 128 };

typedef struct {
    activation *in, *out;
    matrix *w;
    void *graph;
} rank_layer;

typedef struct {
    thread_ranks *ranks;
    int n_ranks, absent_rank;
    int32_t n_rows;
    rank_layer layers[MAX_THREAD_RANKS];
} group;

static group open_group(int n_ranks, int32_t width, bool is_inside, int32_t patience_ms) {
    device_options options = {.max_rows = MAX_ROWS,
                              .one_launch_layers = TUNING_ON,
                              .one_launch_collectives = is_inside,
                              .n_sms = SHARED_SMS / n_ranks,
                              .peer_patience_ms = patience_ms};
    group g = {thread_ranks_open(n_ranks, 1, options), n_ranks, .absent_rank = -1};
    for (int rank = 0; rank < n_ranks; rank++) {
        device *d = rank_device(g.ranks, rank);
        kaon_error err;
        g.layers[rank] = (rank_layer){
            .in = new_rows(d, ROWS_INPUT, MAX_ROWS, COLS, NULL),
            .out = new_rows(d, ROWS_PRODUCT, MAX_ROWS, width, NULL),
            .w = d->ops->load_matrix(d, &(matrix_part){.type = DT_BF16, .rows = width}, 1, COLS, &err)};
        assert_true(g.layers[rank].w && d->ops->prepare_collective(d, MAX_ROWS, width, &err) &&
                    d->ops->finish_loading(d, &err));
    }
    return g;
}

/* Each sum goes into the next product, on top of the rank's own input. */
static void run_layer(void *job, device *d, int rank) {
    const group *g = job;
    const rank_layer *l = &g->layers[rank];
    if (rank == g->absent_rank)
        return;
    int32_t n = g->n_rows;
    d->ops->begin_one_launch(d, &(batch){.n_seqs = n, .n_decodes = n, .decode_rows = 1, .n_rows = n});
    for (int i = 0; i < N_SUMS; i++) {
        if (i > 0)
            d->ops->add_rows(d, l->in, l->out, NULL, n);
        d->ops->linear(d, l->out, l->in, l->w, n);
        d->ops->sum_ranks(d, l->out, n);
    }
    d->ops->end_one_launch(d);
}

static void capture_layer(void *job, device *d, int rank) {
    d->ops->begin_capture(d);
    run_layer(job, d, rank);
    ((group *)job)->layers[rank].graph = d->ops->end_capture(d);
}

static void replay_often(void *job, device *d, int rank) {
    for (int i = 0; i < N_REPLAYS; i++)
        d->ops->replay(d, ((group *)job)->layers[rank].graph);
}

static void run_seeded(group *g, rank_function *run, int32_t n_rows) {
    g->n_rows = n_rows;
    for (int rank = 0; rank < g->n_ranks; rank++) {
        device *d = rank_device(g->ranks, rank);
        float *values =
            random_floats((uint64_t)n_rows * MAX_THREAD_RANKS + (uint64_t)rank, (int64_t)n_rows * COLS, 0, 1);
        d->ops->write_rows(d, g->layers[rank].in, values, n_rows);
        free(values);
    }
    run_on_ranks(g->ranks, run, g);
}

static float *result_of(const group *g, int rank) {
    return read_back(rank_device(g->ranks, rank), g->layers[rank].out, FEED_PLAIN, g->n_rows);
}

/* The split form goes first, which also loads the kernels: loading one may wait for those that run. */
static void compare(group *inside, group *split, rank_function *run, int32_t n_rows) {
    int64_t count = (int64_t)n_rows * split->layers[0].out->width;
    run_seeded(split, run, n_rows);
    float *want = result_of(split, 0);
    assert_true(last_traffic(split->ranks).n_collectives >= N_SUMS && want[0] != 0);
    assert_true(relative_error(want, want, count) == 0);
    run_seeded(inside, run, n_rows);
    assert_int_equal(last_traffic(inside->ranks).n_collectives, 0);
    for (int rank = 0; rank < inside->n_ranks; rank++) {
        float *got = result_of(inside, rank);
        assert_memory_equal(got, want, (size_t)count * sizeof *got);
        free(got);
    }
    free(want);
}

static void cuda_sums_inside_a_launch_have_the_bits_of_split_ones(void **state) {
    (void)state;
    /* Kimi-K3's two widths, and a ragged one. */
    static const int32_t cases[][2] = {{2, 7168}, {2, 10752}, {2, 333}, {4, 1024}};
    static const int32_t row_counts[] = {1, 64, 5, 1, 33, 2};
    for (int i = 0; i < COUNT_OF(cases); i++) {
        group inside = open_group(cases[i][0], cases[i][1], true, 0);
        group split = open_group(cases[i][0], cases[i][1], false, 0);
        for (int k = 0; k < COUNT_OF(row_counts); k++)
            compare(&inside, &split, run_layer, row_counts[k]);
        run_on_ranks(inside.ranks, capture_layer, &inside);
        run_on_ranks(split.ranks, capture_layer, &split);
        compare(&inside, &split, replay_often, split.n_rows);
        thread_ranks_close(inside.ranks);
        thread_ranks_close(split.ranks);
    }
}

static void cuda_a_peer_that_never_comes_fails_the_fence(void **state) {
    (void)state;
    group g = open_group(2, 7168, true, 200);
    device *d = rank_device(g.ranks, 0);
    kaon_error err;
    g.absent_rank = 1;
    run_seeded(&g, run_layer, MAX_ROWS);
    d->ops->set_fence(d, 0);
    assert_false(d->ops->wait_fence(d, 0, &err));
    assert_non_null(strstr(err.message, "waited in vain for another rank"));
    thread_ranks_close(g.ranks); /* it waits for the launch to end */
}

int main(int argc, char **argv) {
    harness_init(argc, argv);
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(cuda_sums_inside_a_launch_have_the_bits_of_split_ones),
        cmocka_unit_test(cuda_a_peer_that_never_comes_fails_the_fence)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
