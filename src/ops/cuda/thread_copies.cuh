// Copies into shared memory that each thread starts and waits for itself, without the copy engine.
#pragma once
#include "ops/cuda/hopper.cuh"

// These start a copy into shared memory.
__device__ inline void start_copy(float4 *to, const float4 *from) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(shared_address(to)), "l"(from) : "memory");
}

__device__ inline void start_copy(float *to, const float *from) {
    asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(shared_address(to)), "l"(from) : "memory");
}

// 16 bytes, which are zeros unless the source exists.
__device__ inline void start_copy_or_zeros(void *to, const void *from, bool exists) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(to)), "l"(from),
                 "r"(exists ? 16 : 0)
                 : "memory");
}

// Makes the copies started since the last call one group.
__device__ inline void commit_copies() {
    asm volatile("cp.async.commit_group;" ::: "memory");
}

template <int PENDING_GROUPS>
__device__ inline void finish_copies_but() {
    asm volatile("cp.async.wait_group %0;" ::"n"(PENDING_GROUPS) : "memory");
}

__device__ inline void finish_copies() {
    asm volatile("cp.async.wait_all;" ::: "memory");
}

// Arrives once the thread's copies so far have landed.
__device__ inline void arrive_when_copied(uint32_t barrier) {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(barrier) : "memory");
}
