// Attention's tiles in shared memory, and the warpgroup that fills them from scratch memory and the cache.
// Vectors that do not exist are zeros, since a weight of 0 hides no NaN.
#pragma once
#include "ops/cuda/cluster_copy.cuh"
#include "ops/cuda/latent_absorbed.cuh"
#include "ops/cuda/thread_copies.cuh"

constexpr int TILE_PANELS = LATENT_WIDTH / PANEL;

// A tile of queries, and a ring of stages that each hold a tile of keys and its weights.
template <int N_QUERIES, int STAGE_BYTES, int N_STAGES>
struct LatentRing {
    static constexpr int QUERIES = N_QUERIES, QUERY_PANEL_BYTES = QUERIES * PANEL_ROW_BYTES;
    static constexpr int STAGES_AT = TILE_PANELS * QUERY_PANEL_BYTES;
    static constexpr int BARRIERS_AT = STAGES_AT + N_STAGES * STAGE_BYTES, BYTES = BARRIERS_AT + 128;
    uint32_t base;
    int n_spans = 0, stage = 0, lap = 0;

    __device__ uint32_t queries() const { return base; }
    __device__ uint32_t stage_start() const { return base + STAGES_AT + stage * STAGE_BYTES; }

    __device__ uint32_t queries_full() const { return base + BARRIERS_AT; }
    __device__ uint32_t queries_empty() const { return queries_full() + 8; }
    __device__ uint32_t keys_full() const { return queries_full() + 16 + stage * 24; }
    __device__ uint32_t keys_empty() const { return keys_full() + 8; }
    __device__ uint32_t weights_full() const { return keys_full() + 16; }

    __device__ void advance() {
        if (++stage == N_STAGES)
            stage = 0, lap ^= 1;
    }

    // The warps of the two warpgroups that add up latents call this.
    __device__ void release() const {
        __syncwarp();
        if (threadIdx.x % 32 == 0)
            barrier_arrive(keys_empty());
    }

    __device__ void begin(int n_key_arrivals) const {
        if (threadIdx.x == 0) {
            barrier_init(queries_full(), WARPGROUP);
            barrier_init(queries_empty(), 1);
            for (LatentRing at = *this; at.lap == 0; at.advance()) {
                barrier_init(at.keys_full(), n_key_arrivals);
                barrier_init(at.keys_empty(), 2 * WARPGROUP / 32);
                barrier_init(at.weights_full(), WARPGROUP);
            }
            fence_async_proxy();
        }
        __syncthreads();
        wait_for_previous();
        // Only now, so that the next two kernels may read the plan and the gates before they wait.
        let_next_start();
    }
};

__device__ inline int team_member(const Slice &s) {
    return blockIdx.x % s.team_size;
}

// Goes through the team's spans that have queries for this block, and narrows each to those.
struct SpanWalk {
    Span span;

    __device__ explicit SpanWalk(const Slice &s) { span.next = blockIdx.x / s.team_size; }

    __device__ bool advance(const Slice &s) {
        const int skipped = team_member(s) * s.tile_queries;
        do {
            if (span.next < 0)
                return false;
            uint4 words[sizeof span / 16];
#pragma unroll
            for (int i = 0; i < sizeof span / 16; i++)
                words[i] = __ldcg(reinterpret_cast<const uint4 *>(s.spans + span.next) + i);
            memcpy(&span, words, sizeof span);
            span.next = warp_uniform(span.next);
            span.n_queries = warp_uniform(min(span.n_queries - skipped, s.tile_queries));
        } while (span.n_queries <= 0);
        span.first_tile = warp_uniform(span.first_tile);
        span.end_tile = warp_uniform(span.end_tile);
        span.first_query += skipped;
        span.lead += skipped;
        span.first_mean += skipped;
        return true;
    }
};

// Starts to copy the thread's share of its i-th vector, or to fill that with zeros.
template <int ROWS>
__device__ void copy_vector(uint32_t tile, int i, const void *vector, bool exists, uint64_t policy) {
    using Own = PanelShare<ROWS>;
    const uint32_t to = tile + swizzled_chunk(Own::row(i), Own::lane());
    const uint4 *from = static_cast<const uint4 *>(vector) + Own::lane();
#pragma unroll
    for (int panel = 0; panel < TILE_PANELS; panel++)
        asm volatile("cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, %2, %3;" ::"r"(
                         to + panel * ROWS * PANEL_ROW_BYTES),
                     "l"(from + panel * Own::LANES), "r"(exists ? 16 : 0), "l"(policy)
                     : "memory");
}

template <class Tiles>
__device__ void fill_queries(const Slice &s, const Span &span, const Tiles &tiles) {
    using Own = PanelShare<Tiles::QUERIES>;
    barrier_wait(tiles.queries_empty(), ~tiles.n_spans & 1);
#pragma unroll 1
    for (int i = 0; i < Own::COUNT; i++) {
        const bool exists = Own::row(i) < span.n_queries;
        copy_vector<Tiles::QUERIES>(tiles.queries(), i,
                                    s.vectors + span.first_query + (exists ? Own::row(i) : 0), exists,
                                    policy_evict_normal());
    }
    arrive_when_copied(tiles.queries_full());
}

__device__ inline uint64_t key_policy(const Slice &s) {
    return s.reads_keys_once ? policy_evict_first() : policy_evict_normal();
}

// What the list says of a tile. Nothing depends on the loads until `keys` is called.
template <class Tiles, bool RANKS>
struct Listed {
    using KeyShare = typename Tiles::KeyShare;
    KeyShare entries;

    __device__ Listed(const Slice &s, const Span &span, int tile) {
#pragma unroll
        for (int i = 0; i < entries.COUNT; i++) {
            const int index = tile * TILE_KEYS + entries.row(i);
            const bool exists = tile < span.end_tile && index < span.n_keys;
            const int entry = s.chosen.top_k ? index
                              : RANKS        ? s.share.position_of(index) / PAGE_TOKENS
                                             : tile;
            entries.indices[i] = exists ? __ldcg(span.list + entry) : -1;
        }
    }

    __device__ KeyShare keys(const Slice &s) const {
        KeyShare share = entries;
#pragma unroll
        for (int i = 0; i < share.COUNT; i++) {
            // Tiles are whole pages apart, so a key's token does not depend on its tile.
            const int token = RANKS ? s.share.position_of(share.row(i)) % PAGE_TOKENS : share.row(i);
            const int listed = s.chosen.top_k ? entries.indices[i] : entries.indices[i] * PAGE_TOKENS + token;
            share.indices[i] = RANKS ? s.share.key_of(listed) : listed;
        }
        return share;
    }
};

template <bool RANKS, class Tiles>
__device__ void fill_spans(const Slice &s, Tiles tiles) {
    for (SpanWalk walk(s); walk.advance(s); tiles.n_spans++) {
        const Span &span = walk.span;
        Listed<Tiles, RANKS> now(s, span, span.first_tile);
        if (tiles.n_spans == 0)
            fill_queries(s, span, tiles);
        else if (threadIdx.x % WARPGROUP == 0)
            prefetch_bytes(s.vectors + span.first_query, span.n_queries * sizeof(LatentVector));
        for (int tile = span.first_tile; tile < span.end_tile; tile++, tiles.advance()) {
            const Listed<Tiles, RANKS> next(s, span, tile + 1);
            barrier_wait(tiles.keys_empty(), tiles.lap ^ 1);
            tiles.fill_keys(s, now.keys(s));
            // A stage falls free earlier than the last span's queries do.
            if (tile == span.first_tile && tiles.n_spans > 0)
                fill_queries(s, span, tiles);
            now = next;
        }
    }
}

template <class Tiles>
__device__ void fill_tiles(const Slice &s, const Tiles &tiles) {
    s.share.n_ranks > 1 ? fill_spans<true>(s, tiles) : fill_spans<false>(s, tiles);
    finish_copies();
}
