// Maps each rank's buffers into the others: by CUDA IPC between processes, and as they are within one.
#include "ops/cuda/collective_links.cuh"
extern "C" {
#include "base/log.h"
}

#include <sys/auxv.h>
#include <unistd.h>

struct PeerSet {
    Peers peers;
    rank_group *group;
    char *own;
    bool has_been_offered;
    PeerSet *next;
};

namespace {

// Longer than the ranks' watch takes to name a stalled rank.
constexpr int64_t PATIENCE_MS = 20000;
// The driver shares whole blocks of this size, which must hold nothing else.
constexpr int64_t SHARED_UNIT_BYTES = 2 << 20;

struct Offer {
    uint64_t process;
    char *pointer;
    cudaIpcMemHandle_t handle;
    bool has_handle;
};

// Ids alone repeat between hosts and containers. The kernel's random bytes repeat only after a fork.
uint64_t this_process() {
    uint64_t random;
    memcpy(&random, reinterpret_cast<const void *>(getauxval(AT_RANDOM)), sizeof random);
    return mix64(mix64(random) + getpid());
}

// NULL if it is out of reach, as on another host.
char *map_offer(CudaDevice *d, const Offer &offer) {
    if (offer.process == this_process())
        return offer.pointer;
    void *pointer;
    if (offer.has_handle &&
        cudaIpcOpenMemHandle(&pointer, offer.handle, cudaIpcMemLazyEnablePeerAccess) == cudaSuccess)
        return static_cast<char *>(keep(d, pointer, [](void *p) { cudaIpcCloseMemHandle(p); }));
    return nullptr;
}

bool map_all(CudaDevice *d, PeerSet *set) {
    rank_group *g = set->group;
    Offer own = {this_process(), set->own}, offers[MOST_PEERS];
    own.has_handle = cudaIpcGetMemHandle(&own.handle, set->own) == cudaSuccess;
    // No peer may write before the zeros are there.
    CUDA_CHECK(d, cudaStreamSynchronize(d->stream));
    g->gather(g, offers, &own, sizeof own);
    bool has_all = true, ranks_have_all[MOST_PEERS];
    for (int rank = 0; rank < g->n_ranks; rank++)
        has_all &= (set->peers.buffers[rank] = map_offer(d, offers[rank])) != nullptr;
    cudaGetLastError();
    g->gather(g, ranks_have_all, &has_all, sizeof has_all);
    return !memchr(ranks_have_all, false, g->n_ranks);
}

} // namespace

const Peers *new_peers(CudaDevice *d, rank_group *g, int64_t bytes, kaon_error *err) {
    Collectives *c = d->collectives;
    if (!c->has_given_up && (c->has_given_up = static_cast<int *>(alloc_reachable(d, sizeof(int)))))
        *c->has_given_up = 0;
    auto *own = static_cast<char *>(alloc_zeroed(d, round_up_i64(bytes, SHARED_UNIT_BYTES)));
    if (!own || !c->has_given_up) {
        error_set(err, KAON_FAILED, "", "the GPU has no room for %.2f GiB that the ranks share",
                  to_gib(bytes));
        return nullptr;
    }
    const int64_t patience_ms = d->options.peer_patience_ms ? d->options.peer_patience_ms : PATIENCE_MS;
    auto *set = static_cast<PeerSet *>(alloc_record(d, sizeof(PeerSet)));
    *set = {{{}, g->rank, 0, patience_ms * 1000000, c->has_given_up}, g, own, false, c->peer_sets};
    c->peer_sets = set;
    return &set->peers;
}

void connect_peers(CudaDevice *d) {
    for (PeerSet *set = d->collectives->peer_sets; set && !set->has_been_offered; set = set->next) {
        const rank_group *g = set->group;
        set->has_been_offered = true;
        if (g->n_ranks <= MOST_PEERS && !d->options.has_no_peers && map_all(d, set))
            set->peers.n_ranks = g->n_ranks;
        else if (g->rank == 0)
            log_warning(
                "%d ranks cannot all reach each other's GPU memory, so a one-launch kernel is split at "
                "each of their collectives",
                g->n_ranks);
    }
}
