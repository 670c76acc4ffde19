/* What the files of this folder share. */
#pragma once
#include "base/memory.h"
#include "base/numbers.h"
#include "bench/check/check.h"
#include "bench/check/findings.h"
#include "bench/recipe/schema.h"
#include "bench/results.h"

#define NO_FLAGS "an entry without a kaon: block has its flags in a launch script"

/* A point, and what the changelog's new entries ask of it. */
typedef struct {
    const recipe_point *point;
    bool under_review;
    bool selected, wants_throughput, wants_eval, wants_all_evals;
    bool appended_to; /* an append-only entry selects it */
} reviewed_point;

typedef struct {
    const check_request *request;
    findings *findings;
    recipe_set recipes;
    bool recipes_are_whole; /* every entry loaded */
    reviewed_point *points; /* [recipes.n_points] */
    yaml_file changelog;
    json_t *new_entries; /* of the changelog, those that are well-formed */
    json_t *base_loads;  /* the point_load_name of all in the base recipes; NULL without them */
    result_run results;
    bool has_results;
} review;

#define each_point(r, at)                                                                                    \
    for (reviewed_point * (at) = (r)->points; (at) < (r)->points + (r)->recipes.n_points; (at)++)

/* points.c. A load is a point at one concurrency: a multi-node point may have several. */
bool has_kaon_block(const recipe_point *p);
bool point_speculates(const recipe_point *p);
const char *point_scenario(const recipe_point *p);
int point_n_loads(const recipe_point *p);
int32_t point_load_conc(const recipe_point *p, int load);
int point_row_line(const recipe_point *p);
/* To be freed. */
char *point_load_name(const recipe_point *p, int load);
char *point_curve_name(const recipe_point *p);
/* A flag's JSON value, as a new reference; NULL if the point lacks it or it is not JSON. */
json_t *point_flag_json(const recipe_point *p, const char *flag);
/* A new array of the `additional-settings` of its workers. */
json_t *point_worker_settings(const recipe_point *p);
const result_point *point_result(const review *r, const recipe_point *p, int32_t conc);
bool is_result_of(const result_identity *id, const recipe_point *p, int32_t conc);

/* history.c */
int count_changelog_entries(const buffer *text);
/* False if the text is so unlike the format that its bytes cannot be compared with others. */
bool review_changelog_text(review *r, const buffer *text);
void review_entry_starts(review *r, const buffer *text);
/* Appends to `corrected` the index of each old entry whose link has changed. */
void review_history(review *r, const buffer *text, const buffer *base, json_t *corrected);

/* changelog.c. Fills new_entries, and marks the points that they select. */
void review_changelog(review *r);
bool entry_selects(const json_t *entry, const recipe_point *p);

/* changes.c. Fills base_loads. */
void review_changes(review *r);

/* dram.c */
int point_dram_ranks(const recipe_point *p);
/* The host memory that a point's flags ask for, over all its ranks; negative if they do not say. */
double point_dram_bytes(const recipe_point *p);
void review_dram_budget(review *r, const recipe_point *p);

/* The other items, a file each. */
void review_results(review *r);
void review_chat_template(review *r, const recipe_point *p);
void review_golden_acceptance(review *r, const recipe_point *p);
void review_draft_precision(review *r, const recipe_point *p);
void review_model_work(review *r, const recipe_point *p);
void review_deprecation(review *r);
void review_coverage(review *r);
void review_prose(review *r);
