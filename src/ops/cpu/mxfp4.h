/* Widens MXFP4 with two shifts, a permutation and an exclusive or for eight weights. */
#pragma once
#include "ops/cpu/simd.h"
#include "weights/quantise.h"

/* For each scale, the bits of its eight magnitudes. Entry i has i << 28 flipped, so that flipping a whole
 * nibble there restores it and sets the sign. */
extern uint32_t mx_magnitudes[UINT8_MAX + 1][LANES];
/* Any thread, before the first load_mxfp4. */
void prepare_mxfp4(void);

/* Values `index` to `index + 7`, where `index` is a multiple of 8. */
SPECIALISED vec load_mxfp4(const char *data, uint64_t index, uint8_t scale) {
    __m256i word = _mm256_broadcastd_epi32(_mm_loadu_si32(data + index / 2));
    __m256i nibbles = _mm256_srlv_epi32(word, _mm256_setr_epi32(0, 4, 8, 12, 16, 20, 24, 28));
    __m256i flipped = _mm256_permutevar8x32_epi32(_mm256_load_si256((void *)mx_magnitudes[scale]), nibbles);
    return _mm256_castsi256_ps(flipped ^ _mm256_slli_epi32(nibbles, 28));
}
