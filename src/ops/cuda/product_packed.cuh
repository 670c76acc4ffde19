// The skinny product for packed matrices. Its tiles are squares, and each warp widens 16 rows into registers.
#pragma once
#include "ops/cuda/delta_ptx.cuh"
#include "ops/cuda/packed_squares.cuh"
#include "ops/cuda/product_skinny.cuh"

namespace skinny {

template <scaled_format FORMAT>
constexpr int PACKED_ROOM = (PackedSquare<FORMAT>::BYTES + 1023) / 1024 * 1024;

constexpr int count_packed_stages(int m, scaled_format format) {
    if (format == SCALED_MXFP4)
        return m == 8 ? 10 : m == 16 ? 9 : m == 32 ? 8 : 7;
    return 6;
}

template <int M, scaled_format FORMAT>
struct PackedRing : RingOf<M, PACKED_ROOM<FORMAT> + 2 * M * TILE_WIDTH, count_packed_stages(M, FORMAT)> {
    static constexpr int X_BOXES = 2, SHARED_BYTES = std::max(PackedRing::BYTES, OVER_HALF_AN_SM);

    __device__ uint32_t w() const { return this->start(); }
    __device__ uint32_t x() const { return w() + PACKED_ROOM<FORMAT>; }
};

// Each run of `bands` has its own `columns` of the tokens.
struct BandGroups {
    int bands, columns;

    __device__ int first_column(int band) const { return (unsigned)band / bands * columns; }
};

template <int M, scaled_format FORMAT>
__device__ void stream_packed(const Job &job, PackedRing<M, FORMAT> ring, int first, int end, Pace pace) {
    const uint64_t once = policy_evict_first();
    const PackedWeights w = {job.w.packed, job.w_scales, job.w.split.tiles_per_band};
    Position at = job.w.position(first);
    for (int tile = first; tile < end; tile++, at.advance(w.squares_across), ring.advance()) {
        pace.wait();
        ring.wait_empty();
        if (elect_one()) {
            barrier_expect(ring.full(), PackedSquare<FORMAT>::BYTES);
            PackedSquare<FORMAT>::copy(ring.w(), w, at.band, at.k, ring.full(), once);
        }
    }
}

// Half a tile is widened while the half before it multiplies. So the last half is left running.
template <int M, scaled_format FORMAT>
__device__ void start_packed(float (&sums)[M / 2], const PackedRing<M, FORMAT> &ring, uint32_t last_empty,
                             const uint8_t *shared, int warp) {
    constexpr int STEPS = PackedSquare<FORMAT>::STEPS;
    ring.wait_full();
    const PackedSquare<FORMAT> square(shared + (ring.w() - ring.base), warp);
    uint4 runs[8 / STEPS];
#pragma unroll
    for (int run = 0; run < 8 / STEPS; run++)
        runs[run] = square.load(run);
    uint32_t operands[8][4];
#pragma unroll
    for (int half = 0; half < 2; half++) {
#pragma unroll
        for (int step = 4 * half; step < 4 * half + 4; step++) {
            square.widen(operands[step], runs[step / STEPS], step);
            pin_operands(operands[step]);
        }
        wgmma_fence();
#pragma unroll
        for (int i = 0; i < 4; i++)
            wgmma_unpacked<M>(sums, operands[4 * half + i],
                              tile_at(ring.x(), half * M * TILE_WIDTH + i * 32));
        wgmma_commit();
        wgmma_wait<1>();
        if (half == 0 && last_empty)
            barrier_arrive(last_empty);
    }
}

template <int M, scaled_format FORMAT>
struct PackedProduct {
    static constexpr int THREADS = (MATH_WARPS + 2) * 32, BLOCKS_PER_SM = M <= 32 ? 2 : 1;
    Jobs all;
    BandGroups groups;

    template <class Place>
    __device__ void run(const Place &at, uint8_t *shared) const {
        PackedRing<M, FORMAT> ring = {{shared_address(shared)}};
        const int warp = uniform_warp();
        int block = at.block();
        const Job &job = all.find(block);
        const int first = job.w.first(block), end = job.w.first(block + 1);
        ring.begin(at);
        if (warp == WEIGHT_WARP)
            return stream_packed(job, ring, first, end, {all.pace});
        if (warp > WEIGHT_WARP)
            return stream_tokens<M>(at, job, ring, first, end, groups);
        int band = job.w.position(first).band;
        for (int tile = first, part = job.w.first_part(block, band); tile < end; band++, part = 0) {
            float sums[M / 2] = {};
            uint32_t last_empty = 0;
            for (; tile < min(end, (band + 1) * job.w.split.tiles_per_band); tile++, ring.advance()) {
                start_packed(sums, ring, last_empty, shared, warp);
                last_empty = ring.empty();
            }
            wgmma_wait<0>();
            pin_registers(sums);
            barrier_arrive(last_empty);
            store_part<M>(job.sums + (int64_t)part * SKINNY_MAX_ROWS * job.width, sums, job.width, band,
                          all.n_rows);
        }
    }
};

} // namespace skinny
