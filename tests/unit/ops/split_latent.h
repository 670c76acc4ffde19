/* A layer of latent attention whose heads and keys are dealt out to a context group. It takes and gives the
 * whole layer's rows, which are another device's of the same process. The ranks' shares lie side by side in
 * each page. */
#pragma once
#include "stored_matrix.h"
#include "thread_ranks.h"

typedef struct {
    latent_layer layer;
    float *up;
    activation *queries, *out;
    selection chosen;
} latent_share;

typedef struct {
    device *whole;
    thread_ranks *ranks;
    int n_ranks;
    bool fails;         /* the group is to fail in its first attention */
    int64_t page_bytes; /* of all shares */
    latent_share shares[MAX_THREAD_RANKS];
} split_latent;

split_latent *split_latent_open(device *d, const latent_layer *whole, const stored_matrix *up, int n_ranks);
void split_latent_close(split_latent *s);
void split_latent_write(split_latent *s, activation *latents, const batch *b);
/* Writes the plain form. `chosen` lists all keys. */
void split_latent_attend(split_latent *s, activation *out, activation *queries, const column_run *gate,
                         const selection *chosen, const batch *b);
