/* Plays traces against a server, and keeps a record of each request. */
#pragma once
#include "bench/agentx/body.h"
#include "bench/agentx/server_metrics.h"
#include "bench/client.h"

#include <signal.h>

typedef struct {
    client_options server;
    schedule_options schedule;
    const char *model, *input_path;
    int32_t max_context; /* or 0 */
    const volatile sig_atomic_t *interrupted;
} replay_options;

/* Times are seconds from the start of the replay. */
typedef struct {
    dispatch dispatch;
    double sent_at, first_token_at, last_token_at, ended_at;
    int32_t n_input, n_output; /* by the server's count */
    int32_t n_cached;          /* -1 if it did not say */
    char *failure;             /* or NULL */
    bool overflowed;           /* it failed as too long for the context */
} request_record;

typedef struct {
    request_record *records; /* of the requests that ended, in that order */
    size_t n_records, capacity;
    int32_t n_cut_off; /* still running when the replay ended */
    double start_unix;
    double measured_seconds; /* without the drain */
    char *abort_reason;      /* or NULL */
    json_t *server_info;     /* or NULL */
    server_metrics metrics;
} replay_log;

/* False if it could not start. Whatever goes wrong later is in the log. */
bool replay_run(const replay_options *options, const trace_set *traces, const body_style *style,
                replay_log *log, kaon_error *err);
void replay_log_free(replay_log *log);
