/* What the tests of the indexer share: a full sort, and selections that are judged by it. */
#pragma once
#include "harness.h"

/* Stays inside the selection's buffers wherever nothing is listed. */
enum { NOT_LISTED = -1 };

/* The best min(n_keys, top_k) positions, rising. The caller frees them. */
int32_t *winners_by_sort(const float *scores, int32_t n_keys, int32_t top_k);

int32_t keys_seen_by(const step_seq *seq, int32_t index);
/* With one row more, as a guard. */
selection new_selection(device *d, int32_t n_rows, int32_t top_k);
/* `words` and `scores`, which is [n_rows][stride], are the host's. */
void judge_selection(device *d, const selection *got, const batch *b, const int32_t *words,
                     const float *scores, int64_t stride);
