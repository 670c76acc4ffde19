// A warp's 16 rows of an MXFP4 tile, times 8 inputs. Unpacking takes most of the time that memory allows, so
// it uses mma, for which warps need not keep step.
#pragma once
#include "ops/cuda/cluster_copy.cuh"
#include "ops/cuda/mma.cuh"
#include "ops/cuda/weight_tiles.cuh"

namespace few {

// Four exponent bytes as BF16 powers of two.
struct Powers {
    uint32_t even, odd;

    __device__ explicit Powers(uint32_t bytes)
        : even(bytes << 7 & 0x7f807f80), odd(bytes >> 1 & 0x7f807f80) {}

    __device__ void multiply(uint32_t &values, int which) const {
        const auto &two = reinterpret_cast<const __nv_bfloat162 &>(which % 2 ? odd : even);
        auto &pair = reinterpret_cast<__nv_bfloat162 &>(values);
        pair = __hmul2(pair, which / 2 ? __high2bfloat162(two) : __low2bfloat162(two));
    }
};

struct LaneOfTile {
    uint4 words[2];
    uint2 scales;

    __device__ explicit LaneOfTile(const uint8_t *tile) {
        const int lane = threadIdx.x % 32, warp = threadIdx.x / 32 % 4;
        scales = *reinterpret_cast<const uint2 *>(tile + mxfp4_scale_byte(warp * 16 + lane / 4, 0));
        for (int i = 0; i < 2; i++)
            words[i] = *reinterpret_cast<const uint4 *>(tile + mxfp4_word_byte(warp, lane, 4 * i));
    }
    __device__ bool has_large_scale() const { return (scales.x | scales.y) & 0x80808080; }
};

// Unpacking leaves a factor of 2^-126. A scale of up to 1 can take that in, and a larger one needs its own
// multiplication.
template <bool SMALL_SCALES>
__device__ void add_mxfp4_steps(float (&sums)[4], const LaneOfTile &w, uint32_t inputs) {
    constexpr uint32_t BYTES = 0x01010101, BIAS = SMALL_SCALES ? 126 * BYTES : 0;
    const Powers of_row[] = {Powers(w.scales.x + BIAS), Powers(w.scales.y + BIAS)}, undo((127 + 126) * BYTES);
    const int lane = threadIdx.x % 32;
#pragma unroll
    for (int group = 0; group < 4; group++) {
        uint32_t b[4];
        load_fragments(b, inputs + group / 2 * 1024 + swizzled_chunk(lane % 8, group % 2 * 4 + lane / 8));
        const uint4 &four = w.words[group / 2];
#pragma unroll
        for (int step = 0; step < 2; step++) {
            uint32_t a[4];
            mxfp4_unpack(a, group % 2 ? (step ? four.w : four.z) : (step ? four.y : four.x));
#pragma unroll
            for (int i = 0; i < 4; i++) {
                if (!SMALL_SCALES)
                    undo.multiply(a[i], 0);
                of_row[i % 2].multiply(a[i], group);
            }
            multiply_bf16(sums, a, b + 2 * step);
        }
    }
}

// One or two tiles. The usual case has no branch between them, so that their instructions interleave.
__device__ inline void add_mxfp4_tiles(float (&sums)[4], const uint8_t *tiles, int n_tiles, uint32_t inputs) {
    constexpr int INPUT_BYTES = 8 * TILE_COLUMNS * sizeof(bf16);
    const LaneOfTile first(tiles), second(tiles + MXFP4_TILE_BYTES);
    if (n_tiles >= 2 && !__any_sync(0xffffffff, first.has_large_scale() | second.has_large_scale())) {
        float more[4] = {};
        add_mxfp4_steps<true>(sums, first, inputs);
        add_mxfp4_steps<true>(more, second, inputs + INPUT_BYTES);
#pragma unroll
        for (int i = 0; i < 4; i++)
            sums[i] += more[i];
        return;
    }
#pragma unroll 1
    for (int i = 0; i < min(n_tiles, 2); i++) {
        float more[4] = {};
        add_mxfp4_steps<false>(more, LaneOfTile(tiles + i * MXFP4_TILE_BYTES), inputs + i * INPUT_BYTES);
#pragma unroll
        for (int j = 0; j < 4; j++)
            sums[j] += more[j];
    }
}

} // namespace few
