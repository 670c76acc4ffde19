/* The real runner on the CPU with two steps in flight, as on a GPU, under speculation and memory pressure. */
#include "base/log.h"
#include "base/numbers.h"
#include "engine/model_runner.h"
#include "engine/model_text.h"
#include "fake_engine.h"
#include "fake_folder.h"

#include <sched.h>
#include <setjmp.h>
#include <stdarg.h>
#include <string.h>

#include <cmocka.h>

/* With so few tokens, drafts often stand by chance. */
enum { VOCAB = 3, CONTEXT = 260, N_REQUESTS = 12, CANCELS_EVERY = 4 };

static const char CONFIG[] =
    "{\"model_type\": \"qwen3_5_text\", \"vocab_size\": 3, \"hidden_size\": 32, \"intermediate_size\": 32,"
    "\"num_hidden_layers\": 2, \"full_attention_interval\": 2, \"num_attention_heads\": 1, \"head_dim\": 32,"
    "\"linear_num_key_heads\": 1, \"linear_num_value_heads\": 1}";

static const device_ops *sound_ops;

/* Every fourth transfer of each direction fails, and leaves NaNs where it was to write. */
static bool copy_unreliably(device *d, int lane, void *mark, const byte_copy *copies, int32_t n_copies) {
    static _Thread_local int n_calls;
    if (++n_calls % 4)
        return sound_ops->copy_beside(d, lane, mark, copies, n_copies);
    for (const byte_copy *c = copies; c < copies + n_copies; c++)
        memset(c->to, 0xff, (size_t)c->bytes);
    return false;
}

static void spoil_transfers(device *d) {
    static device_ops spoiled_ops;
    sound_ops = d->ops;
    spoiled_ops = *sound_ops;
    spoiled_ops.copy_beside = copy_unreliably;
    d->ops = &spoiled_ops;
}

static kaon_engine *start(kaon_options options, bool runs_ahead) {
    options.load_format = "dummy";
    options.device = "cpu";
    options.threads = 1;
    options.max_model_len = CONTEXT;
    options.spec_decode_acceptance_rate = -1;
    kaon_error err;
    engine_text text;
    char *folder = fake_folder_new();
    json_t *config = json_parse(CONFIG, strlen(CONFIG), "the config", &err);
    assert_true(model_text_load(&text, &(model_text_source){&options, config, folder, folder}, &err));
    runner *r = model_runner_open(&options, folder, config, &err);
    assert_non_null(r);
    json_decref(config);
    fake_folder_remove(folder);
    r->runs_ahead = runs_ahead;
    if (r->limits.n_host_pages)
        spoil_transfers(((model_runner *)r)->device);
    return engine_start(r, &text, &options);
}

/* A reply that keeps log-probabilities too, since three tokens alone would hide a small error. */
typedef struct {
    reply reply;
    float logprobs[CONTEXT];
    int32_t n_logprobs, cancel_after;
    kaon_engine *engine;
    uint64_t id;
} answer;

static void answer_sink(void *user, const kaon_event *event) {
    answer *a = user;
    for (int32_t i = 0; i < event->n_scored; i++)
        a->logprobs[a->n_logprobs++] = event->scored[i].logprob;
    for (int32_t i = 0; i < event->n_tokens; i++)
        a->logprobs[a->n_logprobs++] = event->tokens[i].logprob;
    if (a->n_logprobs >= a->cancel_after)
        kaon_cancel(a->engine, a->id);
    reply_sink(&a->reply, event);
}

static uint64_t submit_held(answer *a, kaon_engine *e, int index, int32_t cancel_after) {
    int32_t prompt[CONTEXT];
    kaon_request request;
    kaon_request_init(e, &request);
    request.prompt = prompt;
    request.n_prompt = 1 + index * 23 % 70;
    for (int32_t i = 0; i < request.n_prompt; i++)
        prompt[i] = (int32_t)(mix64((uint64_t)index << 16 | (uint64_t)i) % VOCAB);
    request.max_tokens = index % 3 ? -1 : 1 + 7 * index;
    request.score_prompt = index % 5 == 1;
    request.frequency_penalty = index % 2 ? 0.05f : 0;
    request.top_logprobs = 0;
    request.has_seed = true;
    request.seed = (uint64_t)index;
    *a = (answer){.cancel_after = cancel_after, .engine = e};
    reply_init(&a->reply);
    kaon_error err;
    a->id = engine_submit(e, &request, (request_extras){.is_held = true}, answer_sink, a, &err);
    assert_true(a->id != 0);
    return a->id;
}

static void submit(answer *a, kaon_engine *e, int index) {
    uint64_t id = submit_held(a, e, index, INT32_MAX);
    engine_start_held(e, &id, 1);
}

static void assert_equals_solo_run(answer *a, kaon_engine *plain, int index) {
    answer solo;
    submit(&solo, plain, index);
    reply_wait(&solo.reply);
    reply_wait(&a->reply);
    assert_int_equal(solo.reply.finish, KAON_FINISH_LENGTH);
    if (a->reply.finish != KAON_FINISH_CANCELLED)
        assert_true(a->reply.finish == KAON_FINISH_LENGTH && a->n_logprobs == solo.n_logprobs);
    assert_memory_equal(a->logprobs, solo.logprobs, (size_t)a->n_logprobs * sizeof(float));
    assert_memory_equal(a->reply.tokens.ids, solo.reply.tokens.ids,
                        (size_t)a->reply.tokens.n * sizeof(int32_t));
    reply_free(&solo.reply);
    reply_free(&a->reply);
}

/* Two engines run at once, which an embedder may do too. */
static void every_request_equals_its_plain_solo_run(void **state) {
    (void)state;
    static const int32_t draft_counts[] = {0, 1, 3, MAX_DRAFTS};
    kaon_engine *plain = start((kaon_options){0}, false);
    for (const int32_t *k = draft_counts; k < draft_counts + COUNT_OF(draft_counts); k++) {
        kaon_engine *e = start((kaon_options){.method = *k ? "mtp" : NULL,
                                              .num_speculative_tokens = *k,
                                              .max_num_batched_tokens = 33,
                                              .kv_cache_tokens = (int64_t)6 * PAGE_TOKENS},
                               true);
        answer answers[N_REQUESTS];
        uint64_t ids[N_REQUESTS];
        for (int i = 0; i < N_REQUESTS; i++)
            ids[i] = submit_held(&answers[i], e, i, i % CANCELS_EVERY == 3 ? 20 + i : INT32_MAX);
        /* All at once, so that they crowd each other in the same way however threads run. */
        engine_start_held(e, ids, N_REQUESTS);
        for (int i = 0; i < N_REQUESTS; i++)
            assert_equals_solo_run(&answers[i], plain, i);
        engine_stats stats;
        engine_get_stats(e, &stats);
        assert_true(stats.preemptions > 0 && stats.finished[KAON_FINISH_CANCELLED] > 0);
        assert_true(stats.decodes_by_accepted[0] > 0 && stats.decodes_by_accepted[min_int(*k, 3)] > 0);
        kaon_close(e);
    }
    kaon_close(plain);
}

static cache_counts settled_counts(kaon_engine *e) {
    engine_stats stats;
    for (engine_get_stats(e, &stats); stats.cache.n_transfers > 0; engine_get_stats(e, &stats))
        sched_yield();
    return stats.cache;
}

/* The request with a prompt of 70 tokens, which leaves one checkpoint, and a reply too short for another. */
enum { SHORT_REPLY = 3 };

static void a_failed_transfer_becomes_a_recompute(void **state) {
    (void)state;
    kaon_engine *plain = start((kaon_options){0}, false);
    kaon_engine *e = start((kaon_options){.method = "mtp",
                                          .num_speculative_tokens = 2,
                                          .enable_prefix_caching = true,
                                          .state_checkpoint_interval_tokens = -1,
                                          .kv_offloading_size = 0.01},
                           true);
    int n_restored = 0, n_failed_loads = 0;
    for (int round = 0; round < 16; round++) {
        cache_counts before = settled_counts(e);
        answer a;
        submit(&a, e, SHORT_REPLY);
        assert_equals_solo_run(&a, plain, SHORT_REPLY);
        cache_counts after = settled_counts(e);
        bool was_saved = before.n_checkpoints[TIER_HOST] > 0;
        bool restored = after.hit_tokens[TIER_HOST] > before.hit_tokens[TIER_HOST];
        bool failed = after.transfers_failed > before.transfers_failed;
        assert_true(was_saved ? restored || failed : !restored);
        n_restored += restored;
        n_failed_loads += was_saved && !restored;
        engine_reset_cache(e, round % 5 < 3);
    }
    int n_failed_saves = (int)settled_counts(e).transfers_failed - n_failed_loads;
    assert_true(n_restored > 0 && n_failed_loads > 0 && n_failed_saves > 0);
    kaon_close(e);
    kaon_close(plain);
}

int main(void) {
    log_set_level(LOG_WARNING);
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_request_equals_its_plain_solo_run),
        cmocka_unit_test(a_failed_transfer_becomes_a_recompute),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
