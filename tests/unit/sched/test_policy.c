/* Who gets a step's rows and the pool's pages. That the results are right is tested in
 * engine/test_batching.c. */
#include "base/memory.h"
#include "base/numbers.h"
#include "sched/sched.h"

#include <math.h>
#include <setjmp.h>
#include <stdarg.h>
#include <string.h>

#include <cmocka.h>

enum { MAX_REQUESTS = 128, MAX_ROWS = 8192, MAX_OUTPUTS = 256, LONGEST = 262144 };

typedef struct {
    step_limits limits;
    scheduler *sched;
    sequence seqs[MAX_REQUESTS];
    int n_seqs, n_complete;
    int rows[MAX_REQUESTS];                       /* in the last step */
    float confidences[MAX_REQUESTS * MAX_DRAFTS]; /* of every result */
} bench;

static step_limits ample_limits(void) {
    return (step_limits){.vocab_size = 100,
                         .max_model_len = LONGEST,
                         .max_seqs = MAX_REQUESTS,
                         .max_rows = MAX_ROWS,
                         .max_outputs = MAX_OUTPUTS,
                         .max_words = 1 << 20,
                         .n_pages = 11000,
                         .slot_pages = 36};
}

static bench *bench_new(step_limits limits, int max_chunk_rows) {
    bench *b = xcalloc(1, sizeof *b);
    b->limits = limits;
    b->sched = sched_new(&limits, max_chunk_rows);
    return b;
}

static void bench_free(bench *b) {
    sched_free(b->sched);
    for (int i = 0; i < b->n_seqs; i++)
        sequence_free(&b->seqs[i]);
    free(b);
}

static sequence *add(bench *b, int n_prompt, int max_tokens) {
    static const int32_t zeros[LONGEST];
    kaon_request r = {
        .prompt = zeros, .n_prompt = n_prompt, .max_tokens = max_tokens, .repetition_penalty = 1};
    sequence *seq = &b->seqs[b->n_seqs++];
    sequence_init(seq, &b->limits, &r, &(token_list){0});
    sched_add(b->sched, seq);
    return seq;
}

static void commit(bench *b, const step_plan *plan) {
    static const kaon_token outputs[MAX_OUTPUTS];
    int32_t n_kept[MAX_REQUESTS], n_updates;
    for (int i = 0; i < plan->n_seqs; i++)
        n_kept[i] = plan->seqs[i].n_outputs;
    const sched_update *updates = sched_commit(
        b->sched, &(step_result){outputs, .n_kept = n_kept, .confidences = b->confidences}, &n_updates);
    for (int i = 0; i < n_updates; i++)
        if (updates[i].complete) {
            sched_remove(b->sched, updates[i].seq);
            b->n_complete++;
        }
}

static void step(bench *b) {
    const step_plan *plan = sched_plan(b->sched);
    assert_non_null(plan);
    for (int i = 0; i < b->n_seqs; i++)
        b->rows[i] = 0;
    for (int i = 0; i < plan->n_seqs; i++)
        b->rows[sched_planned(b->sched, i) - b->seqs] = plan->seqs[i].n_rows;
    commit(b, plan);
}

/* The rows that each sequence gets, in the order of their arrival. */
#define expect_step(b, ...)                                                                                  \
    do {                                                                                                     \
        const int rows[MAX_REQUESTS] = {__VA_ARGS__};                                                        \
        step(b);                                                                                             \
        assert_memory_equal((b)->rows, rows, sizeof rows);                                                   \
    } while (0)

static void like_prompts_go_in_order_in_big_chunks(void **state) {
    (void)state;
    bench *b = bench_new(ample_limits(), 0);
    add(b, 10000, 9);
    add(b, 10000, 9);
    add(b, 8000, 9);
    expect_step(b, 8192, 0, 0);
    expect_step(b, 1808, 6384, 0);
    expect_step(b, 1, 3616, 4575);
    expect_step(b, 1, 1, 3425);
    bench_free(b);
}

static void a_short_prompt_overtakes_long_ones(void **state) {
    (void)state;
    bench *b = bench_new(ample_limits(), 0);
    add(b, 200000, 9);
    expect_step(b, 8192);
    add(b, 40000, 9);
    add(b, 2, 9);
    expect_step(b, 4096, 4094, 2);
    expect_step(b, 4096, 4095, 1);
    bench_free(b);
}

static void short_prompts_leave_a_long_one_half_the_step(void **state) {
    (void)state;
    bench *b = bench_new(ample_limits(), 0);
    add(b, 100000, 9);
    for (int i = 0; i < 100; i++)
        add(b, 1000, 1);
    for (int i = 0; i < 20; i++) {
        step(b);
        assert_int_equal(b->rows[0], MAX_ROWS / 2);
    }
    bench_free(b);
}

static void scoring_is_bounded_by_outputs_and_blocks_nobody(void **state) {
    (void)state;
    bench *b = bench_new(ample_limits(), 0);
    add(b, 5000, 1)->n_to_score = 4999;
    expect_step(b, MAX_OUTPUTS);
    add(b, 300, 9);
    expect_step(b, MAX_OUTPUTS - 1, 300);
    bench_free(b);
}

static void the_threshold_caps_each_chunk(void **state) {
    (void)state;
    bench *b = bench_new(ample_limits(), 1000);
    add(b, 1500, 9);
    add(b, 2500, 9);
    expect_step(b, 1000, 1000);
    expect_step(b, 500, 1000);
    bench_free(b);
}

static void a_history_that_does_not_fit_waits_a_step(void **state) {
    (void)state;
    step_limits limits = ample_limits();
    limits.max_words = 2 * 3000 + 3000 + 200;
    bench *b = bench_new(limits, 0);
    add(b, 3000, 9)->sampling.presence_penalty = 1;
    add(b, 3000, 9)->sampling.presence_penalty = 1;
    expect_step(b, 3000, 2999);
    expect_step(b, 1, 1);
    assert_int_equal(b->seqs[1].n_tokens, 3001);
    bench_free(b);
}

static void a_sure_end_frees_its_seat_a_step_early(void **state) {
    (void)state;
    step_limits limits = ample_limits();
    limits.max_seqs = 1;
    bench *b = bench_new(limits, 0);
    add(b, 10, 1);
    sequence *second = add(b, 20, 1);
    assert_int_equal(sched_plan(b->sched)->n_rows, 10);
    assert_int_equal(sched_plan(b->sched)->n_rows, 20);
    assert_ptr_equal(sched_planned(b->sched, 0), second);
    bench_free(b);
}

static void the_youngest_is_preempted_and_restarts_from_zero(void **state) {
    (void)state;
    step_limits limits = ample_limits();
    limits.n_pages = 2 * 36 + 6;
    limits.n_slots = 2;
    bench *b = bench_new(limits, 0);
    add(b, 10, 300);
    sequence *young = add(b, 10, 300);
    while (sched_get_load(b->sched).preemptions == 0)
        step(b);
    assert_int_equal(young->n_tokens, 3 * PAGE_TOKENS + 1);
    while (b->n_complete == 0)
        expect_step(b, 1, 0);
    expect_step(b, 0, 3 * PAGE_TOKENS + 1);
    bench_free(b);
}

/* The pool is an H100's for the 27B, which holds about 60 of these. */
static void more_clients_than_fit_do_not_thrash(void **state) {
    (void)state;
    bench *b = bench_new(ample_limits(), 0);
    for (int i = 0; i < MAX_REQUESTS; i++)
        add(b, 8192, 1024);
    int most_running = 0;
    while (b->n_complete < MAX_REQUESTS) {
        step(b);
        most_running = max_int(most_running, sched_get_load(b->sched).n_running);
    }
    assert_int_equal(most_running, 11000 / (36 + (8192 + 1024) / PAGE_TOKENS));
    assert_int_equal(sched_get_load(b->sched).preemptions, 0);
    assert_true(sched_get_load(b->sched).cache_usage == 0);
    bench_free(b);
}

/* A step takes `fixed` seconds, and 1 more for each row. */
static bench *scheduling_bench(float fixed) {
    step_limits limits = ample_limits();
    limits.n_drafts = 3;
    limits.schedules_drafts = true;
    for (int i = 0; i < COST_POINTS; i++) {
        limits.costs.of_seqs[i] = fixed;
        limits.costs.of_rows[i] = (float)(1 << i);
    }
    return bench_new(limits, 0);
}

static void likely_drafts_are_verified_while_they_raise_the_rate(void **state) {
    (void)state;
    /* The chances are 0.9, 0.81, 0.405; then 0.5, 0.25, 0.025; then none. */
    const float confidences[] = {0.9f, 0.9f, 0.5f, 0.5f, 0.5f, 0.1f, NAN, 1, 1};
    static const struct {
        float fixed;
        int first_rows, second_rows;
    } cases[] = {{0, 1, 1}, {1, 3, 1}, {5, 3, 2}, {10, 4, 2}, {30, 4, 3}, {1000, 4, 4}};
    for (int i = 0; i < COUNT_OF(cases); i++) {
        bench *b = scheduling_bench(cases[i].fixed);
        memcpy(b->confidences, confidences, sizeof confidences);
        for (int n = 0; n < 3; n++)
            add(b, 10, 100);
        expect_step(b, 10, 10, 10);
        expect_step(b, cases[i].first_rows, cases[i].second_rows, 1);
        bench_free(b);
    }
}

static void a_schedule_waits_for_confidences_and_stops_at_the_length_limit(void **state) {
    (void)state;
    bench *b = scheduling_bench(1000);
    memcpy(b->confidences, (float[]){1, 1, 1}, 3 * sizeof(float));
    add(b, 10, 7);
    const step_plan *prefill = sched_plan(b->sched);
    assert_false(sched_can_plan(b->sched));
    commit(b, prefill);
    expect_step(b, 4);
    expect_step(b, 2);
    assert_int_equal(b->n_complete, 1);
    bench_free(b);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(like_prompts_go_in_order_in_big_chunks),
        cmocka_unit_test(a_short_prompt_overtakes_long_ones),
        cmocka_unit_test(short_prompts_leave_a_long_one_half_the_step),
        cmocka_unit_test(scoring_is_bounded_by_outputs_and_blocks_nobody),
        cmocka_unit_test(the_threshold_caps_each_chunk),
        cmocka_unit_test(a_history_that_does_not_fit_waits_a_step),
        cmocka_unit_test(a_sure_end_frees_its_seat_a_step_early),
        cmocka_unit_test(the_youngest_is_preempted_and_restarts_from_zero),
        cmocka_unit_test(more_clients_than_fit_do_not_thrash),
        cmocka_unit_test(likely_drafts_are_verified_while_they_raise_the_rate),
        cmocka_unit_test(a_schedule_waits_for_confidences_and_stops_at_the_length_limit),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
