/* What the files of multi-head latent attention share. A key is a token's whole row of the cache, and its
 * first `rank` columns serve as its value too. */
#pragma once
#include "ops/cpu/cpu.h"

enum { MAX_LATENT_RANK = 2048, MAX_PIECE_HEADS = 96 };

static inline int32_t key_width(const latent_layer *layer) {
    return layer->rank + layer->rotary_dim;
}

/* The keys that one row reads. */
typedef struct {
    const latent_layer *layer;
    const batch *b;
    const int32_t *pages;  /* the sequence's */
    const int32_t *chosen; /* a selection's list, or NULL for the positions from 0 on */
    int32_t count;
} key_list;

/* A softmax over some of a row's keys, for a run of heads. */
typedef struct {
    const key_list *keys;
    int32_t first_key, end_key, position, n_heads;
    const float *queries;    /* of the first head, as the op gets them */
    const float *absorbed;   /* [n_heads][row_stride(rank)] the plain part of each, in the latents' space */
    float *sums;             /* [n_heads][row_stride(rank)] of the latents times e^(score - largest) */
    float *largest, *totals; /* [n_heads] the largest score, and the sum of those weights */
} latent_piece;

/* latent_cache.c */
/* Keys from `first` to before `end`, as rows of floats that lie `stride` apart. */
void widen_keys(float *out, int64_t stride, const key_list *keys, int32_t first, int32_t end);

/* latent_softmax.c */
int64_t piece_scratch_floats(const latent_layer *layer);
void attend_piece(const latent_piece *piece, float *scratch);
