// A block scores a run of pages for up to 16 rows of one sequence.
//
// A page of keys is wgmma's 64-row operand, and the heads of up to four rows are its columns. The warpgroups
// that hold different rows read the same pages, and those that hold the same rows take pages in turn. No warp
// is set aside for copies, since all need their registers: the last one to read a slot refills it.
//
// Among several ranks, a job's pages are runs of PAGE_TOKENS of this one's own keys. A context rank finds
// each in several of the pool's, and a lane copies from each of those.
#pragma once
#include "ops/cuda/index_blocks.cuh"
#include "ops/cuda/thread_copies.cuh"
#include "ops/cuda/wgmma.cuh"

namespace indexer {

constexpr int GROUPS = WARPS / 4, GROUP_ROWS = 4, JOB_ROWS = GROUPS * GROUP_ROWS;
constexpr int MAX_SLOTS = 16, KEY_SLICE_BYTES = PAGE_TOKENS * 128, QUERY_SLICE_BYTES = HEADS * 128;

struct ScoreJob {
    int first_row, n_rows; // none if the block is idle
    int n_keys;            // of the first row
    int pages_at, first_page, n_pages;
    int n_old_pages; // of the sequence: this step writes none of them
};

struct ScoreMemory {
    static constexpr int TILE_BYTES = 192 * 1024;
    uint8_t tiles[TILE_BYTES]; // the slots from the start, and the queries up to the end
    float key_scales[MAX_SLOTS][PAGE_TOKENS];
    float head_weights[JOB_ROWS * HEADS];
    uint64_t full[MAX_SLOTS];
    unsigned n_readers[MAX_SLOTS];
    ScoreJob job;
};

__device__ inline int pages_seen(const RowPlace &first, int n_rows, const KeyDeal &deal = {}) {
    return (deal.count(first.n_keys + n_rows - 1) + PAGE_TOKENS - 1) / PAGE_TOKENS;
}

__device__ inline ScoreJob make_job(int first_row, int n_rows, const RowPlace &first, Share share,
                                    const KeyDeal &deal = {}) {
    const int n_pages = pages_seen(first, n_rows, deal), first_page = share.first_of(n_pages);
    return {first_row,
            n_rows,
            first.n_keys,
            first.pages_at,
            first_page,
            share.end_of(n_pages) - first_page,
            deal.count(first.n_keys - 1 - first.rows_before) / PAGE_TOKENS};
}

// The pool's page for a piece of one of the job's. Pieces past the sequence's end repeat its last page.
__device__ inline int pool_page(const Work &work, const KeyDeal &deal, const ScoreJob &job, int index,
                                int piece) {
    int page = job.first_page + index;
    if (deal.n_ranks > 1)
        page = min(page * deal.n_ranks + (deal.splits_pages ? piece : deal.rank),
                   (job.n_keys + job.n_rows - 2) / PAGE_TOKENS);
    return __ldg(work.step.words + job.pages_at + page);
}

// Deals the grid to the decodes among `n_rows` rows, by their contexts. The scanner has a thread for each.
template <bool RANKS = false>
__device__ inline void deal_decodes(ScoreJob &job, Scanner &scanner, const Work &work, int first_row,
                                    int n_rows) {
    const int i = scanner.thread();
    const KeyDeal deal = work.deal_for<RANKS>();
    const RowPlace place = i < n_rows ? find_row(work.step, first_row + i) : RowPlace{};
    const int n_own = min(place.rows_after + 1, n_rows - i);
    const bool leads = place.n_keys > 0 && (i == 0 || place.rows_before == 0);
    const int n_pages = leads && place.n_keys + n_own - 1 > work.top_k ? pages_seen(place, n_own, deal) : 0;
    if (i == 0)
        job = {};
    const Share share = deal_blocks(scanner, n_pages, (n_pages + GROUPS - 1) / GROUPS, Taking::FIRST_BLOCKS);
    if (share.is_mine())
        job = make_job(first_row + i, n_own, place, share, deal);
}

// It keeps NaN.
__device__ inline float relu(float x) {
    asm("max.NaN.f32 %0, %0, 0f00000000;" : "+f"(x));
    return x;
}

// Adds up the four lanes that hold a key's heads, as (0 + 1) + (2 + 3). Lane i % 4 gets the sum of that row.
template <int ROWS>
__device__ inline float add_heads(const float (&partial)[ROWS]) {
    auto trade = [](float low, float high, int distance) {
        const bool is_high = lane_index() & distance;
        return __fadd_rn(is_high ? high : low, __shfl_xor_sync(WHOLE_WARP, is_high ? low : high, distance));
    };
    const float low = trade(partial[0], partial[1 % ROWS], 1);
    return trade(low, ROWS == 4 ? trade(partial[2 % ROWS], partial[3 % ROWS], 1) : low, 2);
}

template <bool FP8, bool RANKS = false>
struct Scorer {
    static constexpr int SLICES = FP8 ? 1 : 2, PAGE_BYTES = SLICES * KEY_SLICE_BYTES;
    static constexpr int GROUP_SLICE_BYTES = GROUP_ROWS * QUERY_SLICE_BYTES;
    const Work &work;
    const CUtensorMap &map;
    ScoreMemory &memory;
    const ScoreJob job;
    int new_page = -1; // which the warp's slot still waits for

    // 1, 2 or 4 warpgroups share each page.
    __device__ int team_shift() const {
        return job.n_rows <= GROUP_ROWS ? 0 : job.n_rows <= 2 * GROUP_ROWS ? 1 : 2;
    }
    __device__ int n_slots() const { return FP8 ? MAX_SLOTS : team_shift() == 2 ? 4 : 8; }
    __device__ uint32_t slot_tile(int slot) const { return shared_address(memory.tiles) + slot * PAGE_BYTES; }
    __device__ static int query_offset(int team) {
        return ScoreMemory::TILE_BYTES - (team + 1) * SLICES * GROUP_SLICE_BYTES;
    }
    __device__ KeyDeal deal() const { return work.deal_for<RANKS>(); }
    __device__ static int piece() { return RANKS ? lane_index() : 0; }
    __device__ bool has_piece() const { return lane_index() < deal().n_storing(); }
    __device__ int page_id(int index) const { return pool_page(work, deal(), job, index, piece()); }

    // The lanes that have a piece call this.
    __device__ void fill(int slot, int page) const {
        const int64_t offset = page * work.step.page_bytes;
        const int n_keys = deal().stored_share(PAGE_TOKENS), first_key = piece() * n_keys;
        const uint32_t full = shared_address(&memory.full[slot]);
        const uint64_t policy = job.n_rows <= MAX_DECODE_ROWS ? policy_evict_first() : policy_evict_normal();
        if (piece() == 0)
            barrier_expect(full, PAGE_BYTES + (FP8 ? sizeof memory.key_scales[0] : 0));
#pragma unroll
        for (int i = 0; i < SLICES; i++)
            copy_tile(slot_tile(slot) + i * KEY_SLICE_BYTES + first_key * 128, &map, i * 128,
                      (uint64_t)offset / (SLICES * 128), full, policy);
        if (FP8)
            copy_bytes(shared_address(&memory.key_scales[slot][first_key]),
                       work.step.pool + work.layer.page_offset + offset + n_keys * DIM,
                       n_keys * sizeof(float), full, policy);
    }

    // Needs nothing that this step writes. Warp i has slot i.
    __device__ void start() {
        static_assert(MAX_SLOTS == WARPS);
        const int slot = threadIdx.x / 32;
        if (!has_piece() || slot >= min(n_slots(), job.n_pages))
            return;
        const int page = page_id(slot);
        if (piece() == 0) {
            memory.n_readers[slot] = 0;
            barrier_init(shared_address(&memory.full[slot]), 1);
            fence_async_proxy();
        }
        if (RANKS)
            __syncwarp((1 << deal().n_storing()) - 1);
        if (job.first_page + slot < job.n_old_pages)
            fill(slot, page);
        else
            new_page = page;
    }

    // Once this step's keys are written.
    __device__ void fetch_new_pages() const {
        if (has_piece() && job.first_page + job.n_pages > job.n_old_pages)
            fence_all_proxies();
        if (new_page >= 0)
            fill(threadIdx.x / 32, new_page);
    }

    // Calls visit(to, from, row) for the thread's share of the queries and head weights.
    template <class Visit>
    __device__ void for_each_query_chunk(Visit visit) const {
        constexpr int SLICE_THREADS = QUERY_SLICE_BYTES / sizeof(float4), AT_ONCE = THREADS / SLICE_THREADS;
        const int byte = threadIdx.x % SLICE_THREADS * sizeof(float4);
        const uint8_t *from = work.queries + (int64_t)job.first_row * SLICES * QUERY_SLICE_BYTES + byte;
#pragma unroll 1
        for (int slice = threadIdx.x / SLICE_THREADS; slice < job.n_rows * SLICES; slice += AT_ONCE) {
            const int row = slice / SLICES;
            uint8_t *to = memory.tiles + query_offset(row / GROUP_ROWS) + slice % SLICES * GROUP_SLICE_BYTES +
                          row % GROUP_ROWS * QUERY_SLICE_BYTES + byte;
            visit(reinterpret_cast<float4 *>(to),
                  reinterpret_cast<const float4 *>(from + slice * QUERY_SLICE_BYTES), row);
        }
        if (threadIdx.x < job.n_rows * HEADS / 4)
            visit(reinterpret_cast<float4 *>(memory.head_weights) + threadIdx.x,
                  reinterpret_cast<const float4 *>(work.head_weights + job.first_row * HEADS) + threadIdx.x,
                  threadIdx.x / (HEADS / 4));
    }

    __device__ void fetch_queries() const {
        for_each_query_chunk([](float4 *to, const float4 *from, int) { start_copy(to, from); });
        finish_copies();
    }

    // For queries that come as mail. A row that is not scored has none.
    __device__ void await_queries() const {
        poll_until([&] {
            fetch_queries();
            bool are_here = true;
            for_each_query_chunk([&](const float4 *copy, const float4 *, int row) {
                are_here &= has_arrived(*copy) || job.n_keys + row <= work.top_k;
            });
            return are_here;
        });
    }

    template <int ROWS>
    __device__ void multiply(float (&dots)[ROWS * HEADS / 2], uint32_t keys, uint32_t queries) const {
        constexpr int N = ROWS * HEADS;
        wgmma_fence();
        wgmma_shared<N, false, FP8>(dots, tile_at(keys, 0), tile_at(queries, 0));
#pragma unroll
        for (int k = 32; k < SLICES * 128; k += 32)
            wgmma_shared<N, true, FP8>(dots, tile_at(keys, k / 128 * KEY_SLICE_BYTES + k % 128),
                                       tile_at(queries, k / 128 * GROUP_SLICE_BYTES + k % 128));
        wgmma_commit();
    }

    // For the thread's first or second key.
    template <int ROWS>
    __device__ static float weigh(const float (&dots)[ROWS * HEADS / 2], const float2 (&weights)[ROWS * 4],
                                  int key) {
        float partial[ROWS] = {};
#pragma unroll
        for (int i = 0; i < ROWS * 4; i++) {
            partial[i / 4] = fmaf(relu(dots[4 * i + 2 * key]), weights[i].x, partial[i / 4]);
            partial[i / 4] = fmaf(relu(dots[4 * i + 2 * key + 1]), weights[i].y, partial[i / 4]);
        }
        return add_heads(partial);
    }

    // Columns past the team's rows hold anything, which stays in those columns.
    template <int ROWS, class Out>
    __device__ void score_pages(const Out &out, int warp, int team, int n_rows) const {
        const int lane = lane_index(), first_row = job.first_row + team * GROUP_ROWS;
        float2 weights[ROWS * 4];
#pragma unroll
        for (int i = 0; i < ROWS * 4; i++)
            weights[i] = reinterpret_cast<float2 *>(
                memory.head_weights)[team * GROUP_ROWS * HEADS / 2 + i * 4 + lane % 4];
        const int key = warp % 4 * 16 + lane / 4, first_key = job.first_page * PAGE_TOKENS + key;
        const int n_seen = job.n_keys + team * GROUP_ROWS + lane % 4;
        const int n_own = deal().count(n_seen);
        const int n_left = lane % 4 < n_rows && n_seen > work.top_k ? n_own - first_key : 0;
        const auto put = out(first_row + lane % 4, n_own, first_key);
        const int last_reader = (job.n_rows + GROUP_ROWS - 1) / GROUP_ROWS * 4 - 1;
        for (int i = warp / 4 >> team_shift(); i < job.n_pages; i += GROUPS >> team_shift()) {
            const int slot = i & (n_slots() - 1);
            const int next_page = i + n_slots() < job.n_pages ? page_id(i + n_slots()) : -1;
            float dots[ROWS * HEADS / 2];
            barrier_wait(shared_address(&memory.full[slot]), (i & n_slots()) != 0);
            multiply<ROWS>(dots, slot_tile(slot), shared_address(memory.tiles) + query_offset(team));
            const uint32_t scale_at = shared_address(&memory.key_scales[slot][key]);
            const float scales[] = {FP8 ? load_shared_float(scale_at) : 1,
                                    FP8 ? load_shared_float(scale_at + 32) : 1};
            wgmma_wait<0>();
            pin_registers(dots);
            __syncwarp(); // every lane has read its scales
            const int reader = lane == 0 ? (int)atomicInc(&memory.n_readers[slot], last_reader) : -1;
#pragma unroll
            for (int k = 0; k < 2; k++) {
                const float score = __fmul_rn(weigh<ROWS>(dots, weights, k), scales[k]);
                if (i * PAGE_TOKENS + 8 * k < n_left)
                    put(i * PAGE_TOKENS + 8 * k, score);
            }
            const bool refills =
                RANKS ? __any_sync(WHOLE_WARP, reader == last_reader) && has_piece() : reader == last_reader;
            if (refills && next_page >= 0)
                fill(slot, next_page);
            __syncwarp();
        }
    }

    // Once the queries are fetched. out(a row of the batch, how many keys of it the rank scores, a first key)
    // returns put(a key counted from that one, its score).
    template <class Out>
    __device__ void finish(const Out &out) const {
        fence_async_proxy();
        __syncthreads();
        const int warp = uniform_warp(), team = warp / 4 & ((1 << team_shift()) - 1);
        const int n_rows = min(job.n_rows - team * GROUP_ROWS, GROUP_ROWS);
        if (n_rows == 1)
            score_pages<1>(out, warp, team, 1);
        else if (n_rows == 2)
            score_pages<2>(out, warp, team, 2);
        else if (n_rows > 2)
            score_pages<4>(out, warp, team, n_rows);
    }
};

// In a form that the compiler knows to be the same in a whole warp.
__device__ inline ScoreJob uniform_job(const ScoreJob &job) {
    auto same = [](int x) { return __shfl_sync(WHOLE_WARP, x, 0); };
    return {same(job.first_row),  same(job.n_rows),  same(job.n_keys),     same(job.pages_at),
            same(job.first_page), same(job.n_pages), same(job.n_old_pages)};
}

} // namespace indexer
