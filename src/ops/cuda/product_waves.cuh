// Deals a product of many rows to the SMs, in tiles of 128 tokens by two bands of weights. Tiles that would
// leave most SMs idle in the last wave are split along K, and their pieces added in a fixed order.
#pragma once
#include "ops/cuda/rows.cuh"
#include "ops/cuda/thread_copies.cuh"

namespace waves {

constexpr int TOKENS = 128, MATH_WARPS = 8, THREADS = (MATH_WARPS + 4) * 32;
constexpr int SUMS = 2 * BAND * TOKENS / (MATH_WARPS * 32); // a thread's
constexpr int WARP_PARTIAL_FLOATS = 32 * SUMS;
// The most that a block gathers: of seven pieces, six others for each of two warps.
constexpr int GATHER_BYTES = 12 * WARP_PARTIAL_FLOATS * sizeof(float);

// A cluster's tiles: `n_waves` whole ones, then one piece of a tile that is left over.
struct Schedule {
    int cluster, n_clusters;
    int m_tiles, n_tiles, k_tiles, group; // a cluster's tile counts as one
    int n_waves, n_left, n_pieces;
    float *partials; // [blocks][MATH_WARPS][WARP_PARTIAL_FLOATS]
    int *arrivals;   // [blocks][MATH_WARPS], zero between launches
};

// With no tile split. The blocks of a cluster have different tokens and the same weights.
Schedule make_schedule(const CudaDevice *d, int token_tiles, int weight_tiles, int cols, int cluster);

// Into the number of pieces whose schedule costs least.
template <class Cost>
void split_last_wave(Schedule &s, Cost cost) {
    Schedule tried = s;
    while (++tried.n_pieces <= min_int(MATH_WARPS, s.k_tiles) && tried.n_pieces * s.n_left <= s.n_clusters)
        if (cost(tried) < cost(s))
            s = tried;
}

// The copy engine fills in rows outside its map far more slowly than it reads them. So the map has all rows
// that there is memory for, whatever they hold.
inline int readable_rows(const CudaRows *in) {
    return padded_rows(in->max_rows);
}

struct Work {
    int first_token, bands[2], k_begin, k_end;
    int piece, n_pieces;
};

// With `swiglu`, a tile's bands come from the two halves of the matrix.
__device__ inline bool find_work(Work &work, const Schedule &s, int wave, bool swiglu = false) {
    const int cluster = blockIdx.x / s.cluster;
    if (wave > s.n_waves || (wave == s.n_waves && cluster >= s.n_left * s.n_pieces))
        return false;
    work.n_pieces = wave < s.n_waves ? 1 : s.n_pieces;
    work.piece = cluster % work.n_pieces;
    work.k_begin = work.piece * s.k_tiles / work.n_pieces;
    work.k_end = (work.piece + 1) * s.k_tiles / work.n_pieces;
    // A group of token tiles stays in L2 while all the weights pass by.
    const int tile = wave * s.n_clusters + cluster / work.n_pieces;
    const int group_start = tile / (s.group * s.n_tiles) * s.group,
              group = min(s.group, s.m_tiles - group_start);
    const int within = tile - group_start * s.n_tiles, n = within / group;
    work.first_token = ((group_start + within % group) * s.cluster + blockIdx.x % s.cluster) * TOKENS;
    work.bands[0] = swiglu ? n : 2 * n;
    work.bands[1] = swiglu ? n + s.n_tiles : 2 * n + 1;
    return true;
}

// Each piece of a split tile finishes some warps' sums and hands on the others. Returns whether this warp
// finishes. All blocks are resident at once, one to an SM, so the wait ends. A piece is a block's last work,
// so the others' sums can all be on their way at once, into the memory of its stages.
template <int N>
__device__ bool gather_pieces(float (&sums)[N], const Schedule &s, const Work &work, int warp, void *stages) {
    const int lane = threadIdx.x % 32, owner = warp % work.n_pieces;
    sync_named(1, MATH_WARPS * 32);
    auto index = [&](int piece) {
        return (blockIdx.x + (piece - work.piece) * s.cluster) * MATH_WARPS + warp;
    };
    auto partial = [&](int piece) {
        return reinterpret_cast<float4 *>(s.partials + index(piece) * WARP_PARTIAL_FLOATS) + lane;
    };
    int *arrivals = s.arrivals + index(owner);
    if (work.piece != owner) {
#pragma unroll
        for (int i = 0; i < N; i += 4)
            __stcg(partial(work.piece) + i * 8, float4{sums[i], sums[i + 1], sums[i + 2], sums[i + 3]});
        __syncwarp();
        if (lane == 0)
            asm volatile("red.release.gpu.global.add.s32 [%0], 1;" ::"l"(arrivals) : "memory");
        return false;
    }
    for (int arrived = 0; __any_sync(WHOLE_WARP, arrived < work.n_pieces - 1);)
        asm volatile("ld.acquire.gpu.global.s32 %0, [%1];" : "=r"(arrived) : "l"(arrivals) : "memory");
    if (lane == 0)
        *arrivals = 0;
    const int n_others = work.n_pieces - 1;
    float4 *gathered =
        static_cast<float4 *>(stages) + warp / work.n_pieces * n_others * WARP_PARTIAL_FLOATS / 4 + lane;
    for (int other = 0; other < n_others; other++)
#pragma unroll
        for (int i = 0; i < N; i += 4)
            start_copy(gathered + (other * SUMS + i) * 8, partial(other + (other >= owner)) + i * 8);
    finish_copies();
    for (int other = 0; other < n_others; other++)
#pragma unroll
        for (int i = 0; i < N; i += 4) {
            const float4 v = gathered[(other * SUMS + i) * 8];
            sums[i] += v.x, sums[i + 1] += v.y, sums[i + 2] += v.z, sums[i + 3] += v.w;
        }
    return true;
}

} // namespace waves
