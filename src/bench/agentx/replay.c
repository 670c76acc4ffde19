#include "bench/agentx/replay.h"

#include "base/clock.h"
#include "base/log.h"
#include "base/memory.h"
#include "base/numbers.h"
#include "bench/completion.h"
#include "bench/json_call.h"

#include <inttypes.h>
#include <math.h>
#include <string.h>
#include <unistd.h>

enum { MAX_FAILURES_IN_A_ROW = 100, MAX_PAGE_BYTES = 1 << 24, PAGE_TIMEOUT_SECONDS = 30 };
/* How soon an interrupt is noticed, and how often /metrics is read. */
static const double tick_seconds = 0.1, scrape_seconds = 2;

typedef struct replay replay;

typedef struct flight {
    replay *replay;
    dispatch dispatch;
    body_writer *writer; /* until the body is whole */
    buffer body;
    completion reply;
    struct flight *next; /* in the queue of unwritten bodies */
} flight;

struct replay {
    const replay_options *options;
    const body_style *style;
    replay_log *log;
    client *client;
    client_timer *timer;
    schedule *schedule;
    flight *unwritten;           /* the shortest first, so that none waits for a long one */
    double start, measured_from; /* the latter is NaN until then */
    double next_scrape, next_progress;
    buffer page; /* of the one GET that may be under way */
    bool scraping, over;
    int32_t n_in_flight, n_failed, n_failures_in_a_row;
    int64_t n_input, n_cached, n_output; /* so far in the measurement */
};

static double elapsed(const replay *r) {
    return clock_seconds() - r->start;
}

static void on_page(void *user, const char *bytes, size_t len) {
    replay *r = user;
    if (r->page.len < MAX_PAGE_BYTES)
        buffer_append(&r->page, bytes, len);
}

static void on_metrics(void *user, const char *failure);

static void read_metrics(replay *r) {
    buffer_truncate(&r->page, 0);
    client_send(r->client, &(client_request){.path = "/metrics",
                                             .timeout_seconds = PAGE_TIMEOUT_SECONDS,
                                             .on_data = on_page,
                                             .on_end = on_metrics,
                                             .user = r});
}

/* The measurement starts only after the first reading, so that the counters cover exactly its requests. */
static void on_metrics(void *user, const char *failure) {
    replay *r = user;
    r->scraping = false;
    if (!failure && r->page.len)
        server_metrics_read(&r->log->metrics, r->page.data);
    if (r->over)
        return;
    r->next_scrape = r->log->metrics.n_readings ? elapsed(r) + scrape_seconds : INFINITY;
    if (schedule_get_phase(r->schedule) == SCHEDULE_READY) {
        log_info("measuring");
        r->measured_from = elapsed(r);
        schedule_measure(r->schedule, r->measured_from);
        client_timer_set(r->timer, 0);
    }
}

static void flight_free(flight *f) {
    if (f->writer)
        body_writer_free(f->writer);
    buffer_free(&f->body);
    completion_free(&f->reply);
    f->replay->n_in_flight--;
    free(f);
}

static bool is_overflow(const char *failure) {
    static const char *const signs[] = {"context length",    "context_length", "context window",
                                        "context size",      "max_model_len",  "model length",
                                        "prompt is too long"};
    for (int i = 0; i < COUNT_OF(signs); i++)
        if (strcasestr(failure, signs[i]))
            return true;
    return false;
}

static const request_record *keep_record(replay_log *log, flight *f) {
    if (log->n_records == log->capacity) {
        log->capacity = 2 * log->capacity + 64;
        log->records = xrealloc(log->records, log->capacity * sizeof *log->records);
    }
    completion *c = &f->reply;
    const samples *times = &c->event_times;
    request_record *record = &log->records[log->n_records++];
    *record = (request_record){.dispatch = f->dispatch,
                               .sent_at = c->sent_at,
                               .first_token_at = times->n ? times->values[0] : NAN,
                               .last_token_at = times->n ? times->values[times->n - 1] : NAN,
                               .ended_at = c->ended_at,
                               .n_input = c->input_len,
                               .n_output = c->output_len,
                               .n_cached = c->tells_cached ? min_int(c->cached_len, c->input_len) : -1,
                               .failure = c->failure,
                               .overflowed = c->failure && is_overflow(c->failure)};
    c->failure = NULL;
    if (!record->failure && !record->n_input)
        record->failure = xstrdup("the reply had no usage");
    return record;
}

static void count_outcome(replay *r, const request_record *record) {
    const dispatch *d = &record->dispatch;
    r->n_failures_in_a_row = record->failure ? r->n_failures_in_a_row + 1 : 0;
    if (!record->failure && !d->warmup) {
        r->n_input += record->n_input;
        r->n_cached += max_int(record->n_cached, 0);
        r->n_output += record->n_output;
    }
    if (!record->failure || r->log->abort_reason)
        return;
    if (d->warmup && !d->agent)
        r->log->abort_reason = xsprintf("a warm-up of %s failed: %s", d->trace->id, record->failure);
    else if (r->n_failures_in_a_row == MAX_FAILURES_IN_A_ROW)
        r->log->abort_reason = xsprintf("%d requests in a row failed, the last with: %s",
                                        MAX_FAILURES_IN_A_ROW, record->failure);
    else if (!r->n_failed)
        log_warning("a request of %s failed: %s", d->trace->id, record->failure);
    r->n_failed++;
}

static void on_reply_data(void *user, const char *bytes, size_t len) {
    flight *f = user;
    completion_feed(&f->reply, bytes, len, elapsed(f->replay));
}

static void on_reply_end(void *user, const char *failure) {
    flight *f = user;
    replay *r = f->replay;
    completion_end(&f->reply, failure, elapsed(r));
    if (!r->over) {
        const request_record *record = keep_record(r->log, f);
        count_outcome(r, record);
        /* After an overflow, later turns would only be longer. */
        schedule_end_turn(r->schedule, &f->dispatch, record->overflowed, record->ended_at);
        client_timer_set(r->timer, 0);
    }
    flight_free(f);
}

static void send_flight(replay *r, flight *f) {
    char session[32];
    snprintf(session, sizeof session, "%012" PRIx64 "-%d", body_marker(r->style, f->dispatch.play),
             f->dispatch.agent);
    f->reply.sent_at = elapsed(r);
    client_send(r->client, &(client_request){.path = "/v1/chat/completions",
                                             .body = f->body.data,
                                             .body_len = f->body.len,
                                             .session = session,
                                             .on_data = on_reply_data,
                                             .on_end = on_reply_end,
                                             .user = f});
}

static void enqueue(replay *r, const dispatch *d) {
    flight *f = xmalloc(sizeof *f);
    *f = (flight){.replay = r, .dispatch = *d, .reply.chat = true};
    flight **place = &r->unwritten;
    while (*place && dispatch_turn(&(*place)->dispatch)->n_input <= dispatch_turn(d)->n_input)
        place = &(*place)->next;
    f->next = *place;
    *place = f;
    r->n_in_flight++;
}

/* One slice in each round of the loop, so that a long body never delays the reading of other streams. */
static void write_slice(replay *r) {
    flight *f = r->unwritten;
    if (!f->writer)
        f->writer = body_writer_new(r->style, &f->dispatch);
    if (body_writer_step(f->writer, &f->body)) {
        r->unwritten = f->next;
        send_flight(r, f);
    }
}

static void show_progress(replay *r, double now) {
    r->next_progress = now + (isatty(STDERR_FILENO) ? 5 : 30);
    buffer line = {0};
    double seconds = now - r->measured_from, duration = r->options->schedule.duration;
    if (isnan(seconds))
        buffer_printf(&line, "warm-up, %.0f s", now);
    else if (isfinite(duration))
        buffer_printf(&line, "%.0f of %g s%s", seconds, duration, seconds > duration ? ", draining" : "");
    else
        buffer_printf(&line, "%.0f s", seconds);
    buffer_printf(&line, ": %zu requests ended, %d failed, %d in flight", r->log->n_records, r->n_failed,
                  r->n_in_flight);
    if (r->n_input)
        buffer_printf(&line, "; %.1f output tokens/s", (double)r->n_output / seconds);
    if (r->n_cached)
        buffer_printf(&line, ", %.1f %% of input cached", 100 * (double)r->n_cached / (double)r->n_input);
    log_info("%s", line.data);
    buffer_free(&line);
}

static void stop(replay *r, double now) {
    r->over = true;
    r->log->n_cut_off = r->n_in_flight;
    if (!isnan(r->measured_from))
        r->log->measured_seconds = fmin(now - r->measured_from, r->options->schedule.duration);
    while (r->unwritten) {
        flight *f = r->unwritten;
        r->unwritten = f->next;
        flight_free(f);
    }
    client_cancel_all(r->client);
}

static void on_timer(void *user) {
    replay *r = user;
    double now = elapsed(r);
    if (*r->options->interrupted && !r->log->abort_reason)
        r->log->abort_reason = xstrdup("the run was interrupted");
    for (dispatch d; !r->log->abort_reason && schedule_take(r->schedule, now, &d);)
        enqueue(r, &d);
    schedule_phase phase = schedule_get_phase(r->schedule);
    if (r->log->abort_reason || phase == SCHEDULE_OVER) {
        stop(r, now);
        return;
    }
    if (r->unwritten)
        write_slice(r);
    if (!r->scraping && (phase == SCHEDULE_READY || now >= r->next_scrape)) {
        r->scraping = true;
        read_metrics(r);
    }
    if (now >= r->next_progress)
        show_progress(r, now);
    double wait = fmin(schedule_wake_time(r->schedule) - elapsed(r), tick_seconds);
    client_timer_set(r->timer, r->unwritten ? 0 : wait);
}

static void warn_of_long_traces(const trace_set *traces, const json_t *server_info) {
    double context = json_number_value(json_member(server_info, "max_model_len"));
    int32_t n_long = 0;
    for (int32_t i = 0; i < traces->n_traces; i++)
        n_long += context > 0 && traces->traces[i].peak_tokens > context;
    if (n_long)
        log_warning(
            "%d traces outgrow the server's context of %.0f tokens; --max-context-length leaves them out",
            n_long, context);
}

static void play(replay *r, const trace_set *traces) {
    json_call call;
    r->log->server_info = json_call_get_object(&call, r->client, "/server_info", PAGE_TIMEOUT_SECONDS);
    warn_of_long_traces(traces, r->log->server_info);
    if (!r->options->schedule.once)
        log_info("warming up %d lanes", r->options->schedule.n_lanes);
    struct timespec date;
    clock_gettime(CLOCK_REALTIME, &date);
    r->start = clock_seconds();
    r->log->start_unix = (double)date.tv_sec + (double)date.tv_nsec * 1e-9;
    r->schedule = schedule_new(traces, &r->options->schedule);
    r->timer = client_timer_new(r->client, on_timer, r);
    client_timer_set(r->timer, 0);
    client_run(r->client);
    if (r->log->metrics.n_readings && !*r->options->interrupted) {
        read_metrics(r);
        client_run(r->client);
    }
    client_timer_free(r->timer);
    schedule_free(r->schedule);
    buffer_free(&r->page);
}

bool replay_run(const replay_options *options, const trace_set *traces, const body_style *style,
                replay_log *log, kaon_error *err) {
    replay r = {.options = options,
                .style = style,
                .log = log,
                .client = client_open(&options->server, err),
                .measured_from = NAN,
                .next_scrape = INFINITY,
                .next_progress = 5};
    if (!r.client)
        return false;
    bool ok = client_reserve_connections(options->schedule.n_lanes, err);
    if (ok)
        play(&r, traces);
    client_close(r.client);
    return ok;
}

void replay_log_free(replay_log *log) {
    for (size_t i = 0; i < log->n_records; i++)
        free(log->records[i].failure);
    free(log->records);
    free(log->abort_reason);
    json_decref(log->server_info);
}
