// What the kernels of Gated DeltaNet and Kimi Delta Attention share: where things lie in a row and in a slot,
// and how kernels follow each other.
#pragma once
#include "ops/cuda/column_runs.cuh"
#include "ops/cuda/hopper.cuh"
#include "ops/cuda/lane_sums.cuh"

static_assert(DELTA_HEAD == BAND, "a head's output has one FP8 scale");

constexpr int HEAD_QUADS = DELTA_HEAD / 4; // a warp holds a head's vector as one float4 in each lane
constexpr int HISTORY = DELTA_CONV - 1;    // earlier inputs that the convolution reads
constexpr int MAX_RECORDS = 16;
constexpr float LOG2_E = 1.44269504f;

// The parts of an input row. Those before Z go through the convolution.
enum Part { Q, K, V, Z, N_PARTS };

struct Head {
    int key, value;
};

struct Record {
    float4 key[HEAD_QUADS], change[HEAD_QUADS]; // state = decay * state + key change^T
    float decay, unused[3];
};
static_assert(sizeof(Record) == DELTA_RECORD_FLOATS * sizeof(float));

struct ChannelRecord {
    float4 key[HEAD_QUADS], change[HEAD_QUADS], decay[HEAD_QUADS]; // a decay for each key channel
};
static_assert(sizeof(ChannelRecord) == 3 * DELTA_HEAD * sizeof(float));

struct DeltaLayer : delta_layer {
    __host__ __device__ int group() const { return n_value_heads / n_key_heads; }
    __device__ int n_channels() const { return (2 * n_key_heads + n_value_heads) * DELTA_HEAD; }

    // Where a head finds a part in an input row, the convolution's weights and the ring.
    __device__ int column(int part, Head head) const {
        return DELTA_HEAD * (part < V ? part * n_key_heads + head.key
                                      : 2 * n_key_heads + (part - V) * n_value_heads + head.value);
    }

    __device__ float *state(char *slot, int head) const {
        return reinterpret_cast<float *>(slot + state_offset) + head * DELTA_HEAD * DELTA_HEAD;
    }

    __device__ float *records(char *slot, int head) const {
        return reinterpret_cast<float *>(slot + records_offset) + head * max_records * DELTA_RECORD_FLOATS;
    }

    __device__ ChannelRecord *channel_records(char *slot, int head) const {
        return reinterpret_cast<ChannelRecord *>(slot + records_offset) + head * max_records;
    }

    // Of the value heads that share a query and a key, only the first writes them here.
    __device__ float4 *ring_row(char *slot, int row, int column) const {
        return reinterpret_cast<float4 *>(slot + conv_offset) + (unsigned)(row * n_channels() + column) / 4;
    }

    __device__ float4 *ring(char *slot, int position, int column) const {
        return ring_row(slot, (unsigned)position % n_conv_rows, column);
    }

    __device__ const float4 *tap(int index, int column) const {
        return reinterpret_cast<const float4 *>(conv + index * n_channels() + column);
    }
};

// A state is stored in the order of the decode kernel's registers, so that its loads are contiguous.
__device__ inline int state_index(int key, int value) {
    const int quad = key / 32 * 4 + key % 4, thread = value / 16 * 32 + key % 32 / 4 * 4 + value % 16 / 4;
    return (quad * 256 + thread) * 4 + value % 4;
}

__device__ inline float4 multiply_add(float4 a, float s, float4 sum) {
    return {fmaf(a.x, s, sum.x), fmaf(a.y, s, sum.y), fmaf(a.z, s, sum.z), fmaf(a.w, s, sum.w)};
}

// `inputs` are DELTA_CONV rows, the oldest first.
__device__ inline float4 convolve(const float4 *taps, const float4 *inputs) {
    float4 sum = taps[0] * inputs[0];
#pragma unroll
    for (int i = 1; i < DELTA_CONV; i++)
        sum = sum + taps[i] * inputs[i];
    return sum;
}

// A whole warp brings a key to length 1, or a query to 1 / sqrt(DELTA_HEAD).
__device__ inline float4 normalise(float4 x, int part) {
    return x * quick_rsqrt((warp_sum(dot(x, x)) + 1e-6f) * (part == Q ? DELTA_HEAD : 1));
}

__device__ inline float softplus(float x) {
    return x > 20 ? x : log1pf(expf(x));
}

// A series stands in where 1 + u would lose the digits of u.
__device__ inline float quick_softplus(float x) {
    const float u = quick_exp2(-LOG2_E * fabsf(x));
    const float series = u * (1 - u * (1.0f / 2 - u * (1.0f / 3 - u * (1.0f / 4))));
    return fmaxf(x, 0) + (u < 1.0f / 32 ? series : __logf(1 + u));
}

// The decays of four channels of a head, from their inputs.
struct ChannelDecay {
    float4 bias;
    float rate, floor;

    template <bool HAS_FLOOR>
    __device__ float4 of(float4 a) const {
        const auto one = [&](float x) {
            return quick_exp2(HAS_FLOOR ? __fdividef(LOG2_E * floor, 1 + quick_exp2(LOG2_E * rate * x))
                                        : LOG2_E * rate * quick_softplus(x));
        };
        return {one(a.x + bias.x), one(a.y + bias.y), one(a.z + bias.z), one(a.w + bias.w)};
    }
};

// Sums each of 16 values over the warp. Lanes 2i and 2i + 1 get that of value i.
__device__ inline float warp_sums(float (&values)[16], int lane) {
#pragma unroll
    for (int n = 8; n; n /= 2)
#pragma unroll
        for (int i = 0; i < 8; i++)
            if (i < n)
                values[i] = trade(values[i], values[i + n], lane, 2 * n);
    return values[0] + __shfl_xor_sync(WHOLE_WARP, values[0], 1);
}

// Sums over aligned groups of eight lanes.
__device__ inline float octet_sum(float x) {
    for (int distance = 4; distance; distance /= 2)
        x += __shfl_xor_sync(WHOLE_WARP, x, distance);
    return x;
}

// A block's warps write one head of padding.
__device__ inline void write_zeros(const RowWriter &out, int first_row, int n_rows, int head, int n_warps) {
    for (int row = threadIdx.x / 32; row < n_rows; row += n_warps)
        out.store4(first_row + row, head * DELTA_HEAD + threadIdx.x % 32 * 4, {});
}

// A scan leaves most SMs idle, and lets the next kernel start only once all before it have ended. So a kernel
// that needs nothing from the scan runs beside it without waiting. Its last block still outlasts the scan,
// because the kernel after that waits for one kernel only.
struct Turn {
    bool beside_scan;

    __device__ void begin() const {
        if (!beside_scan)
            wait_for_previous();
    }

    __device__ void end() const {
        if (beside_scan && blockIdx.x == gridDim.x - 1 && blockIdx.y == gridDim.y - 1 &&
            blockIdx.z == gridDim.z - 1)
            wait_for_previous();
    }
};

// One call of the op.
struct DeltaCall {
    DeltaLayer layer;
    RowReader qkvz, gates;
    RowWriter out;
};

__device__ inline const bf16 *plain_at(const RunReader &run, int row, int column) {
    return run.rows.plain + (run.first + column) + (int64_t)row * run.rows.width;
}

// One call for a layer by channel. The rows of b are `gates`.
struct ChannelCall : DeltaCall {
    RunReader q, k, v, z, a, b;
};

void launch_delta_decode(CudaDevice *d, const ChannelCall &call, const batch *b, Turn turn);
void launch_delta_decode(CudaDevice *d, const DeltaCall &call, const batch *b, Turn turn);
