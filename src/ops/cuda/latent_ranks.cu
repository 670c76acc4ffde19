// Moves a slice's vectors between the ranks of a context group. Queries go to all of them, and each mean
// returns to its head's owner, which joins them in rank order.
#include "ops/cuda/collectives.cuh"
#include "ops/cuda/latent_means.cuh"

namespace {

constexpr int THREADS = 256, VECTOR_PIECES = sizeof(LatentVector) / sizeof(uint4);

// From [m][n] runs of `run_pieces` to [n][m] of them.
__global__ __launch_bounds__(THREADS) void latent_regroup(uint4 *to, const uint4 *from, unsigned m,
                                                          unsigned n, unsigned run_pieces) {
    let_next_start();
    const unsigned piece = blockIdx.x * THREADS + threadIdx.x, run = piece / run_pieces;
    uint4 *place = computed_now(to + (run % n * m + run / n) * run_pieces + piece % run_pieces);
    wait_for_previous();
    if (run < m * n)
        *place = __ldcg(from + piece);
}

// `parts` is [n_ranks][n_means].
__global__ __launch_bounds__(THREADS) void latent_join(LatentVector *means, LatentVector *parts, int n_ranks,
                                                       int n_means) {
    constexpr int AT_ONCE = 4;
    let_next_start();
    const int at = blockIdx.x * THREADS + threadIdx.x;
    const int mean = at / LatentVector::MEAN_PIECES, place = at % LatentVector::MEAN_PIECES;
    wait_for_previous();
    if (mean >= n_means)
        return;
    MergedPieces<1> merged;
    for (int first = 0; first < n_ranks; first += AT_ONCE) {
        uint4 pieces[AT_ONCE][1];
        float log_totals[AT_ONCE];
#pragma unroll
        for (int i = 0; i < AT_ONCE; i++) {
            LatentVector *from = parts + (first + i) * n_means + mean;
            pieces[i][0] = first + i < n_ranks ? __ldcg(from->pieces + place) : uint4{};
            log_totals[i] = first + i < n_ranks ? __ldcg(from->log_total()) : -INFINITY;
        }
        merged.add(pieces, log_totals);
    }
    means[mean].pieces[place] = merged.mean(0);
}

void regroup(CudaDevice *d, const Slice &s, LatentVector *to, const LatentVector *from, int m, int n) {
    const int run_pieces = s.n_own_heads * VECTOR_PIECES;
    launch(d, latent_regroup, {dim3(ceil_div(m * n * run_pieces, THREADS)), THREADS}, to->pieces,
           from->pieces, m, n, run_pieces);
}

int64_t rank_bytes(const Slice &s) {
    return s.n_rows * s.n_own_heads * sizeof(LatentVector);
}

} // namespace

void gather_latent_queries(CudaDevice *d, const Slice &s) {
    gather_ranks(d, d->options.context_ranks, s.by_rank, s.own, rank_bytes(s));
    regroup(d, s, s.vectors, s.by_rank, s.share.n_ranks, s.n_rows);
}

void return_latent_means(CudaDevice *d, const Slice &s) {
    const int n_means = s.n_rows * s.n_own_heads;
    regroup(d, s, s.by_rank, s.vectors, s.n_rows, s.share.n_ranks);
    exchange_ranks(d, d->options.context_ranks, s.vectors, s.by_rank, rank_bytes(s));
    launch(d, latent_join, {dim3(ceil_div(n_means * LatentVector::MEAN_PIECES, THREADS)), THREADS}, s.own,
           s.vectors, s.share.n_ranks, n_means);
}
