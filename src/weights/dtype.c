#include "weights/dtype.h"

#include <immintrin.h>
#include <math.h>
#include <string.h>

static float from_bits(uint32_t bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

static uint32_t to_bits(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

static float widen_f16(uint32_t bits) {
    return _cvtsh_ss((unsigned short)bits);
}

static uint32_t narrow_f16(float value) {
    return (uint16_t)_mm_cvtsi128_si32(_mm_cvtps_ph(_mm_set_ss(value), _MM_FROUND_TO_NEAREST_INT));
}

static float widen_bf16(uint32_t bits) {
    return from_bits(bits << 16);
}

static uint32_t narrow_bf16(float value) {
    uint32_t bits = to_bits(value);
    return isnan(value) ? 0x7fc0 : (bits + 0x7fff + ((bits >> 16) & 1)) >> 16;
}

/* Moved into a half's fields, an E4M3 value is 256 times too small, subnormals included. */
static float widen_fp8(uint32_t bits) {
    return (bits & 0x7f) == 0x7f ? NAN : widen_f16((bits & 0x80) << 8 | (bits & 0x7f) << 7) * 256;
}

static uint32_t narrow_fp8(float value) {
    if (isnan(value))
        return 0x7f;
    uint32_t sign = signbit(value) ? 0x80 : 0;
    float size = fminf(fabsf(value), 448);
    if (size < 0x1p-6f)
        return sign | (uint32_t)nearbyintf(size * 512);
    uint32_t bits = to_bits(size);
    return sign | (((bits + 0x7ffff + ((bits >> 20) & 1)) >> 20) - (120 << 3));
}

static const struct {
    const char *name;
    int bytes;
    float (*widen)(uint32_t bits);
    uint32_t (*narrow)(float value);
} formats[] = {
    [DT_F32] = {"F32", 4, from_bits, to_bits},
    [DT_F16] = {"F16", 2, widen_f16, narrow_f16},
    [DT_BF16] = {"BF16", 2, widen_bf16, narrow_bf16},
    [DT_FP8] = {"F8_E4M3", 1, widen_fp8, narrow_fp8},
    [DT_MXFP4] = {"MXFP4", 0, NULL, NULL},
    [DT_OTHER] = {"another type", 0, NULL, NULL},
};

const char *dtype_name(dtype type) {
    return formats[type].name;
}

int dtype_bytes(dtype type) {
    return formats[type].bytes;
}

void dtype_to_float(float *out, const void *data, dtype type, int64_t count) {
    int bytes = formats[type].bytes;
    for (int64_t i = 0; i < count; i++) {
        uint32_t bits = 0;
        memcpy(&bits, (const char *)data + i * bytes, (size_t)bytes);
        out[i] = formats[type].widen(bits);
    }
}

void dtype_from_float(void *out, const float *values, dtype type, int64_t count) {
    int bytes = formats[type].bytes;
    for (int64_t i = 0; i < count; i++) {
        uint32_t bits = formats[type].narrow(values[i]);
        memcpy((char *)out + i * bytes, &bits, (size_t)bytes);
    }
}
