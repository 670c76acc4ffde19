// Collectives through host memory and the rank_group, for ranks that share a card.
//
// The thread that drives the device waits for the stream and then calls the group itself, so the group sees
// one thread and one order, and no kernel holds the card while another rank needs it.
#include "ops/cuda/collective_links.cuh"

#include <utility>

namespace {

constexpr int THREADS = 256;

struct Staging {
    char *sent, *received; // each [n_ranks][bytes]
    int64_t bytes;
};

Staging *staging_of(const Link *link) {
    return static_cast<Staging *>(link->state);
}

struct Trade {
    const Link *link;
    decltype(rank_group::gather) call;
    int64_t bytes;
};

} // namespace

struct Pause {
    cudaGraphExec_t before;
    Trade trade;
    Pause *next;
};

namespace {

// A rank whose GPU has failed still takes part, so that the others get to hear of it.
void run_trade(CudaDevice *d, const Trade &t) {
    CUDA_CHECK(d, cudaStreamSynchronize(d->stream));
    t.call(t.link->group, staging_of(t.link)->received, staging_of(t.link)->sent, t.bytes);
}

void cut_capture(CudaDevice *d, const Trade &t) {
    Collectives *c = d->collectives;
    auto *pause = static_cast<Pause *>(alloc_record(d, sizeof(Pause)));
    *pause = {finish_graph(d), t, nullptr};
    (c->pauses ? c->last_pause->next : c->pauses) = pause;
    c->last_pause = pause;
    d->ops->begin_capture(d);
}

// Returns what was received, which stays until the stream has run all that is queued before the next trade.
const char *trade(CudaDevice *d, const Trade &t, const void *sent, int64_t sent_bytes) {
    cudaStreamCaptureStatus capture = cudaStreamCaptureStatusNone;
    d->ops->copy(d, staging_of(t.link)->sent, sent, sent_bytes);
    CUDA_CHECK(d, cudaStreamIsCapturing(d->stream, &capture));
    if (capture == cudaStreamCaptureStatusActive)
        cut_capture(d, t);
    else
        run_trade(d, t);
    return staging_of(t.link)->received;
}

void gather(CudaDevice *d, Link *link, void *all, const void *own, int64_t bytes) {
    const rank_group *g = link->group;
    d->ops->copy(d, all, trade(d, {link, g->gather, bytes}, own, bytes), g->n_ranks * bytes);
}

void exchange(CudaDevice *d, Link *link, void *received, const void *sent, int64_t bytes) {
    const rank_group *g = link->group;
    const int64_t total = g->n_ranks * bytes;
    d->ops->copy(d, received, trade(d, {link, g->exchange, bytes}, sent, total), total);
}

__global__ void add_ranks(bf16 *sums, const bf16 *all, int64_t count, int n_ranks) {
    const int64_t i = (int64_t)blockIdx.x * THREADS + threadIdx.x;
    if (i >= count)
        return;
    float sum = 0;
    for (int rank = 0; rank < n_ranks; rank++)
        sum += __bfloat162float(__ldcg(all + rank * count + i));
    sums[i] = __float2bfloat16(sum);
}

void sum(CudaDevice *d, Link *link, bf16 *values, int64_t count) {
    const int64_t most = link->most_bytes / sizeof(bf16);
    for (int64_t first = 0; first < count; first += most) {
        const int64_t n = min_i64(most, count - first), bytes = n * sizeof(bf16);
        const char *all = trade(d, {link, link->group->gather, bytes}, values + first, bytes);
        launch(d, add_ranks,
               {.blocks = dim3(ceil_div_i64(n, THREADS)), .threads = THREADS, .overlaps = false},
               values + first, reinterpret_cast<const bf16 *>(all), n, link->group->n_ranks);
    }
}

bool connect(CudaDevice *d, Link *link, kaon_error *err) {
    if (!link->state)
        link->state = alloc_record(d, sizeof(Staging));
    if (link->most_bytes <= staging_of(link)->bytes)
        return true;
    const int64_t half = round_up_i64(link->group->n_ranks * link->most_bytes, CACHE_ALIGNMENT);
    auto *memory = static_cast<char *>(alloc_reachable(d, 2 * half));
    if (!memory)
        return refuse_as(err, KAON_FAILED, "",
                         "cannot pin %.2f GiB of host memory for the ranks' collectives", to_gib(2 * half));
    *staging_of(link) = {memory, memory + half, link->most_bytes};
    return true;
}

} // namespace

const Transport host_transport = {connect, gather, exchange, sum, nullptr};

Pause *take_pauses(CudaDevice *d) {
    return d->collectives ? std::exchange(d->collectives->pauses, nullptr) : nullptr;
}

void run_pauses(CudaDevice *d, const Pause *first) {
    for (const Pause *pause = first; pause; pause = pause->next) {
        CUDA_CHECK(d, cudaGraphLaunch(pause->before, d->stream));
        run_trade(d, pause->trade);
    }
}
