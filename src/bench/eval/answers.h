/* GSM8K's two ways of finding the answer in a reply, and the form in which answers are compared. */
#pragma once
#include "base/error.h"

typedef enum { MATCH_STRICT, MATCH_FLEXIBLE, N_MATCHES } match_kind;

extern const char *const match_names[N_MATCHES];

/* The last match as it was written, to be freed; NULL if there is none. The text may hold NUL. */
char *answer_extract(match_kind kind, const char *text, size_t len);
/* Without commas, dollar signs, all up to the last "#### ", and one final period. To be freed. */
char *answer_normalise(const char *text);
