/* The JSON of a point's result files (docs/results.md). Functions that return JSON return a new value. */
#pragma once
#include "bench/results.h"
#include "bench/sweep/sweep.h"

/* One of InferenceX's text fields, or "". */
const char *point_text(const recipe_point *p, const char *field);
bool point_is_for_kaon(const recipe_point *p);

/* What every file of the point starts from: InferenceX's identity fields, and "kaon". */
json_t *record_new(const sweep_options *o, const recipe_point *p);
/* The fingerprint of the point that a result was measured for. */
const char *record_fingerprint(const result_identity *id);
/* Whether a result was measured on the server, and with the replacements, that the options name. */
bool record_has_sources(const result_identity *id, const sweep_options *o, const recipe_point *p);
/* Whether this build of Kaon served it. Which build measured another's server does not matter. */
bool record_has_build(const result_identity *id);
/* The questions of an eval are a source too, but do not concern the point's load. */
void record_note_eval_data(json_t *record, const sweep_options *o);
bool record_has_eval_data(const result_identity *id, const sweep_options *o);
/* Sets a member of "kaon", and takes the value over. */
void record_set(json_t *record, const char *key, json_t *value);

/* Adds the figures of a raw fixed-length result as InferenceX aggregates them. */
bool record_add_fixed(json_t *record, const json_t *raw, int32_t n_gpus, kaon_error *err);
/* Adds what a replay or an eval wrote. The record's own fields win. */
void record_add_output(json_t *record, json_t *output, int32_t n_gpus);
