/* A parsed pattern. */
#pragma once
#include "text/grammar/effort.h"
#include "text/grammar/growing.h"

enum { LAST_CHAR = 0x10ffff, UNBOUNDED = INT32_MAX };

typedef struct {
    int32_t low, high; /* both included */
} char_range;

typedef enum { TERM_EMPTY, TERM_SET, TERM_BOTH, TERM_EITHER, TERM_REPEAT } term_kind;

typedef struct {
    term_kind kind;
    int32_t left, right; /* terms; a set has the ranges from left up to right */
    int32_t min, max;    /* repeats of left */
} pattern_term;

typedef struct {
    GROWING(pattern_term) terms;
    GROWING(char_range) ranges;
    int32_t root; /* matches the whole text */
} pattern_tree;

/* `text` is valid UTF-8. The tree must be freed even on failure. */
bool pattern_parse(pattern_tree *tree, const char *text, size_t len, kaon_error *err);
void pattern_tree_free(pattern_tree *tree);
