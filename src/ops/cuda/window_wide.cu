// Window attention for many rows. A block takes one row at a time, with all heads as the rows of both
// products.
//
// Two warpgroups each add up a side of the keys, and a third fills the tiles. The first also makes the scores
// and their weights. It holds those back from the second until it has the next tile's scores, so that the
// tensor cores have work during the softmax. Each side of a tile falls free on its own.
#include "ops/cuda/mma.cuh"
#include "ops/cuda/thread_copies.cuh"
#include "ops/cuda/window_tiles.cuh"

namespace {

constexpr int SCORER_REGISTERS = 208, HELPER_REGISTERS = 184, FILLER_REGISTERS = 112;
constexpr int WARPS = WARPGROUP / 32, WEIGHT_PIECES = TILE_KEYS / 16;

// What each scorer leaves for the helper of the same number.
struct Handover {
    uint4 weights[WEIGHT_PIECES][WARPGROUP];
    // For each of a thread's two heads: what its sums shrink by before a tile, and are scaled by after the
    // last.
    float4 factors[WARPGROUP];
};

struct Shared {
    uint8_t queries[2][SIDE_BYTES<TILE_QUERIES>];
    uint8_t keys[2][2][SIDE_BYTES<TILE_KEYS>]; // by stage and side, like the first two barriers
    Parcel parcel;
    Handover handover;
    uint4 results[2 * WARPS][32];
    uint64_t full[2][2], empty[2][2], handed_over, taken_over;
};

// One thread's place among the stages.
struct Ring {
    Shared &shared;
    int n_tiles = 0;

    __device__ int stage() const { return n_tiles & 1; }
    __device__ int lap() const { return n_tiles >> 1 & 1; }
    __device__ uint32_t keys(int side) const { return shared_address(shared.keys[stage()][side]); }
    __device__ uint32_t full(int side) const { return shared_address(shared.full[stage()] + side); }
    __device__ uint32_t empty(int side) const { return shared_address(shared.empty[stage()] + side); }
    __device__ uint32_t handed_over() const { return shared_address(&shared.handed_over); }
    __device__ uint32_t taken_over() const { return shared_address(&shared.taken_over); }

    __device__ void init_barriers() const {
        for (int i = 0; i < 4; i++) {
            barrier_init(shared_address(&shared.full[i / 2][i % 2]), WARPGROUP);
            barrier_init(shared_address(&shared.empty[i / 2][i % 2]), WARPS);
        }
        barrier_init(handed_over(), WARPGROUP);
        barrier_init(taken_over(), WARPGROUP);
    }

    __device__ uint32_t open(int side) const {
        barrier_wait(empty(side), lap() ^ 1);
        return keys(0);
    }

    __device__ void close(int side) const {
        fence_async_proxy();
        barrier_arrive(full(side));
    }
};

// Goes through the block's rows, and loads what it knows of each one row ahead.
struct RowWalk {
    const WindowAttention &job;
    int row = blockIdx.x;
    RowKeys keys, next_keys;

    __device__ explicit RowWalk(const WindowAttention &of)
        : job(of), keys(load(row)), next_keys(load(next())) {}

    __device__ RowKeys load(int at) const {
        const int4 *from = reinterpret_cast<const int4 *>(job.row_keys + min(at, job.b.n_rows - 1));
        const int4 words[] = {__ldcg(from), __ldcg(from + 1)};
        RowKeys loaded;
        memcpy(&loaded, words, sizeof loaded);
        return loaded;
    }

    __device__ int next() const { return row + gridDim.x; }
    __device__ bool has_row() const { return row < job.b.n_rows; }

    __device__ void advance() {
        row = next();
        keys = next_keys;
        next_keys = load(next());
    }
};

__device__ void fill_rows(const WindowAttention &job, Ring ring) {
    for (RowWalk walk(job); walk.has_row(); walk.advance()) {
        TileFiller<WARPGROUP> filler = {job, walk.keys, ring.shared.parcel};
        filler.start(0, 1);
        for (int tile = 0; tile < walk.keys.n_tiles(); tile++, ring.n_tiles++)
            filler.fill(tile, 1, ring);
    }
}

// A scorer has a chunk in each eight, of some heads.
struct QueryShare : PanelShare<TILE_QUERIES> {
    static constexpr int RUNS = HEAD_CHUNKS / LANES;

    __device__ static uint32_t place(const Shared &shared, int i, int run) {
        return shared_address(shared.queries) + chunk_offset<TILE_QUERIES>(row(0), run * LANES + lane()) +
               i * SIDE_BYTES<TILE_QUERIES / COUNT>;
    }

    __device__ static const bf16 *of_row(const WindowAttention &job, int batch_row) {
        return job.queries.rows.plain + (int64_t)batch_row * job.queries.rows.width;
    }

    __device__ static void start(const WindowAttention &job, const Shared &shared, int batch_row) {
        const uint4 *from = reinterpret_cast<const uint4 *>(of_row(job, batch_row)) + lane();
#pragma unroll 1
        for (int i = 0; i < COUNT && row(i) < job.layer.n_heads; i++)
#pragma unroll
            for (int run = 0; run < RUNS; run++)
                start_copy(static_cast<float4 *>(__cvta_shared_to_generic(place(shared, i, run))),
                           reinterpret_cast<const float4 *>(from + row(i) * HEAD_CHUNKS + run * LANES));
    }

    __device__ static void finish(const WindowAttention &job, const Shared &shared, int position) {
        const WarpTurn turn(job.layer.rotation, position);
        finish_copies();
#pragma unroll
        for (int i = 0; i < COUNT; i++) {
            const uint32_t at = place(shared, i, RUNS - 1);
            store_shared_piece(at, turn.turned_chunk(load_shared_piece(at), FIRST_TURNED / 8 + lane()));
        }
        fence_async_proxy();
        sync_named(1, WARPGROUP);
    }
};

__device__ void make_scores(SideTile::Scores &scores, const Ring &ring) {
#pragma unroll
    for (int side = 0; side < 2; side++) {
        const uint32_t queries = shared_address(ring.shared.queries[side]), keys = ring.keys(side);
        barrier_wait(ring.full(side), ring.lap());
        if (side == 0) {
            SideTile::start_scores(scores, queries, keys);
            continue;
        }
        wgmma_fence();
#pragma unroll
        for (int dim = 0; dim < SIDE_WIDTH; dim += 16) {
            const int offset = dim / PANEL * SideTile::PANEL_BYTES + dim % PANEL * sizeof(bf16);
            wgmma_shared<TILE_KEYS, true>(scores, SideTile::describe(queries, offset),
                                          SideTile::describe(keys, offset));
        }
        wgmma_commit();
    }
    wgmma_wait<0>();
}

__device__ void leave_weights(const SideTile &side, float2 inverse_totals, const Ring &ring) {
    Handover &to = ring.shared.handover;
    barrier_wait(ring.taken_over(), ring.stage() ^ 1);
#pragma unroll
    for (int i = 0; i < WEIGHT_PIECES; i++) {
        const uint32_t *w = side.weights + 4 * i;
        to.weights[i][threadIdx.x] = {w[0], w[1], w[2], w[3]};
    }
    to.factors[threadIdx.x] = {side.shrink[0], side.shrink[1], inverse_totals.x, inverse_totals.y};
}

// Returns the inverses of the totals.
__device__ float2 fetch_weights(SideTile &side, const Ring &ring) {
    const Handover &from = ring.shared.handover;
    barrier_wait(ring.handed_over(), ring.stage());
    const float4 factors = from.factors[threadIdx.x % WARPGROUP];
    if (__any_sync(WHOLE_WARP, factors.x != 1 || factors.y != 1))
#pragma unroll
        for (int i = 0; i < SIDE_WIDTH / 2; i++)
            side.sums[i] *= i / 2 % 2 ? factors.y : factors.x;
#pragma unroll
    for (int i = 0; i < WEIGHT_PIECES; i++)
        *reinterpret_cast<uint4 *>(side.weights + 4 * i) = from.weights[i][threadIdx.x % WARPGROUP];
    pin_operands(side.weights);
    barrier_arrive(ring.taken_over());
    return {factors.z, factors.w};
}

__device__ void finish_side(SideTile &side, uint32_t empty) {
    side.finish_sums();
    __syncwarp();
    if (threadIdx.x % 32 == 0)
        barrier_arrive(empty);
}

// A lane has a pair of each chunk of a group, and leaves with one whole chunk.
__device__ uint4 gather_chunk(const SideTile &side, int group, int half, float scale, uint32_t room) {
    const auto pair = [&](int panel) {
        const int i = panel * PANEL / 2 + swap_group_and_place(group, panel) * 4 + half * 2;
        return pack_bf16(side.sums[i] * scale, side.sums[i + 1] * scale);
    };
    const auto place = [&](int row, int chunk) { return room + (row * 4 + (chunk ^ row / 2)) * 16; };
    const int lane = threadIdx.x % 32;
    __syncwarp();
    store_matrices(place(lane % 8, lane / 8), pair(0), pair(1), pair(2), pair(3));
    __syncwarp();
    return load_shared_piece(place(lane / 4, lane % 4));
}

// `finish` is given each chunk and its number.
template <class Finish>
__device__ void store_side(const WindowAttention &job, const Ring &ring, int row, const SideTile &side,
                           int first_group, float2 scales, Finish finish) {
    uint4 chunks[SIDE_GROUPS][2];
#pragma unroll
    for (int i = 0; i < 2 * SIDE_GROUPS; i++)
        chunks[i / 2][i % 2] = gather_chunk(side, i / 2, i % 2, i % 2 ? scales.y : scales.x,
                                            shared_address(ring.shared.results[threadIdx.x / 32]));
#pragma unroll
    for (int i = 0; i < 2 * SIDE_GROUPS; i++) {
        const int group = first_group + i / 2, chunk = group * SIDE_PANELS + threadIdx.x % 4;
        const uint4 values = chunks[i / 2][i % 2];
        job.store_result(row, tile_row(i % 2), chunk,
                         group * PACKED_GROUP < FIRST_TURNED ? values : finish(values, chunk));
    }
}

// Returns the inverses of the totals.
__device__ float2 score_tiles(SideTile &side, Ring &ring, const RowKeys &keys) {
    const int n_tiles = warp_uniform(keys.n_tiles());
    float2 inverse_totals = {};
    for (int tile = 0; tile < n_tiles; tile++, ring.n_tiles++) {
        SideTile::Scores scores;
        make_scores(scores, ring);
        if (tile > 0)
            barrier_arrive(ring.handed_over());
        side.softmax<true>(scores, -keys.keys_left(tile), SCORE_SCALE);
        side.take_weights(scores, false);
        if (tile == n_tiles - 1)
            inverse_totals = {__fdividef(1, row_sum(side.total[0])), __fdividef(1, row_sum(side.total[1]))};
        side.start_sums(ring.keys(0));
        leave_weights(side, inverse_totals, ring);
        if (tile == n_tiles - 1)
            barrier_arrive(ring.handed_over());
        finish_side(side, ring.empty(0));
    }
    return inverse_totals;
}

__device__ void score_rows(const WindowAttention &job, Ring ring) {
    QueryShare::start(job, ring.shared, blockIdx.x);
    for (RowWalk walk(job); walk.has_row(); walk.advance()) {
        const bool has_next = walk.next() < job.b.n_rows;
        SideTile side(-1, 0, TILE_QUERIES); // to its mask, the keys that exist are those before 0
#pragma unroll
        for (int half = 0; half < 2; half++) {
            const float sink = job.sink_top(tile_row(half));
            side.top[half] = ceilf(sink);
            side.total[half] = threadIdx.x % 4 == 0 ? quick_exp2(sink - side.top[half]) : 0;
        }
        QueryShare::finish(job, ring.shared, walk.keys.position);
        if (has_next && threadIdx.x == 0)
            prefetch_bytes(QueryShare::of_row(job, walk.next()),
                           job.layer.n_heads * HEAD_WIDTH * sizeof(bf16));
        const float2 inverse_totals = score_tiles(side, ring, walk.keys);
        sync_named(1, WARPGROUP);
        if (has_next)
            QueryShare::start(job, ring.shared, walk.next());
        store_side(job, ring, walk.row, side, 0, inverse_totals, [](uint4 values, int) { return values; });
    }
}

__device__ void help_rows(const WindowAttention &job, Ring ring) {
    for (RowWalk walk(job); walk.has_row(); walk.advance()) {
        const WarpTurn back(job.layer.rotation, -walk.keys.position);
        SideTile side(0, 0, TILE_QUERIES);
        float2 inverse_totals = {};
        for (int n_left = warp_uniform(walk.keys.n_tiles()); n_left > 0; n_left--, ring.n_tiles++) {
            inverse_totals = fetch_weights(side, ring);
            side.start_sums(ring.keys(1));
            finish_side(side, ring.empty(1));
        }
        store_side(job, ring, walk.row, side, SIDE_GROUPS, inverse_totals,
                   [&](uint4 values, int chunk) { return back.turned_chunk(values, chunk); });
    }
}

__global__ __launch_bounds__(3 * WARPGROUP, 1) void window_wide(const __grid_constant__ WindowAttention job) {
    extern __shared__ __align__(1024) char memory[];
    Shared &shared = *reinterpret_cast<Shared *>(memory);
    if (threadIdx.x == 0)
        Ring{shared}.init_barriers();
    __syncthreads();
    let_next_start();
    wait_for_previous();
    const int role = warpgroup_index();
    if (role == 0) {
        grow_registers<SCORER_REGISTERS>();
        score_rows(job, {shared});
    } else if (role == 1) {
        grow_registers<HELPER_REGISTERS>();
        help_rows(job, {shared});
    } else {
        shrink_registers<FILLER_REGISTERS>();
        fill_rows(job, {shared});
    }
}

} // namespace

void launch_window_wide(CudaDevice *d, const WindowAttention &job) {
    launch(d, window_wide, {dim3(min_int(job.b.n_rows, d->n_sms)), 3 * WARPGROUP, sizeof(Shared)}, job);
}
