// The formats that dense products widen to BF16 in registers. They take them in squares of BAND x BAND.
//
// FP8 in small blocks is padded with zeros to whole squares, which follow one another along the columns
// first. A square holds, for every 16 rows and 32 columns, 16 bytes for each lane: two words of row lane / 4,
// one for each step of 16 columns, and two of the row 8 below. The scales lie apart, square after square.
#pragma once
#include "ops/cuda/hopper.cuh"
#include "ops/cuda/weight_tiles.cuh"

constexpr int GROUPS_IN_BAND = BAND / MX_GROUP, SCALES_IN_SQUARE = GROUPS_IN_BAND * GROUPS_IN_BAND;

// An E4M3 code's fields, in the low bits of BF16's, make its value times 2^-120. The scales are held as
// floats that make up for that, so that one multiplication widens.
constexpr float SMALL_BLOCK_GAIN = 0x1p120f;
constexpr int LARGEST_SMALL_BLOCK_EXPONENT = 127 - 120;

__device__ inline int small_block_byte(int sixteen, int group, int lane) {
    return ((sixteen * GROUPS_IN_BAND + group) * 32 + lane) * 16;
}

// Half a word: a code of a step's left 8 columns where BF16 wants it, and one of the right 8 in the gaps.
__device__ inline uint32_t small_block_bits(uint32_t left, uint32_t right) {
    return (left & 0x80) << 8 | (left & 0x7f) << 4 | (right & 0x80) << 4 | (right & 0x70) << 8 |
           (right & 0xf);
}

struct PackedWeights {
    const uint8_t *values;
    const float *scales;
    int squares_across;
};

// A lane's view of 16 rows of a square in shared memory. One load gives a run of STEPS steps' operands.
template <scaled_format FORMAT>
struct PackedSquare;

template <>
struct PackedSquare<SCALED_MXFP4> {
    static constexpr int BYTES = 2 * MXFP4_TILE_BYTES, STEPS = 4;
    const uint8_t *words;
    uint2 scales;

    __device__ static void copy(uint32_t to, const PackedWeights &w, int band, int k, uint32_t barrier,
                                uint64_t policy) {
#pragma unroll
        for (int i = 0; i < 2; i++)
            copy_bytes(to + i * MXFP4_TILE_BYTES,
                       w.values + (int64_t)((2 * band + i) * w.squares_across + k) * MXFP4_TILE_BYTES,
                       MXFP4_TILE_BYTES, barrier, policy);
    }

    PackedSquare() = default;
    __device__ PackedSquare(const uint8_t *square, int sixteen) {
        const int lane = threadIdx.x % 32;
        const uint8_t *tile = square + sixteen / 4 * MXFP4_TILE_BYTES;
        words = tile + mxfp4_word_byte(sixteen % 4, lane, 0);
        scales = *reinterpret_cast<const uint2 *>(tile + mxfp4_scale_byte(sixteen % 4 * 16 + lane / 4, 0));
    }

    __device__ uint4 load(int run) const {
        return *reinterpret_cast<const uint4 *>(words + mxfp4_word_byte(0, 0, run * STEPS));
    }

    __device__ void widen(uint32_t (&operand)[4], const uint4 &run, int step) const {
        mxfp4_widen(operand, (&run.x)[step % STEPS], scales, step / 2);
    }
};

template <>
struct PackedSquare<SCALED_FP8_SMALL_BLOCKS> {
    static constexpr int VALUE_BYTES = BAND * BAND, SCALE_BYTES = SCALES_IN_SQUARE * sizeof(float);
    static constexpr int BYTES = VALUE_BYTES + SCALE_BYTES, STEPS = 2;
    const uint8_t *words;
    uint4 scales;

    __device__ static void copy(uint32_t to, const PackedWeights &w, int band, int k, uint32_t barrier,
                                uint64_t policy) {
        const int64_t square = band * w.squares_across + k;
        copy_bytes(to, w.values + square * VALUE_BYTES, VALUE_BYTES, barrier, policy);
        copy_bytes(to + VALUE_BYTES, w.scales + square * SCALES_IN_SQUARE, SCALE_BYTES, barrier);
    }

    PackedSquare() = default;
    __device__ PackedSquare(const uint8_t *square, int sixteen)
        : words(square + small_block_byte(sixteen, 0, threadIdx.x % 32)),
          scales(reinterpret_cast<const uint4 *>(square + VALUE_BYTES)[sixteen / 2]) {}

    __device__ uint4 load(int run) const {
        return *reinterpret_cast<const uint4 *>(words + small_block_byte(0, run, 0));
    }

    __device__ void widen(uint32_t (&operand)[4], const uint4 &run, int step) const {
        const uint32_t scale = __byte_perm((&scales.x)[step / STEPS], 0, 0x3232);
#pragma unroll
        for (int lower = 0; lower < 2; lower++) {
            const uint32_t word = (&run.x)[2 * lower + step % STEPS];
            operand[lower] = word & 0x87f087f0;
            operand[lower + 2] = (word << 4 & 0x80f080f0) | (word >> 4 & 0x07000700);
        }
#pragma unroll
        for (uint32_t &pair : operand)
            asm("mul.bf16x2 %0, %0, %1;" : "+r"(pair) : "r"(scale));
    }
};
