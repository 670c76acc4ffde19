// Attention's results over parts of a context: how they are stored, and how they add up.
#pragma once
#include "ops/cuda/attention_tile.cuh"

template <int D, int TOKENS, int WIDTH>
__device__ void write_partial(const Attention &a, const AttentionTile<D, TOKENS, WIDTH> &tile, int first,
                              int n_queries) {
#pragma unroll
    for (int half = 0; half < 2; half++) {
        const float total = row_sum(tile.total[half]);
        if (tile_row(half) >= n_queries)
            continue;
        const int64_t at = first + tile_row(half);
        a.weights[at] = {tile.top[half], total};
#pragma unroll
        for (int i = 0; i < D / 16; i++)
            *reinterpret_cast<float4 *>(a.partials + at * D + i * 16 + threadIdx.x % 4 * 4) =
                tile.four_sums(half, i / 2, i % 2);
    }
}

// Where write_partial puts four dimensions. Its order makes a warp's stores fill whole sectors.
__device__ inline int partial_column(int dim) {
    return (dim & ~31) | (dim & 4) << 2 | (dim & 24) >> 1;
}

// Some partial results for four dimensions of one query.
template <int N>
struct Partials {
    float4 sums[N];
    float2 weights[N];
};

struct Merged {
    float4 sums = {};
    float top = NO_SCORE, total = 0;

    template <int N>
    __device__ void add(const Partials<N> &partials) {
        const float old_top = top;
#pragma unroll
        for (int i = 0; i < N; i++)
            top = fmaxf(top, partials.weights[i].x);
        sums = sums * quick_exp2(old_top - top);
        total *= quick_exp2(old_top - top);
#pragma unroll
        for (int i = 0; i < N; i++) {
            const float share = quick_exp2(partials.weights[i].x - top);
            sums = sums + partials.sums[i] * share;
            total += partials.weights[i].y * share;
        }
    }
};
