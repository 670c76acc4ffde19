// Joins means of latents over different keys by their log-sum-exp.
#pragma once
#include "ops/cuda/latent_absorbed.cuh"

// A thread's pieces of a mean, as its parts are added. A part weighs 2^(log_total - top).
template <int PIECES>
struct MergedPieces {
    float sums[8 * PIECES] = {}, top = NO_SCORE, total = 0;

    __device__ void raise_top(float new_top) {
        const float shrink = quick_exp2(top - new_top);
        for (float &sum : sums)
            sum *= shrink;
        total *= shrink;
        top = new_top;
    }

    template <int PARTS>
    __device__ void add(const uint4 (&pieces)[PARTS][PIECES], const float (&log_totals)[PARTS]) {
        float new_top = top;
        for (float log_total : log_totals)
            new_top = fmaxf(new_top, log_total);
        raise_top(new_top);
#pragma unroll
        for (int part = 0; part < PARTS; part++) {
            const float weight = quick_exp2(log_totals[part] - top);
#pragma unroll
            for (int i = 0; i < 4 * PIECES; i++) {
                const float4 pair = unpack_bf16({(&pieces[part][i / 4].x)[i % 4], 0});
                sums[2 * i] += weight * pair.x;
                sums[2 * i + 1] += weight * pair.y;
            }
            total += weight;
        }
    }

    __device__ void add_lane(int distance) {
        raise_top(fmaxf(top, __shfl_xor_sync(WHOLE_WARP, top, distance)));
        for (float &sum : sums)
            sum += __shfl_xor_sync(WHOLE_WARP, sum, distance);
        total += __shfl_xor_sync(WHOLE_WARP, total, distance);
    }

    __device__ float log_total() const {
        return top + __log2f(total);
    }

    // It is 0 without keys.
    __device__ uint4 mean(int piece) const {
        const float scale = total == 0 ? 0 : __fdividef(1, total), *own = sums + 8 * piece;
        const auto pair = [&](int i) { return pack_bf16(own[i] * scale, own[i + 1] * scale); };
        return {pair(0), pair(2), pair(4), pair(6)};
    }
};
