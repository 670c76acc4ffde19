// What the indexer's kernels share. index.cu runs its steps as separate kernels and index_at_once.cu as one,
// from the same device functions, so the two agree bit for bit.
#pragma once
#include "ops/cuda/rows.cuh"
#include "ops/select_rules.h"

namespace indexer {

constexpr int HEADS = 32, DIM = 128; // fewer heads are padded with zeros
constexpr int WARPS = 16, THREADS = WARPS * 32;

// A context rank's share of a page then has 16 bytes of scales, the least that the copy engine takes.
constexpr int MOST_SPLITTING_RANKS = 16;

// Which keys this rank scores. A context rank stores some of each page, and scores those. Ranks that store
// all take turns by the page. Either way its own keys are numbered by rising position.
struct KeyDeal {
    int rank = 0, n_ranks = 1;
    bool splits_pages = false; // n_ranks is then a power of two

    __host__ __device__ key_part part(int n_keys) const {
        return {rank, n_ranks, splits_pages ? 1 : PAGE_TOKENS, n_keys};
    }
    // Among the first n_keys.
    __host__ __device__ int count(int n_keys) const {
        const key_part own = part(n_keys);
        return n_ranks == 1 ? n_keys : part_size(&own);
    }
    // On any rank.
    int most_keys(int n_keys) const { return KeyDeal{0, n_ranks, splits_pages}.count(n_keys); }
    __device__ int position(int own_key) const {
        const key_part own = part(0);
        return part_position(&own, own_key);
    }

    __host__ __device__ int n_storing() const { return splits_pages ? n_ranks : 1; }
    __device__ bool stores(int position) const { return !splits_pages || (position & (n_ranks - 1)) == rank; }
    // The rank's share of something that a page has.
    __device__ int stored_share(int whole) const {
        return splits_pages ? whole >> (31 - __clz(n_ranks)) : whole;
    }
};

inline rank_group *scoring_group(const CudaDevice *d) {
    return d->options.context_ranks ? d->options.context_ranks : d->options.ranks;
}

inline KeyDeal deal_of(const CudaDevice *d) {
    const rank_group *g = scoring_group(d);
    return g ? KeyDeal{g->rank, g->n_ranks, g == d->options.context_ranks} : KeyDeal{};
}

struct Work {
    index_layer layer;
    batch step;
    int top_k; // rows that see no more keys are not scored
    // Scratch. A query is [128-byte slices of a head][HEADS][128 bytes], swizzled as wgmma reads it.
    uint8_t *queries;
    float *head_weights; // [rows][HEADS], with every scale but the key's
    KeyDeal deal;

    // A kernel for one rank has it as a constant.
    template <bool RANKS>
    __device__ KeyDeal deal_for() const {
        return RANKS ? deal : KeyDeal{};
    }

    __host__ __device__ int value_bytes() const { return layer.cache_type == DT_FP8 ? 1 : 2; }
    __host__ __device__ int query_bytes() const { return HEADS * DIM * value_bytes(); }
};

struct RowPlace {
    int n_keys; // that it sees; padding sees none
    int pages_at;
    int rows_before, rows_after; // in its sequence
};

__device__ inline RowPlace find_row(const batch &b, int row) {
    const step_seq &seq = b.seqs[b.row_seqs[row]];
    const int index = row - seq.first_row, n_keys = seq.position + index + 1;
    return {seq.seat < 0 ? 0 : n_keys, seq.pages_at, index, seq.n_rows - 1 - index};
}

__device__ inline int lane_index() {
    return threadIdx.x % 32;
}

// The scratch memory holds the queries, their heads' weights and the scores.
struct Scratch {
    int64_t weights_at, scores_at, n_scores, end;
    int64_t stride; // of a decode's scores

    Scratch(const CudaDevice *d, const index_layer *layer);
};

Work make_work(const CudaDevice *d, const index_layer *layer, const batch *b, int top_k);
key_scores scratch_scores(const CudaDevice *d, const index_layer *layer);
// The pool from the layer's offset on, as rows of one key.
CUtensorMap key_map(CudaDevice *d, const Work &work);
// Each row's best keys among those that this rank scores. One of several ranks lists them by their numbers.
void launch_select(CudaDevice *d, const selection &out, const batch &b, int first_row, int n_rows,
                   const key_scores &scores);

// The search over ranks has the scratch memory from `room_at` on. Scores without a stride say that no row
// sees more than top_k keys.
bool prepare_ranks(CudaDevice *d, int64_t room_at, kaon_error *err);
void select_among_ranks(CudaDevice *d, const selection &out, const batch &b, int first_row, int n_rows,
                        const key_scores &scores, int64_t room_at);

} // namespace indexer
