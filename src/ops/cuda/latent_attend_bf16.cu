// Attention of absorbed queries over BF16 latents, which are both the keys and the values.
//
// A tile's sums fill the registers of two warpgroups. The first also makes the scores and their weights, and
// hands those to the second, thread to thread. A third fills the tiles.
#include "ops/cuda/latent_tiles.cuh"
#include "ops/cuda/thread_copies.cuh"

namespace {

constexpr int SIDE_DIMS = LATENT_RANK / 2;
constexpr int SCORER_REGISTERS = 208, HELPER_REGISTERS = 176, FILLER_REGISTERS = 120;

using Softmax = AttentionTile<SIDE_DIMS, TILE_KEYS>;
using Sums = float[SIDE_DIMS / 2];
using Weights = uint32_t[TILE_KEYS / 4];

constexpr int TILE_PANEL_BYTES = TILE_KEYS * PANEL_ROW_BYTES, TILE_BYTES = TILE_PANELS * TILE_PANEL_BYTES;

struct Tiles : LatentRing<TILE_QUERIES, TILE_BYTES + WARPGROUP * 16, 2> {
    using KeyShare = PanelShare<TILE_KEYS>;

    __device__ uint32_t keys() const { return stage_start(); }
    // The weights take the place of the rotary panel, which only the scores need.
    __device__ uint32_t weights() const { return keys() + TILE_BYTES - TILE_PANEL_BYTES; }
    __device__ uint32_t factors() const { return keys() + TILE_BYTES; }

    __device__ void fill_keys(const Slice &s, const KeyShare &share) const {
#pragma unroll
        for (int i = 0; i < share.COUNT; i++)
            copy_vector<TILE_KEYS>(keys(), i, cached_latent<bf16>(s.layer, s.step, max(share.indices[i], 0)),
                                   share.indices[i] >= 0, key_policy(s));
        arrive_when_copied(keys_full());
    }
};

// For each of a thread's two rows: what its sums shrink by before a tile, and are scaled by after the last.
struct Factors {
    float shrink[2], finish[2];
};

__device__ void make_scores(Softmax::Scores &scores, const Tiles &tiles) {
    const uint32_t queries = tiles.queries(), keys = tiles.keys();
    barrier_wait(tiles.keys_full(), tiles.lap);
    fence_async_proxy();
    wgmma_fence();
    wgmma_shared<TILE_KEYS, false>(scores, tile_at(queries, 0), tile_at(keys, 0));
#pragma unroll
    for (int dim = 16; dim < LATENT_WIDTH; dim += 16) {
        const int offset = dim / PANEL * TILE_PANEL_BYTES + dim % PANEL * sizeof(bf16);
        wgmma_shared<TILE_KEYS, true>(scores, tile_at(queries, offset), tile_at(keys, offset));
    }
    wgmma_commit();
    wgmma_wait<0>();
}

// The weights of 16 keys, from `key` on.
__device__ uint32_t own_weights(const Tiles &tiles, int key) {
    return tiles.weights() + key * WARPGROUP + threadIdx.x % WARPGROUP * 16;
}

__device__ void send_factors(const Tiles &tiles, const Factors &f) {
    store_shared_piece(tiles.factors() + threadIdx.x % WARPGROUP * 16,
                       {__float_as_uint(f.shrink[0]), __float_as_uint(f.shrink[1]),
                        __float_as_uint(f.finish[0]), __float_as_uint(f.finish[1])});
    barrier_arrive(tiles.weights_full());
}

__device__ Factors receive_weights(Weights &w, const Tiles &tiles) {
    barrier_wait(tiles.weights_full(), tiles.lap);
    const uint4 f = load_shared_piece(tiles.factors() + threadIdx.x % WARPGROUP * 16);
#pragma unroll
    for (int i = 0; i < TILE_KEYS / 4; i += 4) {
        const uint4 piece = load_shared_piece(own_weights(tiles, 4 * i));
        w[i] = piece.x, w[i + 1] = piece.y, w[i + 2] = piece.z, w[i + 3] = piece.w;
    }
    return {{__uint_as_float(f.x), __uint_as_float(f.y)}, {__uint_as_float(f.z), __uint_as_float(f.w)}};
}

__device__ void shrink_sums(Sums &sums, const float (&shrink)[2]) {
    if (__any_sync(WHOLE_WARP, shrink[0] != 1 || shrink[1] != 1))
#pragma unroll
        for (int i = 0; i < SIDE_DIMS / 2; i++)
            sums[i] *= shrink[i / 2 % 2];
    pin_registers(sums);
}

// Starts to add one side of 16 latents.
__device__ void add_latents(Sums &sums, const Weights &weights, const Tiles &tiles, int key, int side) {
    const int offset = side * SIDE_DIMS / PANEL * TILE_PANEL_BYTES + key * PANEL_ROW_BYTES;
    wgmma_registers<SIDE_DIMS>(sums, weights + key / 4, panels_at(tiles.keys(), offset, TILE_PANEL_BYTES));
}

__device__ void finish_tile(Sums &sums, const Tiles &tiles) {
    wgmma_commit();
    wgmma_wait<0>();
    pin_registers(sums);
    tiles.release();
}

__device__ void store_means(const Slice &s, const Span &span, const Sums &sums, const Factors &f, int side) {
#pragma unroll
    for (int half = 0; half < 2; half++) {
        if (tile_row(half) >= span.n_queries)
            continue;
        uint4 *to =
            s.vectors[span.first_mean + tile_row(half)].pieces + side * SIDE_DIMS / 8 + threadIdx.x % 4;
        const auto pair = [&](int i) {
            return pack_bf16(sums[i + 2 * half] * f.finish[half], sums[i + 2 * half + 1] * f.finish[half]);
        };
#pragma unroll
        for (int i = 0; i < SIDE_DIMS / 32; i++) {
            const int first = i / 2 * 32 + i % 2 * 4;
            to[4 * i] = {pair(first), pair(first + 8), pair(first + 16), pair(first + 24)};
        }
    }
}

// Makes the weights of 16 keys, and sends them on.
__device__ void weigh_keys(Softmax &softmax, Softmax::Scores &scores, const Tiles &tiles, int key,
                           float scale) {
    uint32_t *w = softmax.weights + key / 4;
#pragma unroll
    for (int i = 0; i < 4; i++) {
        const float offset = -softmax.top[i % 2];
        const float even = quick_exp2(fmaf(scores[key / 2 + 2 * i], scale, offset));
        const float odd = quick_exp2(fmaf(scores[key / 2 + 2 * i + 1], scale, offset));
        softmax.total[i % 2] += even + odd;
        w[i] = pack_bf16(even, odd);
    }
    store_shared_piece(own_weights(tiles, key), {w[0], w[1], w[2], w[3]});
}

// A query that saw no key has a mean of 0, and no weight.
__device__ float inverse_total(const Softmax &softmax, int half) {
    const float total = row_sum(softmax.total[half]);
    return total == 0 ? 0 : __fdividef(1, total);
}

// The tensor cores add each 16 latents while the next weights are made.
__device__ void score_tile(Softmax &softmax, Factors &factors, const Tiles &tiles, int tile, bool is_last,
                           float scale) {
    Softmax::Scores scores;
    make_scores(scores, tiles);
    softmax.raise_top(scores, tile * TILE_KEYS, scale);
    shrink_sums(softmax.sums, softmax.shrink);
    sync_named(1, WARPGROUP); // every warp has its scores
    if (is_last && threadIdx.x == 0)
        barrier_arrive(tiles.queries_empty());
#pragma unroll
    for (int key = 0; key < TILE_KEYS; key += 16) {
        weigh_keys(softmax, scores, tiles, key, scale);
        wgmma_fence();
        add_latents(softmax.sums, softmax.weights, tiles, key, 0);
    }
#pragma unroll
    for (int half = 0; half < 2; half++) {
        factors.shrink[half] = softmax.shrink[half];
        factors.finish[half] = inverse_total(softmax, half);
    }
    send_factors(tiles, factors);
    finish_tile(softmax.sums, tiles);
}

__device__ void score_span(const Slice &s, const Span &span, Tiles &tiles) {
    Softmax softmax(span.first_seen - 1, span.lead, s.queries_per_key);
    for (int &last : softmax.last_token)
        last = min(last, span.n_keys - 1);
    Factors factors = {};
    barrier_wait(tiles.queries_full(), tiles.n_spans & 1);
    for (int tile = span.first_tile; tile < span.end_tile; tile++, tiles.advance())
        score_tile(softmax, factors, tiles, tile, tile == span.end_tile - 1,
                   s.layer.score_scale * float{M_LOG2E});
    store_means(s, span, softmax.sums, factors, 0);
#pragma unroll
    for (int half = 0; half < 2; half++) {
        const float log_total = softmax.top[half] + __log2f(row_sum(softmax.total[half]));
        if (tile_row(half) < span.n_queries && threadIdx.x % 4 == 0)
            *s.vectors[span.first_mean + tile_row(half)].log_total() = log_total;
    }
}

__device__ void help_span(const Slice &s, const Span &span, Tiles &tiles) {
    Sums sums = {};
    Factors factors = {};
    for (int tile = span.first_tile; tile < span.end_tile; tile++, tiles.advance()) {
        Weights weights;
        factors = receive_weights(weights, tiles);
        shrink_sums(sums, factors.shrink);
        wgmma_fence();
#pragma unroll
        for (int key = 0; key < TILE_KEYS; key += 16)
            add_latents(sums, weights, tiles, key, 1);
        finish_tile(sums, tiles);
    }
    store_means(s, span, sums, factors, 1);
}

__global__ __launch_bounds__(3 * WARPGROUP, 1) void latent_attend(const __grid_constant__ Slice s) {
    extern __shared__ __align__(1024) char shared[];
    Tiles tiles = {{shared_address(shared)}};
    tiles.begin(WARPGROUP);
    const int role = warpgroup_index();
    if (role == 0) {
        grow_registers<SCORER_REGISTERS>();
        for (SpanWalk walk(s); walk.advance(s); tiles.n_spans++)
            score_span(s, walk.span, tiles);
    } else if (role == 1) {
        grow_registers<HELPER_REGISTERS>();
        for (SpanWalk walk(s); walk.advance(s);)
            help_span(s, walk.span, tiles);
    } else {
        shrink_registers<FILLER_REGISTERS>();
        fill_tiles(s, tiles);
    }
}

} // namespace

void launch_latent_attend_bf16(CudaDevice *d, const Slice &s) {
    launch(d, latent_attend, {dim3(s.n_teams * s.team_size), 3 * WARPGROUP, Tiles::BYTES}, s);
}
