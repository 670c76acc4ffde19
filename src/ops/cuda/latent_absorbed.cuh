// What the kernels of the absorbed form share. `latent_absorb` takes the queries through `up` and plans the
// work, `latent_attend` makes each query's mean of latents, `latent_merge` joins the means of those whose
// keys were cut, and `latent_values` takes the means through `up`.
//
// slice   the rows whose queries are in scratch memory at once
// bundle  rows of one sequence that read the same list of keys. Their queries are numbered row after row
// team    blocks that read the same keys at the same time, so that memory gives them once. Each has a tile
//         of a bundle's queries
// span    the tiles of a bundle's keys that fall to one team
//
// A context rank absorbs the queries of its own heads and makes their values. In between it attends with the
// heads of its whole group to the keys that it stores, and counts only those.
#pragma once
#include "ops/cuda/key_tiles.cuh"
#include "ops/cuda/latent.cuh"

constexpr int SHORT_TILE_QUERIES = 48; // the other choice with an FP8 cache

// First an absorbed query: BF16, or FP16 for an FP8 cache, which widens to that in one instruction. Then its
// mean, in BF16. Means and FP16 queries are dealt: in each 64 dimensions, piece i has the pairs i, i + 8,
// i + 16 and i + 24, which is how a thread holds them for the tensor cores.
struct LatentVector {
    static constexpr int MEAN_PIECES = LATENT_RANK / 8;
    uint4 pieces[LATENT_WIDTH / 8];

    // Of a mean: the base-2 logarithm of the sum of its weights.
    __device__ float *log_total() { return reinterpret_cast<float *>(pieces + MEAN_PIECES); }
};

struct alignas(16) Span {
    const int32_t *list; // of pages, or of chosen keys
    int first_query, n_queries;
    int first_tile, end_tile;
    int n_keys, first_seen; // query i sees (lead + i) / queries_per_key more than the first, up to n_keys
    int lead;
    int first_mean; // first_query, unless the bundle is cut
    int next;       // the team's next span, or -1
};

// A row whose means are in parts.
struct alignas(16) Cut {
    int row, n_parts;            // no parts if there is no such row
    int first_team, first_query; // of the bundle's, the row's first
};

struct Slice {
    latent_layer layer; // with the heads of the whole context group
    batch step;
    selection chosen; // top_k is 0 if attention is dense
    ContextShare share;
    int n_own_heads, queries_per_key;
    int first_row, n_rows;
    int bundle_rows, tile_queries, team_size, n_teams;
    bool reads_keys_once;

    LatentVector *vectors; // [n_rows][n_heads], and then the partial means
    LatentVector *own;     // [n_rows][n_own_heads]: on one rank, the same
    LatentVector *by_rank; // [n_ranks] of those, for a context group's collectives
    Span *spans;           // each team's first, and then one for each row
    Cut *cuts;             // for each row, or for the bundle that each team cuts if that takes fewer

    __host__ __device__ int n_cuts() const { return min_int(n_rows, n_teams * bundle_rows); }

    // Only a team's first and last spans can be parts of bundles, and the last is then its bundle's first.
    __device__ int part_at(int team, bool is_first_part) const {
        return n_rows * layer.n_heads + (2 * team + is_first_part) * team_size * tile_queries;
    }
};

// In the products with `up`, a tile's rows are dealt to the warps in turn, so that few rows keep all busy.
__device__ inline int dealt_row(int index_in_warp) {
    return index_in_warp * 4 + threadIdx.x % WARPGROUP / 32;
}

// Of two threads `distance` apart, the first gets both lows and the second both highs.
__device__ inline void trade_words(uint32_t &low, uint32_t &high, int distance) {
    const bool is_second = threadIdx.x & distance;
    const uint32_t got = __shfl_xor_sync(WHOLE_WARP, is_second ? low : high, distance);
    low = is_second ? got : low;
    high = is_second ? high : got;
}

// The two steps of transpose_words, in either order.
__device__ inline uint4 trade_near(uint4 v) {
    trade_words(v.x, v.y, 1);
    trade_words(v.z, v.w, 1);
    return v;
}

__device__ inline uint4 trade_far(uint4 v) {
    trade_words(v.x, v.z, 2);
    trade_words(v.y, v.w, 2);
    return v;
}

// Thread t of four gets the t-th word of each.
__device__ inline uint4 transpose_words(uint4 v) {
    return trade_far(trade_near(v));
}

__device__ inline uint32_t pack_clamped_fp16(float low, float high) {
    uint32_t pair;
    asm("cvt.rn.satfinite.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
}

// Describes swizzled panels whose rows run along N, `panel_bytes` apart.
__device__ inline uint64_t panels_at(uint32_t address, int offset, int panel_bytes) {
    return tile_at(address, offset + ((panel_bytes / 16 - 1) << 20));
}

// The tensor cores' operand for 32 dimensions, from a piece of each of the thread's two rows.
__device__ inline void interleave_rows(uint32_t *operand, uint4 first, uint4 second) {
    const uint32_t pairs[] = {first.x, second.x, first.y, second.y, first.z, second.z, first.w, second.w};
#pragma unroll
    for (int i = 0; i < 8; i++) {
        operand[i] = pairs[i];
        asm volatile("" : "+r"(operand[i])::"memory");
    }
}

// Starts to copy N panels of a block's share of `up`, which many rows share with other blocks.
template <int N>
__device__ void request_panels(uint32_t to, int panel_bytes, const CUtensorMap *up, int column, int row) {
    const uint32_t barrier = to + N * panel_bytes;
    if (threadIdx.x == 0) {
        const uint64_t policy = gridDim.y == 1 ? policy_evict_first() : policy_evict_normal();
        barrier_init(barrier, 1);
        fence_async_proxy();
        barrier_expect(barrier, N * panel_bytes);
        for (int i = 0; i < N; i++)
            copy_tile(to + i * panel_bytes, up, column + i * PANEL, row, barrier, policy);
    }
    __syncthreads();
}

inline CUtensorMap map_up(CudaDevice *d, const latent_layer &layer, int box_rows) {
    return tile_map(d, as_cuda(layer.up)->values, sizeof(bf16), layer.up->rows, LATENT_RANK,
                    LATENT_RANK * sizeof(bf16), box_rows);
}

// How many blocks share the steps of rows for each share of `up`, so that their waves end soonest. Loading a
// share takes about a step.
inline int count_row_runs(int n_steps, int n_shares, int blocks_at_once) {
    const auto time = [&](int n_runs) {
        return ceil_div(n_runs * n_shares, blocks_at_once) * (1 + ceil_div(n_steps, n_runs));
    };
    int best = 1;
    for (int n_runs = 2; n_runs <= n_steps; n_runs++)
        best = time(n_runs) < time(best) ? n_runs : best;
    return best;
}

void launch_latent_absorb(CudaDevice *d, const Slice &s, const LatentWork &work);
void launch_latent_attend_bf16(CudaDevice *d, const Slice &s);
void launch_latent_attend_fp8(CudaDevice *d, const Slice &s);
void launch_latent_merge(CudaDevice *d, const Slice &s);
// Around the attention of a context rank.
void gather_latent_queries(CudaDevice *d, const Slice &s);
void return_latent_means(CudaDevice *d, const Slice &s);
void launch_latent_values(CudaDevice *d, const Slice &s, const LatentWork &work);
