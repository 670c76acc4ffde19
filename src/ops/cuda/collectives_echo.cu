// For a rank that is timed without its peers. It receives what it sends, and a sum is its own share.
#include "ops/cuda/collective_links.cuh"

namespace {

constexpr int THREADS = 256;

template <class Unit>
__global__ void repeat_own(Unit *all, const Unit *own, int64_t count) {
    const int64_t i = (int64_t)blockIdx.x * THREADS + threadIdx.x;
    if (i < count)
        all[blockIdx.y * count + i] = own[i];
}

template <class Unit>
void repeat_in(CudaDevice *d, void *all, const void *own, int64_t bytes, int n_ranks) {
    const int64_t count = bytes / sizeof(Unit);
    launch(d, repeat_own<Unit>, {dim3(ceil_div_i64(count, THREADS), n_ranks), THREADS},
           static_cast<Unit *>(all), static_cast<const Unit *>(own), count);
}

void gather(CudaDevice *d, Link *link, void *all, const void *own, int64_t bytes) {
    const bool is_ragged =
        (reinterpret_cast<uintptr_t>(all) | reinterpret_cast<uintptr_t>(own) | bytes) % sizeof(uint4);
    (is_ragged ? repeat_in<char> : repeat_in<uint4>)(d, all, own, bytes, link->group->n_ranks);
}

void exchange(CudaDevice *d, Link *link, void *received, const void *sent, int64_t bytes) {
    d->ops->copy(d, received, sent, link->group->n_ranks * bytes);
}

void sum(CudaDevice *, Link *, bf16 *, int64_t) {}

bool connect(CudaDevice *, Link *, kaon_error *) {
    return true;
}

} // namespace

const Transport echo_transport = {connect, gather, exchange, sum, nullptr};
