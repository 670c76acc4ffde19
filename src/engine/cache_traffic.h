/* Carries the cache's copies and transfers to a runner, and their ends back. */
#pragma once
#include "cache/cache.h"
#include "engine/runner.h"

typedef struct {
    cache *cache;
    runner *runner;
    double last_progress[N_DIRECTIONS];
} cache_traffic;

/* Launches the plan, or nothing if it is NULL, with the cache's work in its right place around it. */
void traffic_launch(cache_traffic *t, const step_plan *plan);
/* Ends the transfers that are over, and gives up on those that have stalled. `now` is in seconds. */
void traffic_poll(cache_traffic *t, double now);
