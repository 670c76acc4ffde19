// Window attention for few rows or few heads. A cluster takes up to 16 heads of a row, and deals out its
// tiles.
//
// Both products are transposed, so that the heads are their narrow operand, and each warpgroup has a side of
// the dimensions. Every block owns some of the heads: it sends their queries to all, and at the end joins
// their sums. In a decode some blocks also make a key each, and send it to its tile. A block takes under half
// of an SM, so that the products before and after it can be there too.
#include "ops/cuda/window_tiles.cuh"

namespace {

constexpr int THREADS = 2 * WARPGROUP, HEAD_BYTES = HEAD_WIDTH * sizeof(bf16);
constexpr int SOFTMAX_LANES = THREADS / NARROW_HEADS;
// The gaps spread a warp's stores over the banks.
constexpr int SCORES_STRIDE = TILE_KEYS + 4, SUMS_STRIDE = HEAD_WIDTH + 4, SECOND_QUADS = SIDE_WIDTH + 4;

using Products = AttentionTile<SIDE_WIDTH, NARROW_HEADS>;

struct Shared {
    union {
        uint8_t keys[2][SIDE_BYTES<TILE_KEYS>];
        float sums[NARROW_HEADS][SUMS_STRIDE]; // the first four values of every chunk, and then the others
    };
    uint8_t queries[2][SIDE_BYTES<NARROW_HEADS>];
    uint8_t weights[NARROW_HEADS * PANEL_ROW_BYTES];
    float scores[2][NARROW_HEADS][SCORES_STRIDE];
    float shrinks[NARROW_HEADS];
    float2 tops_and_totals[NARROW_HEADS];
    Parcel parcel;
    float4 squares;
    uint64_t has_inputs;

    __device__ uint32_t open(int) const { return shared_address(keys); }
    __device__ void close(int) const {}
};

__device__ void arrive_in_cluster() {
    asm volatile("barrier.cluster.arrive.relaxed.aligned;" ::: "memory");
}

__device__ void wait_for_cluster() {
    asm volatile("barrier.cluster.wait.aligned;" ::: "memory");
}

// Releases only shared memory, which takes no trip to the L2 cache.
__device__ void publish_shared_memory() {
    asm volatile("fence.release.sync_restrict::shared::cta.cluster;" ::: "memory");
    arrive_in_cluster();
    wait_for_cluster();
}

template <class T>
__device__ T *in_block(T *shared, int rank) {
    return static_cast<T *>(__cluster_map_shared_rank(shared, rank));
}

// A thread's columns in the results of both products.
__device__ int head_of_sum(int i) {
    return i / 4 * 8 + threadIdx.x % 4 * 2 + i % 2;
}

template <class Join>
__device__ float join_lanes(float x, Join join) {
#pragma unroll
    for (int distance = 1; distance < SOFTMAX_LANES; distance *= 2)
        x = join(x, __shfl_xor_sync(WHOLE_WARP, x, distance));
    return x;
}

__device__ float largest_of_lanes(float x) {
    return join_lanes(x, [](float a, float b) { return fmaxf(a, b); });
}

__device__ float sum_of_lanes(float x) {
    return join_lanes(x, [](float a, float b) { return a + b; });
}

// A block's place in its cluster.
struct Member {
    const WindowAttention &job;
    Shared &shared;
    int first_head, n_heads;
    int n_blocks = gridDim.x, rank = blockIdx.x, row = blockIdx.z;

    __device__ static int chunk() { return threadIdx.x % HEAD_CHUNKS; }
    __device__ int first_owned() const { return rank + threadIdx.x / HEAD_CHUNKS * n_blocks; }
    __device__ int next_owned(int head) const { return head + THREADS / HEAD_CHUNKS * n_blocks; }

    __device__ int count_sent_keys(const RowKeys &keys) const {
        return job.batch_keys ? 0 : keys.n_recent - keys.n_old;
    }

    __device__ void expect_inputs(const RowKeys &keys) const {
        const int first = max(keys.n_old, rank * TILE_KEYS);
        const int end = min(keys.n_old + count_sent_keys(keys), (rank + 1) * TILE_KEYS);
        barrier_init(shared_address(&shared.has_inputs), 1);
        barrier_expect(shared_address(&shared.has_inputs),
                       n_blocks > 1 ? (n_heads + max(end - first, 0)) * HEAD_BYTES : 0);
        asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
    }

    // A block that is alone is in no cluster.
    __device__ void send(uint32_t to, uint4 chunk, int to_rank) const {
        if (n_blocks == 1)
            return store_shared_piece(to, chunk);
        asm volatile("{.reg .b32 at, barrier; mapa.shared::cluster.u32 at, %0, %2;"
                     " mapa.shared::cluster.u32 barrier, %1, %2;"
                     " st.async.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 [at], {%3, %4, %5, %6}, "
                     "[barrier];}" ::"r"(to),
                     "r"(shared_address(&shared.has_inputs)), "r"(to_rank), "r"(chunk.x), "r"(chunk.y),
                     "r"(chunk.z), "r"(chunk.w)
                     : "memory");
    }

    __device__ RowSpot query_spot(int head) const {
        return job.queries.spot(row, (first_head + head) * HEAD_WIDTH + chunk() * 8);
    }

    __device__ void send_queries(RowSpot spot, const WarpTurn &turn) const {
        for (int head = first_owned(); head < n_heads;) {
            float4 values[2];
            spot.load(values);
            const uint2 low = pack_bf16(values[0]), high = pack_bf16(values[1]);
            const uint4 turned = turn.turned_chunk({low.x, low.y, high.x, high.y}, chunk());
            for (int i = 0; i < n_blocks; i++)
                send(shared_address(shared.queries) + chunk_offset<NARROW_HEADS>(head, chunk()), turned, i);
            if ((head = next_owned(head)) < n_heads)
                spot = query_spot(head);
        }
    }

    // Block i makes the i-th of the batch's keys that the row reads.
    __device__ void send_key(const KeyMaker &maker, const RowKeys &keys) const {
        const Packed4 key = maker.make(job, shared.squares);
        const uint2 own = pack_bf16(key.rounded);
        const uint4 both = {own.x, own.y, __shfl_down_sync(WHOLE_WARP, own.x, 1),
                            __shfl_down_sync(WHOLE_WARP, own.y, 1)};
        const int index = keys.n_old + rank;
        if (threadIdx.x % 2 == 0)
            send(shared_address(shared.keys) + chunk_offset<TILE_KEYS>(index % TILE_KEYS, maker.column() / 8),
                 both, index / TILE_KEYS);
        if (first_head == 0 && keys.first_row + rank == row)
            job.write_ring(keys, key);
    }

    __device__ void join_head(int head, const WarpTurn &back) const {
        float4 parts[MOST_SHARING_BLOCKS][2];
        const int from = threadIdx.x % SOFTMAX_LANES;
        const float2 state =
            from < n_blocks ? *in_block(shared.tops_and_totals + head, from) : float2{NO_SCORE, 0};
#pragma unroll
        for (int i = 0; i < MOST_SHARING_BLOCKS; i++) {
            const float4 *at =
                in_block(reinterpret_cast<float4 *>(shared.sums[head]) + chunk(), min(i, n_blocks - 1));
            parts[i][0] = i < n_blocks ? at[0] : float4{};
            parts[i][1] = i < n_blocks ? at[SECOND_QUADS / 4] : float4{};
        }
        const float weight = quick_exp2(state.x - largest_of_lanes(state.x));
        const float share = __fdividef(weight, sum_of_lanes(weight * state.y));
        float4 low = {}, high = {};
#pragma unroll
        for (int i = 0; i < MOST_SHARING_BLOCKS; i++) {
            const float factor = __shfl_sync(WHOLE_WARP, share, i);
            low = low + parts[i][0] * factor, high = high + parts[i][1] * factor;
        }
        const uint2 first = pack_bf16(low), second = pack_bf16(high);
        job.store_result(row, first_head + head, chunk(),
                         back.turned_chunk({first.x, first.y, second.x, second.y}, chunk()));
    }
};

// A block's attention over its tiles. In the softmax a thread has four keys of one head.
struct Attender {
    Shared &shared;
    float top, total;
    int side = warpgroup_index();
    float sums[SIDE_PANELS][NARROW_HEADS / 2] = {};

    __device__ static int head() { return threadIdx.x / SOFTMAX_LANES; }

    __device__ void score() const {
        Products::Scores scores;
        Products::start_scores(scores, shared_address(shared.keys[side]),
                               shared_address(shared.queries[side]));
        wgmma_wait<0>();
        pin_registers(scores);
#pragma unroll
        for (int i = 0; i < NARROW_HEADS / 2; i++)
            shared.scores[side][head_of_sum(i)][tile_row(i / 2 % 2)] = scores[i];
    }

    __device__ void weigh(int n_keys) {
        const int first = threadIdx.x % SOFTMAX_LANES * 4;
        const auto of_side = [&](int i) {
            return *reinterpret_cast<const float4 *>(shared.scores[i][head()] + first);
        };
        const float4 both = (of_side(0) + of_side(1)) * SCORE_SCALE;
        float scores[] = {both.x, both.y, both.z, both.w}, best = top;
#pragma unroll
        for (int i = 0; i < 4; i++)
            best = fmaxf(best, scores[i] = first + i < n_keys ? scores[i] : -INFINITY);
        // Under a whole number, a weight rounds to the same BF16 mantissa in any tile.
        best = ceilf(largest_of_lanes(best));
        const float shrink = quick_exp2(top - best);
        top = best, total *= shrink;
#pragma unroll
        for (float &score : scores)
            total += score = quick_exp2(score - top);
        *reinterpret_cast<uint2 *>(shared.weights + swizzled_chunk(head(), first / 8) +
                                   first % 8 * sizeof(bf16)) =
            pack_bf16({scores[0], scores[1], scores[2], scores[3]});
        if (first == 0)
            shared.shrinks[head()] = shrink;
    }

    __device__ static void add_panel(float (&sums)[NARROW_HEADS / 2], uint64_t transposed_keys,
                                     uint64_t weights) {
        WGMMA(16, "k16.f32.bf16.bf16", 8, "%8, %9, 1, 1, 1, 1, 0", "l"(transposed_keys), "l"(weights));
    }

    __device__ void add_keys() {
#pragma unroll
        for (auto &panel : sums) {
#pragma unroll
            for (int i = 0; i < NARROW_HEADS / 2; i++)
                panel[i] *= shared.shrinks[head_of_sum(i)];
        }
        pin();
        wgmma_fence();
#pragma unroll
        for (int key = 0; key < TILE_KEYS; key += 16)
#pragma unroll
            for (int panel = 0; panel < SIDE_PANELS; panel++)
                add_panel(
                    sums[panel],
                    Products::describe(shared_address(shared.keys[side]),
                                       key / OCTET * Products::OCTET_BYTES + panel * Products::PANEL_BYTES),
                    tile_at(shared_address(shared.weights), key * sizeof(bf16)));
        wgmma_commit();
        wgmma_wait<0>();
        pin();
    }

    __device__ void pin() {
#pragma unroll
        for (auto &panel : sums)
            pin_registers(panel);
    }

    // The tile has at least this many keys. It may be overwritten afterwards.
    __device__ void take_tile(int n_keys) {
        score();
        __syncthreads();
        weigh(n_keys);
        fence_async_proxy();
        __syncthreads();
        add_keys();
        __syncthreads();
    }

    __device__ void leave_sums() const {
#pragma unroll
        for (int i = 0; i < SIDE_PANELS * NARROW_HEADS / 2; i++) {
            const int panel = i / (NARROW_HEADS / 2), j = i % (NARROW_HEADS / 2), dim = tile_row(j / 2 % 2);
            const int chunk =
                (side * SIDE_GROUPS + swap_group_and_place(dim / 8, panel)) * SIDE_PANELS + panel;
            shared.sums[head_of_sum(j)][dim % 8 / 4 * SECOND_QUADS + chunk * 4 + dim % 4] = sums[panel][j];
        }
        const float of_head = sum_of_lanes(total);
        if (threadIdx.x % SOFTMAX_LANES == 0)
            shared.tops_and_totals[head()] = {top, of_head};
    }
};

// The block's tiles before `started` are filled.
__device__ void attend(const Member &m, const RowKeys &keys, TileFiller<THREADS> &filler, int started,
                       float sink_top) {
    Attender attender = {m.shared, m.rank ? NO_SCORE : sink_top,
                         m.rank == 0 && threadIdx.x % SOFTMAX_LANES == 0 ? 1.0f : 0.0f};
    const int n_tiles = warp_uniform(keys.n_tiles());
    for (int tile = m.rank; tile < n_tiles; tile += m.n_blocks) {
        if (tile >= started)
            filler.fill(tile, m.n_blocks, m.shared);
        barrier_wait(shared_address(&m.shared.has_inputs), 0);
        fence_async_proxy();
        __syncthreads();
        attender.take_tile(keys.keys_left(tile));
    }
    // A block without tiles may not end before its queries have come.
    barrier_wait(shared_address(&m.shared.has_inputs), 0);
    attender.leave_sums();
}

__global__ __launch_bounds__(THREADS, 2) void window_narrow(const __grid_constant__ WindowAttention job,
                                                            int cluster_heads) {
    extern __shared__ __align__(1024) char memory[];
    const int first_head = blockIdx.y * cluster_heads;
    const Member m = {job, *reinterpret_cast<Shared *>(memory), first_head,
                      min(job.layer.n_heads - first_head, cluster_heads)};
    let_next_start();
    RowKeys keys = job.find_keys(m.row);
    if (threadIdx.x == 0)
        m.expect_inputs(keys);
    __syncthreads();
    arrive_in_cluster();

    TileFiller<THREADS> filler = {job, keys, m.shared.parcel};
    const bool fills_early = !job.batch_keys && m.rank < keys.n_recent_tiles();
    if (fills_early)
        filler.start_recent(m.rank, 0);
    const bool makes_key = m.rank < m.count_sent_keys(keys) && threadIdx.x >= WARPGROUP;
    const KeyMaker maker(job, makes_key ? keys.first_row + m.rank : m.row);
    const RowSpot first_query = m.query_spot(min(m.first_owned(), m.n_heads - 1));
    float sink_top[] = {job.sink_top(m.first_head + Attender::head())};
    WarpTurn turn(job.layer.rotation, keys.position);
    pin_registers(sink_top);
    if (fills_early)
        filler.fill_recent(m.rank, m.shared, [] {});
    wait_for_cluster();
    wait_for_previous();

    keys.n_pooled = job.count_pooled(keys);
    const int first_late = m.rank + fills_early * m.n_blocks;
    filler.start_list(first_late);
    m.send_queries(first_query, turn);
    filler.start(first_late, first_late + m.n_blocks);
    if (makes_key)
        m.send_key(maker, keys);
    attend(m, keys, filler, first_late, sink_top[0]);
    publish_shared_memory();
    turn.reverse();
    for (int head = m.first_owned(); head < m.n_heads; head = m.next_owned(head))
        m.join_head(head, turn);
    // Others may still be reading this block's sums.
    arrive_in_cluster();
    wait_for_cluster();
}

} // namespace

int count_narrow_clusters(CudaDevice *d, int n_blocks) {
    constexpr int OVER_HALF_AN_SM = 128 * 1024;
    cudaLaunchAttribute size = {cudaLaunchAttributeClusterDimension};
    size.val.clusterDim = {(unsigned)n_blocks, 1, 1};
    const cudaLaunchConfig_t config = {dim3(n_blocks), dim3(THREADS), OVER_HALF_AN_SM, d->stream, &size, 1};
    int count = 0;
    CUDA_CHECK(d, cudaFuncSetAttribute(window_narrow, cudaFuncAttributeNonPortableClusterSizeAllowed, 1));
    CUDA_CHECK(
        d, cudaFuncSetAttribute(window_narrow, cudaFuncAttributeMaxDynamicSharedMemorySize, OVER_HALF_AN_SM));
    CUDA_CHECK(d, cudaOccupancyMaxActiveClusters(&count, window_narrow, &config));
    return count;
}

void launch_window_narrow(CudaDevice *d, const WindowAttention &job, NarrowShape shape) {
    const dim3 blocks(shape.n_blocks, ceil_div(job.layer.n_heads, shape.n_heads), job.b.n_rows);
    launch(d, window_narrow, {blocks, THREADS, sizeof(Shared), shape.n_blocks}, job, shape.n_heads);
}
