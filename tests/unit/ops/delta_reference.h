/* Both kinds of delta layer by their definition, token by token in FP64. */
#pragma once
#include "ops/layers.h"

/* What the reference remembers of a sequence. Freeing `state` frees both. */
typedef struct {
    double *state;  /* [value heads][key][value] */
    double *window; /* [DELTA_CONV - 1][channels], the oldest first */
} delta_memory;

typedef struct {
    const float *qkv, *z, *b, *a;
} delta_token;

/* A copy of `from`, or empty if that is NULL. */
delta_memory delta_new_memory(const delta_layer *layer, const delta_memory *from);
/* The layer's weights are on the host. */
void delta_reference(float *out, const delta_layer *layer, delta_memory m, const delta_token *token);
