/* What the prefix cache keeps, and who waits for whom. That hits give the right results is tested in
 * engine/test_batching.c. */
#include "base/memory.h"
#include "sched/sched.h"

#include <setjmp.h>
#include <stdarg.h>

#include <cmocka.h>

enum { MAX_SEQS = 16, SLOT_PAGES = 41, TURN = 1, FIRST_WORD = 2, VOCAB = 1 << 20, LONGEST = 1 << 18 };

typedef struct {
    step_limits limits;
    scheduler *sched;
    cache *cache;
    bool holds_transfers[N_DIRECTIONS];
    int64_t n_prefilled;
    int32_t last_output; /* what every row gives */
} bench;

static bench open_bench_with(int32_t slot_pages, int32_t n_pages, int32_t n_host_pages) {
    bench b = {.limits = {.vocab_size = VOCAB,
                          .max_model_len = LONGEST,
                          .max_seqs = MAX_SEQS,
                          .max_rows = 4096,
                          .max_outputs = MAX_SEQS,
                          .max_words = 1 << 20,
                          .n_pages = n_pages,
                          .slot_pages = slot_pages,
                          .max_records = 12,
                          .prefix_caching = true,
                          .checkpoint_interval = 8192,
                          .n_host_pages = n_host_pages,
                          .checks_prefills = true}};
    b.sched = sched_new(&b.limits, 0);
    b.cache = sched_cache(b.sched);
    return b;
}

static bench open_bench(int32_t n_pages, int32_t n_host_pages) {
    return open_bench_with(SLOT_PAGES, n_pages, n_host_pages);
}

/* Turns of these lengths, each with the text of that number; then a reply's header. A length of 0 ends them.
 */
typedef struct {
    int32_t length, text;
} turn;

static sequence *add_chat(bench *b, const turn *turns, int32_t max_tokens) {
    token_list prompt = {0};
    for (; turns->length; turns++)
        for (int32_t i = 0; i < turns->length; i++) {
            uint64_t word = mix64((uint64_t)turns->text << 32 | (uint64_t)i) % (VOCAB - FIRST_WORD);
            token_list_push(&prompt, i ? FIRST_WORD + (int32_t)word : TURN);
        }
    token_list_append(&prompt, (int32_t[]){TURN, FIRST_WORD, FIRST_WORD}, 3);
    kaon_request r = {
        .prompt = prompt.ids, .n_prompt = prompt.n, .max_tokens = max_tokens, .repetition_penalty = 1};
    sequence *seq = xmalloc(sizeof *seq);
    sequence_init(seq, &b->limits, &r, &(token_list){0});
    sequence_find_turns(seq, TURN, TURN);
    sched_add(b->sched, seq);
    token_list_free(&prompt);
    return seq;
}

#define add(b, ...) add_chat(b, (turn[]){__VA_ARGS__, {0, 0}}, 5)

/* A step in flight, and the result that it will have. */
typedef struct {
    bool is_launched;
    kaon_token outputs[MAX_SEQS];
    int32_t n_kept[MAX_SEQS];
    bool is_tainted[MAX_SEQS];
} pending;

static pending launch(bench *b) {
    for (transfer_direction direction = 0; direction < N_DIRECTIONS; direction++)
        while (!b->holds_transfers[direction] && cache_awaits_transfer(b->cache, direction))
            cache_end_transfer(b->cache, direction, true);
    const step_plan *plan = sched_plan(b->sched);
    int32_t n;
    cache_take_copies(b->cache, &n);
    while (cache_next_transfer(b->cache, FROM_HOST) || cache_next_transfer(b->cache, TO_HOST))
        continue;
    if (!plan)
        return (pending){0};
    pending p = {.is_launched = true};
    for (int32_t i = 0; i < plan->n_seqs; i++)
        p.n_kept[i] = plan->seqs[i].n_outputs;
    for (int32_t i = 0; i < plan->n_outputs; i++)
        p.outputs[i].token = b->last_output;
    b->n_prefilled += plan->n_rows - plan->n_decodes;
    return p;
}

static void commit(bench *b, const pending *p) {
    step_result result = {.outputs = p->outputs, .n_kept = p->n_kept, .is_tainted = p->is_tainted};
    int32_t n;
    const sched_update *updates = sched_commit(b->sched, &result, &n);
    for (int32_t i = 0; i < n; i++)
        if (updates[i].complete || updates[i].failed)
            sched_remove(b->sched, updates[i].seq);
}

static void step(bench *b) {
    pending p = launch(b);
    if (p.is_launched)
        commit(b, &p);
}

/* Returns how many of its tokens were cached. */
static int32_t drop(bench *b, sequence *seq) {
    int32_t n_cached = seq->n_cached;
    sched_remove(b->sched, seq);
    sequence_free(seq);
    free(seq);
    return n_cached;
}

static int32_t finish(bench *b, sequence *seq) {
    for (int i = 0; seq->state != SEQ_DETACHED; i++) {
        assert_true(i < 1000);
        step(b);
    }
    return drop(b, seq);
}

#define ask(b, ...) finish(b, add(b, __VA_ARGS__))

static void close_bench(bench *b) {
    kaon_error err;
    assert_true(sched_audit(b->sched, &err));
    sched_free(b->sched);
}

static void a_chat_resumes_where_prompts_part(void **state) {
    (void)state;
    bench b = open_bench(5000, 0);
    assert_int_equal(ask(&b, {700, 1}, {20000, 2}), 0);
    /* The system prompt's, two intervals', the margin's and the header's. Any more would cost others room. */
    assert_int_equal(cache_get_counts(b.cache)->checkpoints_kept, 5);
    assert_int_equal(ask(&b, {700, 1}, {20000, 2}, {50, 3}, {50, 4}), 20700);
    assert_int_equal(ask(&b, {700, 1}, {500, 5}), 700);
    assert_int_equal(ask(&b, {700, 1}, {19940, 2}, {500, 6}), 20700 - 72);
    assert_int_equal(ask(&b, {700, 1}, {18000, 2}, {500, 7}), 2 * 8192);
    assert_int_equal(ask(&b, {700, 1}, {18000, 2}, {500, 8}), 18700 / PAGE_TOKENS * PAGE_TOKENS);
    close_bench(&b);
}

/* As when a client has written the start of the reply, or a plain text has a header in it. */
static void a_prompt_that_goes_on_long_after_its_header_is_repeated_cheaply(void **state) {
    (void)state;
    bench b = open_bench(5000, 0);
    for (int i = 0; i < 2; i++) {
        sequence *seq = add(&b, {100, 1}, {5000, 2});
        seq->header_at = 100;
        assert_int_equal(finish(&b, seq), i ? 5100 / PAGE_TOKENS * PAGE_TOKENS : 0);
    }
    close_bench(&b);
}

static void requests_that_come_together_run_their_common_start_once(void **state) {
    (void)state;
    bench b = open_bench(5000, 0);
    sequence *seqs[8];
    for (int i = 0; i < COUNT_OF(seqs); i++)
        seqs[i] = add(&b, {10, 1}, {9000, 2}, {100, 10 + i});
    for (int i = 0; i < COUNT_OF(seqs); i++)
        assert_int_equal(finish(&b, seqs[i]), i ? 9011 : 0);
    assert_int_equal(b.n_prefilled, 9011 + COUNT_OF(seqs) * 102);
    close_bench(&b);
}

static void a_short_request_does_not_wait_for_a_queued_leader(void **state) {
    (void)state;
    bench b = open_bench(9000, 0);
    sequence *first = add(&b, {200000, 1}), *second = add(&b, {1000, 2}, {200000, 3});
    assert_int_equal(ask(&b, {1000, 2}, {10, 4}), 0);
    assert_true(sequence_rows_left(first) > 150000);
    drop(&b, first);
    drop(&b, second);
    close_bench(&b);
}

/* It was preempted when most of its prompt had been scored. */
static void scores_do_not_resume_from_what_short_tails_left(void **state) {
    (void)state;
    for (int32_t short_tail_rows = 0; short_tail_rows <= 128; short_tail_rows += 128) {
        bench b = open_bench(5000, 0);
        sched_free(b.sched);
        b.limits.short_tail_rows = short_tail_rows;
        b.sched = sched_new(&b.limits, 0);
        b.cache = sched_cache(b.sched);
        ask(&b, {100, 1}, {9000, 2});
        sequence *seq = add(&b, {100, 1}, {9000, 2});
        seq->n_to_score = seq->n_prompt - 1;
        seq->n_scored = 8500;
        assert_int_equal(finish(&b, seq), short_tail_rows ? 0 : 8192);
        close_bench(&b);
    }
}

static void a_cancelled_prefill_goes_on_where_it_stopped(void **state) {
    (void)state;
    bench b = open_bench(5000, 0);
    sequence *seq = add(&b, {100, 1}, {30000, 2});
    for (int i = 0; i < 3; i++)
        step(&b);
    drop(&b, seq);
    assert_int_equal(ask(&b, {100, 1}, {30000, 2}), 3 * 4096);
    close_bench(&b);
}

/* Between two uses of the system prompt, the others write more than the pool holds. */
static void a_stream_of_other_prompts_does_not_flush_a_shared_state(void **state) {
    (void)state;
    bench b = open_bench(2000, 0);
    for (int i = 0; i < 3; i++)
        ask(&b, {10000, 1}, {100, 10 + i});
    for (int i = 0; i < 30; i++)
        ask(&b, {10, 2}, {2000, 100 + i});
    assert_true(cache_get_counts(b.cache)->checkpoints_evicted > 0);
    assert_int_equal(ask(&b, {10000, 1}, {100, 20}), 10000);
    close_bench(&b);
}

static void a_busy_chats_old_checkpoints_go_before_an_idle_chat(void **state) {
    (void)state;
    bench b = open_bench(2000, 0);
    ask(&b, {10, 1}, {30000, 2});
    turn turns[62] = {{10, 3}};
    for (int i = 1; i <= 60; i++) {
        turns[i] = (turn){300, 100 + i};
        assert_int_equal(finish(&b, add_chat(&b, turns, 5)), i > 1 ? 10 + 300 * (i - 1) : 0);
    }
    assert_true(cache_get_counts(b.cache)->checkpoints_evicted > 0);
    assert_true(ask(&b, {10, 1}, {30000, 2}, {100, 4}) >= 30010 - 72);
    close_bench(&b);
}

static void a_prompts_checkpoint_ages_from_the_end_of_its_reply(void **state) {
    (void)state;
    bench b = open_bench(2000, 0);
    sequence *slow = add_chat(&b, (turn[]){{10, 1}, {3000, 2}, {0, 0}}, 200);
    for (int i = 0; i < 10; i++)
        ask(&b, {10, 1}, {3000, 100 + i});
    finish(&b, slow);
    for (int i = 0; i < 12; i++)
        ask(&b, {10, 1}, {3000, 200 + i});
    assert_true(ask(&b, {10, 1}, {3000, 2}, {50, 3}) >= 3010 - 72);
    assert_int_equal(ask(&b, {10, 1}, {3000, 100}, {50, 3}), 0);
    close_bench(&b);
}

static void what_is_no_longer_used_goes_in_the_end(void **state) {
    (void)state;
    bench b = open_bench(1000, 0);
    ask(&b, {10, 1}, {40000, 2});
    for (int round = 0; round < 20; round++)
        for (int i = 0; i < 5; i++)
            ask(&b, {10, 1}, {8000, 100 + i});
    for (int i = 0; i < 5; i++)
        assert_true(ask(&b, {10, 1}, {8000, 100 + i}) >= 8010 - 72);
    close_bench(&b);
}

/* Each prompt fills ten pages, and the tier has room for three of them. */
static void assert_oldest_pages_go_first(bench *b, tier t) {
    static const struct {
        int32_t text, n_cached;
    } asked[] = {{1, 0}, {2, 0}, {3, 0}, {1, 640}, {2, 640}, {1, 640}, {4, 0}, {2, 640}, {5, 0}, {4, 640}};
    for (int i = 0; i < COUNT_OF(asked); i++) {
        assert_int_equal(ask(b, {640, asked[i].text}), asked[i].n_cached);
        step(b);
        step(b);
    }
    if (t == TIER_HOST)
        cache_reset(b->cache, true);
    assert_int_equal(ask(b, {640, 2}), 640);
    assert_int_equal(ask(b, {640, 1}), 0);
    close_bench(b);
}

static void without_state_the_least_recently_used_pages_go_first(void **state) {
    (void)state;
    bench alone = open_bench_with(0, 31, 0), with_host_tier = open_bench_with(0, 100, 30);
    assert_oldest_pages_go_first(&alone, TIER_DEVICE);
    assert_oldest_pages_go_first(&with_host_tier, TIER_HOST);
}

static void a_start_that_was_used_later_outlasts_its_end(void **state) {
    (void)state;
    bench b = open_bench_with(0, 41, 0);
    ask(&b, {640, 1}, {640, 2});
    ask(&b, {640, 3});
    assert_int_equal(ask(&b, {640, 1}), 640);
    ask(&b, {640, 4});
    ask(&b, {1280, 5});
    assert_int_equal(ask(&b, {640, 1}), 640);
    assert_int_equal(ask(&b, {640, 4}), 640);
    close_bench(&b);
}

/* Loads do not end until the test lets them. */
static bench open_with_chat_in_host_tier(int32_t n_pages, int32_t length) {
    bench b = open_bench(n_pages, 2000);
    ask(&b, {10, 1}, {length, 2});
    step(&b);
    cache_reset(b.cache, true);
    b.holds_transfers[FROM_HOST] = true;
    return b;
}

static void a_load_blocks_nobody_and_a_stalled_one_is_recomputed(void **state) {
    (void)state;
    bench b = open_with_chat_in_host_tier(2000, 5000);
    sequence *loading = add(&b, {10, 1}, {5000, 2}, {50, 3});
    ask(&b, {10, 1}, {500, 4});
    assert_int_equal(loading->state, SEQ_WAITING);
    b.holds_transfers[FROM_HOST] = false;
    assert_int_equal(finish(&b, loading), 5010);
    assert_int_equal(cache_get_counts(b.cache)->hit_tokens[TIER_HOST], 5010);

    step(&b);
    cache_reset(b.cache, true);
    b.holds_transfers[FROM_HOST] = true;
    loading = add(&b, {10, 1}, {5000, 2}, {50, 5});
    step(&b);
    cache_abandon_transfers(b.cache, FROM_HOST);
    assert_int_equal(finish(&b, loading), 0);
    close_bench(&b);
}

/* The prompt's ten pages are alone in their run, which is then the first to be vacated for a slot. */
static void assert_pages_stay_under(transfer_direction direction) {
    enum { N_PAGES = 4 * SLOT_PAGES };
    bench b = open_bench(N_PAGES, 2000);
    b.holds_transfers[direction] = true;
    ask(&b, {640, 1});
    if (direction == FROM_HOST) {
        step(&b);
        cache_reset(b.cache, true);
        sequence *seq = add(&b, {640, 1});
        step(&b);
        drop(&b, seq);
    }
    int32_t pages[N_PAGES], n_free = N_PAGES - SLOT_PAGES - 10, n_copies;
    cache_take_pages(b.cache, pages, n_free);
    for (int32_t i = 0; i < n_free; i++)
        if (pages[i] % SLOT_PAGES >= (pages[i] / SLOT_PAGES == pages[0] / SLOT_PAGES ? 0 : 20))
            cache_give_page(b.cache, pages[i]);
    int32_t slot = cache_take_slot(b.cache);
    assert_true(slot >= 0 && slot / SLOT_PAGES != pages[0] / SLOT_PAGES);
    cache_take_copies(b.cache, &n_copies);
    assert_int_equal(n_copies, 20);
    sched_free(b.sched);
}

static void pages_do_not_move_under_a_transfer(void **state) {
    (void)state;
    assert_pages_stay_under(TO_HOST);
    assert_pages_stay_under(FROM_HOST);
}

/* The second request parts from the first before its checkpoint, so it runs pages that are on their way. */
static void a_page_that_is_still_arriving_is_not_shared(void **state) {
    (void)state;
    bench b = open_with_chat_in_host_tier(2000, 900);
    sequence *loading = add(&b, {10, 1}, {900, 2}), *running = add(&b, {10, 1}, {500, 2});
    step(&b);
    assert_true(running->decoding && running->n_filed == 0);
    b.holds_transfers[FROM_HOST] = false;
    step(&b);
    assert_int_equal(running->n_filed, 513 / PAGE_TOKENS);
    assert_int_equal(finish(&b, loading), 910);
    drop(&b, running);
    close_bench(&b);
}

static void others_do_not_take_the_room_that_a_load_will_need(void **state) {
    (void)state;
    bench b = open_with_chat_in_host_tier(400, 900);
    sequence *loading = add(&b, {10, 1}, {900, 2}, {12000, 3}), *later = add(&b, {12000, 4});
    step(&b);
    assert_int_equal(later->state, SEQ_WAITING);
    b.holds_transfers[FROM_HOST] = false;
    assert_int_equal(finish(&b, loading), 910);
    finish(&b, later);
    close_bench(&b);
}

static void a_failed_load_counts_nothing_for_the_host_tier(void **state) {
    (void)state;
    bench b = open_bench(2000, 2000);
    ask(&b, {1000, 1}, {5000, 2});
    step(&b);
    cache_reset(b.cache, true);
    assert_int_equal(ask(&b, {1000, 1}, {50, 3}), 1000);
    cache_counts before = *cache_get_counts(b.cache);
    sequence *loading = add(&b, {1000, 1}, {5000, 2});
    step(&b);
    cache_end_transfer(b.cache, FROM_HOST, false);
    assert_int_equal(finish(&b, loading), 1000);
    const cache_counts *after = cache_get_counts(b.cache);
    assert_int_equal(after->hit_tokens[TIER_HOST], before.hit_tokens[TIER_HOST]);
    assert_int_equal(after->hit_tokens[TIER_DEVICE], before.hit_tokens[TIER_DEVICE] + 1000);
    close_bench(&b);
}

static void a_stalled_save_lets_go_of_its_pages(void **state) {
    (void)state;
    bench b = open_bench(400, 2000);
    b.holds_transfers[TO_HOST] = true;
    ask(&b, {10, 1}, {15000, 2});
    sequence *next = add(&b, {10, 1}, {15000, 3});
    step(&b);
    assert_int_equal(next->state, SEQ_WAITING);
    cache_abandon_transfers(b.cache, TO_HOST);
    finish(&b, next);
    assert_int_equal(cache_get_counts(b.cache)->n_pages[TIER_HOST], 0);
    close_bench(&b);
}

static void a_failed_request_leaves_only_what_others_have_proved(void **state) {
    (void)state;
    bench b = open_bench(2000, 2000);
    ask(&b, {1000, 1}, {100, 2});
    step(&b);
    cache_counts before = *cache_get_counts(b.cache);
    b.last_output = NO_TOKEN;
    ask(&b, {1000, 1}, {9000, 3});
    step(&b);
    step(&b);
    const cache_counts *after = cache_get_counts(b.cache);
    assert_memory_equal(after->n_pages, before.n_pages, sizeof before.n_pages);
    assert_memory_equal(after->n_checkpoints, before.n_checkpoints, sizeof before.n_checkpoints);
    b.last_output = 0;
    assert_int_equal(ask(&b, {1000, 1}, {9000, 3}), 1000);
    close_bench(&b);
}

static void a_follower_waits_for_the_check_of_its_leaders_chunk(void **state) {
    (void)state;
    for (int is_tainted = 0; is_tainted <= 1; is_tainted++) {
        bench b = open_bench(2000, 0);
        sequence *leader = add(&b, {1000, 1}, {100, 2});
        pending first = launch(&b);
        sequence *follower = add(&b, {1000, 1}, {100, 3});
        pending second = launch(&b);
        assert_int_equal(follower->state, SEQ_WAITING);
        first.is_tainted[0] = is_tainted;
        commit(&b, &first);
        commit(&b, &second);
        assert_int_equal(finish(&b, follower), is_tainted ? 0 : 1000);
        drop(&b, leader);
        close_bench(&b);
    }
}

/* A prompt's last token must run, so neither can follow, and both write the same page in one step. */
static void a_page_is_not_given_up_for_an_unchecked_one(void **state) {
    (void)state;
    bench b = open_bench_with(0, 100, 0);
    sequence *tainted = add(&b, {PAGE_TOKENS - 3, 1}), *clean = add(&b, {PAGE_TOKENS - 3, 1});
    pending first = launch(&b);
    assert_true(tainted->decoding && clean->decoding && clean->pages[0] != tainted->pages[0]);
    first.is_tainted[0] = true;
    commit(&b, &first);
    assert_int_equal(clean->n_filed, 1);
    finish(&b, clean);
    drop(&b, tainted);
    close_bench(&b);
}

/* Its first pages are there already and proven, and it leaves a checkpoint among them. */
static void a_tainted_chunk_leaves_nothing_even_if_cancelled(void **state) {
    (void)state;
    for (int cancels = 0; cancels <= 1; cancels++) {
        bench b = open_bench(2000, 2000);
        ask(&b, {10, 1}, {6000, 2});
        step(&b);
        cache_counts before = *cache_get_counts(b.cache);
        sequence *seq = add(&b, {10, 1}, {1000, 2}, {9000, 3});
        pending first = launch(&b);
        pending second = launch(&b);
        if (cancels)
            sched_remove(b.sched, seq);
        first.is_tainted[0] = true;
        commit(&b, &first);
        commit(&b, &second);
        drop(&b, seq);
        step(&b);
        step(&b);
        const cache_counts *after = cache_get_counts(b.cache);
        assert_true(after->checkpoints_kept > before.checkpoints_kept);
        assert_memory_equal(after->n_pages, before.n_pages, sizeof before.n_pages);
        assert_memory_equal(after->n_checkpoints, before.n_checkpoints, sizeof before.n_checkpoints);
        close_bench(&b);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_chat_resumes_where_prompts_part),
        cmocka_unit_test(a_prompt_that_goes_on_long_after_its_header_is_repeated_cheaply),
        cmocka_unit_test(requests_that_come_together_run_their_common_start_once),
        cmocka_unit_test(a_short_request_does_not_wait_for_a_queued_leader),
        cmocka_unit_test(scores_do_not_resume_from_what_short_tails_left),
        cmocka_unit_test(a_cancelled_prefill_goes_on_where_it_stopped),
        cmocka_unit_test(a_stream_of_other_prompts_does_not_flush_a_shared_state),
        cmocka_unit_test(a_busy_chats_old_checkpoints_go_before_an_idle_chat),
        cmocka_unit_test(a_prompts_checkpoint_ages_from_the_end_of_its_reply),
        cmocka_unit_test(what_is_no_longer_used_goes_in_the_end),
        cmocka_unit_test(without_state_the_least_recently_used_pages_go_first),
        cmocka_unit_test(a_start_that_was_used_later_outlasts_its_end),
        cmocka_unit_test(a_load_blocks_nobody_and_a_stalled_one_is_recomputed),
        cmocka_unit_test(pages_do_not_move_under_a_transfer),
        cmocka_unit_test(a_page_that_is_still_arriving_is_not_shared),
        cmocka_unit_test(others_do_not_take_the_room_that_a_load_will_need),
        cmocka_unit_test(a_failed_load_counts_nothing_for_the_host_tier),
        cmocka_unit_test(a_stalled_save_lets_go_of_its_pages),
        cmocka_unit_test(a_failed_request_leaves_only_what_others_have_proved),
        cmocka_unit_test(a_follower_waits_for_the_check_of_its_leaders_chunk),
        cmocka_unit_test(a_page_is_not_given_up_for_an_unchecked_one),
        cmocka_unit_test(a_tainted_chunk_leaves_nothing_even_if_cancelled),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
