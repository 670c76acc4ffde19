/* Which point is running, and how long the rest may take. */
#pragma once
#include "bench/sweep/folder.h"

typedef enum { WORK_FIXED, WORK_REPLAY, WORK_EVAL, N_WORKS } work_kind;

typedef struct {
    const sweep_job *jobs, *current;
    int32_t n_jobs;
    const char *doing;
    double stage_started_at, said_at;
    double seconds[N_WORKS], amounts[N_WORKS]; /* of the stages that have ended */
} progress;

void progress_begin_job(progress *p, const sweep_job *job);
/* `doing` must last. */
void progress_say(progress *p, const char *doing);
/* Says it again if that was long ago. */
void progress_tick(progress *p);
/* Call it while the job still needs the stage. */
void progress_end_stage(progress *p);

typedef struct {
    char text[32];
} duration_text;

/* "45 s", "12 min", "3 h 05 min" */
duration_text describe_duration(double seconds);
