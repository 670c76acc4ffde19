/* Multi-head latent attention by its definition, in FP64: every head gets its own keys and values from the
 * latents, and nothing is absorbed. */
#pragma once
#include "stored_matrix.h"

typedef struct {
    latent_layer layer; /* with its weights on the host */
    int n_judged;       /* the reference is slow, so it covers only a few heads */
    int judged[3];
    float *up; /* [n_judged][plain_dim + value_dim][rank] */
} latent_reference;

typedef struct {
    int position;
    const float *queries, *gate; /* the gate may be NULL */
    double *const *keys;         /* of latent_reference_key */
    int n_keys;
} latent_query;

void latent_reference_init(latent_reference *r, const latent_layer *host_layer, const stored_matrix *up);
/* A seeded input row whose cache row FP32 and FP64 round alike. The caller frees it. */
float *latent_reference_input(const latent_reference *r, uint64_t seed, int position);
/* [shared key][n_judged][plain key | value], from the cache row as it is stored. The caller frees it. */
double *latent_reference_key(const latent_reference *r, const float *input, int position);
/* The output of judged head `index`. */
void latent_reference_attend(float *out, const latent_reference *r, const latent_query *q, int index);
