// Attention for few queries, which is bound by reading the cache.
//
// A unit of work is one page for one tile of queries. Units are numbered by KV head, sequence, tile and page,
// and every block takes an equal run of them, however uneven the sequences are. A block leaves a partial
// result for each tile that it touches, and a second kernel merges those in order.
#include "ops/cuda/attention_partials.cuh"

namespace {

// A draft model appends to one layer several times in a step. Tokens this far back are older than that.
constexpr int UNSETTLED_TOKENS = 2 * MAX_DECODE_ROWS;

struct SeqUnits {
    int n_pages = 0, n_tiles = 0;

    __device__ SeqUnits(const Attention &a, int index, int n_seqs) {
        if (index >= n_seqs)
            return;
        const step_seq &seq = a.step.seqs[index];
        const int n_tokens = seq.position + seq.n_rows;
        n_pages = seq.seat < 0 ? 0 : (n_tokens + PAGE_TOKENS - 1) / PAGE_TOKENS;
        n_tiles = (seq.n_rows * a.group + TILE_QUERIES - 1) / TILE_QUERIES;
    }

    __device__ int count() const { return n_pages * n_tiles; }
};

// How the units are dealt. A whole warp works this out.
struct Deal {
    int per_head, per_block;
    int before_seq; // a head's units before those of the given sequence

    Deal() = default;

    __device__ Deal(const Attention &a, int n_seqs, int n_blocks, int seq) : per_head(0), before_seq(0) {
        for (int i = threadIdx.x % 32; i < n_seqs; i += 32) {
            const int count = SeqUnits(a, i, n_seqs).count();
            per_head += count;
            before_seq += i < seq ? count : 0;
        }
        per_head = __reduce_add_sync(WHOLE_WARP, per_head);
        before_seq = __reduce_add_sync(WHOLE_WARP, before_seq);
        per_block = max((per_head * a.layer.n_kv_heads + n_blocks - 1) / n_blocks, 1);
    }
};

// Both blocks and queries only go up from one partial result to the next, so no two share a place.
__device__ int partial_at(const Attention &a, int block, int kv_head, int scratch_at) {
    return block * TILE_QUERIES + kv_head * a.partial_stride + scratch_at;
}

// The pages of one tile that fall to a block.
struct Span {
    int kv_head, first_page, end_page;
    int first_query, n_queries, scratch_at;
    int position, n_tokens, pages_at;
};

// Goes through a block's spans.
struct Walk {
    int n_seqs, n_left;
    int kv_head, seq = 0, unit; // `unit` counts from the start of `seq`, and may lie past its end

    __device__ Walk(const Attention &a, int seq_count) : n_seqs(seq_count) {
        const Deal deal(a, n_seqs, gridDim.x, 0);
        const int first = blockIdx.x * deal.per_block, lane = threadIdx.x % 32;
        n_left = min(deal.per_block, deal.per_head * a.layer.n_kv_heads - first);
        if (n_left <= 0)
            return;
        kv_head = first / deal.per_head;
        unit = first % deal.per_head;
        for (int n_passed = 32; n_passed == 32; seq += n_passed) {
            const int count = SeqUnits(a, seq + lane, n_seqs).count();
            int end = count;
            for (int distance = 1; distance < 32; distance *= 2) {
                const int below = __shfl_up_sync(WHOLE_WARP, end, distance);
                end += lane >= distance ? below : 0;
            }
            n_passed = __popc(__ballot_sync(WHOLE_WARP, end <= unit));
            unit -= __reduce_add_sync(WHOLE_WARP, end <= unit ? count : 0);
        }
    }

    __device__ bool next(const Attention &a, Span &span) {
        if (n_left <= 0)
            return false;
        SeqUnits units(a, seq, n_seqs);
        while (unit >= units.count()) {
            unit = 0;
            if (++seq == n_seqs) {
                seq = 0;
                kv_head++;
            }
            units = SeqUnits(a, seq, n_seqs);
        }
        const step_seq &s = a.step.seqs[seq];
        const int first_page = unit % units.n_pages, n_pages = min(n_left, units.n_pages - first_page);
        const int first_query = unit / units.n_pages * TILE_QUERIES;
        span = {kv_head,
                first_page,
                first_page + n_pages,
                first_query,
                s.n_rows * a.group - first_query,
                a.first_query_at(seq, s.first_row) + first_query,
                s.position,
                s.position + s.n_rows,
                s.pages_at};
        unit += n_pages;
        n_left -= n_pages;
        return true;
    }
};

constexpr int RING_BYTES = 96 * 1024;

template <int D, class Stored>
using PageRing = Ring<D, Stored, PAGE_TOKENS, RING_BYTES / (PAGE_TOKENS * D * sizeof(bf16))>;

template <int D>
using PageTile = AttentionTile<D, PAGE_TOKENS, std::min(D, 128)>;

template <int D, class Stored>
__device__ void read_pages(const Attention &a, Walk walk, PageRing<D, Stored> ring) {
    constexpr int PAGE_BYTES = 2 * PAGE_TOKENS * D * sizeof(Stored);
    const uint64_t policy = policy_evict_first();
    const bool leads = threadIdx.x % WARPGROUP == 0;
    bool has_waited = false;
    for (Span span; walk.next(a, span);) {
        const auto keys_in = [&](int page) {
            return a.page_part<D, Stored>(a.step.words[span.pages_at + page], span.kv_head, KEYS);
        };
        for (int page = span.first_page; page < span.end_page; page++) {
            const Stored *keys = keys_in(page);
            // Loads into registers cannot run far enough ahead to hide the memory's latency.
            if (ring.WIDENS && leads && page + 1 < span.end_page)
                prefetch_bytes(keys_in(page + 1), PAGE_BYTES);
            if (!has_waited && (page + 1) * PAGE_TOKENS > span.position - UNSETTLED_TOKENS) {
                if (leads)
                    prefetch_bytes(keys, PAGE_BYTES);
                wait_for_previous();
                has_waited = true;
            }
            const auto fill = [&](Part part) {
                const auto page_at = [&](int) { return keys + part * PAGE_TOKENS * D; };
                ring.fill(part, page * PAGE_TOKENS, span.n_tokens, page_at, policy);
            };
            fill(KEYS);
            fill(VALUES);
        }
    }
}

template <int D, class Stored>
__device__ void attend_spans(const Attention &a, Walk walk, PageRing<D, Stored> ring,
                             QueryBuffer<D> queries) {
    Span span;
    bool more = walk.next(a, span);
    wait_for_previous();
    if (more)
        queries.request(a, span.kv_head, span.scratch_at, span.n_queries);
    while (more) {
        PageTile<D> tile(span.position, span.first_query, a.group);
        queries.wait();
        for (int page = span.first_page; page < span.end_page; page++) {
            float scores[PAGE_TOKENS / 2];
            const auto keys = ring.take();
            tile.start_scores(scores, queries.tile, keys.tile);
            wgmma_wait<0>();
            keys.release();
            tile.softmax(scores, page * PAGE_TOKENS, a.score_scale);
            tile.take_weights(scores, page == span.first_page);
            const auto values = ring.take();
            tile.start_sums(values.tile);
            tile.finish_sums();
            values.release();
        }
        const int first = partial_at(a, blockIdx.x, span.kv_head, span.scratch_at),
                  n_queries = span.n_queries;
        more = walk.next(a, span);
        if (more)
            queries.request(a, span.kv_head, span.scratch_at, span.n_queries);
        write_partial(a, tile, first, n_queries);
    }
}

template <class Stored>
constexpr int FILLER_REGISTERS = sizeof(Stored) == 1 ? 72 : 40;
constexpr int READER_REGISTERS = 216;

// Only the real queries get shared memory. The products read on into the ring for the rest of their tile.
template <int D, class Stored>
__global__ __maxnreg__((FILLER_REGISTERS<Stored> + READER_REGISTERS) /
                       2) void attention_split(const __grid_constant__ Attention a, int n_seqs,
                                               int query_bytes) {
    extern __shared__ __align__(1024) char shared[];
    let_next_start();
    const PageRing<D, Stored> ring = {shared_address(shared) + query_bytes};
    const QueryBuffer<D> queries = {shared_address(shared), ring.base + ring.BYTES};
    if (threadIdx.x == 0) {
        ring.init(WARPGROUP / 32);
        barrier_init(queries.barrier, 1);
        fence_async_proxy();
    }
    const Walk walk(a, n_seqs);
    __syncthreads();
    if (warpgroup_index() == 0) {
        shrink_registers<FILLER_REGISTERS<Stored>>();
        if (threadIdx.x < ring.FILLERS)
            read_pages<D, Stored>(a, walk, ring);
    } else {
        grow_registers<READER_REGISTERS>();
        attend_spans<D, Stored>(a, walk, ring, queries);
    }
}

// What a merging block needs to know of its row.
struct RowPlan {
    Deal deal;
    int n_pages, first_query, scratch_at;

    RowPlan() = default;

    __device__ RowPlan(const Attention &a, int n_seqs, int n_blocks, int row) {
        const int seq = a.step.row_seqs[row], first_row = a.step.seqs[seq].first_row;
        deal = Deal(a, n_seqs, n_blocks, seq);
        n_pages = SeqUnits(a, seq, n_seqs).n_pages;
        first_query = (row - first_row) * a.group;
        scratch_at = a.first_query_at(seq, first_row);
    }
};

// The partial results of one query that fall to one of WARPS warps.
template <int D, int WARPS>
struct PartialList {
    const float *sums = nullptr;
    const float2 *weights = nullptr;
    int count = 0;

    __device__ PartialList(const Attention &a, const RowPlan &plan, int head, int dim, int warp) {
        if (plan.n_pages == 0 || head >= a.layer.n_heads)
            return;
        const int kv_head = a.kv_head_of(head), query = plan.first_query + head - kv_head * a.group;
        const unsigned unit =
            kv_head * plan.deal.per_head + plan.deal.before_seq + query / TILE_QUERIES * plan.n_pages;
        const int first_block = unit / plan.deal.per_block + warp;
        const int last_block = (unit + plan.n_pages - 1) / plan.deal.per_block;
        const int64_t first = partial_at(a, first_block, kv_head, plan.scratch_at + query);
        sums = computed_now(a.partials + first * D + partial_column(dim));
        weights = computed_now(a.weights + first);
        count = computed_now((last_block - first_block + WARPS) / WARPS);
    }

    template <int N>
    __device__ Partials<N> load(int start) const {
        constexpr int STRIDE = WARPS * TILE_QUERIES;
        Partials<N> partials;
#pragma unroll
        for (int i = 0; i < N; i++) {
            const bool exists = start + i < count;
            const float *from = sums + start * STRIDE * D + i * STRIDE * D;
            partials.sums[i] = exists ? __ldcg(reinterpret_cast<const float4 *>(from)) : float4{};
            partials.weights[i] =
                exists ? __ldcg(weights + start * STRIDE + i * STRIDE) : float2{NO_SCORE, 0};
        }
        return partials;
    }
};

constexpr int MERGE_WARPS = 4;

// Leaves the sum of all warps' results with the first.
__device__ void merge_warps(Merged &merged) {
    __shared__ Partials<MERGE_WARPS - 1> others[32];
    const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
    if (warp > 0) {
        others[lane].sums[warp - 1] = merged.sums;
        others[lane].weights[warp - 1] = {merged.top, merged.total};
    }
    __syncthreads();
    if (warp == 0)
        merged.add(others[lane]);
}

// WARPS warps make one band of a row.
template <int D, int WARPS>
__device__ void merge_band(const Attention &a, const RowReader &qkv, const RowWriter &out,
                           const RowPlan &plan, int band) {
    constexpr int AT_ONCE = WARPS > 1 ? 6 : 3;
    const int row = blockIdx.x, warp = threadIdx.x / 32 % WARPS;
    const int column = band * BAND + threadIdx.x % 32 * 4, head = column / D, dim = column % D;
    const PartialList<D, WARPS> list(a, plan, head, dim, warp);
    const bool gated = a.layer.gated && list.count > 0 && warp == 0;
    const RowSpot gate_spot(qkv, row, gated ? a.gate_column(head) + dim : 0);
    let_next_start();
    wait_for_previous();
    const auto partials = list.template load<AT_ONCE>(0);
    float4 gate[1] = {};
    if (gated)
        gate_spot.load(gate);
    Merged merged;
    merged.add(partials);
    for (int start = AT_ONCE; start < list.count; start += AT_ONCE)
        merged.add(list.template load<AT_ONCE>(start));
    if (WARPS > 1)
        merge_warps(merged);
    const float4 result = merged.sums * (list.count ? __fdividef(a.v_scale, merged.total) : 0);
    if (warp == 0 && head < a.layer.n_heads)
        out.store4(row, column, gated ? result * sigmoid(gate[0]) : result);
}

// With few sequences each query has many partial results, and a block's warps share one band.
template <int D, bool SHARES>
__global__ __launch_bounds__(MERGE_WARPS * 32,
                             SHARES ? 1 : 8) void attention_merge(const __grid_constant__ Attention a,
                                                                  RowReader qkv, RowWriter out, int n_seqs,
                                                                  int n_blocks) {
    __shared__ RowPlan plan;
    if (threadIdx.x < 32) {
        const RowPlan own(a, n_seqs, n_blocks, blockIdx.x);
        if (threadIdx.x == 0)
            plan = own;
    }
    __syncthreads();
    if (SHARES)
        merge_band<D, MERGE_WARPS>(a, qkv, out, plan, blockIdx.y);
    else
        for (int band = blockIdx.y * MERGE_WARPS + threadIdx.x / 32; band * BAND < out.width;
             band += gridDim.y * MERGE_WARPS)
            merge_band<D, 1>(a, qkv, out, plan, band);
}

template <int D>
void launch_merge(CudaDevice *d, const Attention &a, const RowReader &qkv, const RowWriter &out,
                  const SplitSeqs &seqs) {
    constexpr int BLOCKS_PER_SM = 4; // leaves room for the next product
    const int n_bands = ceil_div(out.width, BAND), n_blocks = d->n_sms * BLOCKS_PER_SM;
    const bool shares = seqs.count * a.layer.n_kv_heads * 6 < d->n_sms && seqs.n_rows * n_bands <= n_blocks;
    const int n_steps = ceil_div(n_bands, MERGE_WARPS), n_rounds = ceil_div(n_steps * seqs.n_rows, n_blocks);
    launch(d, shares ? attention_merge<D, true> : attention_merge<D, false>,
           {dim3(seqs.n_rows, shares ? n_bands : ceil_div(n_steps, n_rounds)), MERGE_WARPS * 32}, a, qkv, out,
           seqs.count, d->n_sms);
}

} // namespace

void launch_attention_split(CudaDevice *d, const Attention &a, const RowReader &qkv, const RowWriter &out,
                            const SplitSeqs &seqs) {
    // Over half of an SM's shared memory, so that no two blocks land on one.
    constexpr int MIN_SHARED_BYTES = 114 * 1024;
    const int n_queries = min_int(round_up(seqs.longest_rows * a.group, OCTET), TILE_QUERIES);
    const int query_bytes = n_queries * a.layer.head_dim * sizeof(bf16);
    with_cache_format(a.layer, [&](auto head_dim, auto stored) {
        constexpr int D = decltype(head_dim)::value;
        using Stored = decltype(stored);
        const int shared_bytes = max_int(query_bytes + PageRing<D, Stored>::BYTES + 8, MIN_SHARED_BYTES);
        launch(d, attention_split<D, Stored>, {dim3(d->n_sms), 2 * WARPGROUP, shared_bytes}, a, seqs.count,
               query_bytes);
        launch_merge<D>(d, a, qkv, out, seqs);
    });
}
