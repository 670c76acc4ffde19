#include "bench/sweep/progress.h"

#include "base/buffer.h"
#include "base/clock.h"
#include "base/log.h"

#include <math.h>
#include <stdio.h>

enum { REPEAT_SECONDS = 30 };

duration_text describe_duration(double seconds) {
    duration_text out;
    long minutes = lround(seconds / 60);
    if (seconds < 120)
        snprintf(out.text, sizeof out.text, "%.0f s", seconds);
    else if (minutes < 60)
        snprintf(out.text, sizeof out.text, "%ld min", minutes);
    else
        snprintf(out.text, sizeof out.text, "%ld h %02ld min", minutes / 60, minutes % 60);
    return out;
}

static work_kind next_work(const sweep_job *job) {
    return !job->needs_load ? WORK_EVAL : job->point->agentic ? WORK_REPLAY : WORK_FIXED;
}

/* What a stage's time is taken to be proportional to. A client's tokens come one after another, and each
 * comes more slowly in a larger batch. */
static double amount_of(const recipe_point *p, work_kind kind) {
    if (kind != WORK_FIXED)
        return kind == WORK_REPLAY ? p->settings.agentic.duration_s : 1;
    double n_requests = p->settings.load.prompts_per_client + p->settings.load.warmups_per_client;
    return n_requests * json_number_value(json_member(p->fields, "osl")) * cbrt(p->conc);
}

static double expected_seconds(const progress *p, const sweep_job *job, work_kind kind) {
    static const double first_rates[N_WORKS] = {[WORK_FIXED] = NAN, [WORK_REPLAY] = 1, [WORK_EVAL] = 0};
    double rate = p->amounts[kind] > 0 ? p->seconds[kind] / p->amounts[kind] : first_rates[kind];
    return rate * amount_of(job->point, kind);
}

/* NAN while fixed-length points are left and none has ended. */
static double seconds_left(const progress *p, double spent) {
    double left = 0;
    for (const sweep_job *job = p->current; job < p->jobs + p->n_jobs; job++)
        left += (job->needs_load ? expected_seconds(p, job, next_work(job)) : 0) +
                (job->needs_eval ? expected_seconds(p, job, WORK_EVAL) : 0);
    return left - fmin(spent, expected_seconds(p, p->current, next_work(p->current)));
}

void progress_begin_job(progress *p, const sweep_job *job) {
    p->current = job;
    p->stage_started_at = clock_seconds();
}

static bool has_untimed_evals(const progress *p) {
    bool any = false;
    for (const sweep_job *job = p->current; job < p->jobs + p->n_jobs; job++)
        any |= job->needs_eval && !job->point->settings.random_weights;
    return any && p->amounts[WORK_EVAL] == 0;
}

void progress_say(progress *p, const char *doing) {
    p->doing = doing;
    p->said_at = clock_seconds();
    double spent = p->said_at - p->stage_started_at, left = seconds_left(p, spent);
    buffer line = {0};
    buffer_puts(&line, doing);
    if (spent >= REPEAT_SECONDS)
        buffer_printf(&line, " (%s so far)", describe_duration(spent).text);
    if (left >= 1)
        buffer_printf(&line, "; about %s left%s", describe_duration(left).text,
                      has_untimed_evals(p) ? ", besides evals" : "");
    log_info("[%d/%d] %s: %s", (int)(p->current - p->jobs) + 1, p->n_jobs, p->current->name, line.data);
    buffer_free(&line);
}

void progress_tick(progress *p) {
    if (clock_seconds() - p->said_at >= REPEAT_SECONDS)
        progress_say(p, p->doing);
}

void progress_end_stage(progress *p) {
    work_kind kind = next_work(p->current);
    p->seconds[kind] += clock_seconds() - p->stage_started_at;
    p->amounts[kind] += amount_of(p->current->point, kind);
    p->stage_started_at = clock_seconds();
}
