/* The step loop, on a thread of its own, and the calls that reach it from others. */
#include "engine/engine.h"

#include "base/clock.h"
#include "base/log.h"
#include "base/memory.h"
#include "base/numbers.h"
#include "engine/cache_traffic.h"
#include "engine/inbox.h"
#include "engine/model_text.h"
#include "engine/stats.h"

#include <assert.h>
#include <math.h>
#include <semaphore.h>
#include <sodium.h>
#include <stdatomic.h>
#include <string.h>

enum { DEFAULT_MAX_QUEUED = 4096 };

static_assert((int)MAX_STEPS_IN_FLIGHT <= (int)STEPS_IN_FLIGHT, "a runner must hold every planned step");

/* How often an engine with no step to run looks at its transfers. */
static const double TRANSFER_POLL_SECONDS = 250e-6;

struct kaon_engine {
    step_limits limits;
    engine_text text;
    turn_tokens turns;
    int64_t max_open;
    bool random_weights;
    inbox *inbox;
    stats_book stats;
    _Atomic uint64_t next_seed;
    pthread_t thread;
    sem_t has_ended; /* the thread has delivered its last event */
    atomic_flag is_failing;
    atomic_bool device_lost; /* set once device_error is written */
    kaon_error device_error;

    /* The rest belongs to that thread. */
    runner *runner;
    scheduler *sched;
    cache_traffic traffic;
    buffer event_text;
};

/* The books are settled first: whoever hears of a request's end finds it counted and its place free. */
static void deliver(kaon_engine *e, open_request *r, engine_event *whole, const sched_update *step,
                    double now) {
    kaon_event *event = &whole->base;
    event->n_cached = min_int(r->seq.n_cached, r->seq.n_prompt);
    bool last = event->finish != KAON_RUNNING;
    stats_count_event(&e->stats, r, event, step, now);
    if (last) {
        sched_remove(e->sched, &r->seq);
        stats_set_load(&e->stats, sched_get_load(e->sched));
        inbox_forget(e->inbox, r);
    }
    r->sink(r->user, event);
    if (last)
        request_free(r);
}

static void take_posted(kaon_engine *e) {
    bool cancelled;
    open_request *r = inbox_take(e->inbox, &cancelled);
    if (!cancelled && !sequence_is_empty(&r->seq)) {
        sched_add(e->sched, &r->seq);
        return;
    }
    engine_event event = cancelled
                             ? request_abort(r, &e->event_text, e->device_lost ? &e->device_error : NULL)
                             : request_advance(r, &e->event_text, &(sched_update){.complete = true});
    deliver(e, r, &event, NULL, clock_seconds());
}

static bool launch_step(kaon_engine *e) {
    const step_plan *plan = sched_plan(e->sched);
    stats_set_load(&e->stats, sched_get_load(e->sched));
    for (int32_t i = plan ? plan->n_decodes : 0; plan && i < plan->n_seqs; i++) {
        open_request *r = sched_planned(e->sched, i)->owner;
        if (r->times.started == 0)
            r->times.started = clock_seconds();
    }
    traffic_launch(&e->traffic, plan);
    return plan != NULL;
}

/* Any thread. The first cause counts. */
static void lose_device(kaon_engine *e, const kaon_error *cause) {
    if (atomic_flag_test_and_set(&e->is_failing))
        return;
    error_set(&e->device_error, KAON_FAILED, cause->field, "the engine has stopped: %s", cause->message);
    e->device_lost = true;
    log_error("%s", e->device_error.message);
    stats_set_unhealthy(&e->stats);
    inbox_shut(e->inbox, &e->device_error);
}

static void collect_step(kaon_engine *e) {
    step_result result;
    kaon_error cause;
    if (!e->runner->collect(e->runner, &result, &cause)) {
        lose_device(e, &cause);
        return;
    }
    double now = clock_seconds();
    int32_t n_updates;
    const sched_update *updates = sched_commit(e->sched, &result, &n_updates);
    for (int32_t i = 0; i < n_updates; i++) {
        open_request *r = updates[i].seq->owner;
        engine_event event = request_advance(r, &e->event_text, &updates[i]);
        deliver(e, r, &event, &updates[i], now);
    }
}

static int32_t steps_in_flight(const kaon_engine *e) {
    return sched_get_load(e->sched).n_in_flight;
}

static void reset_cache(kaon_engine *e, const inbox_news *news) {
    cache_reset(sched_cache(e->sched), !news->resets_host_tier);
    stats_set_load(&e->stats, sched_get_load(e->sched));
    inbox_finish_resets(e->inbox, news->n_resets);
}

/* Returns how long the engine may then sleep. */
static double take_turn(kaon_engine *e) {
    traffic_poll(&e->traffic, clock_seconds());
    bool launched = sched_can_plan(e->sched) && launch_step(e);
    if (steps_in_flight(e) == 0)
        return sched_get_load(e->sched).cache.n_transfers ? TRANSFER_POLL_SECONDS : INFINITY;
    if (!launched || !e->runner->runs_ahead || !sched_can_plan(e->sched))
        collect_step(e);
    return 0;
}

static void *run_steps(void *engine) {
    kaon_engine *e = engine;
    for (double patience = INFINITY;;) {
        inbox_news news = inbox_poll(e->inbox, patience);
        if (news.n_resets)
            reset_cache(e, &news);
        for (int32_t i = 0; i < news.n_posted; i++)
            take_posted(e);
        if (news.shut)
            break;
        patience = take_turn(e);
    }
    while (!e->device_lost && steps_in_flight(e) > 0)
        collect_step(e);
    sem_post(&e->has_ended);
    return NULL;
}

/* The model can never pick these, and a ban on one would lie outside its logits. */
static void drop_tokens_from(token_list *list, int32_t vocab_size) {
    int32_t n = 0;
    for (int32_t i = 0; i < list->n; i++)
        if (list->ids[i] < vocab_size)
            list->ids[n++] = list->ids[i];
    list->n = n;
}

kaon_engine *engine_start(runner *r, const engine_text *text, const kaon_options *options) {
    kaon_engine *e = xcalloc(1, sizeof *e);
    e->limits = r->limits;
    e->text = *text;
    drop_tokens_from(&e->text.eos_tokens, e->limits.vocab_size);
    e->turns = text->chat ? chat_turn_tokens(text->chat) : (turn_tokens){-1, -1};
    int64_t max_queued = options->max_queued_requests > 0 ? options->max_queued_requests : DEFAULT_MAX_QUEUED;
    e->max_open = e->limits.max_seqs + max_queued;
    e->random_weights = uses_dummy_weights(options);
    e->inbox = inbox_new(e->max_open);
    stats_init(&e->stats);
    sem_init(&e->has_ended, 0, 0);
    uint64_t seed;
    randombytes_buf(&seed, sizeof seed);
    atomic_init(&e->next_seed, seed);
    e->runner = r;
    e->sched = sched_new(&e->limits, options->long_prefill_token_threshold);
    stats_set_load(&e->stats, sched_get_load(e->sched));
    e->traffic = (cache_traffic){.cache = sched_cache(e->sched), .runner = r};
    int status = pthread_create(&e->thread, NULL, run_steps, e);
    if (status != 0) {
        log_error("cannot start the engine's thread: %s", strerror(status));
        abort();
    }
    pthread_setname_np(e->thread, "kaon-engine");
    return e;
}

void kaon_close(kaon_engine *e) {
    if (!e)
        return;
    inbox_shut(e->inbox, &(kaon_error){.status = KAON_FAILED, .message = "the engine is closing"});
    pthread_join(e->thread, NULL);
    e->runner->close(e->runner);
    sched_free(e->sched);
    inbox_free(e->inbox);
    stats_free(&e->stats);
    model_text_free(&e->text);
    buffer_free(&e->event_text);
    free(e);
}

void engine_fail(kaon_engine *e, const kaon_error *cause) {
    lose_device(e, cause);
    while (sem_wait(&e->has_ended) != 0)
        continue;
}

const engine_text *engine_get_text(const kaon_engine *e) {
    return &e->text;
}

const step_limits *engine_get_limits(const kaon_engine *e) {
    return &e->limits;
}

const char *engine_device_name(const kaon_engine *e) {
    return e->runner->device_name;
}

bool engine_has_random_weights(const kaon_engine *e) {
    return e->random_weights;
}

int32_t engine_max_length(const kaon_engine *e) {
    return sequence_length_limit(&e->limits);
}

int64_t engine_max_open(const kaon_engine *e) {
    return e->max_open;
}

void engine_get_stats(kaon_engine *e, engine_stats *out) {
    stats_read(&e->stats, out);
    out->n_waiting = max_int(inbox_count_open(e->inbox) - out->n_running, 0);
}

void kaon_request_init(const kaon_engine *e, kaon_request *request) {
    *request = (kaon_request){
        .max_tokens = -1,
        .skip_special_tokens = true,
        .temperature = e->text.temperature,
        .top_k = e->text.top_k,
        .top_p = e->text.top_p,
        .min_p = e->text.min_p,
        .repetition_penalty = e->text.repetition_penalty,
        .top_logprobs = -1,
    };
}

bool engine_check_request(const kaon_engine *e, const kaon_request *request, kaon_error *err) {
    return request_check(&e->limits, request, err);
}

/* The model's limit is only a default, so it gives way to the context and to min_tokens. */
static kaon_request with_default_length(const kaon_engine *e, const kaon_request *request) {
    kaon_request r = *request;
    int32_t wanted = max_int(e->text.max_new_tokens, r.min_tokens);
    if (r.max_tokens == -1 && e->text.max_new_tokens && (int64_t)r.n_prompt + wanted <= engine_max_length(e))
        r.max_tokens = wanted;
    return r;
}

static void find_turns(const kaon_engine *e, sequence *seq) {
    turn_places places;
    if (e->text.chat && chat_find_turns(e->text.chat, &places, seq->tokens, seq->n_prompt)) {
        seq->first_user_at = places.first_user;
        seq->header_at = places.header;
    } else {
        sequence_find_turns(seq, e->turns.user, e->turns.assistant);
    }
}

uint64_t engine_submit(kaon_engine *e, const kaon_request *request, request_extras extras, kaon_sink sink,
                       void *user, kaon_error *err) {
    if (!(sink || refuse_field(err, "sink", "sink must not be NULL")) ||
        !engine_check_request(e, request, err)) {
        if (extras.guide)
            extras.guide->free(extras.guide);
        return 0;
    }
    kaon_request seeded = with_default_length(e, request);
    if (!seeded.has_seed)
        seeded.seed = mix64(atomic_fetch_add(&e->next_seed, 1));
    open_request *r = request_new(&e->limits, &e->text, &seeded, extras.format);
    r->seq.guide = extras.guide;
    find_turns(e, &r->seq);
    r->sink = sink;
    r->user = user;
    uint64_t id = inbox_submit(e->inbox, r, extras.is_held, err);
    if (!id)
        request_free(r);
    return id;
}

void engine_start_held(kaon_engine *e, const uint64_t *ids, int32_t n) {
    inbox_post_held(e->inbox, ids, n);
}

uint64_t kaon_submit(kaon_engine *e, const kaon_request *request, kaon_sink sink, void *user,
                     kaon_error *err) {
    return engine_submit(e, request, (request_extras){0}, sink, user, err);
}

void kaon_cancel(kaon_engine *e, uint64_t id) {
    inbox_cancel(e->inbox, id);
}

void engine_reset_cache(kaon_engine *e, bool keep_host_tier) {
    inbox_reset_cache(e->inbox, !keep_host_tier);
}
