// What the kernels of window attention share: which keys a row reads, and how its own key and its results are
// made. A chunk is eight dimensions, in BF16.
#pragma once
#include "ops/cuda/key_tiles.cuh"
#include "ops/cuda/trained_rows.cuh"

constexpr int HEAD_WIDTH = 512, HEAD_CHUNKS = HEAD_WIDTH / 8;
constexpr int TURNED_WIDTH = 64, FIRST_TURNED = HEAD_WIDTH - TURNED_WIDTH; // a rotation may be narrower
constexpr int KEY_BYTES = HEAD_WIDTH + HEAD_WIDTH / PACKED_GROUP;
constexpr float SCORE_SCALE = M_SQRT1_2 / 16 * M_LOG2E; // for weights that are powers of 2
constexpr int NARROW_HEADS = 16, MOST_SHARING_BLOCKS = 10;

struct WindowKeys {
    TrainedReader inputs;
    const row_stretch *stretches; // or NULL
    window_layer layer;
    batch b;

    __device__ bool sees_ring(int seq) const { return !stretches || stretches[seq].first == 0; }

    __device__ uint8_t *ring_row(int slot, int place) const {
        return reinterpret_cast<uint8_t *>(b.pool + slot * b.page_bytes + layer.ring_offset) +
               place * KEY_BYTES;
    }
};

// A row's first tiles hold its recent keys: those from the ring, and then the batch's own. The pooled ones
// start a new tile. Padding has no keys.
struct alignas(16) RowKeys {
    int position;
    int n_old, n_recent;  // from the ring; from the ring and the batch
    int slot, ring_place; // of the first old one
    int first_row;        // that makes the first of the batch's own
    int list, n_pooled;   // the list is -1 if there is none

    __device__ static int count_tiles(unsigned n_keys) { return (n_keys + TILE_KEYS - 1) / TILE_KEYS; }
    __device__ int n_recent_tiles() const { return count_tiles(n_recent); }
    __device__ int n_tiles() const { return n_recent_tiles() + count_tiles(n_pooled); }
    __device__ int first_entry(int tile) const { return (tile - n_recent_tiles()) * TILE_KEYS; }

    // Of the tile's kind, from its first on.
    __device__ int keys_left(int tile) const {
        return tile < n_recent_tiles() ? n_recent - tile * TILE_KEYS : n_pooled - first_entry(tile);
    }
};

struct WindowAttention : WindowKeys {
    TrainedReader queries;
    TrainedWriter out;
    selection chosen; // top_k is 0 without pooled rows
    int64_t pooled_offset;
    bool writes_ring;
    // By row, in scratch memory. Both are NULL if the attention's blocks make the batch's keys themselves.
    RowKeys *row_keys;
    uint8_t *batch_keys;

    // It reads only the batch's tables, and so does not count the pooled rows.
    __device__ RowKeys find_keys(int row) const {
        const int index = b.row_seqs[row], position = b.positions[row];
        const step_seq &seq = b.seqs[index];
        const int start = seq.position, end = layer.sees_block ? start + seq.n_rows : position + 1;
        const int first = max(sees_ring(index) ? 0 : start, (layer.sees_block ? start : end) - layer.window);
        const int list = !chosen.top_k ? -1 : chosen.source_rows ? chosen.source_rows[row] : row;
        if (seq.seat < 0)
            return {.list = -1};
        return {position, max(start - first, 0),     end - first,
                seq.slot, first % layer.n_ring_rows, seq.first_row + max(first - start, 0),
                list};
    }

    __device__ int count_pooled(const RowKeys &keys) const {
        return keys.list < 0 ? 0 : __ldcg(chosen.counts + keys.list);
    }

    // A softmax starts with its sink: this top, and a total of 1.
    __device__ float sink_top(int head) const {
        return fmaxf(__ldg(layer.sinks + min(head, layer.n_heads - 1)) * float{M_LOG2E}, NO_SCORE);
    }

    __device__ void write_ring(const RowKeys &keys, const Packed4 &key) const;
    __device__ void store_result(int row, int head, int chunk, uint4 values) const;
};

// A rotation at one position. Each lane has the angle of one pair, so the whole warp calls together.
struct WarpTurn {
    float cosine_and_sine[2] = {};
    int first_column;

    __device__ WarpTurn(const end_rotation &rotation, int position)
        : first_column(HEAD_WIDTH - rotation.dim) {
        const int pair = (int)threadIdx.x % 32 - (TURNED_WIDTH - rotation.dim) / 2;
        if (pair >= 0)
            sincosf((float)position * __ldg(rotation.inv_freq + pair), &cosine_and_sine[1],
                    &cosine_and_sine[0]);
        pin_registers(cosine_and_sine);
    }

    __device__ void reverse() { cosine_and_sine[1] *= -1; }

    __device__ uint32_t turned(uint32_t pair, int column) const {
        const float cosine = __shfl_sync(WHOLE_WARP, cosine_and_sine[0], column / 2);
        const float sine = __shfl_sync(WHOLE_WARP, cosine_and_sine[1], column / 2);
        const float4 v = unpack_bf16({pair, 0});
        return column < first_column ? pair : pack_bf16(v.x * cosine - v.y * sine, v.y * cosine + v.x * sine);
    }

    __device__ uint2 turned(uint2 pairs, int column) const {
        return {turned(pairs.x, column), turned(pairs.y, column + 2)};
    }

    __device__ uint4 turned_chunk(uint4 pairs, int chunk) const {
        const uint2 low = turned({pairs.x, pairs.y}, 8 * chunk),
                    high = turned({pairs.z, pairs.w}, 8 * chunk + 4);
        return {low.x, low.y, high.x, high.y};
    }
};

// A warpgroup makes a row's key. It may be set up before wait_for_previous.
struct KeyMaker {
    RowSpot spot;
    float4 weight;
    WarpTurn turn;

    __device__ static int column() { return threadIdx.x % WARPGROUP * 4; }

    __device__ KeyMaker(const WindowKeys &job, int row)
        : spot(job.inputs.spot(row, column())),
          weight(*reinterpret_cast<const float4 *>(job.layer.key_norm.weight + column())),
          turn(job.layer.rotation, job.b.positions[row]) {}

    // `squares` is in shared memory.
    __device__ Packed4 make(const WindowKeys &job, float4 &squares) const {
        const float4 v = job.inputs.load4(spot);
        const float of_warp = warp_sum(dot(v, v));
        if (threadIdx.x % 32 == 0)
            (&squares.x)[threadIdx.x % WARPGROUP / 32] = of_warp;
        sync_named(1, WARPGROUP);
        const float mean = (squares.x + squares.y + (squares.z + squares.w)) / HEAD_WIDTH;
        const uint2 normed = pack_bf16(v * __frsqrt_rn(mean + job.layer.key_norm.eps) * weight);
        return pack4<PACKED_FP8>(unpack_bf16(turn.turned(normed, column())));
    }

    __device__ static void store(uint8_t *row, const Packed4 &key) {
        store_packed<PACKED_FP8>(row, HEAD_WIDTH, column(), key);
    }
};

// The row's own key, if the attention writes it.
__device__ inline void WindowAttention::write_ring(const RowKeys &keys, const Packed4 &key) const {
    if (writes_ring && keys.n_recent)
        KeyMaker::store(ring_row(keys.slot, keys.position % layer.n_ring_rows), key);
}

__device__ inline uint32_t multiply_pairs(uint32_t a, uint32_t b) {
    asm("mul.rn.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
    return a;
}

__device__ inline uint32_t multiply_add_pairs(uint32_t a, uint32_t b, uint32_t c) {
    asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
    return a;
}

// The values of pack4<PACKED_FP8>, for a group that lies in four lanes, in a third of its instructions. To
// add 16 times a BF16 value's leading bit and take that away again leaves it three bits of fraction.
__device__ inline uint4 round_group(uint4 chunk) {
    constexpr uint32_t SIZES = 0x7fff7fff, EXPONENTS = 0x7f807f80, SIXTEENS = 0x41804180, TWICE = 0x10001;
    constexpr int LEAST_SCALE = 105; // the exponent of the least power of two >= 1e-4 / 448
    uint32_t top =
        __vmaxu2(__vmaxu2(chunk.x & SIZES, chunk.y & SIZES), __vmaxu2(chunk.z & SIZES, chunk.w & SIZES));
    top = max(top >> 16, top & 0xffff);
    top = max(top, __shfl_xor_sync(WHOLE_WARP, top, 1));
    top = max(top, __shfl_xor_sync(WHOLE_WARP, top, 2));
    // 448 is 1.75 * 2^8, and E4M3's least normal number is 2^-6.
    const uint32_t least_normal = (max((int)(top + 0x1f >> 7) - 8, LEAST_SCALE) - 6 << 7) * TWICE;
    const uint32_t up = top >= 0x7f80 ? SIZES : SIXTEENS;
    const auto round = [&](uint32_t pair) {
        const uint32_t leading = __vmaxu2(pair & EXPONENTS, least_normal);
        const uint32_t raised = multiply_add_pairs(leading, up, pair & SIZES);
        return multiply_add_pairs(leading, SIXTEENS | ~SIZES, raised) | (pair & ~SIZES);
    };
    return {round(chunk.x), round(chunk.y), round(chunk.z), round(chunk.w)};
}

// The whole warp calls this, four lanes for each group. Heads that do not exist are dropped.
__device__ inline void WindowAttention::store_result(int row, int head, int chunk, uint4 values) const {
    const int64_t at = ((int64_t)row * out.width + head * HEAD_WIDTH) / 8 + chunk;
    const uint4 rounded = round_group(values);
    if (out.plain && head < layer.n_heads)
        reinterpret_cast<uint4 *>(out.plain)[at] = values;
    if (out.grouped && head < layer.n_heads)
        reinterpret_cast<uint4 *>(out.grouped)[at] = rounded;
}

// A cluster of `n_blocks` takes `n_heads` of a row. No blocks stand for the wide kernel.
struct NarrowShape {
    int n_heads, n_blocks;
};

void launch_window_narrow(CudaDevice *d, const WindowAttention &job, NarrowShape shape);
// How many clusters of this size the GPU holds, with a block on each SM.
int count_narrow_clusters(CudaDevice *d, int n_blocks);
// A block takes whole rows. The queries are plain, and the batch's keys are made.
void launch_window_wide(CudaDevice *d, const WindowAttention &job);
