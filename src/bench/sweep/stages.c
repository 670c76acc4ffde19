#include "bench/sweep/stages.h"

#include "base/clock.h"
#include "base/file.h"
#include "base/log.h"
#include "base/memory.h"
#include "bench/output.h"
#include "bench/sweep/commands.h"
#include "bench/sweep/records.h"
#include "bench/sweep/target.h"

#include <math.h>
#include <string.h>
#include <unistd.h>

typedef struct {
    const sweep_options *options;
    sweep_job *job;
    const recipe_point *point;
    progress *shown;
    const char *name; /* "load", "replay" or "eval" */
    char *logs, *server_log, *client_log;
    target server;
    json_t *server_command, *server_info; /* or NULL */
    json_t *commands;                     /* all that were started, as valid text */
} stage;

static void note_command(stage *s, const json_t *words) {
    json_t *texts = json_array();
    for (size_t i = 0; i < json_array_size(words); i++)
        json_array_append_new(texts, json_any_text(json_string_value(json_array_get(words, i))));
    json_array_append_new(s->commands, texts);
}

static bool reach_server(stage *s, bool forcing, kaon_error *err) {
    const sweep_options *o = s->options;
    progress_say(s->shown, o->url    ? "waiting for the server"
                           : forcing ? "starting the server"
                                     : "starting the eval's server");
    if (!o->url) {
        s->server_command = server_command(s->point, forcing);
        note_command(s, s->server_command);
    }
    if (o->url ? !target_join(&s->server, o->url, o->startup_seconds, err)
               : !target_start(&s->server, s->server_command, s->server_log, o->startup_seconds, err))
        return false;
    s->server_info = target_read(&s->server, "/server_info");
    return s->server_info || o->url ||
           (target_check(&s->server, err) && refuse_as(err, KAON_FAILED, "", "/server_info gave no answer"));
}

static bool wait_for_client(stage *s, child *c, double seconds, kaon_error *err) {
    for (double deadline = clock_seconds() + seconds; child_is_running(c); pause_briefly()) {
        if (!target_check(&s->server, err))
            return false;
        if (clock_seconds() > deadline)
            return refuse_as(err, KAON_FAILED, "", "the %s did not end within %g s", s->name, seconds);
        progress_tick(s->shown);
    }
    if (child_succeeded(c))
        return true;
    /* A dying server closes its sockets a moment before it can be seen to have ended. */
    enum { N_LOOKS = 10 };
    for (int i = 0; i < N_LOOKS && s->server.is_ours; i++, pause_briefly())
        if (!target_check(&s->server, err))
            return false;
    char *what = xsprintf("the %s", s->name);
    child_refuse(c, what, err);
    free(what);
    return false;
}

/* Takes the words over. *output is what the client wrote, or NULL, even if it failed. */
static bool run_client(stage *s, json_t *words, const char *file, double extra_seconds, json_t **output,
                       kaon_error *err) {
    char *path = xsprintf("%s/%s", s->logs, file);
    unlink(path);
    note_command(s, words);
    child c;
    bool ok = child_start(&c, words, s->client_log, err) &&
              wait_for_client(s, &c, s->options->point_seconds + extra_seconds, err);
    child_stop(&c);
    kaon_error unused;
    *output = json_read_object(path, ok ? err : &unused);
    json_decref(words);
    free(path);
    return ok && *output;
}

static double forced_length(const stage *s) {
    return json_number_value(json_member(s->server_info, "forced_acceptance_length"));
}

/* Another server's silence is not a no, so it is null. */
static void copy_mark(json_t *record, const stage *s, const char *key) {
    bool is_set = json_is_true(json_member(s->server_info, key));
    record_set(record, key, is_set || !s->options->url ? json_boolean(is_set) : json_null());
}

/* What the server says of itself. */
static json_t *new_result(const stage *s) {
    json_t *record = record_new(s->options, s->point), *device = json_member(s->server_info, "device");
    copy_mark(record, s, "random_weights");
    copy_mark(record, s, "short_prefill_tail");
    record_set(record, "forced_acceptance_length",
               forced_length(s) > 0 ? json_real(forced_length(s)) : json_null());
    record_set(record, "device", json_is_string(device) ? json_incref(device) : json_null());
    record_set(record, "commands", json_incref(s->commands));
    return record;
}

static double acceptance_length(stage *s) {
    if (!s->point->settings.speculation.method)
        return 1;
    if (forced_length(s) > 0)
        return forced_length(s);
    json_t *stats = target_read(&s->server, "/debug/mtp_stats");
    double measured = json_number_value(json_member(stats, "average_tokens_per_forward"));
    json_decref(stats);
    return measured;
}

static json_t *find_floor(stage *s, const json_t *raw) {
    double n_requests = json_number_value(json_member(raw, "completed"));
    floor_query query = {.server_command = s->server_command,
                         .device = json_string_value(json_member(s->server_info, "device")),
                         .n_clients = s->point->conc,
                         .input_len = json_number_value(json_member(raw, "total_input_tokens")) / n_requests,
                         .output_len =
                             json_number_value(json_member(raw, "total_output_tokens")) / n_requests,
                         .acceptance_length = acceptance_length(s)};
    kaon_error why = {.message = "the server did not give its device or its acceptance length"};
    json_t *found =
        query.device && query.acceptance_length >= 1 ? s->options->find_floor(&query, &why) : NULL;
    if (!found)
        log_warning("this point has no floor: %s", why.message);
    return found ? found : json_null();
}

/* Short replies raise the throughput, which counts the input, and lower the latency. */
static void judge_lengths(json_t *record, const json_t *raw) {
    static const double range_ratio = 0.8;
    double least_asked = floor(range_ratio * json_number_value(json_member(record, "osl")));
    double mean = json_number_value(json_member(raw, "total_output_tokens")) /
                  json_number_value(json_member(raw, "completed"));
    json_t *reasons = json_array();
    if (mean < least_asked)
        json_array_append_new(reasons,
                              json_sprintf("replies averaged %.1f tokens, and each asked for %.0f or "
                                           "more: is ignore_eos honoured?",
                                           mean, least_asked));
    record_set(record, "valid", json_boolean(!json_array_size(reasons)));
    record_set(record, "invalid_reasons", reasons);
}

static bool aggregate(stage *s, json_t *record, json_t *raw, kaon_error *err) {
    const recipe_point *p = s->point;
    record_set(record, "floor", json_null());
    if (p->agentic) {
        record_add_output(record, raw, p->n_gpus);
        return true;
    }
    record_set(record, "uses_chat_template", json_boolean(p->settings.load.chat_template));
    judge_lengths(record, raw);
    if (!s->options->url)
        record_set(record, "floor", find_floor(s, raw));
    return record_add_fixed(record, raw, p->n_gpus, err);
}

static bool run_load(stage *s, kaon_error *err) {
    const sweep_options *o = s->options;
    const recipe_point *p = s->point;
    if (!reach_server(s, true, err))
        return false;
    progress_say(s->shown, p->agentic ? "replaying traces" : "running the load");
    const char *file = p->agentic ? REPLAY_OUTPUT : LOAD_OUTPUT;
    json_t *raw, *record = new_result(s);
    bool ok = run_client(s, load_command(o, p, s->server.url, s->logs), file,
                         p->agentic ? p->settings.agentic.duration_s : 0, &raw, err) &&
              result_adopt_raw(o->folder, s->job->name, file, err) && aggregate(s, record, raw, err) &&
              result_write(o->folder, "agg", s->job->name, record, err);
    json_decref(raw);
    json_decref(record);
    return ok;
}

/* Takes the record over. */
static bool save_eval(stage *s, json_t *record, kaon_error *err) {
    record_note_eval_data(record, s->options);
    bool ok = result_write(s->options->folder, "eval", s->job->name, record, err);
    json_decref(record);
    return ok;
}

static bool waive_eval(stage *s, kaon_error *err) {
    double threshold = s->point->settings.eval.threshold;
    json_t *record = record_new(s->options, s->point);
    json_object_set_new(record, "task", json_string("gsm8k"));
    record_set(record, "random_weights", json_true());
    record_set(record, "threshold", threshold >= 0 ? json_real(threshold) : json_null());
    record_set(record, "verdict", json_string(eval_verdict_name(VERDICT_NOT_APPLICABLE)));
    return save_eval(s, record, err);
}

/* A score below the threshold is a result, and so is not tried again. */
static bool run_eval(stage *s, kaon_error *err) {
    if (!eval_needs_server(s->options, s->point))
        return waive_eval(s, err);
    if (!reach_server(s, false, err))
        return false;
    progress_say(s->shown, "running the eval");
    json_t *row;
    bool ok =
        run_client(s, eval_command(s->options, s->point, s->server.url, s->logs), EVAL_OUTPUT, 0, &row, err);
    const char *verdict = json_string_value(json_member(json_member(row, "kaon"), "verdict"));
    if (verdict) {
        s->job->gate_failed = strcmp(verdict, eval_verdict_name(VERDICT_FAILED)) == 0;
        if (s->job->gate_failed)
            log_warning("%s", err->message);
        json_t *record = new_result(s);
        record_add_output(record, row, 1);
        ok = save_eval(s, record, err);
    }
    json_decref(row);
    return ok;
}

static void save_failure(const stage *s, const kaon_error *cause) {
    json_t *record = record_new(s->options, s->point);
    record_set(record, "stage", json_string(s->name));
    record_set(record, "error", json_any_text(cause->message));
    record_set(record, "commands", json_incref(s->commands));
    record_set(record, "server_log", log_tail(s->server_log));
    record_set(record, "client_log", log_tail(s->client_log));
    kaon_error err;
    if (!result_write(s->options->folder, "failed", s->job->name, record, &err))
        log_error("%s", err.message);
    json_decref(record);
}

static bool run_stage(stage s, const char *name, bool (*run)(stage *, kaon_error *), kaon_error *err) {
    s.name = name;
    s.logs = logs_path(s.options->folder, s.job->name);
    s.server_log = xsprintf("%s/%s-server.log", s.logs, name);
    s.client_log = xsprintf("%s/%s.log", s.logs, name);
    s.commands = json_array();
    /* An earlier try's logs must not pass for this one's. */
    unlink(s.server_log);
    unlink(s.client_log);
    bool ok = folder_create(s.logs, err) && run(&s, err);
    /* A point keeps one failure, and its load's comes first. */
    bool yields = run == run_eval && result_has_failure(s.options->folder, s.job->name, false);
    if (ok)
        result_forget_failure(s.options->folder, s.job->name, run == run_eval);
    else if (!interruption() && !yields)
        save_failure(&s, err);
    target_close(&s.server);
    json_decref(s.commands);
    json_decref(s.server_info);
    json_decref(s.server_command);
    free(s.client_log);
    free(s.server_log);
    free(s.logs);
    return ok;
}

bool job_run(sweep_job *job, const sweep_options *o, progress *shown, kaon_error *err) {
    stage s = {.options = o, .job = job, .point = job->point, .shown = shown};
    if (job->needs_load) {
        if (!run_stage(s, s.point->agentic ? "replay" : "load", run_load, err))
            return false;
        progress_end_stage(shown);
        job->needs_load = false;
    }
    if (job->needs_eval) {
        if (!run_stage(s, "eval", run_eval, err))
            return false;
        progress_end_stage(shown);
        job->needs_eval = false;
    }
    return true;
}
