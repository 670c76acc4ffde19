#include "bench/sweep/sweep.h"

#include "base/clock.h"
#include "base/log.h"
#include "base/memory.h"
#include "bench/output.h"
#include "bench/report/report.h"
#include "bench/sweep/child.h"
#include "bench/sweep/stages.h"

#include <stdio.h>
#include <unistd.h>

static bool is_pending(const sweep_job *job) {
    return job->needs_load || job->needs_eval;
}

static int32_t count_pending(const sweep_job *jobs, int32_t n_jobs) {
    int32_t n = 0;
    for (int32_t i = 0; i < n_jobs; i++)
        n += is_pending(&jobs[i]);
    return n;
}

static void run_jobs(sweep_job *jobs, int32_t n_jobs, const sweep_options *o) {
    log_info("%d of %d points to run, in %s", count_pending(jobs, n_jobs), n_jobs, o->folder);
    if (o->url)
        log_info("measuring %s as it is: no server flag of the recipe applies", o->url);
    progress shown = {.jobs = jobs, .n_jobs = n_jobs};
    for (sweep_job *job = jobs; job < jobs + n_jobs && !interruption(); job++) {
        kaon_error err;
        progress_begin_job(&shown, job);
        if (!job_run(job, o, &shown, &err) && !interruption())
            log_error("%s: %s", job->name, err.message);
    }
}

static bool write_form(const report *r, void (*write)(buffer *, const report *), const char *folder,
                       const char *name, kaon_error *err) {
    buffer text = {0};
    write(&text, r);
    char *path = xsprintf("%s/%s", folder, name);
    bool ok = output_save(path, &text, err);
    free(path);
    return ok;
}

static bool write_report(const char *folder, kaon_error *err) {
    report r;
    bool ok = report_read(&r, &folder, 1, err) &&
              write_form(&r, report_write_page, folder, "report.html", err) &&
              write_form(&r, report_write_csv, folder, "report.csv", err);
    if (ok) {
        buffer table = {0};
        report_write_terminal(&table, &r);
        fputs(table.data, stdout);
        fflush(stdout);
        buffer_free(&table);
    }
    report_free(&r);
    return ok;
}

static bool conclude(const sweep_job *jobs, int32_t n_jobs, const sweep_options *o, kaon_error *err) {
    int32_t n_left = count_pending(jobs, n_jobs), n_below = 0;
    for (int32_t i = 0; i < n_jobs; i++)
        n_below += jobs[i].gate_failed;
    bool reported = write_report(o->folder, err);
    if (interruption())
        return refuse_as(err, KAON_FAILED, "", "interrupted with %d of %d points left; %s resumes", n_left,
                         n_jobs, o->rerun ? "the same command without --rerun" : "the same command");
    if (!reported)
        return false;
    if (n_left)
        return refuse_as(err, KAON_FAILED, "", "%d of %d points failed; see failed_*.json and logs/ in %s",
                         n_left, n_jobs, o->folder);
    return !n_below ||
           refuse_as(err, KAON_FAILED, "", "the accuracy gate failed at %d of %d points", n_below, n_jobs);
}

bool sweep_run(const sweep_options *o, const sweep_plan *plan, kaon_error *err) {
    int lock = folder_lock(o->folder, err);
    if (lock < 0)
        return false;
    catch_interruptions();
    double started_at = clock_seconds();
    sweep_job *jobs = xcalloc(plan->n_points, sizeof *jobs);
    bool ok = folder_resume(jobs, o, plan, err);
    if (ok) {
        run_jobs(jobs, plan->n_points, o);
        log_info("the sweep took %s", describe_duration(clock_seconds() - started_at).text);
        ok = conclude(jobs, plan->n_points, o, err);
    }
    for (int32_t i = 0; i < plan->n_points; i++)
        free(jobs[i].name);
    free(jobs);
    close(lock);
    return ok;
}
