// How the indexer's blocks add up across their threads, deal work out among themselves, and meet.
#pragma once
#include "ops/cuda/index.cuh"
#include "ops/cuda/wgmma.cuh"

namespace indexer {

// Includes the lane's own.
__device__ inline unsigned warp_prefix(unsigned x) {
#pragma unroll
    for (int distance = 1; distance < 32; distance *= 2) {
        const unsigned lower = __shfl_up_sync(WHOLE_WARP, x, distance);
        x += lane_index() >= distance ? lower : 0;
    }
    return x;
}

struct Scan {
    int before, total;
};

// Every thread of a run of warps takes part in each scan, which is also a barrier among them.
struct Scanner {
    using Memory = int[2][WARPS];
    Memory &totals;
    int first_warp = 0, n_warps = WARPS, barrier = 0;
    int turn = 0;

    __device__ int thread() const { return threadIdx.x - first_warp * 32; }

    __device__ void sync() const { n_warps == WARPS ? __syncthreads() : sync_named(barrier, n_warps * 32); }

    __device__ Scan over_warps(int warp_total) {
        const int lane = lane_index(), warp = threadIdx.x / 32;
        turn ^= 1;
        if (lane == 0)
            totals[turn][warp] = warp_total;
        sync();
        const int other = lane >= first_warp && lane < first_warp + n_warps ? totals[turn][lane] : 0;
        return {__reduce_add_sync(WHOLE_WARP, lane < warp ? other : 0), __reduce_add_sync(WHOLE_WARP, other)};
    }

    __device__ Scan over_threads(int x) {
        const int prefix = warp_prefix(x);
        const Scan warps = over_warps(__shfl_sync(WHOLE_WARP, prefix, 31));
        return {warps.before + prefix - x, warps.total};
    }
};

struct Share {
    int part, n_parts;

    __device__ bool is_mine() const { return part >= 0 && part < n_parts; }
    __device__ int first_of(int count) const { return (unsigned)count * part / n_parts; }
    __device__ int end_of(int count) const { return (unsigned)count * (part + 1) / n_parts; }
};

enum class Taking { FIRST_BLOCKS, LAST_BLOCKS }; // of a task's run, if it needs fewer

// Each thread speaks for one task, or has no weight. A task gets one block, and more by its weight, so the
// grid has at least as many blocks as there are tasks. Returns which part of the thread's task this block
// has.
__device__ inline Share deal_blocks(Scanner &scanner, int weight, int most_parts, Taking taking) {
    const Scan tasks = scanner.over_threads(weight > 0), weights = scanner.over_threads(weight);
    if (weight == 0)
        return {};
    const float spare_rate = __fdividef(gridDim.x - tasks.total, weights.total);
    const int before = __float2int_rn(weights.before * spare_rate);
    const int n_blocks = 1 + __float2int_rn((weights.before + weight) * spare_rate) - before;
    const int n_parts = min(n_blocks, most_parts),
              n_skipped = taking == Taking::LAST_BLOCKS ? n_blocks - n_parts : 0;
    return {(int)blockIdx.x - tasks.before - before - n_skipped, n_parts};
}

// Every wait for another block: a whole warp polls until all its lanes pass. If that block can never come, as
// on a GPU that lends only some of its SMs, the device is lost after some seconds. Polls are counted, not
// timed, since they stop while another process has the GPU.
template <class Test>
__device__ inline void poll_until(Test test) {
    constexpr int MOST_POLLS = 1 << 25;
#pragma unroll 1
    for (int n_polls = 0; !__all_sync(WHOLE_WARP, test()); n_polls++)
        if (n_polls == MOST_POLLS)
            __trap();
}

// Mail passes between blocks in half the time of a meeting, since it needs no fence: its reader polls the
// words themselves, and empties them for the next launch. No result has these bits, for a GPU's NaNs are
// positive.
constexpr uint32_t EMPTY = 0xffffffff;

// The compiler would take a __ldcg out of the loop that polls.
template <class Four>
__device__ inline Four read_mail(const Four *four_words) {
    uint4 v;
    asm volatile("ld.relaxed.gpu.global.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
                 : "l"(four_words)
                 : "memory");
    return __builtin_bit_cast(Four, v);
}

template <class Four>
__device__ inline bool has_arrived(Four four) {
    const uint4 v = __builtin_bit_cast(uint4, four);
    return max(max(v.x, v.y), max(v.z, v.w)) != EMPTY;
}

__device__ inline void empty_mail(const void *four_words) {
    *static_cast<uint4 *>(const_cast<void *>(four_words)) = {EMPTY, EMPTY, EMPTY, EMPTY};
}

// A barrier among blocks that are all resident. Their arrivals add up to the counter's top bit, so it never
// needs clearing.
struct Meeting {
    unsigned *counter;
    Share share;
    unsigned found = 0; // in lane 0: the counter before the block's arrival

    __device__ unsigned weight() const { return share.part ? 1 : 0x80000000u - (share.n_parts - 1); }

    // One warp calls these two for its block.
    __device__ void sign_in() {
        if (lane_index() == 0)
            asm volatile("atom.release.gpu.global.add.u32 %0, [%1], %2;"
                         : "=r"(found)
                         : "l"(counter), "r"(weight())
                         : "memory");
    }

    __device__ void await_others() const {
        const unsigned before = __shfl_sync(WHOLE_WARP, found, 0);
        poll_until([&] {
            unsigned now;
            asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(now) : "l"(counter) : "memory");
            return (now ^ before) >> 31;
        });
    }

    // All of a block's threads call the rest, and all their earlier writes are published.
    __device__ void arrive() {
        __syncthreads();
        if (threadIdx.x < 32)
            sign_in();
    }

    __device__ void wait() const {
        if (uniform_warp() == 0)
            await_others();
        __syncthreads();
    }

    // Only the last block to come goes on, and none waits.
    __device__ bool arrives_last() {
        __syncthreads();
        if (threadIdx.x == 0)
            asm volatile("atom.acq_rel.gpu.global.add.u32 %0, [%1], %2;"
                         : "=r"(found)
                         : "l"(counter), "r"(weight())
                         : "memory");
        return __syncthreads_or(threadIdx.x == 0 && ((found + weight()) ^ found) >> 31);
    }
};

// Orders ordinary accesses to any memory with the copy engine's.
__device__ inline void fence_all_proxies() {
    asm volatile("fence.proxy.async;" ::: "memory");
}

} // namespace indexer
