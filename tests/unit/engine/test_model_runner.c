/* Checkpoints, copies and transfers on a small hybrid model with a drafter. Takes "cpu" (the default) or
 * "cuda". */
#include "base/memory.h"
#include "engine/model_runner.h"

#include <math.h>
#include <sched.h>
#include <setjmp.h>
#include <stdarg.h>
#include <string.h>

#include <cmocka.h>

enum {
    VOCAB = 512,
    N_DRAFTS = 2,
    ROWS = 1 + N_DRAFTS,
    LENGTH = 150,
    N_SEATS = 4,
    N_SLOTS = 12,
    SEAT_PAGES = 4
};

/* CUDA's activations are BF16, so a row's last bits depend on its batch. */
#define CUDA_TOLERANCE 0.05f

static const char config_text[] =
    "{\"model_type\": \"qwen3_5_text\", \"vocab_size\": 512, \"hidden_size\": 256, \"intermediate_size\": "
    "256,"
    " \"num_hidden_layers\": 4, \"full_attention_interval\": 2, \"num_attention_heads\": 4,"
    " \"num_key_value_heads\": 1, \"linear_num_key_heads\": 2, \"linear_num_value_heads\": 4,"
    " \"linear_key_head_dim\": 128, \"linear_value_head_dim\": 128, \"linear_conv_kernel_dim\": 4}";

static const char *device_name = "cpu";
static runner *r;
static model_runner *inside;
static int32_t tokens[N_SEATS][LENGTH];

static runner *open_runner(double host_gib, kaon_error *err) {
    kaon_options options;
    kaon_options_init(&options);
    options.device = device_name, options.load_format = "dummy", options.threads = 2;
    options.method = "mtp", options.num_speculative_tokens = N_DRAFTS,
    options.spec_decode_acceptance_length = 2.5;
    options.max_model_len = SEAT_PAGES * PAGE_TOKENS;
    options.max_num_seqs = LENGTH / ROWS; /* so that a step may score every row */
    options.max_num_batched_tokens = 512, options.kv_cache_tokens = 16384,
    options.kv_offloading_size = host_gib;
    json_t *config = json_loads(config_text, 0, NULL);
    runner *opened = model_runner_open(&options, ".", config, err);
    json_decref(config);
    return opened;
}

static int32_t slot_at(int index) {
    return index * r->limits.slot_pages;
}

static int32_t page_of(int seat_index, int32_t position) {
    return slot_at(N_SLOTS) + seat_index * SEAT_PAGES + position / PAGE_TOKENS;
}

static int64_t bytes_of(int32_t n_pages) {
    return n_pages * inside->tables.step.page_bytes;
}

static void copy_and_wait(void *to, const void *from, int32_t n_pages) {
    kaon_error err;
    device *d = inside->device;
    d->ops->copy(d, to, from, bytes_of(n_pages));
    d->ops->set_fence(d, 0);
    assert_true(d->ops->wait_fence(d, 0, &err));
}

/* The caller frees what these two return. */
static char *read_pages(int32_t first, int32_t n_pages) {
    char *bytes = xmalloc((size_t)bytes_of(n_pages));
    copy_and_wait(bytes, inside->tables.step.pool + bytes_of(first), n_pages);
    return bytes;
}

static char *fill_pages_at_random(int32_t n_pages) {
    uint64_t *words = xmalloc((size_t)bytes_of(n_pages));
    for (uint64_t i = 0; i < (uint64_t)bytes_of(n_pages) / sizeof *words; i++)
        words[i] = mix64(i);
    copy_and_wait(inside->tables.step.pool, words, n_pages);
    return (char *)words;
}

static void poison_pages(int32_t first, int32_t n_pages) {
    char *poison = memset(xmalloc((size_t)bytes_of(n_pages)), 0xff, (size_t)bytes_of(n_pages));
    copy_and_wait(inside->tables.step.pool + bytes_of(first), poison, n_pages);
    free(poison);
}

static int reset(void **state) {
    (void)state;
    for (int i = 0; i < N_SEATS * LENGTH; i++)
        tokens[i / LENGTH][i % LENGTH] = (int32_t)(mix64((uint64_t)i) % VOCAB);
    poison_pages(0, page_of(N_SEATS, 0));
    return 0;
}

typedef struct {
    step_plan plan;
    step_seq seqs[N_SEATS];
    int32_t words[N_SEATS * (LENGTH + 1 + SEAT_PAGES)];
} step;

static step_seq *add_seq(step *s, int seat_index, int32_t n_rows) {
    step_plan *plan = &s->plan;
    step_seq *seq = &s->seqs[plan->n_seqs++];
    *seq = (step_seq){.seat = seat_index,
                      .slot = slot_at(seat_index),
                      .first_row = plan->n_rows,
                      .n_rows = n_rows,
                      .pages_at = plan->n_words,
                      .tokens_at = -1,
                      .first_output = plan->n_rows,
                      .n_outputs = n_rows,
                      .sampling = greedy_sampling};
    seq->sampling.top_logprobs = 0;
    for (int i = 0; i < SEAT_PAGES; i++)
        s->words[plan->n_words++] = page_of(seat_index, 0) + i;
    plan->n_outputs = plan->n_rows += n_rows;
    return seq;
}

/* Scores the tokens after `first`, and picks the one at `end`. */
static void add_prefill(step *s, int seat_index, const int32_t *text, int32_t first, int32_t end) {
    step_seq *seq = add_seq(s, seat_index, end - first);
    seq->position = first;
    seq->tokens_at = s->plan.n_words;
    for (int32_t i = first; i <= end; i++)
        s->words[s->plan.n_words++] = i < end ? text[i] : NO_TOKEN;
}

static step_result run(step *s) {
    step_result result;
    kaon_error err;
    s->plan.seqs = s->seqs, s->plan.words = s->words;
    r->launch(r, &s->plan);
    if (!r->collect(r, &result, &err))
        fail_msg("%s", err.message);
    return result;
}

typedef struct {
    float logprobs[LENGTH];
    int32_t drafts[N_DRAFTS];
} scores;

static scores score_rest(int seat_index, const int32_t *text, int32_t first, step_checkpoint *checkpoints,
                         int n_checkpoints) {
    step s = {.plan = {.checkpoints = checkpoints, .n_checkpoints = n_checkpoints}};
    add_prefill(&s, seat_index, text, first, LENGTH);
    step_result result = run(&s);
    scores got = {0};
    for (int32_t i = first; i < LENGTH; i++)
        got.logprobs[i] = result.outputs[i - first].logprob;
    memcpy(got.drafts, result.drafts, sizeof got.drafts);
    return got;
}

static void assert_same_from(int32_t first, const scores *got, const scores *want) {
    bool exact = inside->device->kind == DEVICE_CPU;
    for (int32_t i = first; i < LENGTH; i++)
        if (!(fabsf(got->logprobs[i] - want->logprobs[i]) <= (exact ? 0 : CUDA_TOLERANCE)))
            fail_msg("from %d, row %d scores %.7f, not %.7f", first, i, got->logprobs[i], want->logprobs[i]);
    if (exact)
        assert_memory_equal(got->drafts, want->drafts, sizeof got->drafts);
}

static void a_checkpoint_resumes_as_if_nothing_had_stopped(void **state) {
    (void)state;
    static const int32_t positions[] = {1, 2, 16, 63, 64, 65, 131, LENGTH - 1};
    step_checkpoint checkpoints[COUNT_OF(positions)];
    for (int i = 0; i < COUNT_OF(positions); i++)
        checkpoints[i] = (step_checkpoint){0, positions[i], slot_at(N_SEATS + i),
                                           positions[i] % PAGE_TOKENS ? page_of(0, positions[i]) : -1};
    scores want = score_rest(1, tokens[0], 0, NULL, 0),
           got = score_rest(0, tokens[0], 0, checkpoints, COUNT_OF(checkpoints));
    assert_same_from(0, &got, &want);
    for (const step_checkpoint *c = checkpoints; c < checkpoints + COUNT_OF(checkpoints); c++) {
        poison_pages(page_of(2, 0), SEAT_PAGES);
        pool_copy copies[] = {{c->slot, slot_at(2), r->limits.slot_pages, 0},
                              {page_of(0, 0), page_of(2, 0), c->position / PAGE_TOKENS, 0},
                              {slot_at(3) - 1, page_of(2, c->position), c->tail_page >= 0, 0}};
        r->copy(r, copies, COUNT_OF(copies));
        got = score_rest(2, tokens[0], c->position, NULL, 0);
        assert_same_from(c->position, &got, &want);
    }
}

typedef struct {
    int32_t max_length, length, n_records, drafts[N_DRAFTS];
} reply_so_far;

/* Acceptance is forced, so the tokens that stand begin with the drafts that the last step reported. */
static void take_decode(reply_so_far *reply, int32_t *text, const step_result *result, int index) {
    int32_t n_kept = min_int(result->n_kept[index], reply->max_length - reply->length);
    for (int i = 0; i < n_kept; i++) {
        text[reply->length++] = result->outputs[index * ROWS + i].token;
        if (i < result->n_kept[index] - 1)
            assert_int_equal(text[reply->length - 1], reply->drafts[i]);
    }
    if (n_kept)
        reply->n_records = delta_first_record(reply->n_records, ROWS, r->limits.max_records) + n_kept;
    memcpy(reply->drafts, &result->drafts[(ptrdiff_t)index * N_DRAFTS], sizeof reply->drafts);
}

/* All decode until the last has ended, so the others are padding for a while. */
static void generate(reply_so_far *replies, int n_replies, int32_t n_prompt) {
    step s = {0};
    for (int i = 0; i < n_replies; i++)
        add_prefill(&s, i, tokens[i], 0, n_prompt);
    step_result result = run(&s);
    for (int i = 0; i < n_replies; i++) {
        tokens[i][n_prompt] = result.outputs[(i + 1) * n_prompt - 1].token;
        replies[i].length = n_prompt + 1;
        memcpy(replies[i].drafts, &result.drafts[(ptrdiff_t)i * N_DRAFTS], sizeof replies[i].drafts);
    }
    while (replies[n_replies - 1].length < replies[n_replies - 1].max_length) {
        s = (step){.plan.n_decodes = n_replies};
        for (int i = 0; i < n_replies; i++)
            add_seq(&s, i, ROWS)->max_length = replies[i].max_length;
        result = run(&s);
        for (int i = 0; i < n_replies; i++)
            take_decode(&replies[i], tokens[i], &result, i);
    }
}

static void a_folded_reply_resumes_as_if_it_had_been_a_prompt(void **state) {
    (void)state;
    reply_so_far replies[] = {{.max_length = 67}, {.max_length = 52}, {.max_length = 90}};
    generate(replies, COUNT_OF(replies), 50);
    for (int i = 0; i < COUNT_OF(replies); i++) {
        int32_t n_records = replies[i].n_records, n_pages = r->limits.slot_pages, spare = slot_at(N_SEATS);
        pool_copy in_place = {slot_at(i), slot_at(i), n_pages, n_records},
                  there_and_back[] = {{slot_at(i), spare, n_pages, n_records},
                                      {spare, slot_at(i), n_pages, 0}};
        r->copy(r, i ? there_and_back : &in_place, i ? 2 : 1);
        scores got = score_rest(i, tokens[i], replies[i].length - 1, NULL, 0),
               want = score_rest(N_SEATS - 1, tokens[i], 0, NULL, 0);
        assert_same_from(replies[i].length - 1, &got, &want);
    }
}

static void await(transfer_direction direction) {
    transfer_state state;
    while ((state = r->poll_transfer(r, direction)) == TRANSFER_RUNNING)
        sched_yield();
    assert_int_equal(state, TRANSFER_DONE);
}

static void pages_come_back_from_the_host_unchanged(void **state) {
    (void)state;
    enum { N = 160, FIRST_BATCH = 7 };
    char *want = fill_pages_at_random(N);
    int32_t saved[N], host_pages[N], loaded[N];
    pool_copy copies[N];
    poison_pages(N, N);
    /* Runs that rise on both sides, fall on both, or go opposite ways. */
    for (int i = 0; i < N; i++) {
        int32_t run = i / 4 * 7 % (N / 4) * 4, rising = run + i % 4, falling = run + 3 - i % 4;
        saved[i] = N + (i / 4 % 3 ? falling : rising);
        host_pages[i] = i / 4 % 3 == 1 ? falling : rising;
        loaded[i] = saved[i] - N;
        copies[i] = (pool_copy){i, N + i, 1, 0};
    }
    r->copy(r, copies, N);
    r->start_transfer(r, &(host_transfer){TO_HOST, FIRST_BATCH, saved, host_pages});
    r->start_transfer(
        r, &(host_transfer){TO_HOST, N - FIRST_BATCH, saved + FIRST_BATCH, host_pages + FIRST_BATCH});
    await(TO_HOST);
    await(TO_HOST);
    assert_int_equal(r->poll_transfer(r, TO_HOST), TRANSFER_RUNNING);
    poison_pages(0, 2 * N);
    r->start_transfer(r, &(host_transfer){FROM_HOST, N, loaded, host_pages});
    await(FROM_HOST);
    char *got = read_pages(0, N + 1);
    assert_int_equal(memcmp(got, want, (size_t)bytes_of(N)), 0);
    assert_int_equal((uint8_t)got[bytes_of(N)], 0xff);
    free(got);
    free(want);
}

static void a_save_waits_for_the_step_before_it(void **state) {
    (void)state;
    int32_t tail = slot_at(N_SEATS + 1) - 1, host_page = 3, target = page_of(1, 0);
    step s = {.plan = {.checkpoints = &(step_checkpoint){0, 9, slot_at(N_SEATS), page_of(0, 9)},
                       .n_checkpoints = 1}};
    s.plan.seqs = s.seqs, s.plan.words = s.words;
    add_prefill(&s, 0, tokens[0], 0, LENGTH);
    r->launch(r, &s.plan);
    r->start_transfer(r, &(host_transfer){TO_HOST, 1, &tail, &host_page});
    await(TO_HOST);
    r->start_transfer(r, &(host_transfer){FROM_HOST, 1, &target, &host_page});
    await(FROM_HOST);
    assert_true(r->collect(r, &(step_result){0}, &(kaon_error){0}));
    char *got = read_pages(target, 1), *want = read_pages(page_of(0, 9), 1);
    assert_int_equal(memcmp(got, want, (size_t)bytes_of(1)), 0);
    free(got);
    free(want);
}

static void a_host_tier_beyond_the_machine_stops_the_start(void **state) {
    (void)state;
    kaon_error err;
    assert_null(open_runner(30000, &err));
    assert_non_null(strstr(err.message, "--kv-offloading-size"));
}

static int open_group(void **state) {
    (void)state;
    kaon_error err;
    r = open_runner(0.05, &err);
    inside = (model_runner *)r;
    if (!r)
        print_error("%s\n", err.message);
    return !r;
}

/* With a transfer under way, which closing must outlast. */
static int close_group(void **state) {
    (void)state;
    if (r) {
        r->start_transfer(r, &(host_transfer){TO_HOST, 1, &(int32_t){0}, &(int32_t){0}});
        r->close(r);
    }
    return 0;
}

int main(int argc, char **argv) {
    device_name = argc > 1 ? argv[1] : device_name;
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_setup(a_checkpoint_resumes_as_if_nothing_had_stopped, reset),
        cmocka_unit_test_setup(a_folded_reply_resumes_as_if_it_had_been_a_prompt, reset),
        cmocka_unit_test(pages_come_back_from_the_host_unchanged),
        cmocka_unit_test_setup(a_save_waits_for_the_step_before_it, reset),
        cmocka_unit_test(a_host_tier_beyond_the_machine_stops_the_start),
    };
    return cmocka_run_group_tests(tests, open_group, close_group);
}
