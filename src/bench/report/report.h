/* Runs laid side by side, and the three forms in which they are shown. */
#pragma once
#include "base/buffer.h"
#include "bench/results.h"

typedef struct {
    char *folder; /* resolved */
    char *label;  /* as much of its end as tells it from the others */
    result_run results;
} report_run;

/* One curve of one run. */
typedef struct {
    const report_run *run;
    const result_curve *curve;
    const result_identity *id; /* of its first point */
    char *name;                /* "kaon · h100 · mtp", with whatever else tells it from its neighbours */
    int32_t style;             /* the same setup has the same colour and shape in every scenario */
    int32_t n_failed;
} report_series;

/* The curves that share a chart: one family of models under one load. */
typedef struct {
    const char *model;
    const report_series *series;
    int32_t n_series;
} report_scenario;

typedef struct {
    const report_run *run;
    const char *recipe, *item, *reason;
} report_waiver;

typedef struct {
    report_run *runs;
    report_series *series;
    report_scenario *scenarios;
    report_waiver *waivers; /* each one once */
    int32_t n_runs, n_series, n_scenarios, n_waivers;
} report;

/* Each folder is a run, and so are the single files of one folder. Free the report even after an error. */
bool report_read(report *r, const char *const *paths, int32_t n_paths, kaon_error *err);
void report_free(report *r);

void report_write_terminal(buffer *out, const report *r);
void report_write_csv(buffer *out, const report *r);
void report_write_page(buffer *out, const report *r);
