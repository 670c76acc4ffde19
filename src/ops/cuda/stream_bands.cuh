// One pass over the streams of hyper-connections. A block takes a band of columns, of all four streams, for
// tiles of 16 rows. It adds the last update, writes the streams' weighted sum, and leaves the band's part of
// each sum that needs the whole row.
#pragma once
#include "ops/cuda/hopper.cuh"
#include "ops/cuda/lane_sums.cuh"
#include "ops/cuda/mma.cuh"
#include "ops/cuda/trained_rows.cuh"

namespace streams {

// Where the parts of a row of weights start.
constexpr int CARRIED = 0, PRE = N_STREAMS, POST = 2 * N_STREAMS, MIXING = 3 * N_STREAMS;
// A band's sums for a row: the logits, the squares of the streams, and those of their weighted sum.
constexpr int STREAM_SQUARES = N_STREAM_LOGITS, SUM_SQUARES = STREAM_SQUARES + 1, N_BAND_SUMS = 32;
constexpr int TILE = 16, THREADS = 256, WARPS = THREADS / 32;

struct Pass {
    bf16 *values;
    float *weights;
    TrainedReader update;
    bool updates, averages;
    bf16 *sum; // or NULL
    int sum_stride;
    const float *projection;
    float *band_sums; // [rows from first_row][bands][N_BAND_SUMS], or NULL
    int width, first_row, end_row;
};

__device__ inline void multiply(float (&sums)[4], uint2 low_rows, uint2 high_rows, uint2 w) {
    const uint32_t a[] = {low_rows.x, high_rows.x, low_rows.y, high_rows.y}, b[] = {w.x, w.y};
    multiply_bf16(sums, a, b);
}

// A thread's four columns of the projection, for logits lane / 4, 8 more and 16 more. Three BF16 terms hold
// an FP32 weight, and the streams are BF16, so tensor cores lose nothing.
struct Projection {
    static constexpr int TILES = N_STREAM_LOGITS / 8, TERMS = 3;
    uint2 terms[N_STREAMS][TILES][TERMS];

    __device__ void load(const Pass &p, int column) {
#pragma unroll
        for (int i = 0; i < N_STREAMS * TILES; i++) {
            const int stream = i / TILES, tile = i % TILES, logit = tile * 8 + threadIdx.x % 32 / 4;
            const float *from = p.projection + (logit * N_STREAMS + stream) * p.width + column;
            float4 rest = column < p.width ? __ldg(reinterpret_cast<const float4 *>(from)) : float4{};
#pragma unroll
            for (uint2 &term : terms[stream][tile]) {
                term = pack_bf16(rest);
                rest = rest + unpack_bf16(term) * -1.0f;
            }
        }
    }

    // Writes a warp's sums, [TILE][stride]. The small terms go first, since tensor cores' sums truncate.
    __device__ void apply(float *out, int stride, const uint2 (&x)[2][N_STREAMS]) const {
        const int lane = threadIdx.x % 32;
#pragma unroll
        for (int tile = 0; tile < TILES; tile++) {
            float sums[4] = {};
#pragma unroll
            for (int i = TERMS * N_STREAMS - 1; i >= 0; i--)
                multiply(sums, x[0][i % N_STREAMS], x[1][i % N_STREAMS],
                         terms[i % N_STREAMS][tile][i / N_STREAMS]);
            float *at = out + lane / 4 * stride + tile * 8 + lane % 4 * 2;
            *reinterpret_cast<float2 *>(at) = {sums[0], sums[1]};
            *reinterpret_cast<float2 *>(at + 8 * stride) = {sums[2], sums[3]};
        }
    }
};

// Returns the squares of a thread's columns: of the streams, and of their sum.
__device__ inline float2 pass_over_row(const Pass &p, uint2 (&x)[N_STREAMS], float4 update,
                                       const float *weights, int row, int column) {
    float4 before[N_STREAMS], sum = {};
    float squares = 0;
#pragma unroll
    for (int j = 0; j < N_STREAMS; j++)
        before[j] = unpack_bf16(x[j]);
#pragma unroll
    for (int k = 0; k < N_STREAMS; k++) {
        if (p.updates) {
            float4 mixed = update * weights[POST + k];
#pragma unroll
            for (int j = 0; j < N_STREAMS; j++)
                mixed = mixed + before[j] * weights[MIXING + j * N_STREAMS + k];
            x[k] = pack_bf16(mixed);
            *reinterpret_cast<uint2 *>(p.values + ((int64_t)row * N_STREAMS + k) * p.width + column) = x[k];
        }
        const float4 stream = unpack_bf16(x[k]);
        squares += dot(stream, stream);
        sum = sum + stream * (p.averages ? 1.0f / N_STREAMS : weights[(p.updates ? PRE : CARRIED) + k]);
    }
    if (p.sum)
        *reinterpret_cast<uint2 *>(p.sum + (int64_t)row * p.sum_stride + column) = pack_bf16(sum);
    sum = round_to_bf16(sum);
    return {squares, dot(sum, sum)};
}

// With two blocks on an SM, too little would be on its way from memory.
__device__ inline void prefetch_tile(const Pass &p, int first_row) {
    const int64_t row = first_row + threadIdx.x / 2 % TILE;
    const int column = blockIdx.x * BAND + threadIdx.x % 2 * (BAND / 2), stream = threadIdx.x / (2 * TILE);
    if (row >= p.end_row || column >= p.width)
        return;
    if (stream < N_STREAMS)
        prefetch_line(p.values + (row * N_STREAMS + stream) * p.width + column);
    else if (stream == N_STREAMS && p.updates)
        prefetch_line(p.update.rows.plain + row * p.width + column);
}

// A thread has four columns of rows lane / 4 and 8 more, as the tensor cores take them.
template <bool PROJECTS>
__global__ __launch_bounds__(THREADS, 2) void pass_over_streams(const __grid_constant__ Pass p) {
    constexpr int STRIDE = SUM_SQUARES + 1;
    __shared__ __align__(16) float weights[TILE][N_STREAM_WEIGHTS], of_warps[WARPS][TILE][STRIDE];
    const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
    const int column = blockIdx.x * BAND + warp * 16 + lane % 4 * 4;
    const RowSpot first_update = p.update.spot(0, column);
    let_next_start();
    Projection projection;
    if constexpr (PROJECTS)
        projection.load(p, column);
    wait_for_previous();
#pragma unroll 1
    for (int first = p.first_row + blockIdx.y * TILE; first < p.end_row; first += gridDim.y * TILE) {
        const int n_rows = min(TILE, p.end_row - first);
        auto *own_weights =
            reinterpret_cast<float4 *>(p.weights + (int64_t)first * N_STREAM_WEIGHTS) + threadIdx.x;
        const bool loads_weights = threadIdx.x * 4 < n_rows * N_STREAM_WEIGHTS;
        const float4 loaded = loads_weights ? __ldcg(own_weights) : float4{};
        uint2 x[2][N_STREAMS] = {};
        const auto exists = [&](int half) { return lane / 4 + 8 * half < n_rows && column < p.width; };
#pragma unroll
        for (int i = 0; i < 2 * N_STREAMS; i++) {
            const int64_t row = first + lane / 4 + 8 * (i / N_STREAMS);
            if (exists(i / N_STREAMS))
                x[i / N_STREAMS][i % N_STREAMS] = __ldcg(reinterpret_cast<const uint2 *>(
                    p.values + (row * N_STREAMS + i % N_STREAMS) * p.width + column));
        }
        // Plain rows have a way of their own, on which the second load does not wait for the first.
        uint2 update[2] = {};
#pragma unroll
        for (int half = 0; half < 2; half++) {
            const RowSpot spot = p.update.below(first_update, first + lane / 4 + 8 * half);
            if (p.updates && exists(half))
                update[half] = spot.n_parts ? pack_bf16(RowSpot::Load<1, 4>(spot).finish())
                                            : __ldcg(static_cast<const uint2 *>(spot.at));
        }
        prefetch_tile(p, first + gridDim.y * TILE);
        if (loads_weights)
            reinterpret_cast<float4 *>(weights)[threadIdx.x] = loaded;
        // With an update, no block uses the carried weights.
        if (loads_weights && p.updates && blockIdx.x == 0 && threadIdx.x * 4 % N_STREAM_WEIGHTS == PRE)
            own_weights[(CARRIED - PRE) / 4] = loaded;
        __syncthreads();
#pragma unroll
        for (int half = 0; half < 2; half++) {
            const int i = lane / 4 + 8 * half;
            const float2 squares = exists(half) ? pass_over_row(p, x[half], unpack_bf16(update[half]),
                                                                weights[i], first + i, column)
                                                : float2{};
            const float sum = sum_over_lanes(trade(squares.x, squares.y, lane, 1), 2, 2);
            if (lane % 4 < 2)
                of_warps[warp][i][STREAM_SQUARES + lane % 4] = sum;
        }
        if constexpr (PROJECTS)
            projection.apply(of_warps[warp][0], STRIDE, x);
        __syncthreads();
        const bool has_sum = p.band_sums && lane < STRIDE && (PROJECTS || lane >= STREAM_SQUARES);
        for (int i = warp; has_sum && i < n_rows; i += WARPS) {
            float sum = 0;
#pragma unroll
            for (int from = 0; from < WARPS; from++)
                sum += of_warps[from][i][lane];
            p.band_sums[((first - p.first_row + i) * gridDim.x + blockIdx.x) * N_BAND_SUMS + lane] = sum;
        }
    }
}

} // namespace streams
