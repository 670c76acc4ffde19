/* What the files of the indexer share. Rows are scored and selected a wave at a time, which bounds the scores
 * that exist at once. */
#pragma once
#include "ops/cpu/cpu.h"

enum {
    WAVE_ROWS = 64,
    GROUP_ROWS = MAX_DECODE_ROWS, /* so many rows of a sequence share each load of a key */
    MAX_INDEX_DIM = 512,
};

typedef struct {
    const step_seq *seq;
    int32_t row, n_keys;
    float *scores; /* [n_keys] */
} wave_row;

/* The rows of a sequence are consecutive. */
typedef struct {
    const batch *b;
    int32_t n_rows;
    wave_row rows[WAVE_ROWS];
} wave;

typedef struct {
    const index_layer *layer;
    activation *queries, *head_weights;
} index_queries;

/* A row sees its own key and all before it. Padding sees none. */
static inline int32_t keys_seen(const step_seq *seq, int32_t row) {
    return seq->seat < 0 ? 0 : seq->position + row - seq->first_row + 1;
}

static inline int32_t turned_dims(const index_layer *layer) {
    return layer->inv_freq ? layer->rotary_dim : 0;
}

/* index_cache.c */
/* The least power of two that brings the values and `least` within E4M3's 448. NaN if one is not finite: the
 * rounded values do not keep their own. */
float index_scale(const float *values, int32_t count, float least);
void write_index_keys(device *d, activation *keys, const index_layer *layer, const batch *b);
/* The first n_keys of the page that starts at `position`, as floats. */
void widen_index_keys(float *keys, const batch *b, const step_seq *seq, const index_layer *layer,
                      int32_t position, int32_t n_keys);

/* index_scores.c */
int64_t scoring_bytes(const index_layer *layer);
int64_t scoring_thread_bytes(const index_layer *layer);
void score_wave(device *d, const wave *w, const index_queries *in, void *scratch);

/* index_select.c */
/* Sets every row's count, and lists the keys of the rows that see no more than top_k. */
void list_short_rows(device *d, const selection *out, const batch *b);
int64_t selecting_bytes(const device *d);
void select_wave(device *d, const selection *out, const wave *w, void *scratch);
