// Products of few rows, which are bound by reading the weights.
//
// Weights are wgmma's 64-row operand and the tokens its narrow one. Each block streams an equal run of tiles,
// 128 rows by 128 bytes, and writes a partial sum for each band that its run touches. The weights start to
// arrive while the kernel before still runs. A block must take tiles several times faster than memory gives
// them, or it could never make up for the pause between two products, so its loops do not even divide.
#pragma once
#include "ops/cuda/pace.cuh"
#include "ops/cuda/products.cuh"
#include "ops/cuda/stage.cuh"
#include "ops/cuda/wgmma.cuh"

#include <algorithm>
#include <type_traits>

namespace skinny {

constexpr int TILE_WIDTH = 128, TILE_BYTES = BAND * TILE_WIDTH;
constexpr int MATH_WARPS = 8, WEIGHT_WARP = MATH_WARPS;
constexpr int MOST_SCALES = 1024; // of a run of tiles; they wait in shared memory
// Blocks that could share an SM pile up on those that fall free first, and then wait for their slow twins. So
// a block takes just over half, which leaves the most for the attention and recurrence kernels that run
// beside it.
constexpr int OVER_HALF_AN_SM = 114 * 1024;

enum class Values { BF16, FP8, FP8_ROWS, INTEGERS };

struct Position {
    int band, k;

    __device__ void advance(int per_band) {
        if (++k == per_band)
            k = 0, band++;
    }
};

// A matrix and how its tiles are dealt.
struct Tiles {
    WeightTiles tiles;
    const uint8_t *packed; // in place of `tiles`
    TileSplit split;
    int tile_columns; // of the tokens, in 128 bytes
    int whole_bands;  // runs end where bands do, so that there is a single part

    __device__ int first(int block) const {
        if (!whole_bands)
            return split.first_tile(block);
        return block * (split.n_tiles / split.tiles_per_band) / split.n_blocks * split.tiles_per_band;
    }
    __device__ Position position(int tile) const {
        return {tile / split.tiles_per_band, tile % split.tiles_per_band};
    }
    // Only a run's first band can have been begun by another block.
    __device__ int first_part(int block, int band) const {
        return whole_bands ? 0 : block - split.first_owner(band);
    }
};

struct Job {
    Tiles w;
    CUtensorMap x;
    const float *w_scales, *x_scales; // NULL for BF16
    float *sums;
    int width;
    int scales_per_tile; // 0 if each row of weights has one
};

struct Jobs {
    Job jobs[2];
    int n_rows;
    int pace; // cycles for each tile of a short run, or 0

    // Also makes `block` count from the job's first.
    __device__ const Job &find(int &block) const {
        const int n_first_blocks = jobs[0].w.split.n_blocks;
        const bool second = block >= n_first_blocks;
        block -= second ? n_first_blocks : 0;
        return jobs[second];
    }
};

// The arguments of skinny_products' kernel. It notes in each result how its sums are split.
Jobs plan_jobs(CudaDevice *d, const Product *products, int n_products, const CudaRows *in, int n_rows);

// The stages in shared memory, and one warp's place among them.
template <int M, int STAGE_BYTES, int N_STAGES>
struct RingOf {
    static constexpr int BYTES = N_STAGES * (STAGE_BYTES + M * 4 + 16);
    uint32_t base;
    int stage = 0, lap = 0;

    __device__ uint32_t start() const { return base + stage * STAGE_BYTES; }
    __device__ uint32_t x_scales() const { return base + N_STAGES * STAGE_BYTES + stage * (M * 4 + 16); }
    __device__ uint32_t full() const { return x_scales() + M * 4; }
    __device__ uint32_t empty() const { return full() + 8; }

    __device__ void wait_full() const { barrier_wait(full(), lap); }
    __device__ void wait_empty() const { barrier_wait(empty(), lap ^ 1); }
    __device__ void advance() {
        if (++stage == N_STAGES)
            stage = 0, lap ^= 1;
    }
    // By every lane, since each has read scales or weights itself.
    __device__ void release() const { barrier_arrive(empty()); }

    template <class Place>
    __device__ void begin(const Place &at) const {
        if (threadIdx.x < N_STAGES) {
            const RingOf mine = {base, (int)threadIdx.x};
            barrier_init(mine.full(), 2);
            barrier_init(mine.empty(), MATH_WARPS * 32);
            fence_async_proxy();
        }
        at.sync();
        at.let_next_start();
    }
};

template <int M>
struct Ring : RingOf<M, TILE_BYTES + M * TILE_WIDTH, M <= 16 ? 6 : 5> {
    static constexpr int X_BOXES = 1, W_SCALES_OFFSET = Ring::BYTES;
    static constexpr int SHARED_BYTES = std::max(W_SCALES_OFFSET + MOST_SCALES * 4, OVER_HALF_AN_SM);

    __device__ uint32_t w() const { return this->start(); }
    __device__ uint32_t x() const { return w() + TILE_BYTES; }
};

template <int M>
__device__ void stream_weights(const Tiles &w, Ring<M> ring, int first, int end, Pace pace) {
    const uint64_t once = policy_evict_first();
    Position at = w.position(first);
    for (int tile = first; tile < end; tile++, at.advance(w.split.tiles_per_band), ring.advance()) {
        pace.wait();
        ring.wait_empty();
        if (elect_one()) {
            barrier_expect(ring.full(), TILE_BYTES);
            copy_tile(ring.w(), &w.tiles.map, w.tiles.column(at.k), w.tiles.row(at.band, at.k), ring.full(),
                      once);
        }
    }
}

struct OneGroup {
    __device__ int first_column(int) const { return 0; }
};

// `groups` says where the columns of the tokens start for each band.
template <int M, class Place, class AnyRing, class Groups = OneGroup>
__device__ void stream_tokens(const Place &place, const Job &job, AnyRing ring, int first, int end,
                              Groups groups = {}) {
    constexpr int BOXES = AnyRing::X_BOXES;
    const uint64_t shared = policy_evict_normal();
    Position at = job.w.position(first);
    at.k = computed_now(at.k);
    if (elect_one())
        prefetch_map(&job.x);
    place.wait_for_previous();
    for (int tile = first; tile < end; tile++, at.advance(job.w.split.tiles_per_band), ring.advance()) {
        ring.wait_empty();
        if (elect_one()) {
            barrier_expect(ring.full(), BOXES * M * TILE_WIDTH + (job.x_scales ? M * 4 : 0));
#pragma unroll
            for (int i = 0; i < BOXES; i++)
                copy_tile(ring.x() + i * M * TILE_WIDTH, &job.x,
                          groups.first_column(at.band) + (at.k * BOXES + i) * job.w.tile_columns, 0,
                          ring.full(), shared);
            if (job.x_scales)
                copy_bytes(ring.x_scales(), job.x_scales + at.k * M, M * 4, ring.full());
        }
    }
}

template <int M, Values V, class Sum>
__device__ void multiply_tile(float (&sums)[M / 2], Sum (&tile)[M / 2], const Ring<M> &ring, int warp,
                              const float *w_scale) {
    const int lane = threadIdx.x % 32;
    float2 scales[M / 8];
    ring.wait_full();
    start_tile_product<M, V != Values::BF16>(tile, ring.w() + warp / 4 * 64 * TILE_WIDTH, ring.x());
#pragma unroll
    for (int j = 0; j < M / 8; j++) {
        scales[j] = {1, 1};
        if constexpr (V != Values::BF16)
            scales[j] = load_shared_float2(ring.x_scales() + (j * 8 + lane % 4 * 2) * 4);
        if constexpr (V == Values::FP8)
            scales[j] = {scales[j].x * *w_scale, scales[j].y * *w_scale};
    }
    if constexpr (V != Values::BF16)
        fence_async_proxy(); // the next scales will be copied over these
    wgmma_wait<0>();
    pin_registers(tile);
    ring.release();
#pragma unroll
    for (int i = 0; i < M / 2; i++)
        sums[i] += (i % 2 ? scales[i / 4].y : scales[i / 4].x) * (float)tile[i];
}

template <int M>
__device__ void store_part(float *part, const float (&sums)[M / 2], int width, int band, int n_rows) {
    const int lane = threadIdx.x % 32, first_row = lane % 4 * 2;
    const int first_column = band * BAND + threadIdx.x / 32 * 16 + lane / 4;
    part += first_row * width + first_column;
#pragma unroll
    for (int i = 0; i < M / 2; i++) {
        const int row = i / 4 * 8 + i % 2, column = i % 4 / 2 * 8;
        if (first_row + row < n_rows && first_column + column < width)
            part[row * width + column] = sums[i];
    }
}

// These warps need no wait for the previous kernel: their first stage fills only after the token warp's.
template <int M, Values V>
__device__ void multiply_run(const Job &job, Ring<M> ring, float *w_scales, int warp, int block, int first,
                             int end, int n_rows) {
    constexpr bool SCALES_ROWS = V == Values::FP8_ROWS || V == Values::INTEGERS;
    const int per_tile = job.scales_per_tile;
    if constexpr (V == Values::FP8) {
        for (int i = threadIdx.x; i < (end - first) * per_tile; i += MATH_WARPS * 32)
            w_scales[i] = __ldg(job.w_scales + first * per_tile + i);
        sync_named(1, MATH_WARPS * 32);
        w_scales += warp * per_tile / MATH_WARPS;
    }
    // Left undefined, these would hold their registers through all stages of a one-launch layer.
    std::conditional_t<V == Values::INTEGERS, int, float> of_tile[M / 2] = {};
    int band = job.w.position(first).band;
    int part = job.w.first_part(block, band);
    for (int tile = first; tile < end; band++, part = 0) {
        float sums[M / 2] = {}, row_scales[2];
        if constexpr (SCALES_ROWS)
            for (int i = 0; i < 2; i++)
                row_scales[i] = __ldg(job.w_scales + band * BAND + warp * 16 + threadIdx.x % 32 / 4 + 8 * i);
        for (const int band_end = min(end, (band + 1) * job.w.split.tiles_per_band); tile < band_end;
             tile++, ring.advance(), w_scales += per_tile)
            multiply_tile<M, V>(sums, of_tile, ring, warp, w_scales);
        if constexpr (SCALES_ROWS)
#pragma unroll
            for (int i = 0; i < M / 2; i++)
                sums[i] *= row_scales[i % 4 / 2];
        store_part<M>(job.sums + (int64_t)part * SKINNY_MAX_ROWS * job.width, sums, job.width, band, n_rows);
    }
}

template <int M, bool INTEGERS>
struct SkinnyProduct {
    static constexpr int THREADS = (MATH_WARPS + 2) * 32, BLOCKS_PER_SM = 2;
    Jobs all;

    template <class Place>
    __device__ void run(const Place &at, uint8_t *shared) const {
        const Ring<M> ring = {{shared_address(shared)}};
        const int warp = uniform_warp();
        int block = at.block();
        const Job &job = all.find(block);
        if (warp == WEIGHT_WARP && elect_one())
            prefetch_map(&job.w.tiles.map);
        const int first = job.w.first(block), end = job.w.first(block + 1);
        ring.begin(at);
        auto *w_scales = reinterpret_cast<float *>(shared + Ring<M>::W_SCALES_OFFSET);
        if (warp == WEIGHT_WARP) {
            stream_weights(job.w, ring, first, end, {all.pace});
        } else if (warp > WEIGHT_WARP) {
            stream_tokens<M>(at, job, ring, first, end);
        } else if constexpr (INTEGERS) {
            multiply_run<M, Values::INTEGERS>(job, ring, w_scales, warp, block, first, end, all.n_rows);
        } else if (job.scales_per_tile) {
            multiply_run<M, Values::FP8>(job, ring, w_scales, warp, block, first, end, all.n_rows);
        } else if (job.w_scales) {
            multiply_run<M, Values::FP8_ROWS>(job, ring, w_scales, warp, block, first, end, all.n_rows);
        } else {
            multiply_run<M, Values::BF16>(job, ring, w_scales, warp, block, first, end, all.n_rows);
        }
    }
};

} // namespace skinny
