/* Golden acceptance lengths: looked up, never interpolated. */
#pragma once
#include "base/error.h"

typedef struct {
    const char *model;              /* an id or folder, whose last part is a file's model key */
    const char *prefix, *precision; /* the recipe's, by which InferenceX names its files. May be NULL */
    const char *method;
    const char *variant;  /* of the draft. NULL: "native" */
    const char *sampling; /* SAMPLER-VERIFIER. NULL: "default-default" */
    bool thinking_off;
    int32_t k;
    const char *path; /* a file or a folder of them. NULL: the built-in table */
} golden_query;

typedef struct {
    double length;
    char source[320]; /* the file's name, or the credit of the built-in figure */
} golden_cell;

bool golden_lookup(golden_cell *out, const golden_query *query, kaon_error *err);
/* The built-in length of a model with thinking on, whatever its draft; 0 if there is none. */
double golden_built_in_length(const char *model, int32_t k);
