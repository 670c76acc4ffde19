// One warpgroup's attention for a tile of queries: the two products and the running softmax between them.
//
// A thread holds two of the tile's rows, called its halves. Rows never mix, so those past the real queries
// may hold anything.
#pragma once
#include "ops/cuda/attention_ring.cuh"
#include "ops/cuda/wgmma.cuh"

// The top score before any token is seen. It is finite, so that a difference of two tops is never NaN.
constexpr float NO_SCORE = -1e30f;

// Over the four threads that share a row.
__device__ inline float row_max(float x) {
    x = fmaxf(x, __shfl_xor_sync(WHOLE_WARP, x, 1));
    return fmaxf(x, __shfl_xor_sync(WHOLE_WARP, x, 2));
}

__device__ inline float row_sum(float x) {
    x += __shfl_xor_sync(WHOLE_WARP, x, 1);
    return x + __shfl_xor_sync(WHOLE_WARP, x, 2);
}

__device__ inline int tile_row(int half) {
    return threadIdx.x % WARPGROUP / 32 * 16 + threadIdx.x % 32 / 4 + half * 8;
}

// A thread's sums cover 8 dimensions from this one, in every 32.
__device__ inline int first_own_dim() {
    return threadIdx.x % 4 * 8;
}

// A warpgroup's queries in shared memory.
template <int D>
struct QueryBuffer {
    static constexpr int BYTES = TILE_QUERIES * D * sizeof(bf16);

    uint32_t tile, barrier;
    int phase = 0;

    // The whole warpgroup calls this, once it is done with the queries before.
    __device__ void request(const Attention &a, int kv_head, int scratch_at, int n_queries) const {
        // A barrier whose id is not a constant would reserve all sixteen.
        threadIdx.x / WARPGROUP == 1 ? sync_named(1, WARPGROUP) : sync_named(2, WARPGROUP);
        if (threadIdx.x % WARPGROUP != 0)
            return;
        const int bytes =
            (min(max(n_queries, 0), TILE_QUERIES) + OCTET - 1) / OCTET * OCTET * D * sizeof(bf16);
        barrier_expect(barrier, bytes);
        if (bytes)
            copy_bytes(tile, a.queries + ((int64_t)kv_head * a.head_stride + scratch_at) * D, bytes, barrier);
    }

    __device__ void wait() {
        barrier_wait(barrier, phase);
        phase ^= 1;
    }
};

// One instruction makes WIDTH of the sums. A kernel must start with the registers for that many.
template <int D, int TOKENS, int WIDTH = D>
struct AttentionTile {
    using Scores = float[TOKENS / 2];
    static constexpr int PANEL_BYTES = OCTET * PANEL * sizeof(bf16), OCTET_BYTES = OCTET * D * sizeof(bf16);

    float sums[D / 2] = {};
    uint32_t weights[TOKENS / 4];        // BF16 pairs, for the tile of values that comes next
    float top[2] = {NO_SCORE, NO_SCORE}; // a weight is 2^(score - top)
    float total[2] = {};                 // of this thread's weights
    float shrink[2];                     // what `sums` must be multiplied by, since `top` last rose
    int last_token[2];                   // that each half may see

    __device__ AttentionTile(int position, int first_query, int group) {
#pragma unroll
        for (int half = 0; half < 2; half++)
            last_token[half] = position + (first_query + tile_row(half)) / group;
    }

    __device__ static uint64_t describe(uint32_t address, int offset) {
        constexpr uint64_t FIXED =
            uint64_t{PANEL_BYTES >> 4} << 16 | uint64_t{OCTET_BYTES >> 4} << 32 | 1ull << 62;
        const uint32_t low = ((address & 0x3ffff) >> 4) + static_cast<uint32_t>(FIXED) + (offset >> 4);
        return FIXED >> 32 << 32 | low;
    }

    __device__ static void start_scores(Scores &scores, uint32_t queries, uint32_t keys) {
        wgmma_fence();
        wgmma_shared<TOKENS, false>(scores, describe(queries, 0), describe(keys, 0));
#pragma unroll
        for (int dim = 16; dim < D; dim += 16) {
            const int offset = dim / PANEL * PANEL_BYTES + dim % PANEL * sizeof(bf16);
            wgmma_shared<TOKENS, true>(scores, describe(queries, offset), describe(keys, offset));
        }
        wgmma_commit();
    }

    __device__ void start_sums(uint32_t values) {
        pin_registers(sums);
        wgmma_fence();
#pragma unroll
        for (int token = 0; token < TOKENS; token += 16)
#pragma unroll
            for (int dim = 0; dim < D; dim += WIDTH)
                wgmma_registers<WIDTH>(
                    sums + dim / 2, weights + token / 4,
                    describe(values, token / OCTET * OCTET_BYTES + dim / PANEL * PANEL_BYTES));
        wgmma_commit();
    }

    __device__ void finish_sums() {
        wgmma_wait<0>();
        pin_registers(sums);
    }

    // Unwritten keys give NaN, so scores are replaced and not added to.
    __device__ void mask(Scores &scores, int first_token) const {
        if (!__any_sync(WHOLE_WARP, first_token + TOKENS - 1 > last_token[0]))
            return;
        const int own_first = first_token + threadIdx.x % 4 * 2;
#pragma unroll
        for (int i = 0; i < TOKENS / 2; i++)
            if (i / 4 * 8 + i % 2 > last_token[i / 2 % 2] - own_first)
                scores[i] = -INFINITY;
    }

    // Masks finished scores, and sets `top` and `shrink` for them. Under WHOLE_TOPS, which must start so, a
    // weight rounds to the same BF16 mantissa whatever else its tile holds.
    template <bool WHOLE_TOPS = false>
    __device__ void raise_top(Scores &scores, int first_token, float scale) {
        // The top may lag this far behind the true one, which spares nearly every pass over the sums.
        constexpr float SLACK = 6;
        pin_registers(scores);
        mask(scores, first_token);
#pragma unroll
        for (int half = 0; half < 2; half++) {
            float even = scores[2 * half], odd = scores[2 * half + 1];
#pragma unroll
            for (int i = 4 + 2 * half; i < TOKENS / 2; i += 4) {
                even = fmaxf(even, scores[i]);
                odd = fmaxf(odd, scores[i + 1]);
            }
            const float largest = row_max(fmaxf(even, odd)) * scale,
                        best = WHOLE_TOPS ? ceilf(largest) : largest;
            const bool rises = best > top[half] + SLACK;
            shrink[half] = rises ? quick_exp2(top[half] - best) : 1;
            top[half] = rises ? best : top[half];
            total[half] *= shrink[half];
        }
    }

    // Turns finished scores into weights, in place. It leaves `sums` alone, so their product may be running.
    template <bool WHOLE_TOPS = false>
    __device__ void softmax(Scores &scores, int first_token, float scale) {
        raise_top<WHOLE_TOPS>(scores, first_token, scale);
#pragma unroll
        for (int i = 0; i < TOKENS / 2; i++) {
            scores[i] = quick_exp2(fmaf(scores[i], scale, -top[i / 2 % 2]));
            total[i / 2 % 2] += scores[i];
        }
        pin_registers(scores);
    }

    // Follows softmax, once no product is running.
    __device__ void take_weights(Scores &scores, bool is_first) {
        pin_registers(scores);
#pragma unroll
        for (int i = 0; i < TOKENS / 4; i++) {
            weights[i] = pack_bf16(scores[2 * i], scores[2 * i + 1]);
            asm volatile("" : "+r"(weights[i])::"memory");
        }
        if (is_first || !__any_sync(WHOLE_WARP, shrink[0] != 1 || shrink[1] != 1))
            return;
#pragma unroll
        for (int i = 0; i < D / 2; i++)
            sums[i] *= shrink[i / 2 % 2];
    }

    // Dimensions 32 * chunk + first_own_dim() + 4 * side and the three that follow.
    __device__ float4 four_sums(int half, int chunk, int side) const {
        const int i = chunk * 16 + side * 8 + half * 2;
        return {sums[i], sums[i + 1], sums[i + 4], sums[i + 5]};
    }
};
