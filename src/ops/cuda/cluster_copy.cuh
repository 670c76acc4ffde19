// Copies and barriers that reach across a cluster, and the way from registers back to global memory.
#pragma once
#include "ops/cuda/hopper.cuh"

// The tile lands, and the barrier counts it, at the same addresses in each block of the mask.
__device__ inline void multicast_tile(uint32_t to, const CUtensorMap *map, int column, int row,
                                      uint32_t barrier, uint16_t blocks, uint64_t policy) {
    asm volatile(
        "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
        ".L2::cache_hint [%0], [%1, {%2, %3}], [%4], %5, %6;" ::"r"(to),
        "l"(map), "r"(column), "r"(row), "r"(barrier), "h"(blocks), "l"(policy)
        : "memory");
}

__device__ inline void barrier_arrive_at(uint32_t barrier, int block) {
    asm volatile("{.reg .b32 remote; mapa.shared::cluster.u32 remote, %0, %1;"
                 " mbarrier.arrive.shared::cluster.b64 _, [remote];}" ::"r"(barrier),
                 "r"(block)
                 : "memory");
}

// Writes a value into another block's shared memory, and counts its bytes at that block's barrier.
__device__ inline void send_float(uint32_t to, float value, uint32_t barrier, int block) {
    asm volatile(
        "{.reg .b32 to_at, bar_at; mapa.shared::cluster.u32 to_at, %0, %3; mapa.shared::cluster.u32 bar_at, "
        "%2, %3;"
        " st.async.shared::cluster.mbarrier::complete_tx::bytes.f32 [to_at], %1, [bar_at];}" ::"r"(to),
        "f"(value), "r"(barrier), "r"(block)
        : "memory");
}

// Makes initialised barriers visible to the whole cluster. Every thread calls it.
__device__ inline void publish_barriers() {
    asm volatile("fence.mbarrier_init.release.cluster; barrier.cluster.arrive.aligned; "
                 "barrier.cluster.wait.aligned;" ::
                     : "memory");
}

// Parts of the tile that lie outside the tensor are dropped.
__device__ inline void store_tile(const CUtensorMap *map, int column, int row, uint32_t from) {
    asm volatile("cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%0, {%1, %2}], [%3];"
                 " cp.async.bulk.commit_group;" ::"l"(map),
                 "r"(column), "r"(row), "r"(from)
                 : "memory");
}

__device__ inline void store_shared_u16(uint32_t address, uint16_t value) {
    asm volatile("st.shared.u16 [%0], %1;" ::"r"(address), "h"(value) : "memory");
}

// Where a 16-byte chunk of a 128-byte row lies in a swizzled tile.
__device__ inline uint32_t swizzled_chunk(int row, int chunk) {
    return row * 128 + (chunk ^ row % 8) * 16;
}
