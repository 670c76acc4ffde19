/* Runs the points of recipes and writes their results. docs/benchmarking.md describes it. */
#pragma once
#include "bench/recipe/recipe.h"

/* A fixed-length load that one of our servers has just carried. */
typedef struct {
    const json_t *server_command; /* "kaon", "serve", ... */
    const char *device;           /* as the server names it */
    int32_t n_clients;
    double input_len, output_len; /* means */
    double acceptance_length;     /* 1 without speculation */
} floor_query;

typedef struct {
    const char *folder;
    const recipe_sources *sources;
    const char *url;               /* someone else's server, or NULL */
    const char *served_model_name; /* on that server, or NULL for the recipe's */
    bool skip_loads, skip_evals, rerun;
    double startup_seconds, point_seconds;
    /* A new object for "kaon": "floor", or NULL with the reason. */
    json_t *(*find_floor)(const floor_query *query, kaon_error *err);
} sweep_options;

typedef struct {
    const recipe_set *set;
    const recipe_point **points; /* the chosen ones */
    int32_t n_points;
} sweep_plan;

/* Fails, naming the line, if a point cannot run here or lacks its files. */
bool sweep_check(const sweep_options *o, const sweep_plan *plan, kaon_error *err);
/* The commands that it would run, quoted for a shell. */
void sweep_print(const sweep_options *o, const sweep_plan *plan);
/* Runs what the folder lacks and writes the report. Fails if a point or an accuracy gate did, or if a signal
 * came, which interruption() then gives. */
bool sweep_run(const sweep_options *o, const sweep_plan *plan, kaon_error *err);
