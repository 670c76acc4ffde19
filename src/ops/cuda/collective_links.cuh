// How the bytes of a group travel.
#pragma once
#include "ops/cuda/collective_ops.cuh"
#include "ops/cuda/collectives.cuh"

struct Link;

// The calls are queued on the device's stream.
struct Transport {
    // All ranks call it together, and again after the link's most_bytes may have grown.
    bool (*connect)(CudaDevice *d, Link *link, kaon_error *err);
    void (*gather)(CudaDevice *d, Link *link, void *all, const void *own, int64_t bytes);
    void (*exchange)(CudaDevice *d, Link *link, void *received, const void *sent, int64_t bytes);
    void (*sum)(CudaDevice *d, Link *link, bf16 *values, int64_t count);
    // For a failure that the group does not know of. It may be NULL.
    bool (*is_whole)(Link *link, kaon_error *err);
};

extern const Transport nccl_transport, host_transport, echo_transport;

struct Link {
    rank_group *group;          // or NULL
    const Transport *transport; // NULL until it is connected
    void *state;                // the transport's
    int64_t most_bytes;         // that one rank sends another in one call
};

struct PeerSet;

struct Collectives {
    Link all, context;
    Pause *pauses, *last_pause; // of the running capture
    PeerSet *peer_sets;
    volatile int *has_given_up; // as in Peers, or NULL
    const Peers *sum_peers;     // for one-launch layers, or NULL
};

// Over all ranks, in place.
void sum_values(CudaDevice *d, bf16 *values, int64_t count);
// Maps the peers' buffers that are new since the last call.
void connect_peers(CudaDevice *d);
// Host memory that kernels reach at the same address. NULL when memory is short.
void *alloc_reachable(CudaDevice *d, int64_t bytes);
