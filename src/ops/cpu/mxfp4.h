/* Widens MXFP4 a group at a time. Every scaled value is exact in BF16, so two byte shuffles look it up. */
#pragma once
#include "ops/cpu/simd.h"
#include "weights/quantise.h"

/* For each scale, the low and the high bytes of its sixteen values in BF16. */
extern uint8_t mx_tables[UINT8_MAX + 1][2][16];
/* Any thread, before the first load_mx_group. */
void prepare_mxfp4(void);

/* Each 32 bits hold a value of one vector below that of the next. */
typedef struct {
    __m256i pairs[2];
} mx_group;

SPECIALISED __m256i load_twice(const void *from) {
    return _mm256_broadcastsi128_si256(_mm_loadu_si128(from));
}

SPECIALISED mx_group load_mx_group(const char *data, uint8_t scale) {
    const __m256i to_lanes = _mm256_setr_epi8(0, 4, 0, 4, 1, 5, 1, 5, 8, 12, 8, 12, 9, 13, 9, 13, 2, 6, 2, 6,
                                              3, 7, 3, 7, 10, 14, 10, 14, 11, 15, 11, 15);
    __m256i bytes = _mm256_shuffle_epi8(load_twice(data), to_lanes);
    __m256i codes = _mm256_blend_epi16(bytes, _mm256_srli_epi16(bytes, 4), 0xaa) & _mm256_set1_epi8(0x0f);
    __m256i low = _mm256_shuffle_epi8(load_twice(mx_tables[scale][0]), codes);
    __m256i high = _mm256_shuffle_epi8(load_twice(mx_tables[scale][1]), codes);
    return (mx_group){{_mm256_unpacklo_epi8(low, high), _mm256_unpackhi_epi8(low, high)}};
}

/* Values 8 * index to 8 * index + 7. */
SPECIALISED vec mx_vector(const mx_group *group, int index) {
    __m256i pair = group->pairs[index / 2];
    return _mm256_castsi256_ps(index % 2 ? _mm256_and_si256(pair, _mm256_set1_epi32(~0xffff))
                                         : _mm256_slli_epi32(pair, 16));
}
