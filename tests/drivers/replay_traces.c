/* Runs prompts made of numbered blocks through the real scheduler and cache, with no model behind them.
 *
 *     drive_replay_traces FILE
 *
 * FILE is {"n_pages", "slot_pages", "n_drafts", "n_host_pages", "as_chat", "requests": [{"in", "out",
 * "blocks"}]}. Requests run one after another. A prompt is its blocks' tokens and then a tail of its own; as
 * a chat, it has a turn's opening before them and a reply's header after. Prints each request's cached
 * tokens. */
#include "base/json.h"
#include "base/log.h"
#include "base/memory.h"
#include "engine/cache_traffic.h"
#include "sched/sched.h"

#include <stdio.h>

enum { VOCAB = 1 << 20, TURN = VOCAB - 1, LONGEST = 1 << 20, STEP_ROWS = 8192 };

static int32_t number_at(const json_t *object, const char *key) {
    return (int32_t)json_integer_value(json_object_get(object, key));
}

static void add_filler(token_list *prompt, uint64_t seed, int32_t n) {
    for (int32_t i = 0; i < n; i++)
        token_list_push(prompt, (int32_t)(mix64(mix64(seed) + (uint64_t)i) % TURN));
}

static token_list make_prompt(const json_t *request, uint64_t index, bool as_chat) {
    static const int32_t opening[] = {TURN, 1, 2}, header[] = {3, 2, TURN, 4, 2, 5, 2};
    token_list prompt = {0};
    token_list_append(&prompt, opening, as_chat ? COUNT_OF(opening) : 0);
    const json_t *blocks = json_object_get(request, "blocks");
    for (size_t i = 0; i < json_array_size(blocks); i++)
        add_filler(&prompt, (uint64_t)json_integer_value(json_array_get(blocks, i)), PAGE_TOKENS);
    add_filler(&prompt, ~index, number_at(request, "in") - (int32_t)json_array_size(blocks) * PAGE_TOKENS);
    token_list_append(&prompt, header, as_chat ? COUNT_OF(header) : 0);
    return prompt;
}

static void ignore_plan(runner *r, const step_plan *plan) {
    (void)r, (void)plan;
}

static void ignore_copies(runner *r, const pool_copy *copies, int32_t n_copies) {
    (void)r, (void)copies, (void)n_copies;
}

static void ignore_transfer(runner *r, const host_transfer *transfer) {
    (void)r, (void)transfer;
}

static transfer_state end_at_once(runner *r, transfer_direction direction) {
    (void)r, (void)direction;
    return TRANSFER_DONE;
}

/* Every draft stands, and every token is 0. */
static void run_alone(scheduler *s, cache_traffic *traffic, sequence *seq) {
    static const kaon_token outputs[MAX_DECODE_ROWS];
    sched_add(s, seq);
    while (!seq->has_ended) {
        traffic_poll(traffic, 1);
        const step_plan *plan = sched_plan(s);
        traffic_launch(traffic, plan);
        int32_t n_updates;
        if (plan)
            sched_commit(s, &(step_result){outputs, .n_kept = &plan->seqs[0].n_outputs}, &n_updates);
    }
    sched_remove(s, seq);
}

static bool replay(const json_t *job, kaon_error *err) {
    runner idle = {.launch = ignore_plan,
                   .copy = ignore_copies,
                   .start_transfer = ignore_transfer,
                   .poll_transfer = end_at_once};
    idle.limits = (step_limits){.vocab_size = VOCAB,
                                .max_model_len = LONGEST,
                                .max_seqs = 1,
                                .max_rows = STEP_ROWS,
                                .max_outputs = MAX_DECODE_ROWS,
                                .max_words = LONGEST,
                                .n_drafts = number_at(job, "n_drafts"),
                                .n_pages = number_at(job, "n_pages"),
                                .slot_pages = number_at(job, "slot_pages"),
                                .max_records = 2 * MAX_DECODE_ROWS,
                                .prefix_caching = true,
                                .checkpoint_interval = 8192,
                                .n_host_pages = number_at(job, "n_host_pages")};
    scheduler *s = sched_new(&idle.limits, 0);
    cache_traffic traffic = {.cache = sched_cache(s), .runner = &idle};
    const json_t *requests = json_object_get(job, "requests");
    for (size_t i = 0; i < json_array_size(requests); i++) {
        const json_t *given = json_array_get(requests, i);
        token_list prompt = make_prompt(given, i, json_is_true(json_object_get(job, "as_chat")));
        kaon_request request = {.prompt = prompt.ids,
                                .n_prompt = prompt.n,
                                .max_tokens = max_int(number_at(given, "out"), 1),
                                .repetition_penalty = 1};
        sequence seq;
        sequence_init(&seq, &idle.limits, &request, &(token_list){0});
        sequence_find_turns(&seq, TURN, TURN);
        run_alone(s, &traffic, &seq);
        printf("%d\n", seq.n_cached);
        sequence_free(&seq);
        token_list_free(&prompt);
    }
    bool ok = sched_audit(s, err);
    sched_free(s);
    return ok;
}

int main(int argc, char **argv) {
    kaon_error err = {.message = "usage: drive_replay_traces FILE"};
    json_t *job = argc == 2 ? json_read_object(argv[1], &err) : NULL;
    bool ok = job && replay(job, &err);
    json_decref(job);
    if (!ok)
        log_error("%s", err.message);
    return ok ? 0 : 1;
}
