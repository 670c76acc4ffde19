// The search of index_ranks.cuh within one launch. The block that holds a row's candidates writes its
// messages into every rank's memory, and polls its own. It waits only for the same row's block on the other
// ranks.
//
// A row's messages are numbered from the first launch on, and take two slots in turn. A rank sends its next
// but one only once it has the others' next, which they send after reading the one that it overwrites.
#pragma once
#include "ops/cuda/collectives.cuh"
#include "ops/cuda/index_ranks.cuh"

namespace indexer {

// A rank's buffer is [rows][senders] of these. In its own, it composes its messages.
struct alignas(128) Inbox {
    int32_t slots[2][sizeof(Contenders) / 4 + MAX_SURVIVORS];
    unsigned n_messages;
};

struct RowPeers {
    const Peers &peers;
    int row;
    unsigned n_sent = __ldcg(&inbox(peers.rank, peers.rank).n_messages);

    __device__ Inbox &inbox(int owner, int sender) const {
        return reinterpret_cast<Inbox *>(peers.buffers[owner])[row * peers.n_ranks + sender];
    }
    __device__ int32_t *draft() const { return inbox(peers.rank, peers.rank).slots[n_sent % 2]; }
    __device__ Messages last_messages() const {
        return {inbox(peers.rank, 0).slots[(n_sent - 1) % 2], sizeof(Inbox) / sizeof(int32_t)};
    }

    // Tells one rank that the message is there, and waits for that rank's.
    __device__ bool meet(int rank) const {
        asm volatile("st.release.sys.global.u32 [%0], %1;" ::"l"(&inbox(rank, peers.rank).n_messages),
                     "r"(n_sent)
                     : "memory");
        const unsigned *theirs = &inbox(peers.rank, rank).n_messages;
        return peers.wait([&] {
            unsigned n_received;
            asm volatile("ld.acquire.sys.global.u32 %0, [%1];" : "=r"(n_received) : "l"(theirs) : "memory");
            return (int)(n_received - n_sent) >= 0;
        });
    }

    // Sends the draft. False, in the whole block, if a rank does not come.
    __device__ bool exchange(int n_words) {
        __syncthreads();
        for (int i = threadIdx.x; i < n_words / 4; i += THREADS) {
            const int4 four = __ldcg(reinterpret_cast<const int4 *>(draft()) + i);
            for (int rank = 0; rank < peers.n_ranks; rank++)
                if (rank != peers.rank)
                    reinterpret_cast<int4 *>(inbox(rank, peers.rank).slots[n_sent % 2])[i] = four;
        }
        n_sent++;
        __syncthreads();
        return __syncthreads_and(threadIdx.x >= peers.n_ranks || meet(threadIdx.x));
    }
};

struct HeldCandidates {
    int count;
    const SelectMemory &memory;
    bool holds_row;

    __device__ int own_key(int i) const { return holds_row ? i : memory.survivors.positions[i]; }
    __device__ uint32_t order(int i) const { return memory.orders[i]; }
};

__device__ inline bool search_with_peers(RankSearch &ranks, const HeldCandidates &own, const Peers &peers) {
    RowPeers others = {peers, ranks.row};
    __syncthreads();
#pragma unroll 1
    for (int pass = 0; pass < RANK_PASSES && !ranks.search.has_ended; pass++) {
        ranks.write_histogram(others.draft(), own);
        if (!others.exchange(RADIX_BINS))
            return false;
        ranks.read_histograms(others.last_messages());
    }
    if (!others.exchange(Contenders::words(ranks.write_contenders(others.draft(), own))))
        return false;
    ranks.read_contenders(others.last_messages());
    return true;
}

} // namespace indexer
