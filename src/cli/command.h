/* A command is one file that defines one of these, and a row of the table in main.c. */
#pragma once
#include "base/numbers.h"
#include "cli/options.h"

typedef struct {
    const char *name; /* one word, or two: "bench load" */
    const char *summary;
    bool takes_engine_options;
    option_table options; /* its own, if any */
    size_t settings_size; /* of the struct that they fill, which starts zeroed ... */
    const void *initial;  /* ... or as a copy of this */
    /* `engine` holds the defaults unless takes_engine_options is set. */
    bool (*run)(const kaon_options *engine, const void *settings, kaon_error *err);
    /* What the other ranks do while rank 0 runs. NULL if the command starts and joins no ranks. */
    bool (*follow)(const kaon_options *engine, const void *settings, kaon_error *err);
    /* Whether the settings ask for one process, whatever -tp says. NULL if none do. */
    bool (*stays_alone)(const void *settings);
} command;

extern const command serve_command, run_command, download_command, bench_load_command;
extern const command bench_agentx_command, bench_sweep_command;
extern const command eval_gsm8k_command;
extern const command plan_command, bench_step_command, bench_acceptance_command;
extern const command recipe_expand_command, recipe_check_command, report_command;

/* Fills a kaon_options. */
extern const option_table engine_options;
