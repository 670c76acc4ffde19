// Chooses each group's transport, and watches the ranks while the host waits for the GPU.
#include "ops/cuda/collective_links.cuh"
#include "ops/cuda/kernels.cuh"
extern "C" {
#include "base/log.h"
}

#include <cassert>
#include <sched.h>

namespace {

Link *link_of(CudaDevice *d, const rank_group *g) {
    return g == d->options.ranks ? &d->collectives->all : &d->collectives->context;
}

// NCCL refuses such ranks.
bool share_a_card(CudaDevice *d, rank_group *g) {
    uint64_t cards[MOST_RANKS];
    g->gather(g, cards, &d->card, sizeof d->card);
    for (int rank = 1; rank < g->n_ranks; rank++)
        for (int earlier = 0; earlier < rank; earlier++)
            if (cards[earlier] == cards[rank])
                return true;
    return false;
}

const Transport *choose_transport(CudaDevice *d, rank_group *g) {
    if (d->options.has_no_peers)
        return &echo_transport;
    if (!share_a_card(d, g))
        return &nccl_transport;
    if (g == d->options.ranks && g->rank == 0)
        log_warning("some ranks share a GPU, so all collectives go through host memory, which is slow");
    return &host_transport;
}

bool connect_link(CudaDevice *d, Link *link, kaon_error *err) {
    if (!link->group)
        return true;
    if (!link->transport)
        link->transport = choose_transport(d, link->group);
    return link->group->is_whole(link->group, err) && link->transport->connect(d, link, err);
}

bool is_whole(Link *link, kaon_error *err) {
    const Transport *t = link->transport;
    return !t || (link->group->is_whole(link->group, err) && (!t->is_whole || t->is_whole(link, err)));
}

bool check_ranks(CudaDevice *d) {
    Collectives *c = d->collectives;
    kaon_error cause;
    bool ok = is_whole(&c->all, &cause) && is_whole(&c->context, &cause);
    if (ok && c->has_given_up && *c->has_given_up)
        ok = refuse_as(&cause, KAON_FAILED, "", "a one-launch kernel has waited in vain for another rank");
    if (ok)
        return true;
    if (c->has_given_up)
        *c->has_given_up = 1;
    if (d->lost.status == KAON_OK)
        d->lost = cause;
    return false;
}

Link *begin_collective(CudaDevice *d, const rank_group *g, int64_t bytes) {
    Link *link = link_of(d, g);
    assert(link->transport && bytes <= link->most_bytes);
    launch_recorded(d);
    d->next_waits = true;
    return link;
}

} // namespace

void collectives_open(CudaDevice *d) {
    if (!d->options.ranks && !d->options.context_ranks)
        return;
    d->collectives = static_cast<Collectives *>(alloc_record(d, sizeof(Collectives)));
    d->collectives->all.group = d->options.ranks;
    d->collectives->context.group = d->options.context_ranks;
}

void *alloc_reachable(CudaDevice *d, int64_t bytes) {
    void *pointer;
    if (cudaMallocHost(&pointer, bytes) == cudaSuccess)
        return keep(d, pointer, [](void *p) { cudaFreeHost(p); });
    cudaGetLastError();
    return nullptr;
}

bool reserve_collectives(CudaDevice *d, const rank_group *g, int64_t bytes, kaon_error *err) {
    if (!g)
        return refuse(err, "the model is divided among ranks, and the device belongs to no group");
    Link *link = link_of(d, g);
    link->most_bytes = max_i64(link->most_bytes, bytes);
    return true;
}

bool cuda_connect_ranks(device *base, kaon_error *err) {
    CudaDevice *d = as_cuda(base);
    Collectives *c = d->collectives;
    if (!c)
        return true;
    use_own_gpu(d);
    if (!connect_link(d, &c->all, err) || !connect_link(d, &c->context, err))
        return false;
    connect_peers(d);
    return is_whole(&c->all, err) && is_whole(&c->context, err);
}

void gather_ranks(CudaDevice *d, rank_group *g, void *all, const void *own, int64_t bytes) {
    Link *link = begin_collective(d, g, bytes);
    if (bytes)
        link->transport->gather(d, link, all, own, bytes);
    d->next_waits = true;
}

void exchange_ranks(CudaDevice *d, rank_group *g, void *received, const void *sent, int64_t bytes) {
    Link *link = begin_collective(d, g, bytes);
    if (bytes)
        link->transport->exchange(d, link, received, sent, bytes);
    d->next_waits = true;
}

void sum_values(CudaDevice *d, bf16 *values, int64_t count) {
    Link *link = begin_collective(d, d->options.ranks, 0);
    link->transport->sum(d, link, values, count);
    d->next_waits = true;
}

// It spins, as the runtime's own wait does.
void await_with_ranks(CudaDevice *d, cudaEvent_t event) {
    cudaError_t status;
    while ((status = cudaEventQuery(event)) == cudaErrorNotReady && check_ranks(d))
        sched_yield();
    if (status != cudaErrorNotReady && cuda_check(d, status, "a step"))
        check_ranks(d);
}

bool may_never_drain(CudaDevice *d) {
    Collectives *c = d->collectives;
    if (!c || (check_ranks(d) && d->lost.status == KAON_OK))
        return false;
    return c->all.transport == &nccl_transport || c->context.transport == &nccl_transport;
}
