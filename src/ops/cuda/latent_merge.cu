// Joins the partial means of the queries whose keys were dealt to several teams.
#include "ops/cuda/latent_means.cuh"

namespace {

// A block takes just over half of an SM's registers. Smaller ones would pile up on the SMs that fall free
// first, and larger ones would leave no room for `latent_values`.
constexpr int THREADS = 512, REGISTERS = 72;
constexpr int LEAST_BUSY_THREADS = 64; // of a block
// Four sharers of a piece still read whole cache lines.
constexpr int MOST_SHARERS = 4;

// A thread loads PIECES pieces of PARTS parts at once. With few rows a mean has many parts, and `n_sharers`
// lanes of a warp, a power of 2, share each piece.
template <int PIECES, int PARTS>
__global__ __maxnreg__(REGISTERS) void latent_merge(const __grid_constant__ Slice s, int n_sharers) {
    constexpr int PLACES = LatentVector::MEAN_PIECES / PIECES;
    let_next_start();
    const int4 words = __ldcg(reinterpret_cast<const int4 *>(s.cuts + blockIdx.x));
    const Cut cut = {words.x, words.y, words.z, words.w};
    const int warp_places = 32 / n_sharers, lane = threadIdx.x % 32,
              sharer = computed_now(lane / warp_places);
    const int first = (threadIdx.x / 32 * gridDim.y + blockIdx.y) * warp_places + lane % warp_places;
    const int end = computed_now(cut.n_parts ? s.layer.n_heads * PLACES : 0);
    const int stride = s.part_at(1, false) - s.part_at(0, false);
    LatentVector *parts = computed_now(s.vectors + s.part_at(cut.first_team, false) + cut.first_query);
    wait_for_previous();
    for (unsigned at = first; at < end; at += gridDim.y * THREADS / 32 * warp_places) {
        const int head = at / PLACES, place = at % PLACES;
        MergedPieces<PIECES> merged;
#pragma unroll 1
        for (int start = sharer; start < cut.n_parts; start += PARTS * n_sharers) {
            uint4 pieces[PARTS][PIECES];
            float log_totals[PARTS];
#pragma unroll
            for (int i = 0; i < PARTS; i++) {
                const int part = start + i * n_sharers;
                LatentVector *from = parts + (part ? part * stride : stride / 2) + head;
#pragma unroll
                for (int j = 0; j < PIECES; j++)
                    pieces[i][j] = part < cut.n_parts ? __ldcg(from->pieces + place + j * PLACES) : uint4{};
                log_totals[i] = part < cut.n_parts ? __ldcg(from->log_total()) : -INFINITY;
            }
            merged.add(pieces, log_totals);
        }
#pragma unroll 1
        for (int distance = warp_places; distance < 32; distance *= 2)
            merged.add_lane(distance);
        LatentVector &to = s.vectors[cut.row * s.layer.n_heads + head];
#pragma unroll
        for (int j = 0; j < PIECES && sharer == 0; j++)
            to.pieces[place + j * PLACES] = merged.mean(j);
        if (s.own != s.vectors && sharer == 0 && place == 0)
            *to.log_total() = merged.log_total();
    }
}

template <int PIECES, int PARTS>
void launch_merge(CudaDevice *d, const Slice &s, int likely_parts) {
    const int row_threads = s.layer.n_heads * LatentVector::MEAN_PIECES / PIECES;
    const int most_blocks = max_int(d->n_sms / s.n_cuts(), 1);
    int n_sharers = 1;
    while (n_sharers < MOST_SHARERS && n_sharers * PARTS < likely_parts &&
           2 * n_sharers * row_threads <= most_blocks * THREADS)
        n_sharers *= 2;
    const int n_blocks = min_int(ceil_div(n_sharers * row_threads, LEAST_BUSY_THREADS), most_blocks);
    launch(d, latent_merge<PIECES, PARTS>, {dim3(s.n_cuts(), n_blocks), THREADS}, s, n_sharers);
}

} // namespace

void launch_latent_merge(CudaDevice *d, const Slice &s) {
    const int likely_parts = s.n_teams / ceil_div(s.n_rows, s.bundle_rows) + 1;
    (likely_parts <= 6 ? launch_merge<2, 3> : launch_merge<1, 9>)(d, s, likely_parts);
}
