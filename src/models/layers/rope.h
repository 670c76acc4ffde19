/* Rotary position frequencies, plain or scaled for longer contexts. */
#pragma once
#include "models/binder.h"

enum { MAX_HEAD_DIM = 512 };

typedef struct {
    double theta;
    double share; /* of a head's dimensions that turn; 0 for all */
    int32_t dim;
    int32_t max_positions;  /* what scaling extends the context to, or 0 */
    float scale;            /* of the sine and cosine */
    float latent_sharpness; /* what latent attention multiplies its scores by */
    float inv_freq[MAX_HEAD_DIM / 2];
} rope_config;

/* theta and share hold the family's defaults. */
bool rope_read_config(rope_config *rope, const json_t *text, int32_t head_dim, int32_t max_positions,
                      kaon_error *err);
/* Puts the frequencies on the device. */
const float *rope_bind(binder *b, const rope_config *rope);
