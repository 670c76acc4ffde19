/* The runner that executes plans with a model on a device. Only benchmarks and tests look inside. */
#pragma once
#include "engine/deployment.h"
#include "engine/host_tier.h"
#include "engine/runner.h"

enum { MAX_GRAPHS = 96 };

typedef struct {
    int32_t n_seqs;
    void *graph;
} decode_graph;

typedef struct {
    runner base;
    deployment deployment;
    device *device;
    int32_t n_on_card; /* the ranks that share a GPU's memory, with this one */
    step_tables tables;
    host_tier *host_tier; /* or NULL */
    /* A plan travels as [max_seqs] step_seq and then its words; a result as [max_seqs] n_kept, as many
     * sets of drafts, their confidences if it has any, and its outputs. */
    step_seq *host_plans[STEPS_IN_FLIGHT];
    int32_t *host_results[STEPS_IN_FLIGHT];
    bool *is_tainted[STEPS_IN_FLIGHT]; /* [max_seqs] NULL unless prefills are checked */
    uint64_t n_launched, n_collected;
    decode_graph graphs[MAX_GRAPHS]; /* by rising size */
    int n_graphs;
} model_runner;

extern const step_sampling greedy_sampling;

/* Allocates the tables and the pool, and sets the runner's limits. */
bool model_runner_allocate(model_runner *r, int64_t free_at_start, kaon_error *err);
/* What one rank's pool may take of a device that had `free_at_start` bytes free and has `free_now`. */
int64_t model_runner_pool_budget(const deployment *p, int64_t total_bytes, int64_t free_at_start,
                                 int64_t free_now, int32_t n_on_card);
/* Captures the decode graphs and runs each kind of step once, so that no request pays for a first time. */
bool model_runner_prepare(model_runner *r, kaon_error *err);

void model_runner_launch(runner *base, const step_plan *plan);
bool model_runner_collect(runner *base, step_result *result, kaon_error *err);
void model_runner_copy(runner *base, const pool_copy *copies, int32_t n_copies);
