// Sums over all threads of a block, in one order.
#pragma once
#include "ops/cuda/rows.cuh"

// Every thread calls it, once in a kernel, and gets the sums.
template <int N>
__device__ void sum_over_block(float (&values)[N]) {
    __shared__ float of_warps[N][32];
    const int lane = threadIdx.x % 32;
#pragma unroll
    for (int i = 0; i < N; i++)
        of_warps[i][threadIdx.x / 32] = warp_sum(values[i]);
    __syncthreads();
#pragma unroll
    for (int i = 0; i < N; i++)
        values[i] = warp_sum(lane < blockDim.x / 32 ? of_warps[i][lane] : 0);
}

// For a block that takes a row, four columns to a thread and in as few equal laps as it can.
inline int threads_for_row(int width) {
    const int n_warps = ceil_div(width, 4 * 32);
    return 32 * ceil_div(n_warps, ceil_div(n_warps, 32));
}
