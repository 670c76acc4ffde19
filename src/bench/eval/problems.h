/* A file of problems in GSM8K's format: JSON lines of {"question": ..., "answer": "... #### 18"}. */
#pragma once
#include "base/buffer.h"

typedef struct {
    char *question, *answer;
    char *reference; /* the answer's number, normalised */
    int line;
} problem;

typedef struct {
    char *path;
    problem *items;
    int32_t n, capacity;
} problem_set;

/* Errors read "PATH:LINE: cause". The set starts zeroed, and must be freed whether or not this succeeds. */
bool problems_read(problem_set *set, const char *path, kaon_error *err);
void problems_free(problem_set *set);

bool problem_equals(const problem *a, const problem *b);
