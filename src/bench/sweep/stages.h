/* The two stages of a point, each on a server of its own: the load, and the eval. */
#pragma once
#include "bench/sweep/folder.h"
#include "bench/sweep/progress.h"

/* Runs what the job needs and writes its results. On a failure it writes failed_NAME.json, unless the sweep
 * was interrupted. */
bool job_run(sweep_job *job, const sweep_options *o, progress *shown, kaon_error *err);
