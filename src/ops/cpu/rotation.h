/* Rotary position embedding. */
#pragma once
#include <math.h>
#include <stdint.h>

enum { MAX_ROTARY_DIM = 512 };

typedef struct {
    float cos[MAX_ROTARY_DIM / 2], sin[MAX_ROTARY_DIM / 2];
} rotation;

static inline void find_rotation(rotation *turn, int32_t position, const float *inv_freq, int32_t rotary_dim,
                                 float scale) {
    for (int i = 0; i < rotary_dim / 2; i++) {
        sincosf((float)position * inv_freq[i], &turn->sin[i], &turn->cos[i]);
        turn->sin[i] *= scale;
        turn->cos[i] *= scale;
    }
}

/* Dimension 2i turns with 2i + 1. */
static inline void rotate_pairs(float *values, const rotation *turn, int32_t rotary_dim) {
    for (int i = 0; i < rotary_dim / 2; i++, values += 2) {
        float even = values[0], odd = values[1];
        values[0] = even * turn->cos[i] - odd * turn->sin[i];
        values[1] = odd * turn->cos[i] + even * turn->sin[i];
    }
}
