// The skinny product for packed matrices. Its tiles are squares, and each warp widens 16 rows into registers.
#pragma once
#include "ops/cuda/product_skinny.cuh"
#include "ops/cuda/square_product.cuh"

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
            float sums[1][M / 2] = {};
            uint32_t last_empty = 0;
            for (const int band_end = min(end, (band + 1) * job.w.split.tiles_per_band); tile < band_end;
                 tile++, ring.advance()) {
                ring.wait_full();
                start_square<FORMAT, M>(sums, shared + (ring.w() - ring.base), warp, ring.x(), last_empty);
                last_empty = ring.empty();
            }
            finish_squares(sums, last_empty);
            store_part<M>(job.sums + (int64_t)part * SKINNY_MAX_ROWS * job.width, sums[0], job.width, band,
                          all.n_rows);
        }
    }
};

} // namespace skinny
