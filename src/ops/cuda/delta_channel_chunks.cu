// The part of a Kimi Delta Attention prefill that needs no state. A block takes one chunk of one head.
//
// A and the scores are sums over channels of x_i k_j exp(G_i - G_j), with j < i. A product needs that factor
// split, and exp(G_i) exp(-G_j) overflows when decays are fast. So the rows are cut into spans of 1, 2, 4, ..
// 32, and each pair is made at the one size at which j lies in an even span and i in the next. With m the
// last row of j's span, neither exp(G_i - G_m) nor exp(G_m - G_j) is above 1. Both are plain products of
// decays.
#include "ops/cuda/delta_chunk.cuh"
#include "ops/cuda/mma.cuh"

namespace {

constexpr int BLOCKS_PER_SM = 3;
constexpr int HALF = CHUNK / 2,
              GROUP = 8; // a warp multiplies a group of later rows by groups of earlier ones

// Four channels in FP16 for each lane. The padding spreads a fragment's rows over all banks.
using Row = uint2[32 + 2];

struct Shared {
    SquareTile scores;
    union {
        KeyTiles convolved;
        struct {
            Triangle a;
            Row later[V][HALF], earlier[HALF]; // the queries and keys of odd spans, and the keys of even ones
        };
    };
    float4 totals[CHUNK_WARPS][32]; // the decay over each warp's rows
    float beta[CHUNK];
};

__device__ constexpr float4 ones() {
    return {1, 1, 1, 1};
}

__device__ uint2 pack_fp16(float4 x) {
    return {::pack_fp16(x.x, x.y), ::pack_fp16(x.z, x.w)};
}

__device__ float4 unpack_fp16(uint2 bits) {
    const float2 low = ::unpack_fp16(bits.x), high = ::unpack_fp16(bits.y);
    return {low.x, low.y, high.x, high.y};
}

__device__ uint2 times(uint2 a, uint2 b) {
    const auto pair = [](uint32_t x, uint32_t y) {
        const __half2 product = __hmul2(reinterpret_cast<__half2 &>(x), reinterpret_cast<__half2 &>(y));
        return reinterpret_cast<const uint32_t &>(product);
    };
    return {pair(a.x, b.x), pair(a.y, b.y)};
}

// A warp's rows, of which a lane holds four channels.
struct WarpRows {
    Shared &s;
    const int warp = threadIdx.x / 32, lane = threadIdx.x % 32, top = warp * WARP_ROWS;
    uint2 queries[WARP_ROWS], keys[WARP_ROWS];
    float4 decays[WARP_ROWS];

    __device__ explicit WarpRows(Shared &shared) : s(shared) {}

    __device__ void load_keys() {
#pragma unroll
        for (int i = 0; i < WARP_ROWS; i++) {
            queries[i] = *reinterpret_cast<const uint2 *>(s.convolved.q.at(top + i, 4 * lane));
            keys[i] = *reinterpret_cast<const uint2 *>(s.convolved.k.at(top + i, 4 * lane));
        }
    }

    template <bool HAS_FLOOR>
    __device__ void load_decays(const ChannelCall &call, const Chunk &chunk, int head) {
        const int channel = head * DELTA_HEAD + 4 * lane;
        const ChannelDecay decay = {__ldg(reinterpret_cast<const float4 *>(call.layer.dt_bias + channel)),
                                    __ldg(call.layer.decay_rate + head), call.layer.decay_floor};
        const uint2 *from = reinterpret_cast<const uint2 *>(plain_at(call.a, chunk.first_row, channel));
        uint2 packed[WARP_ROWS];
#pragma unroll
        for (int i = 0; i < WARP_ROWS; i++)
            packed[i] = __ldcg(from + min(top + i, chunk.n_rows - 1) * (call.a.rows.width / 4));
#pragma unroll
        for (int i = 0; i < WARP_ROWS; i++) {
            const float4 own = decay.of<HAS_FLOOR>(unpack_bf16(packed[i]));
            decays[i] = top + i < chunk.n_rows ? own : ones();
        }
    }

    // Calls visit(i, query, key) with rows of a span, times `factor` and the decays up to their own.
    template <int SPAN, class Visit>
    __device__ void decay_from_start(int first, float4 factor, Visit visit) const {
#pragma unroll
        for (int i = 0; i < SPAN; i++) {
            factor = factor * decays[first + i];
            const uint2 packed = pack_fp16(factor);
            visit(i, times(queries[first + i], packed), times(keys[first + i], packed));
        }
    }

    // Calls visit(i, key) with rows of a span, times `factor` and the decays after them.
    template <int SPAN, class Visit>
    __device__ void decay_to_end(int first, float4 factor, Visit visit) const {
#pragma unroll
        for (int i = SPAN - 1; i >= 0; i--) {
            visit(i, times(keys[first + i], pack_fp16(factor)));
            factor = factor * decays[first + i];
        }
    }

    template <int SPAN>
    __device__ void stage_later(int first, int place, float4 factor) const {
        decay_from_start<SPAN>(first, factor, [&](int i, uint2 query, uint2 key) {
            s.later[Q][place + i][lane] = query, s.later[K][place + i][lane] = key;
        });
    }

    template <int SPAN>
    __device__ void stage_earlier(int first, int place, float4 factor) const {
        decay_to_end<SPAN>(first, factor, [&](int i, uint2 key) { s.earlier[place + i][lane] = key; });
    }

    // Fills the scores and A for the warp's group of later rows and some groups of earlier ones.
    template <int N_GROUPS>
    __device__ void multiply_staged(int span, int first_group) const {
        const uint32_t left = shared_address(s.later[lane / 8 % 2][GROUP * warp + lane % 8]) + lane / 16 * 16;
        const uint32_t right = shared_address(s.earlier[GROUP * first_group + lane % 8]) + lane / 8 * 16;
        float sums[N_GROUPS][4] = {};
#pragma unroll
        for (int bytes = 0; bytes < 2 * DELTA_HEAD; bytes += 64) {
            uint32_t a[8], b[4];
            load_fragments(a, left + bytes);
            load_fragments(a + 4, left + bytes + 32);
#pragma unroll
            for (int group = 0; group < N_GROUPS; group++) {
                load_fragments(b, right + group * GROUP * sizeof(Row) + bytes);
                multiply_fp16(sums[group], a, b);
                multiply_fp16(sums[group], a + 4, b + 2);
            }
        }
        const int later = GROUP * warp + lane / 4, i = later + (later & -span) + span;
#pragma unroll
        for (int n = 0; n < 2 * N_GROUPS; n++) {
            const int earlier = GROUP * (first_group + n / 2) + lane % 4 * 2 + n % 2;
            const int j = earlier + (earlier & -span);
            if (span < GROUP && (earlier ^ later) >= span)
                continue;
            s.scores.at(i, j) = __float2half(sums[n / 2][2 * Q + n % 2]);
            s.a[i][j] = sums[n / 2][2 * K + n % 2] * s.beta[i];
        }
    }

    __device__ void pair_with_self() const {
#pragma unroll
        for (int p = 0; p < SUM_PAIRS; p++)
            s.scores.pair(p) = 0;
        float dots[WARP_ROWS];
#pragma unroll
        for (int i = 0; i < WARP_ROWS; i++)
            dots[i] = dot(unpack_fp16(queries[i]), unpack_fp16(keys[i]));
        const float sum = warp_sums(dots, lane);
        __syncwarp();
        if (lane % 2 == 0)
            s.scores.at(top + lane / 2, top + lane / 2) = __float2half(sum);
    }

    // Or the compiler keeps the products that one size of span shares with the next, and runs out of
    // registers.
    __device__ void forget_products() {
        pin_registers(reinterpret_cast<float(&)[4 * WARP_ROWS]>(decays));
    }

    template <int SPAN>
    __device__ void pair_within_warp() {
        forget_products();
#pragma unroll
        for (int first = 0; first < WARP_ROWS; first += 2 * SPAN) {
            stage_earlier<SPAN>(first, (top + first) / 2, ones());
            stage_later<SPAN>(first + SPAN, (top + first) / 2, ones());
        }
        __syncwarp();
        multiply_staged<1>(SPAN, warp);
        __syncwarp();
    }

    __device__ void share_total() const {
        float4 total = decays[0];
#pragma unroll
        for (int i = 1; i < WARP_ROWS; i++)
            total = total * decays[i];
        s.totals[warp][lane] = total;
    }

    // Over the rows of the warps from `first` to before `end`.
    __device__ float4 total_decay(int first, int end) const {
        float4 total = ones();
#pragma unroll 1
        for (int i = first; i < end; i++)
            total = total * s.totals[i][lane];
        return total;
    }

    __device__ void pair_across_warps(int span) {
        const int span_warps = span / WARP_ROWS, first = warp & -span_warps;
        const int place = (top & -2 * span) / 2 + (top & (span - 1));
        forget_products();
        __syncthreads();
        if (top & span)
            stage_later<WARP_ROWS>(0, place, total_decay(first, warp));
        else
            stage_earlier<WARP_ROWS>(0, place, total_decay(warp + 1, first + span_warps));
        __syncthreads();
#pragma unroll 1
        for (int group = 0; group < span / GROUP; group += 2)
            multiply_staged<2>(span, (warp & -(span / GROUP)) + group);
    }

    __device__ void write_keys(ChannelKeyTiles &to) {
        forget_products();
        const auto put = [&](HeadTile &tile, int i, uint2 bits) {
            *reinterpret_cast<uint2 *>(tile.at(top + i, 4 * lane)) = bits;
        };
        decay_from_start<WARP_ROWS>(0, total_decay(0, warp), [&](int i, uint2 query, uint2 key) {
            put(to.q, i, query), put(to.k, i, key);
        });
        decay_to_end<WARP_ROWS>(0, total_decay(warp + 1, CHUNK_WARPS),
                                [&](int i, uint2 key) { put(to.k_to_end, i, key); });
        if (warp == 0)
            reinterpret_cast<float4 *>(to.decay)[lane] = total_decay(0, CHUNK_WARPS);
    }
};

// Registers hold one input at a time, so the others wait in L2. A thread asks for half a row of each.
__device__ void prefetch_inputs(const ChannelCall &call, const Chunk &chunk, int head) {
    const int row = chunk.first_row + min((int)threadIdx.x / 2, chunk.n_rows - 1);
    const int column = head * DELTA_HEAD + threadIdx.x % 2 * 64;
    prefetch_line(plain_at(call.q, row, column));
    prefetch_line(plain_at(call.k, row, column));
    prefetch_line(plain_at(call.a, row, column));
}

__device__ void prepare_head(const ChannelCall &call, const Chunk &chunk, int head, ChannelKeyTiles &keys,
                             ValueTiles &values) {
    Shared &s = aligned_shared<Shared>();
    WarpRows rows(s);
    prefetch_inputs(call, chunk, head);
    const int own_row = rows.top + rows.lane % WARP_ROWS;
    const float b = chunk.gate(own_row, call.b.first + head);
    chunk.write_values(values.v, head);
    if (rows.lane < WARP_ROWS)
        s.beta[own_row] = own_row < chunk.n_rows ? sigmoid(b) : 0;
    chunk.write_keys(s.convolved, {head, head});
    if (call.layer.decay_floor < 0)
        rows.load_decays<true>(call, chunk, head);
    else
        rows.load_decays<false>(call, chunk, head);
    rows.share_total();
    rows.load_keys();
    rows.pair_with_self();
    __syncthreads(); // the keys have left shared memory
    rows.pair_within_warp<1>();
    rows.pair_within_warp<2>();
    rows.pair_within_warp<4>();
    rows.pair_within_warp<8>();
    rows.write_keys(keys);
#pragma unroll 1
    for (int span = WARP_ROWS; span < CHUNK; span *= 2)
        rows.pair_across_warps(span);
    invert_diagonal(s.a);
    fence_async_proxy();
    __syncthreads();
    if (threadIdx.x == 0)
        start_store(&values.scores, &s.scores, sizeof s.scores);
    write_solver(values.solver, s.a, s.beta);
    if (threadIdx.x == 0)
        wait_stores_read();
}

// The grid is [heads][chunks].
__global__ __launch_bounds__(WARPGROUP, BLOCKS_PER_SM) void delta_channel_chunks(
    const __grid_constant__ ChannelCall call, const __grid_constant__ Round round, Turn turn) {
    let_next_start();
    const int head = blockIdx.x, index = blockIdx.y, tile = index * gridDim.x + head;
    const Chunk chunk = {call, round.piece_of(index), round.chunks[index]};
    turn.begin();
    if (chunk.piece.slot)
        prepare_head(call, chunk, head, static_cast<ChannelKeyTiles *>(round.keys)[tile], round.values[tile]);
    turn.end();
}

} // namespace

void launch_delta_chunks(CudaDevice *d, const ChannelCall &call, const Round &round, Turn turn) {
    const dim3 blocks(call.layer.n_value_heads, round.n_chunks);
    launch(d, delta_channel_chunks, {blocks, WARPGROUP, ALIGNED_SHARED_BYTES<Shared>}, call, round, turn);
}
