/* A run's folder: who holds it, what it already has, and where results go. Nothing measured is deleted. */
#pragma once
#include "bench/sweep/sweep.h"

/* A chosen point, and what is left to do for it. */
typedef struct {
    const recipe_point *point;
    char *name; /* in file names: the point's, unless another point's results have that */
    bool needs_load, needs_eval;
    bool gate_failed;
} sweep_job;

/* Creates the folder. Gives a descriptor that holds it until it is closed, or -1. */
int folder_lock(const char *folder, kaon_error *err);
/* Fills a job for each of the plan's points, and moves the results that no longer hold to superseded/. */
bool folder_resume(sweep_job *jobs, const sweep_options *o, const sweep_plan *plan, kaon_error *err);

/* The caller frees it. */
char *logs_path(const char *folder, const char *name);
/* `kind` is "agg", "eval" or "failed". */
bool result_write(const char *folder, const char *kind, const char *name, json_t *record, kaon_error *err);
/* Makes a file among the logs the raw result. */
bool result_adopt_raw(const char *folder, const char *name, const char *file, kaon_error *err);
bool result_has_failure(const char *folder, const char *name, bool of_eval);
/* A failure of the point's other stage still holds, and stays. */
void result_forget_failure(const char *folder, const char *name, bool of_eval);
