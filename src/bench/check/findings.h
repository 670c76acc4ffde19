/* What the checks have found, and the outcomes that follow from it. */
#pragma once
#include "base/buffer.h"
#include "bench/recipe/recipe.h"

/* A topic is a review_item, or one of these, which no recipe can waive. */
enum { TOPIC_SCHEMA = N_REVIEW_ITEMS, TOPIC_CHANGELOG_RULES, N_TOPICS };

/* A topic ends with the first of these that it has a note of, and is skipped if it has none. */
typedef enum { FAILED, WAIVED, SKIPPED, PASSED, N_OUTCOMES } outcome;

/* Starts zeroed. */
typedef struct {
    json_t *notes[N_TOPICS][N_OUTCOMES]; /* text -> how many points it counts */
} findings;

/* Equal notes are kept once. */
void note(findings *f, int topic, outcome kind, const char *format, ...) PRINTF_LIKE(4);
/* The same, and the report says for how many points it was made. */
void note_point(findings *f, int topic, outcome kind, const char *format, ...) PRINTF_LIKE(4);
void note_at(findings *f, int topic, outcome kind, const char *path, int line, const char *format, ...)
    PRINTF_LIKE(6);

/* What a fault of this point counts as: WAIVED or FAILED. */
outcome fault_outcome(const recipe_point *p, review_item item);
#define note_fault(f, item, p, line, ...)                                                                    \
    note_at(f, item, fault_outcome(p, item), (p)->file->path, line, __VA_ARGS__)

bool has_notes(const findings *f, int topic);
/* Fails with the names of the topics that failed. */
bool findings_report(const findings *f, buffer *report, kaon_error *err);
void findings_free(findings *f);
