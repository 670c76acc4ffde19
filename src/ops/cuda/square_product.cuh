// Multiplies a packed square by N tokens, for the products of few rows and of many.
#pragma once
#include "ops/cuda/packed_squares.cuh"
#include "ops/cuda/wgmma_widths.cuh"

#define SUMS_24(i) SUMS_16(i), SUMS_8((i) + 16)
#define SUMS_48(i) SUMS_40(i), SUMS_8((i) + 40)

// wgmma_unpacked, for more widths.
template <int N>
__device__ void multiply_step(float (&sums)[N / 2], const uint32_t (&a)[4], uint64_t b) {
    if constexpr (N <= 64 && N != 48)
        wgmma_unpacked<N>(sums, a, b);
    ALONG_K(48, 24, "{%24, %25, %26, %27}, %28");
    ALONG_K(96, 48, "{%48, %49, %50, %51}, %52");
    ALONG_K(128, 64, "{%64, %65, %66, %67}, %68");
}

// A warp takes SIXTEENS times 16 rows. `x` is two boxes of N swizzled rows. Some steps are widened while
// those before them multiply, so the last are left running. `last_empty`, unless it is 0, is the barrier at
// which to release the square before this one.
template <scaled_format FORMAT, int N, int SIXTEENS>
__device__ void start_square(float (&sums)[SIXTEENS][N / 2], const uint8_t *square, int first_sixteen,
                             uint32_t x, uint32_t last_empty) {
    constexpr int RUN = PackedSquare<FORMAT>::STEPS, AT_ONCE = SIXTEENS == 1 ? 4 : 1;
    PackedSquare<FORMAT> rows[SIXTEENS];
    uint4 runs[SIXTEENS][8 / RUN];
#pragma unroll
    for (int i = 0; i < SIXTEENS; i++) {
        rows[i] = {square, first_sixteen + i};
#pragma unroll
        for (int run = 0; run < 8 / RUN; run++)
            runs[i][run] = rows[i].load(run);
    }
    uint32_t operands[8][SIXTEENS][4];
#pragma unroll
    for (int first = 0; first < 8; first += AT_ONCE) {
#pragma unroll
        for (int j = 0; j < AT_ONCE * SIXTEENS; j++) {
            const int step = first + j / SIXTEENS, i = j % SIXTEENS;
            rows[i].widen(operands[step][i], runs[i][step / RUN], step);
            pin_operands(operands[step][i]);
        }
        wgmma_fence();
#pragma unroll
        for (int j = 0; j < AT_ONCE * SIXTEENS; j++) {
            const int step = first + j / SIXTEENS, i = j % SIXTEENS;
            multiply_step<N>(sums[i], operands[step][i], tile_at(x, step / 4 * N * 128 + step % 4 * 32));
        }
        wgmma_commit();
        wgmma_wait<1>();
        if (first == 0 && last_empty)
            barrier_arrive(last_empty);
    }
}

template <int SIXTEENS, int N_SUMS>
__device__ void finish_squares(float (&sums)[SIXTEENS][N_SUMS], uint32_t last_empty) {
    wgmma_wait<0>();
#pragma unroll
    for (int i = 0; i < SIXTEENS; i++)
        pin_registers(sums[i]);
    barrier_arrive(last_empty);
}
