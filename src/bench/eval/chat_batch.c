#include "bench/eval/chat_batch.h"

#include "base/log.h"
#include "base/memory.h"
#include "base/numbers.h"
#include "bench/json_call.h"

#include <string.h>

static const double FIRST_PAUSE_SECONDS = 0.5;
enum { MAX_DOUBLINGS = 5 };

typedef struct batch_run batch_run;

typedef struct {
    batch_run *run;
    client_timer *pause;
    json_call call;
    char *body;
    int32_t index, n_retries;
} lane;

struct batch_run {
    const chat_batch *batch;
    client *client;
    lane *lanes;
    int32_t n_lanes, n_started;
    int32_t failed_index; /* -1 while all is well */
    kaon_error *err;
};

static void send_body(void *user) {
    lane *l = user;
    if (l->run->failed_index < 0)
        json_call_send(&l->call, l->run->client,
                       (client_request){.path = "/v1/chat/completions", .body = l->body});
}

static void start_next(lane *l) {
    batch_run *run = l->run;
    if (run->n_started == run->batch->n_requests)
        return;
    l->index = run->n_started++;
    l->n_retries = 0;
    json_t *body = run->batch->build(run->batch->user, l->index);
    free(l->body);
    l->body = json_dumps(body, JSON_COMPACT);
    json_decref(body);
    send_body(l);
}

static bool read_reply(chat_reply *out, const json_t *reply, kaon_error *err) {
    const json_t *choice = json_array_get(json_object_get(reply, "choices"), 0);
    const json_t *message = json_object_get(choice, "message");
    if (!json_is_object(message)) {
        const char *said = json_string_value(json_object_get(json_object_get(reply, "error"), "message"));
        return refuse(err, "the reply has no choices[0].message%s%s", said ? ": " : "", said ? said : "");
    }
    out->content = json_member(message, "content");
    if (out->content && !json_is_string(out->content))
        return refuse(err, "the reply's content is %s, not a string", json_kind(out->content));
    const json_t *reasoning = json_member(message, "reasoning_content");
    reasoning = json_string_length(reasoning) ? reasoning : json_member(message, "reasoning");
    out->reasoning = json_is_string(reasoning) ? reasoning : NULL;
    out->usage = json_member(reply, "usage");
    const char *reason = out->finish_reason = json_string_value(json_object_get(choice, "finish_reason"));
    /* What a server gave up on is not the model's answer. */
    if (reason && (strcmp(reason, "error") == 0 || strcmp(reason, "abort") == 0))
        return refuse(err, "the reply's finish_reason is \"%s\"", reason);
    return true;
}

static bool may_pass(int status) {
    return status < 300 || status == 408 || status == 429 || status >= 500;
}

static void give_up(lane *l) {
    batch_run *run = l->run;
    run->failed_index = l->index;
    error_set(run->err, KAON_FAILED, "", "%s", l->call.failure.message);
    if (l->n_retries)
        error_prefix(run->err, "after %d tries", l->n_retries + 1);
    client_cancel_all(run->client);
    /* Lanes that are pausing wake now, and find the run over. */
    for (int32_t i = 0; i < run->n_lanes; i++)
        client_timer_set(run->lanes[i].pause, 0);
}

static void settle(lane *l, const json_t *reply) {
    const chat_batch *batch = l->run->batch;
    chat_reply read = {.n_retries = l->n_retries};
    if (reply && read_reply(&read, reply, &l->call.failure)) {
        batch->take(batch->user, l->index, &read);
        start_next(l);
    } else if (may_pass(l->call.status) && l->n_retries < batch->max_retries) {
        log_warning("request %d: %s; trying again", l->index + 1, l->call.failure.message);
        client_timer_set(l->pause, FIRST_PAUSE_SECONDS * (1 << min_int(l->n_retries++, MAX_DOUBLINGS)));
    } else {
        give_up(l);
    }
}

static void on_end(void *user) {
    lane *l = user;
    json_t *reply = l->call.reply;
    if (l->run->failed_index < 0)
        settle(l, reply);
    json_decref(reply);
}

bool chat_batch_run(const chat_batch *batch, client *c, int32_t *failed_index, kaon_error *err) {
    batch_run run = {.batch = batch, .client = c, .failed_index = -1, .err = err};
    run.n_lanes = min_int(batch->concurrency, batch->n_requests);
    *failed_index = -1;
    if (!client_reserve_connections(run.n_lanes, err))
        return false;
    run.lanes = xcalloc((size_t)run.n_lanes, sizeof *run.lanes);
    for (lane *l = run.lanes; l < run.lanes + run.n_lanes; l++) {
        *l = (lane){
            .run = &run, .pause = client_timer_new(c, send_body, l), .call = {.on_end = on_end, .user = l}};
        start_next(l);
    }
    client_run(c);
    for (int32_t i = 0; i < run.n_lanes; i++) {
        client_timer_free(run.lanes[i].pause);
        free(run.lanes[i].body);
    }
    free(run.lanes);
    *failed_index = run.failed_index;
    return run.failed_index < 0;
}
