// What the attention kernels share: the layout of their operands, and one call's arguments.
//
// `prepare` norms and rotates the rows, appends keys and values to their pages, and leaves the queries in
// scratch memory. Then a sequence takes one of two routes. `split` deals its pages to all blocks and merges
// their partial results, which suits few queries. `prefill` gives each block whole tiles of queries, and cuts
// long contexts into a few parts if the tiles alone would leave SMs idle.
#pragma once
#include "ops/cuda/rows.cuh"

#include <algorithm>

// Queries, keys and values lie in memory as the tensor cores want them in shared memory, so any run of whole
// octets moves in one plain copy. An octet is 8 vectors, cut into swizzled panels of 64 dimensions.
constexpr int OCTET = 8;
constexpr int PANEL = 64;

template <int D>
__device__ inline int64_t value_index(int64_t vector, int dim) {
    const int row = vector & (OCTET - 1);
    return (vector - row) * D + dim / PANEL * OCTET * PANEL + row * PANEL + (dim % PANEL ^ row * 8);
}

// Where a value vector keeps a dimension. This order leaves each thread's sums in runs of 8 dimensions.
__device__ inline int value_column(int dim) {
    return (dim & ~31) | (dim & 6) << 2 | (dim & 24) >> 2 | (dim & 1);
}

enum Part { KEYS, VALUES };

// The queries that one warpgroup takes at a time.
constexpr int TILE_QUERIES = 64;

// A sequence's queries for one KV head are numbered row after row, with a row's `group` heads side by side.
// These are some of them.
struct alignas(16) QueryRun {
    int first_query, n_queries;
    int scratch_at;                    // of first_query, from the start of the KV head's queries
    int n_tokens;                      // that the kernel visits; 0 for padding
    int first_row, position, pages_at; // the sequence's
};

struct Attention {
    attention_layer layer;
    batch step;
    int group;                           // query heads for each KV head
    int head_stride;                     // queries in scratch memory for each KV head
    int partial_stride;                  // those of them that take the split route
    int group_inverse;                   // 2^16 / group, rounded up
    float v_scale, k_inverse, v_inverse; // of the cache's scales
    float score_scale; // makes the product of a query and a stored key a power of 2's exponent

    bf16 *queries;   // [n_kv_heads][head_stride] vectors
    float *partials; // [..][head_dim] weighted sums of values
    float2 *weights; // [..] each partial's top score and sum of weights
    QueryRun *runs;  // of the prefill route, longest first

    // Each sequence's queries start on an octet of their own.
    __host__ __device__ int first_query_at(int seq, int first_row) const {
        return (first_row * group / OCTET + seq) * OCTET;
    }

    __host__ __device__ int stride_for(int n_seqs, int n_rows) const {
        return first_query_at(n_seqs, n_rows);
    }

    __device__ int kv_head_of(int head) const { return head * group_inverse >> 16; }
    __device__ int query_column(int head) const { return head * layer.head_dim * (layer.gated ? 2 : 1); }
    __device__ int gate_column(int head) const { return query_column(head) + layer.head_dim; }

    // A layer's share of a page is [KV head][keys, values][PAGE_TOKENS] vectors.
    template <int D, class Stored>
    __device__ Stored *page_part(int page, int kv_head, Part part) const {
        return reinterpret_cast<Stored *>(step.pool + page * step.page_bytes + layer.page_offset) +
               (kv_head * 2 + part) * PAGE_TOKENS * D;
    }
};

template <int N>
struct Constant {
    static constexpr int value = N;
};

// Calls `f` with the head size as a Constant, and a value of the cache's type.
template <class F>
void with_cache_format(const attention_layer &layer, F f) {
    const auto with_type = [&](auto head_dim) {
        if (layer.kv_type == DT_FP8)
            f(head_dim, uint8_t{});
        else
            f(head_dim, bf16{});
    };
    if (layer.head_dim == 64)
        with_type(Constant<64>{});
    else if (layer.head_dim == 128)
        with_type(Constant<128>{});
    else
        with_type(Constant<256>{});
}

constexpr int PREFILL_QUERIES = 2 * TILE_QUERIES;

__host__ __device__ inline int count_runs(const Attention &a, const step_seq &seq) {
    return (seq.n_rows * a.group + PREFILL_QUERIES - 1) / PREFILL_QUERIES;
}

// The prefill route's jobs. Each is one run for one KV head, or one part of that run's context.
struct PrefillJobs {
    static constexpr int MAX_PARTS_PER_SM = 8;
    int n_cut, n_parts; // the first n_cut pairs of a run and a KV head come in n_parts parts each
    int n_whole;
    int64_t time; // an estimate, in what a block takes for a token

    __host__ __device__ int count() const { return n_cut * n_parts + n_whole; }
};

// The sequences that take the split route, which are the batch's first.
struct SplitSeqs {
    int count, n_rows, longest_rows;
};

void launch_attention_prepare(CudaDevice *d, const Attention &a, const RowReader &qkv);
void launch_attention_split(CudaDevice *d, const Attention &a, const RowReader &qkv, const RowWriter &out,
                            const SplitSeqs &seqs);
// Both are for the sequences behind the decodes. `qkv` is plain.
PrefillJobs plan_prefill_jobs(const CudaDevice *d, const Attention &a);
void launch_attention_prefill(CudaDevice *d, const Attention &a, const RowReader &qkv, CudaRows *result,
                              unsigned feeds, const PrefillJobs &jobs);
