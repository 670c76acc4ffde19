#include "weights/quantise.h"

#include "base/numbers.h"
#include "weights/scale_blocks.h"

#include <immintrin.h>
#include <math.h>

static const struct {
    const char *name;
    int bits, scale_bytes;
} formats[] = {
    [SCALED_FP8_ROWS] = {"ptpc_fp8", 8, 4},
    [SCALED_FP8_BLOCKS] = {"per_block_fp8", 8, 4},
    [SCALED_MXFP4] = {"mxfp4", 4, 1},
    [SCALED_FP8_SMALL_BLOCKS] = {"FP8 in blocks of 32", 8, 1},
};

const char *scaled_name(scaled_format format) {
    return formats[format].name;
}

int64_t scaled_value_bytes(scaled_format format, int64_t rows, int64_t cols) {
    return rows * cols * formats[format].bits / 8;
}

int64_t scaled_scale_bytes(scaled_format format, int64_t rows, int64_t cols) {
    scale_block block = scale_block_of(format);
    return ceil_div_i64(rows, block.rows) * ceil_div_i64(cols, block.cols) * formats[format].scale_bytes;
}

enum { MANTISSA_BITS = 23, MAGNITUDE = 0x7fffffff, EXPONENT = 0x7f800000 };

typedef union {
    float value;
    int32_t bits;
} float_bits;

static inline int32_t bits_of(float value) {
    return (float_bits){.value = value}.bits;
}

static inline float float_of(int32_t bits) {
    return (float_bits){.bits = bits}.value;
}

/* Magnitudes are in the order of their bits, with NaN last. */
static int32_t largest_magnitude(const float *values, int64_t count) {
    __m256i lanes = _mm256_setzero_si256();
    int64_t whole = count / 8 * 8;
    for (int64_t i = 0; i < whole; i += 8)
        lanes = _mm256_max_epi32(lanes, _mm256_castps_si256(_mm256_loadu_ps(values + i)) &
                                            _mm256_set1_epi32(MAGNITUDE));
    __m128i half = _mm_max_epi32(_mm256_castsi256_si128(lanes), _mm256_extracti128_si256(lanes, 1));
    half = _mm_max_epi32(half, _mm_unpackhi_epi64(half, half));
    int32_t largest = max_int(_mm_cvtsi128_si32(half), _mm_extract_epi32(half, 1));
    for (int64_t i = whole; i < count; i++)
        largest = max_int(largest, bits_of(values[i]) & MAGNITUDE);
    return largest;
}

/* Rounds a magnitude to a format with that many bits of mantissa. Adding a number whose last place is the
 * format's makes the processor do it, ties to even. */
static inline float round_magnitude(float value, int mantissa_bits, float smallest_normal, float limit) {
    int32_t size = min_int(bits_of(value) & MAGNITUDE, bits_of(limit));
    float carrier = float_of(max_int(size & EXPONENT, bits_of(smallest_normal)) +
                             ((MANTISSA_BITS - mantissa_bits) << MANTISSA_BITS));
    return (float_of(size) + carrier) - carrier;
}

static inline float round_to_e4m3(float value) {
    return round_magnitude(value, 3, 0x1p-6f, FP8_LIMIT);
}

float largest_size(const float *values, int64_t count, float least) {
    int32_t largest = largest_magnitude(values, count);
    return largest >= EXPONENT ? NAN : float_of(max_int(largest, bits_of(least)));
}

float fp8_scale_of(const float *values, int64_t count) {
    return largest_size(values, count, 1e-10f) / FP8_LIMIT;
}

void fp8_quantise(uint8_t *out, const float *values, float scale, int64_t count) {
#pragma omp simd
    for (int64_t i = 0; i < count; i++) {
        float size = round_to_e4m3(values[i] / scale);
        int32_t subnormal = min_int((int32_t)(size * 512), 8), normal = (bits_of(size) >> 20) - (120 << 3);
        out[i] = (uint8_t)((bits_of(values[i]) < 0 ? 0x80 : 0) | max_int(subnormal, normal));
    }
}

void fp8_round_through(float *out, const float *values, float scale, int64_t count) {
#pragma omp simd
    for (int64_t i = 0; i < count; i++)
        out[i] = copysignf(round_to_e4m3(values[i] / scale), values[i]) * scale;
}

float mx_scale(uint8_t byte) {
    return byte == MX_NAN ? NAN : byte == 0 ? 0x1p-127f : float_of(byte << MANTISSA_BITS);
}

static uint8_t mx_scale_of(const float *values) {
    enum { QUARTER = 1 << (MANTISSA_BITS - 2), E2M1_LARGEST_EXPONENT = 2 };
    int32_t largest = largest_magnitude(values, MX_GROUP);
    if (largest >= EXPONENT)
        return MX_NAN;
    return (uint8_t)max_int(((largest + QUARTER) >> MANTISSA_BITS) - E2M1_LARGEST_EXPONENT, 0);
}

void fp4_quantise(uint8_t *out, const float *values, float scale, int64_t count) {
    int32_t codes[MX_GROUP];
#pragma omp simd
    for (int64_t i = 0; i < count; i++) {
        float size = round_magnitude(values[i] / scale, 1, 1, FP4_LIMIT);
        int32_t subnormal = min_int((int32_t)(size * 2), 2), normal = (bits_of(size) >> 22) - (126 << 1);
        codes[i] = (bits_of(values[i]) < 0 ? 8 : 0) | max_int(subnormal, normal);
    }
    for (int i = 0; i < count; i += 2)
        *out++ = (uint8_t)(codes[i] | codes[i + 1] << 4);
}

void mxfp4_quantise(uint8_t *out, uint8_t *scales, const float *values, int64_t count) {
    for (int64_t first = 0; first < count; first += MX_GROUP) {
        uint8_t scale = *scales++ = mx_scale_of(values + first);
        /* The least scale is subnormal, and so is 0 as a divisor on a thread that flushes those. */
        float inverse = scale == MX_NAN ? NAN : float_of((254 - scale) << MANTISSA_BITS), scaled[MX_GROUP];
        for (int i = 0; i < MX_GROUP; i++)
            scaled[i] = values[first + i] * inverse;
        fp4_quantise(out + first / 2, scaled, 1, MX_GROUP);
    }
}
