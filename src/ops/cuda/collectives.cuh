// Collectives on device memory, for ops that span ranks. `g` is options.ranks or options.context_ranks.
//
// They are queued like kernels and may be captured, but not in a branch. Every rank of the group makes the
// same calls in the same order, so sizes depend only on the batch's counts. The kernel after one does not
// overlap it. After a failure they leave arbitrary bytes, on which every kernel must end and stay in bounds,
// and wait_fence reports it.
#pragma once
#include "ops/cuda/device.cuh"
#include "ops/cuda/hopper.cuh"

// Only while loading, for the largest `bytes` of the two calls below. It takes nothing of d->scratch, so
// their buffers may lie there.
bool reserve_collectives(CudaDevice *d, const rank_group *g, int64_t bytes, kaon_error *err);
// `all` is [n_ranks][bytes]. `own` is this rank's place in it, or lies apart.
void gather_ranks(CudaDevice *d, rank_group *g, void *all, const void *own, int64_t bytes);
// Both are [n_ranks][bytes], and lie apart. Rank i's sent[j] becomes rank j's received[i].
void exchange_ranks(CudaDevice *d, rank_group *g, void *received, const void *sent, int64_t bytes);

constexpr int MOST_PEERS = 8;

// A buffer of each rank of a group, as this rank's kernels reach them. Use st.release.sys and ld.acquire.sys,
// or words that carry their own validity. A peer may be a whole launch ahead or behind.
struct Peers {
    char *buffers[MOST_PEERS];
    int rank, n_ranks;
    int64_t patience_ns;
    volatile int *has_given_up; // in host memory, where either side may set it

    // Polls until has_come() holds. False once this or any earlier wait has run out of patience, or the group
    // is lost: wait_fence then fails, and the kernel need only end. Any thread may call it, alone.
    template <class Condition>
    __device__ bool wait(Condition has_come) const {
        constexpr int POLLS_PER_LOOK = 256;
        for (int64_t started = 0;;) {
#pragma unroll 1
            for (int poll = 0; poll < POLLS_PER_LOOK; poll++)
                if (has_come())
                    return true;
            const int64_t now = nanoseconds();
            started = started ? started : now;
            if (now - started > patience_ns)
                *has_given_up = 1;
            if (*has_given_up)
                return false;
        }
    }
};

// Only while loading, with options.one_launch_collectives, and in one order on all ranks. The buffers start
// as zeros. connect_ranks fills the record, so copy it at each launch. NULL when memory is short.
const Peers *new_peers(CudaDevice *d, rank_group *g, int64_t bytes, kaon_error *err);

// False, on all ranks of the group, if they are too many or cannot map each other's memory: the op then
// splits its launch at each collective. It takes NULL.
inline bool are_mapped(const Peers *peers) {
    return peers && peers->n_ranks;
}
