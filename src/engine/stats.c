#include "engine/stats.h"

#include "base/numbers.h"

#include <assert.h>

static const double STEP_SECONDS[] = {0.001, 0.0025, 0.005, 0.0075, 0.01, 0.015, 0.02, 0.025, 0.05, 0.075,
                                      0.1,   0.15,   0.2,   0.3,    0.5,  0.75,  1,    2.5,   5,    10};
static const double REQUEST_SECONDS[] = {0.001, 0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1, 0.25, 0.5, 0.75,
                                         1,     2.5,   5,    7.5,  10,   20,   40,   80,  160,  640, 2560};
static const double TOKEN_COUNTS[] = {1,    2,    5,   10,  20,  50,  100, 200, 500, 1000,
                                      2000, 5000, 1e4, 2e4, 5e4, 1e5, 2e5, 5e5, 1e6};

#define HISTOGRAM_OF(list) ((histogram){.bounds = (list), .n_bounds = COUNT_OF(list)})

static_assert(COUNT_OF(STEP_SECONDS) < HISTOGRAM_BUCKETS && COUNT_OF(REQUEST_SECONDS) < HISTOGRAM_BUCKETS &&
                  COUNT_OF(TOKEN_COUNTS) < HISTOGRAM_BUCKETS,
              "one bucket lies above all bounds");

void stats_init(stats_book *book) {
    pthread_mutex_init(&book->lock, NULL);
    book->values = (engine_stats){
        .healthy = true,
        .time_to_first_token = HISTOGRAM_OF(REQUEST_SECONDS),
        .inter_token_latency = HISTOGRAM_OF(STEP_SECONDS),
        .time_per_output_token = HISTOGRAM_OF(STEP_SECONDS),
        .e2e_latency = HISTOGRAM_OF(REQUEST_SECONDS),
        .queue_time = HISTOGRAM_OF(REQUEST_SECONDS),
        .prefill_time = HISTOGRAM_OF(REQUEST_SECONDS),
        .decode_time = HISTOGRAM_OF(REQUEST_SECONDS),
        .request_prompt_tokens = HISTOGRAM_OF(TOKEN_COUNTS),
        .request_generation_tokens = HISTOGRAM_OF(TOKEN_COUNTS),
    };
}

void stats_free(stats_book *book) {
    pthread_mutex_destroy(&book->lock);
}

void stats_read(stats_book *book, engine_stats *out) {
    pthread_mutex_lock(&book->lock);
    *out = book->values;
    pthread_mutex_unlock(&book->lock);
}

void stats_set_load(stats_book *book, sched_load load) {
    pthread_mutex_lock(&book->lock);
    book->values.n_running = load.n_running;
    book->values.cache_usage = load.cache_usage;
    book->values.cache = load.cache;
    book->values.preemptions = load.preemptions;
    pthread_mutex_unlock(&book->lock);
}

void stats_set_unhealthy(stats_book *book) {
    pthread_mutex_lock(&book->lock);
    book->values.healthy = false;
    pthread_mutex_unlock(&book->lock);
}

static void observe(histogram *h, double value) {
    int bucket = 0;
    while (bucket < h->n_bounds && value > h->bounds[bucket])
        bucket++;
    h->counts[bucket]++;
    h->sum += value;
}

static void count_tokens(engine_stats *s, open_request *r, int32_t n_tokens, double now) {
    if (r->times.first_token == 0) {
        r->times.first_token = now;
        s->prompt_tokens += (uint64_t)r->seq.n_prompt;
        observe(&s->time_to_first_token, now - r->times.arrived);
    } else {
        observe(&s->inter_token_latency, now - r->times.last_token);
    }
    r->times.last_token = now;
    s->generation_tokens += (uint64_t)n_tokens;
}

/* Requests that were cut off would make the latencies look better than they are, so they are left out. */
static void count_finish(engine_stats *s, const open_request *r, kaon_finish finish, double now) {
    const request_times *t = &r->times;
    s->finished[finish]++;
    if (finish != KAON_FINISH_STOP && finish != KAON_FINISH_LENGTH)
        return;
    observe(&s->e2e_latency, now - t->arrived);
    observe(&s->request_prompt_tokens, r->seq.n_prompt);
    observe(&s->request_generation_tokens, r->n_generated);
    if (t->started == 0)
        return;
    observe(&s->queue_time, t->started - t->arrived);
    if (r->n_generated == 0) {
        s->prompt_tokens += (uint64_t)r->seq.n_prompt;
        observe(&s->prefill_time, now - t->started);
        return;
    }
    observe(&s->prefill_time, t->first_token - t->started);
    observe(&s->decode_time, t->last_token - t->first_token);
    if (r->n_generated > 1)
        observe(&s->time_per_output_token, (t->last_token - t->first_token) / (r->n_generated - 1));
}

void stats_count_event(stats_book *book, open_request *r, const kaon_event *event, const sched_update *step,
                       double now) {
    pthread_mutex_lock(&book->lock);
    if (step && step->n_accepted >= 0) {
        book->values.decodes_by_accepted[step->n_accepted]++;
        book->values.verified_drafts += (uint64_t)step->n_verified;
    }
    if (event->n_tokens > 0)
        count_tokens(&book->values, r, event->n_tokens, now);
    if (event->finish != KAON_RUNNING)
        count_finish(&book->values, r, event->finish, now);
    pthread_mutex_unlock(&book->lock);
}
