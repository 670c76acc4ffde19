/* Sums and joins over ranks that are threads. */
#include "thread_ranks.h"

#include <stdlib.h>
#include <string.h>

enum { MAX_ROWS = 9 };

typedef struct {
    int n_ranks;
    int32_t n_rows, width;
    rows_kind kind;
} collective_case;

static const collective_case cases[] = {
    {2, 1, 1, ROWS_PRODUCT},   {2, 5, 192, ROWS_PRODUCT}, {3, 7, 101, ROWS_PLAIN},  {4, 1, 3, ROWS_PRODUCT},
    {8, 8, 333, ROWS_PRODUCT}, {4, 0, 8, ROWS_PLAIN},     {4, 6, 2304, ROWS_SCORES}};

typedef struct {
    int32_t n_rows;
    float *values[MAX_THREAD_RANKS];
    activation *own[MAX_THREAD_RANKS], *joined[MAX_THREAD_RANKS];
    void *graphs[MAX_THREAD_RANKS];
} collective_job;

/* CUDA's rows hold BF16. */
static void round_as_held(const device *d, float *values, int64_t count) {
    if (d->kind == DEVICE_CUDA)
        round_through(values, DT_BF16, count);
}

static void fill_own(collective_job *job, device *d, int rank, uint64_t seed) {
    int64_t count = (int64_t)job->own[rank]->max_rows * job->own[rank]->width;
    free(job->values[rank]);
    job->values[rank] = random_floats(seed * MAX_THREAD_RANKS + (uint64_t)rank, count, 0, 1);
    round_as_held(d, job->values[rank], count);
    d->ops->write_rows(d, job->own[rank], job->values[rank], job->own[rank]->max_rows);
}

static void prepare_rank(collective_job *job, const collective_case *c, device *d, int rank, int32_t width) {
    kaon_error err;
    int32_t max_rows = max_int(MAX_ROWS, c->n_rows);
    assert_true(d->ops->prepare_collective(d, max_rows, width, &err));
    poison_scratch(d);
    job->own[rank] = new_rows(d, c->kind, max_rows, c->width, NULL);
    fill_own(job, d, rank, 1);
}

static thread_ranks *open_case(collective_job *job, const collective_case *c, int32_t prepared_width) {
    thread_ranks *t = thread_ranks_open(c->n_ranks, 1, (device_options){.threads = 1, .max_rows = MAX_ROWS});
    *job = (collective_job){.n_rows = c->n_rows};
    for (int rank = 0; rank < c->n_ranks; rank++)
        prepare_rank(job, c, rank_device(t, rank), rank, prepared_width);
    return t;
}

static void close_case(thread_ranks *t, collective_job *job) {
    for (int rank = 0; rank < MAX_THREAD_RANKS; rank++)
        free(job->values[rank]);
    thread_ranks_close(t);
}

static void sum(void *context, device *d, int rank) {
    const collective_job *job = context;
    d->ops->sum_ranks(d, job->own[rank], job->n_rows);
}

static void join(void *context, device *d, int rank) {
    const collective_job *job = context;
    d->ops->join_ranks(d, job->joined[rank], job->own[rank], job->own[0]->width, job->n_rows);
}

/* The order is the contract, so the reference is in FP32 and must be met bit for bit. */
static float *summed_values(const collective_job *job, const collective_case *c, const device *d) {
    int64_t count = (int64_t)c->n_rows * c->width;
    float *want = calloc((size_t)count + 1, sizeof *want);
    for (int rank = 0; rank < c->n_ranks; rank++)
        for (int64_t i = 0; i < count; i++)
            want[i] += job->values[rank][i];
    round_as_held(d, want, count);
    return want;
}

/* CUDA adds up only those rows of a product that it is asked for, and forgets the others. */
static void check_sum(const collective_job *job, const collective_case *c, device *d, int rank) {
    int32_t n_kept = d->kind == DEVICE_CUDA && c->kind == ROWS_PRODUCT ? c->n_rows : MAX_ROWS;
    float *got = read_back(d, job->own[rank], FEED_PLAIN, MAX_ROWS), *want = summed_values(job, c, d);
    for (int i = 0; i < n_kept * c->width; i++)
        assert_true(got[i] == (i < c->n_rows * c->width ? want : job->values[rank])[i]);
    free(got);
    free(want);
}

static void sums_go_by_rising_rank(void **state) {
    (void)state;
    for (const collective_case *c = cases; c < cases + COUNT_OF(cases); c++) {
        if (c->kind == ROWS_SCORES)
            continue;
        collective_job job;
        thread_ranks *t = open_case(&job, c, c->width);
        run_on_ranks(t, sum, &job);
        for (int rank = 0; rank < c->n_ranks; rank++)
            check_sum(&job, c, rank_device(t, rank), rank);
        int64_t received = last_traffic(t).bytes * c->n_ranks / (int64_t)sizeof(float);
        assert_true(rank_device(t, 0)->kind != DEVICE_CPU ||
                    received <= 2 * round_up_i64((int64_t)c->n_rows * c->width, c->n_ranks));
        close_case(t, &job);
    }
}

static void check_join(const collective_job *job, const collective_case *c, device *d, int rank) {
    int32_t width = job->joined[rank]->width, max_rows = job->joined[rank]->max_rows,
            n_written = c->n_rows * width;
    float *got = read_back(d, job->joined[rank], FEED_PLAIN, max_rows);
    for (int i = 0; i < n_written; i++)
        assert_true(got[i] == job->values[i % width / c->width][i / width * c->width + i % width % c->width]);
    assert_poisoned(got + n_written, max_rows * width - n_written);
    free(got);
}

static void join_into(const collective_case *c, rows_kind kind, int32_t width) {
    collective_job job;
    thread_ranks *t = open_case(&job, c, c->n_ranks * c->width);
    for (int rank = 0; rank < c->n_ranks; rank++)
        job.joined[rank] = new_rows(rank_device(t, rank), kind, job.own[rank]->max_rows, width, NULL);
    run_on_ranks(t, join, &job);
    for (int rank = 0; rank < c->n_ranks; rank++)
        check_join(&job, c, rank_device(t, rank), rank);
    close_case(t, &job);
}

static void joins_drop_the_padding(void **state) {
    (void)state;
    for (const collective_case *c = cases; c < cases + COUNT_OF(cases); c++) {
        join_into(c, ROWS_SCORES, c->n_ranks * c->width);
        join_into(c, ROWS_PLAIN, c->n_ranks * c->width - 1);
        join_into(c, ROWS_SCORES, ceil_div(c->width, 2));
    }
}

static void the_last_rank_may_have_fewer_columns(void **state) {
    (void)state;
    enum { N_LAST = 45 };
    const collective_case c = {2, 5, 128, ROWS_PRODUCT};
    collective_job job;
    thread_ranks *t = open_case(&job, &c, c.n_ranks * c.width);
    float last[MAX_ROWS][N_LAST];
    for (int64_t row = 0; row < MAX_ROWS; row++)
        memcpy(last[row], job.values[1] + row * c.width, sizeof *last);
    job.own[1] = new_rows(rank_device(t, 1), c.kind, MAX_ROWS, N_LAST, *last);
    for (int rank = 0; rank < c.n_ranks; rank++)
        job.joined[rank] = new_rows(rank_device(t, rank), ROWS_PLAIN, MAX_ROWS, c.width + N_LAST, NULL);
    run_on_ranks(t, join, &job);
    for (int rank = 0; rank < c.n_ranks; rank++)
        check_join(&job, &c, rank_device(t, rank), rank);
    close_case(t, &job);
}

/* These are 75 MiB. */
static void cuda_many_rows_are_joined_in_waves(void **state) {
    (void)state;
    join_into(&(collective_case){2, 300, 32768, ROWS_SCORES}, ROWS_LOGITS, 65000);
}

/* As in a layer with two streams, whose branch ends before the sum. */
static void capture_sum_and_join(void *context, device *d, int rank) {
    collective_job *job = context;
    activation *own = job->own[rank];
    d->ops->begin_capture(d);
    d->ops->begin_branch(d, job->n_rows);
    d->ops->add_rows(d, own, own, NULL, job->n_rows);
    d->ops->end_branch(d);
    d->ops->join_branch(d);
    sum(job, d, rank);
    join(job, d, rank);
    job->graphs[rank] = d->ops->end_capture(d);
}

static void replay(void *context, device *d, int rank) {
    d->ops->replay(d, ((collective_job *)context)->graphs[rank]);
}

static void prepare_for_graph(collective_job *job, const collective_case *c, device *d, int rank) {
    kaon_error err;
    assert_true(d->ops->prepare_branch(d, &err));
    job->joined[rank] = new_rows(d, ROWS_SCORES, MAX_ROWS, c->n_ranks * c->width, NULL);
}

static void check_replay(const collective_job *job, const collective_case *c, device *d, int rank) {
    int32_t width = c->n_ranks * c->width;
    float *got = read_back(d, job->joined[rank], FEED_PLAIN, c->n_rows), *want = summed_values(job, c, d);
    for (int i = 0; i < c->n_rows * width; i++)
        assert_true(got[i] == 2 * want[i / width * c->width + i % c->width]);
    free(got);
    free(want);
}

static void cuda_graphs_pause_for_the_host(void **state) {
    (void)state;
    const collective_case c = {3, 7, 200, ROWS_PRODUCT};
    collective_job job;
    thread_ranks *t = open_case(&job, &c, c.n_ranks * c.width);
    for (int rank = 0; rank < c.n_ranks; rank++)
        prepare_for_graph(&job, &c, rank_device(t, rank), rank);
    run_on_ranks(t, capture_sum_and_join, &job);
    assert_int_equal(last_traffic(t).n_collectives, 0);
    for (uint64_t seed = 2; seed < 5; seed++) {
        for (int rank = 0; rank < c.n_ranks; rank++)
            fill_own(&job, rank_device(t, rank), rank, seed);
        run_on_ranks(t, replay, &job);
        for (int rank = 0; rank < c.n_ranks; rank++)
            check_replay(&job, &c, rank_device(t, rank), rank);
    }
    close_case(t, &job);
}

static void cuda_graphs_hold_nccl_in_a_world_of_one(void **state) {
    (void)state;
    const collective_case c = {1, 7, 200, ROWS_PRODUCT};
    collective_job job = {.n_rows = c.n_rows};
    thread_ranks *t = thread_ranks_open_group_of_one((device_options){.max_rows = MAX_ROWS});
    device *d = rank_device(t, 0);
    prepare_rank(&job, &c, d, 0, c.width);
    prepare_for_graph(&job, &c, d, 0);
    run_on_ranks(t, capture_sum_and_join, &job);
    for (uint64_t seed = 2; seed < 5; seed++) {
        fill_own(&job, d, 0, seed);
        run_on_ranks(t, replay, &job);
        assert_int_equal(last_traffic(t).n_collectives, 0);
        check_replay(&job, &c, d, 0);
    }
    close_case(t, &job);
}

enum { HEADS = 4, LATENT = 512, ROTARY = 64, HEAD_DIM = 128 };

typedef struct {
    latent_layer layer;
    activation *queries, *out;
    step_seq seq;
    batch b;
    void *graph;
} attention_job;

/* One decode at the end of a seeded page. */
static void prepare_attention(attention_job *job, device *d) {
    enum { PAGE_VALUES = PAGE_TOKENS * (LATENT + ROTARY) };
    kaon_error err;
    matrix_part up = {DT_BF16, HEADS * 2 * HEAD_DIM, .reads_plain = true};
    *job = (attention_job){.layer = {HEADS, LATENT, HEAD_DIM, ROTARY, HEAD_DIM,
                                     d->ops->load_matrix(d, &up, 1, LATENT, &err), .score_scale = 0.5f,
                                     .kv_type = DT_BF16},
                           .queries = new_rows(d, ROWS_PLAIN, 1, HEADS * (HEAD_DIM + ROTARY), NULL),
                           .out = new_rows(d, ROWS_INPUT, 1, HEADS * HEAD_DIM, NULL),
                           .seq = {.n_rows = 1, .position = PAGE_TOKENS - 1, .tokens_at = -1}};
    assert_true(job->layer.up && d->ops->prepare_latent(d, &job->layer, &err) &&
                d->ops->finish_loading(d, &err));
    static uint16_t page[PAGE_VALUES];
    float *values = random_floats(1, PAGE_VALUES, 0, 1);
    dtype_from_float(page, values, DT_BF16, PAGE_VALUES);
    free(values);
    job->b = harness_batch(d, &job->seq, 1, (int32_t[]){0}, 1);
    job->b.pool = to_device(d, page, sizeof page);
    job->b.page_bytes = sizeof page;
    job->b.n_pages = 1;
}

static void capture_attention(void *context, device *d, int rank) {
    (void)rank;
    attention_job *job = context;
    d->ops->begin_capture(d);
    d->ops->latent_attention(d, job->out, FEED_PLAIN, job->queries, NULL, NULL, &job->layer, &job->b);
    job->graph = d->ops->end_capture(d);
}

static float *replay_attention(const attention_job *job, device *d, uint64_t seed) {
    float *queries = random_floats(seed, job->queries->width, 0, 1);
    d->ops->write_rows(d, job->queries, queries, 1);
    free(queries);
    d->ops->replay(d, job->graph);
    return read_back(d, job->out, FEED_PLAIN, 1);
}

/* Alone, NCCL has nothing to do for a sum or a gather in place. An exchange it carries out with its kernels.
 */
static void cuda_graphs_hold_an_exchange_by_nccl(void **state) {
    (void)state;
    device_options options = {.max_rows = 1, .max_seqs = 1, .max_context = PAGE_TOKENS};
    thread_ranks *t = thread_ranks_open_group_of_one(options);
    device *grouped = rank_device(t, 0), *plain = harness_open_with(options);
    attention_job with, without;
    prepare_attention(&with, grouped);
    prepare_attention(&without, plain);
    run_on_ranks(t, capture_attention, &with);
    capture_attention(&without, plain, 0);
    for (uint64_t seed = 2; seed < 5; seed++) {
        float *got = replay_attention(&with, grouped, seed), *want = replay_attention(&without, plain, seed);
        /* The means are rounded once more. */
        assert_true(relative_error(got, want, with.out->width) <= 0x1p-8);
        free(got);
        free(want);
    }
    plain->ops->close(plain);
    thread_ranks_close(t);
}

static void a_sum_is_rounded_as_trained(void **state) {
    (void)state;
    thread_ranks *t = thread_ranks_open(2, 1, (device_options){.threads = 1, .rounds_as_trained = true});
    const float values[2][2] = {{256, 256}, {0.75f, 1.25f}};
    collective_job job = {.n_rows = 1};
    for (int rank = 0; rank < 2; rank++) {
        device *d = rank_device(t, rank);
        kaon_error err;
        assert_true(d->ops->prepare_collective(d, 1, 2, &err));
        job.own[rank] = new_rows(d, ROWS_PRODUCT, 1, 2, values[rank]);
    }
    run_on_ranks(t, sum, &job);
    float *got = read_back(rank_device(t, 1), job.own[1], FEED_PLAIN, 1);
    assert_true(got[0] == 256 && got[1] == 258);
    free(got);
    close_case(t, &job);
}

static void the_fence_reports_a_failed_group(void **state) {
    (void)state;
    collective_job job;
    kaon_error err;
    thread_ranks *t = open_case(&job, &cases[1], cases[1].width);
    device *d = rank_device(t, 1);
    run_on_ranks(t, sum, &job);
    assert_true(d->ops->wait_fence(d, 0, &err));
    fail_ranks_after(t, last_traffic(t).n_collectives - 1);
    run_on_ranks(t, sum, &job);
    assert_false(d->ops->wait_fence(d, 0, &err));
    assert_non_null(strstr(err.message, "failed the group"));
    close_case(t, &job);
}

int main(int argc, char **argv) {
    harness_init(argc, argv);
    const struct CMUnitTest tests[] = {cmocka_unit_test(sums_go_by_rising_rank),
                                       cmocka_unit_test(joins_drop_the_padding),
                                       cmocka_unit_test(the_last_rank_may_have_fewer_columns),
                                       cmocka_unit_test(cuda_many_rows_are_joined_in_waves),
                                       cmocka_unit_test(cuda_graphs_pause_for_the_host),
                                       cmocka_unit_test(cuda_graphs_hold_nccl_in_a_world_of_one),
                                       cmocka_unit_test(cuda_graphs_hold_an_exchange_by_nccl),
                                       cmocka_unit_test(a_sum_is_rounded_as_trained),
                                       cmocka_unit_test(the_fence_reports_a_failed_group)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
