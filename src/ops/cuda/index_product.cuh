// The product that makes the queries, as the first warps of the one-launch indexer's blocks run it.
#pragma once
#include "ops/cuda/index_scores.cuh"
#include "ops/cuda/product_skinny.cuh"

namespace indexer {

constexpr int PRODUCT_BARRIER = 8, PRODUCT_WARPS = skinny::SkinnyProduct<8, false>::THREADS / 32;

template <int N_THREADS>
struct InsideIndexer {
    __device__ int block() const { return blockIdx.x; }
    __device__ int n_blocks() const { return gridDim.x; }
    __device__ void sync() const { sync_named(PRODUCT_BARRIER, N_THREADS); }
    __device__ void let_next_start() const {}
    __device__ void wait_for_previous() const { ::wait_for_previous(); }
};

// Keys will lie where the ring was. A barrier that is still valid overwrites them when the GPU switches
// processes.
template <int M, int STAGE_BYTES, int N_STAGES>
__device__ void retire(skinny::RingOf<M, STAGE_BYTES, N_STAGES> ring) {
    ring.stage = threadIdx.x / 2;
    if (ring.stage < N_STAGES)
        barrier_invalidate(threadIdx.x % 2 ? ring.full() : ring.empty());
}

template <int M>
__device__ void project_rows(const skinny::Jobs &jobs, uint8_t *shared) {
    using Stage = skinny::SkinnyProduct<M, false>;
    static_assert(sizeof(Stage) == sizeof jobs && skinny::Ring<M>::SHARED_BYTES <= ScoreMemory::TILE_BYTES);
    if (uniform_warp() >= Stage::THREADS / 32)
        return;
    const InsideIndexer<Stage::THREADS> place;
    reinterpret_cast<const Stage &>(jobs).run(place, shared);
    place.sync();
    retire(skinny::Ring<M>{{shared_address(shared)}});
}

__device__ inline void project(const skinny::Jobs &jobs, uint8_t *shared) {
    if (blockIdx.x >= jobs.jobs[0].w.split.n_blocks)
        return;
    if (jobs.n_rows <= 8)
        project_rows<8>(jobs, shared);
    else if (jobs.n_rows <= 16)
        project_rows<16>(jobs, shared);
    else if (jobs.n_rows <= 32)
        project_rows<32>(jobs, shared);
    else
        project_rows<64>(jobs, shared);
}

// The last blocks start only when the kernel before leaves their SMs, so the first bring their weights to L2.
__device__ inline void prefetch_late_weights(const skinny::Tiles &w) {
    const int late = w.split.n_blocks - 1 - blockIdx.x, tile = w.first(late) + lane_index();
    if (late <= (int)blockIdx.x || tile >= w.first(late + 1))
        return;
    const skinny::Position at = w.position(tile);
    asm volatile("cp.async.bulk.prefetch.tensor.2d.L2.global [%0, {%1, %2}];" ::"l"(&w.tiles.map),
                 "r"(w.tiles.column(at.k)), "r"(w.tiles.row(at.band, at.k))
                 : "memory");
}

} // namespace indexer
