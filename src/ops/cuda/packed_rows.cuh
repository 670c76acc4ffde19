// The roundings of weights/packed_rows.h. A thread holds four values of a row, and the threads of a group are
// neighbours, from a multiple of their number on. All of them call together.
#pragma once
#include "ops/cuda/rows.cuh"

template <row_packing PACKING>
constexpr int GROUP_LANES = PACKING == PACKED_FP4_FINELY ? 4 : 8;

struct Packed4 {
    uint32_t codes; // four bytes or four nibbles, the first value lowest
    uint32_t scale; // the group's byte
    float4 rounded;
};

// At least `least`; NaN if the group holds a value that is not finite.
template <int LANES, bool BY_WARPS = false>
__device__ float group_largest(float4 v, float least) {
    const auto size = [](float x) { return __float_as_uint(x) & 0x7fffffff; };
    const unsigned group = BY_WARPS ? WHOLE_WARP : (1u << LANES) - 1 << threadIdx.x % 32 / LANES * LANES;
    uint32_t bits = max(max(size(v.x), size(v.y)), max(size(v.z), size(v.w)));
#pragma unroll
    for (int distance = 1; distance < LANES; distance *= 2)
        bits = max(bits, __shfl_xor_sync(group, bits, distance));
    return bits >= 0x7f800000 ? NAN : fmaxf(__uint_as_float(bits), least);
}

__device__ inline uint32_t exponent_at_least(float x) {
    return isnan(x) ? 0xff : __float_as_uint(x) + 0x7fffff >> 23;
}

// Of an E8M0 byte above 0.
__device__ inline float power_of_two(uint32_t byte) {
    return byte == 0xff ? NAN : __uint_as_float(byte << 23);
}

__device__ inline float from_e4m3(uint32_t byte) {
    __nv_fp8_e4m3 value;
    value.__x = byte;
    return float(value);
}

// Rounds x / scale, and puts its code at `place`.
__device__ inline float round_to_e2m1(uint32_t &codes, int place, float x, float scale) {
    const float size = fminf(fabsf(__fdiv_rn(x, scale)), 6), step = size < 2 ? 0.5f : size < 4 ? 1 : 2;
    const float steps = rintf(size / step);
    codes |= ((uint32_t)steps + (size < 2   ? 0
                                 : size < 4 ? 2
                                            : 4) |
              __float_as_uint(x) >> 31 << 3)
             << 4 * place;
    return copysignf(steps * step, x) * scale;
}

// Whole warps may say so. Else the compiler assumes of all later code that their lanes may have parted.
template <row_packing PACKING, bool BY_WARPS = false>
__device__ Packed4 pack4(float4 v) {
    constexpr int LANES = GROUP_LANES<PACKING>;
    if constexpr (PACKING == PACKED_FP8) {
        const uint32_t byte =
            exponent_at_least(quotient(group_largest<LANES, BY_WARPS>(v, 1e-4f), FP8_MAX, 1 / FP8_MAX));
        const __nv_fp8x4_e4m3 codes(v * __uint_as_float(254 - byte << 23));
        return {codes.__x, byte, float4(codes) * power_of_two(byte)};
    } else {
        constexpr bool FINELY = PACKING == PACKED_FP4_FINELY;
        const float least =
            __fdiv_rn(group_largest<LANES, BY_WARPS>(v, FINELY ? 6 * 0x1p-9f : 6 * 0x1p-126f), 6);
        Packed4 p = {0, FINELY ? __nv_fp8_e4m3(least).__x : exponent_at_least(least)};
        const float scale = FINELY ? from_e4m3(p.scale) : power_of_two(p.scale);
        p.rounded = {round_to_e2m1(p.codes, 0, v.x, scale), round_to_e2m1(p.codes, 1, v.y, scale),
                     round_to_e2m1(p.codes, 2, v.z, scale), round_to_e2m1(p.codes, 3, v.w, scale)};
        return p;
    }
}

// Into a row as pack_row lays it out, at a multiple of 4 bytes.
template <row_packing PACKING>
__device__ void store_packed(uint8_t *row, int width, int column, const Packed4 &p) {
    constexpr int GROUP = 4 * GROUP_LANES<PACKING>;
    if constexpr (PACKING == PACKED_FP8)
        *reinterpret_cast<uint32_t *>(row + column) = p.codes;
    else
        *reinterpret_cast<uint16_t *>(row + column / 2) = p.codes;
    if (column % GROUP == 0)
        row[(PACKING == PACKED_FP8 ? width : width / 2) + column / GROUP] = p.scale;
}
