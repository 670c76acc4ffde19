#include "bench/sweep/folder.h"

#include "base/file.h"
#include "base/log.h"
#include "base/memory.h"
#include "bench/output.h"
#include "bench/sweep/records.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/file.h>
#include <unistd.h>

int folder_lock(const char *folder, kaon_error *err) {
    if (!folder_create(folder, err))
        return -1;
    char *path = xsprintf("%s/.lock", folder);
    int fd = open(path, O_RDWR | O_CREAT | O_CLOEXEC, 0666);
    if (fd < 0 || flock(fd, LOCK_EX | LOCK_NB) != 0) {
        if (errno == EWOULDBLOCK)
            error_set(err, KAON_FAILED, "", "another sweep is using %s", folder);
        else
            error_set(err, KAON_FAILED, "", "cannot lock %s: %s", path, strerror(errno));
        if (fd >= 0)
            close(fd);
        fd = -1;
    }
    free(path);
    return fd;
}

static char *result_path(const char *folder, const char *kind, const char *name) {
    return xsprintf("%s/%s_%s.json", folder, kind, name);
}

char *logs_path(const char *folder, const char *name) {
    return xsprintf("%s/logs/%s", folder, name);
}

bool result_write(const char *folder, const char *kind, const char *name, json_t *record, kaon_error *err) {
    char *path = result_path(folder, kind, name);
    buffer text = {0};
    json_put_document(&text, record);
    bool ok = file_write(path, text.data, text.len, err);
    buffer_free(&text);
    free(path);
    return ok;
}

bool result_has_failure(const char *folder, const char *name, bool of_eval) {
    char *path = result_path(folder, "failed", name);
    result_run run = {0};
    kaon_error absent;
    bool found = results_read(&run, path, &absent) && run.n_failures && run.failures->of_eval == of_eval;
    results_free(&run);
    free(path);
    return found;
}

void result_forget_failure(const char *folder, const char *name, bool of_eval) {
    char *path = result_path(folder, "failed", name);
    if (result_has_failure(folder, name, of_eval))
        unlink(path);
    free(path);
}

typedef enum { KIND_LOAD, KIND_EVAL, KIND_FAILURE, N_KINDS } result_kind;
static const char *const kind_names[N_KINDS] = {"agg", "eval", "failed"};

/* A result file that was in the folder at the start. */
typedef struct {
    const result_identity *id;
    result_kind kind;
    char *name;
    bool gate_failed, stale;
    sweep_job *job; /* the chosen point that it was measured for, or NULL */
} found_result;

typedef struct {
    const sweep_options *options;
    const sweep_plan *plan;
    sweep_job *jobs;
    found_result *found;
    int32_t n_found;
    char *attic; /* where stale results go; NULL until there is one */
} resumption;

static void add_found(resumption *r, const result_identity *id, result_kind kind, bool gate_failed) {
    const char *name = strchr(basename(id->path), '_') + 1;
    r->found = xrealloc(r->found, (r->n_found + 1) * sizeof *r->found);
    r->found[r->n_found++] = (found_result){.id = id,
                                            .kind = kind,
                                            .name = xsprintf("%.*s", (int)(strrchr(name, '.') - name), name),
                                            .gate_failed = gate_failed};
}

static void list_found(resumption *r, const result_run *run) {
    for (int32_t i = 0; i < run->n_points; i++)
        add_found(r, &run->points[i].id, KIND_LOAD, false);
    for (int32_t i = 0; i < run->n_evals; i++)
        add_found(r, &run->evals[i].id, KIND_EVAL, run->evals[i].verdict == VERDICT_FAILED);
    for (int32_t i = 0; i < run->n_failures; i++)
        add_found(r, &run->failures[i].id, KIND_FAILURE, false);
}

static bool shares_settings(const result_identity *id, const recipe_point *p) {
    return strcmp(record_fingerprint(id), p->fingerprint) == 0;
}

/* Results of entries that were not chosen are left as they are. */
static bool judge(resumption *r, found_result *f, kaon_error *err) {
    const sweep_options *o = r->options;
    bool of_chosen_entry = false;
    for (sweep_job *job = r->jobs; job < r->jobs + r->plan->n_points; job++) {
        of_chosen_entry |= strcmp(f->id->recipe, job->point->key) == 0;
        if (shares_settings(f->id, job->point) && f->id->conc == job->point->conc)
            f->job = job;
    }
    if (!of_chosen_entry && !f->job)
        return true;
    const recipe_set *set = r->plan->set;
    const recipe_point *sibling = set->points;
    while (sibling < set->points + set->n_points && !shares_settings(f->id, sibling))
        sibling++;
    f->stale = sibling == set->points + set->n_points;
    bool skipped = f->kind == KIND_LOAD ? o->skip_loads : o->skip_evals;
    f->stale |= o->rerun && f->job && !skipped && f->kind != KIND_FAILURE;
    f->stale |= f->kind == KIND_EVAL && f->job && !skipped && !record_has_eval_data(f->id, o);
    /* Traces that are not named matter only to the points that would replay them. */
    bool comparable = f->job || !f->id->is_agentic || o->sources->traces;
    if (f->stale)
        return true;
    bool same_sources = !comparable || record_has_sources(f->id, o, sibling);
    if (same_sources && record_has_build(f->id))
        return true;
    f->stale = o->rerun || f->kind == KIND_FAILURE;
    return f->stale ||
           refuse(err, "%s was measured with another %s, another --output, or --rerun", f->id->path,
                  same_sources ? "build of Kaon; use that one"
                               : "--url, --model, --draft-model, --traces or --served-model-name; "
                                 "give the same ones");
}

static bool open_attic(resumption *r, kaon_error *err) {
    for (int n = 1; !r->attic || folder_exists(r->attic); n++) {
        free(r->attic);
        r->attic = xsprintf("%s/superseded/%d", r->options->folder, n);
    }
    log_info("moving results that no longer hold to %s", r->attic);
    char *logs = logs_path(r->attic, "");
    bool ok = folder_create(logs, err);
    free(logs);
    return ok;
}

/* Frees both paths. */
static bool move_if_there(char *from, char *to, kaon_error *err) {
    bool ok = rename(from, to) == 0 || errno == ENOENT ||
              refuse_as(err, KAON_FAILED, "", "cannot move %s to %s: %s", from, to, strerror(errno));
    free(from);
    free(to);
    return ok;
}

bool result_adopt_raw(const char *folder, const char *name, const char *file, kaon_error *err) {
    return move_if_there(xsprintf("%s/logs/%s/%s", folder, name, file), result_path(folder, "raw", name),
                         err);
}

static bool is_name_kept(const resumption *r, const char *name) {
    for (const found_result *f = r->found; f < r->found + r->n_found; f++)
        if (!f->stale && strcmp(f->name, name) == 0)
            return true;
    return false;
}

static bool set_aside(resumption *r, const found_result *f, kaon_error *err) {
    const char *folder = r->options->folder, *kind = kind_names[f->kind];
    return (r->attic || open_attic(r, err)) &&
           move_if_there(result_path(folder, kind, f->name), result_path(r->attic, kind, f->name), err) &&
           (f->kind != KIND_LOAD ||
            move_if_there(result_path(folder, "raw", f->name), result_path(r->attic, "raw", f->name), err)) &&
           (is_name_kept(r, f->name) ||
            move_if_there(logs_path(folder, f->name), logs_path(r->attic, f->name), err));
}

static void credit(const found_result *f) {
    sweep_job *job = f->job;
    job->name = job->name ? job->name : xstrdup(f->name);
    job->needs_load &= f->kind != KIND_LOAD;
    job->needs_eval &= f->kind != KIND_EVAL;
    job->gate_failed |= f->gate_failed;
}

/* Points that differ only in their flags are numbered in order, so a new row can take an old one's name. */
static void choose_name(const resumption *r, sweep_job *job) {
    job->name = xstrdup(job->point->name);
    for (int n = 2; is_name_kept(r, job->name); n++) {
        free(job->name);
        job->name = xsprintf("%s~%d", job->point->name, n);
    }
}

bool folder_resume(sweep_job *jobs, const sweep_options *o, const sweep_plan *plan, kaon_error *err) {
    for (int32_t i = 0; i < plan->n_points; i++)
        jobs[i] = (sweep_job){.point = plan->points[i],
                              .needs_load = !o->skip_loads,
                              .needs_eval = plan->points[i]->eval_conc && !o->skip_evals};
    resumption r = {.options = o, .plan = plan, .jobs = jobs};
    result_run run = {0};
    bool ok = results_read(&run, o->folder, err);
    if (ok)
        list_found(&r, &run);
    for (int32_t i = 0; ok && i < r.n_found; i++)
        ok = judge(&r, &r.found[i], err);
    for (int32_t i = 0; ok && i < r.n_found; i++) {
        if (r.found[i].stale)
            ok = set_aside(&r, &r.found[i], err);
        else if (r.found[i].job)
            credit(&r.found[i]);
    }
    for (int32_t i = 0; i < plan->n_points; i++)
        if (!jobs[i].name)
            choose_name(&r, &jobs[i]);
    for (int32_t i = 0; i < r.n_found; i++)
        free(r.found[i].name);
    free(r.found);
    free(r.attic);
    results_free(&run);
    return ok;
}
