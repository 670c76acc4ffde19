// A block takes squares of 128 x 128 of a piece, and a thread a group of 32 columns of one row.
#include "ops/cuda/convert.cuh"
#include "ops/cuda/packed_squares.cuh"
#include "ops/cuda/rows.cuh"
extern "C" {
#include "ops/cuda/read_expert.h"
}

#include <cuda_fp16.h>

namespace {

constexpr int GROUPS = GROUPS_IN_BAND, THREADS = BAND * GROUPS;
constexpr uint32_t INFINITE_BITS = 0x7f800000;
// Dummy FP8 values spread over the format's range as a quantised Gaussian's do.
constexpr float DUMMY_FP8_DEVIATION = 110;

// Each weight is its value times the scale.
struct Group {
    float values[MX_GROUP];
    float scale;
    uint32_t mx_byte; // MXFP4: the scale as it is stored
};

__device__ float load_float(const void *from, dtype type, int64_t at) {
    return type == DT_F32    ? static_cast<const float *>(from)[at]
           : type == DT_F16  ? float(static_cast<const half *>(from)[at])
           : type == DT_BF16 ? float(static_cast<const bf16 *>(from)[at])
                             : float(static_cast<const __nv_fp8_e4m3 *>(from)[at]);
}

// Nearly Gaussian, since the tensor cores' power draw, and so their clock, depends on the data.
__device__ float bell_value(uint64_t bits) {
    const int sum = (bits & 0xffff) + (bits >> 16 & 0xffff) + (bits >> 32 & 0xffff) + (bits >> 48);
    return (sum - 2 * 0xffff) * (1.7320508f / 0x10000);
}

__device__ float round_to_e4m3(float value) {
    return float(__nv_fp8_e4m3(value));
}

// To the nearest, ties to even.
__device__ uint32_t e2m1_code(float value) {
    const float size = fabsf(value);
    const int steps = size < 2 ? __float2int_rn(size * 2) : size < 3.5f ? 4 + (size > 2.5f) : 6 + (size > 5);
    return __float_as_uint(value) >> 31 << 3 | steps;
}

__device__ float e2m1_value(uint32_t code) {
    return __uint_as_float((code & 8) << 28 | (code & 7) << 22) * 0x1p126f;
}

__device__ void set_mx_scale(Group &g, uint32_t byte) {
    g.mx_byte = byte;
    g.scale = byte == MX_NAN ? NAN : byte ? __uint_as_float(byte << 23) : 0x1p-127f;
}

// Dummy MXFP4 weights are quantised from wide ones.
__device__ scaled_format format_as_read(const WeightPiece &p) {
    return p.values || p.type == DT_FP8 ? p.stored : UNSCALED;
}

__device__ void make_up_group(Group &g, const WeightPiece &p, int64_t at, int cols) {
    const bool is_fp8 = p.type == DT_FP8;
    float deviation = is_fp8 ? DUMMY_FP8_DEVIATION : 1;
    g.scale = rsqrtf(cols) / deviation;
    if (p.stored == SCALED_FP8_SMALL_BLOCKS) {
        set_mx_scale(g, (__float_as_uint(g.scale) >> 23) + 1);
        deviation = rsqrtf(cols) / g.scale;
    }
#pragma unroll
    for (int i = 0; i < MX_GROUP; i++) {
        const float value = bell_value(mix64(p.seed + at + i));
        g.values[i] = is_fp8 ? round_to_e4m3(value * deviation) : value;
    }
}

// What lies outside the piece is 0.
__device__ Group read_group(const WeightPiece &p, int row, int column, int cols) {
    Group g = {{}, 1};
    if (row >= p.rows || column >= cols)
        return g;
    const int64_t at = (int64_t)row * cols + column;
    if (!p.values) {
        make_up_group(g, p, at, cols);
    } else if (p.stored == SCALED_MXFP4) {
        set_mx_scale(g, static_cast<const uint8_t *>(p.scales)[at / MX_GROUP]);
        const uint4 codes = static_cast<const uint4 *>(p.values)[at / MX_GROUP];
        const uint32_t words[] = {codes.x, codes.y, codes.z, codes.w};
#pragma unroll
        for (int i = 0; i < MX_GROUP; i++)
            g.values[i] = e2m1_value(words[i / 8] >> i % 8 * 4);
    } else {
        if (p.stored == SCALED_FP8_BLOCKS)
            g.scale = load_float(p.scales, p.scale_type, row / BAND * ceil_div(cols, BAND) + column / BAND);
        if (p.stored == SCALED_FP8_SMALL_BLOCKS)
            set_mx_scale(g, static_cast<const uint8_t *>(
                                p.scales)[row / MX_GROUP * ceil_div(cols, MX_GROUP) + column / MX_GROUP]);
#pragma unroll
        for (int i = 0; i < MX_GROUP; i++)
            g.values[i] = load_float(p.values, p.type, at + min(i, cols - 1 - column));
    }
#pragma unroll
    for (int i = 0; i < MX_GROUP; i++)
        g.values[i] = column + i < cols ? g.values[i] : 0;
    return g;
}

// Takes the scale into the values, and returns the bits of their largest magnitude, with NaN last.
__device__ uint32_t widen(Group &g) {
    uint32_t largest = 0;
#pragma unroll
    for (int i = 0; i < MX_GROUP; i++) {
        g.values[i] = __fmul_rn(g.values[i], g.scale);
        largest = max(largest, __float_as_uint(g.values[i]) & 0x7fffffff);
    }
    return largest;
}

__device__ uint32_t largest_in_row(uint32_t mine) {
    for (int distance = 1; distance < GROUPS; distance *= 2)
        mine = max(mine, __shfl_xor_sync(WHOLE_WARP, mine, distance));
    return mine;
}

__device__ uint32_t largest_in_block(uint32_t mine) {
    __shared__ uint32_t of_warps[THREADS / 32];
    __syncthreads();
    of_warps[threadIdx.x / 32] = __reduce_max_sync(WHOLE_WARP, mine);
    __syncthreads();
    return __reduce_max_sync(WHOLE_WARP, of_warps[threadIdx.x % (THREADS / 32)]);
}

__device__ void quantise_fp8(Group &g, uint32_t largest) {
    g.scale = largest >= INFINITE_BITS ? NAN : __fdiv_rn(fmaxf(__uint_as_float(largest), 1e-10f), FP8_LIMIT);
#pragma unroll
    for (int i = 0; i < MX_GROUP; i++)
        g.values[i] = round_to_e4m3(__fdiv_rn(g.values[i], g.scale));
}

__device__ void quantise_mxfp4(Group &g, uint32_t largest) {
    set_mx_scale(g, largest >= INFINITE_BITS ? MX_NAN : max((int)(largest + (1 << 21) >> 23) - 2, 0));
    const float inverse = __uint_as_float((254 - g.mx_byte) << 23);
#pragma unroll
    for (int i = 0; i < MX_GROUP; i++)
        g.values[i] = e2m1_value(e2m1_code(g.values[i] * inverse));
}

// Where a row of the target lies, and the tile and the row within it that weight_tiles.cuh gives it.
struct Spot {
    int64_t row, tile;
    int tile_row, column;
};

__device__ Spot find_spot(const WeightTarget &t, int matrix, int row, int column) {
    if (t.paired) {
        const int half = ceil_div(t.rows, 2), within = row % half;
        row = within / 8 * 16 + row / half * 8 + within % 8;
    }
    const int64_t among_all = matrix * t.padded_rows + row;
    return {among_all, among_all / TILE_ROWS * (t.padded_cols / TILE_COLUMNS) + column / TILE_COLUMNS,
            row % TILE_ROWS, column};
}

__device__ void store_bf16(const WeightTarget &t, const Spot &at, Group &g) {
    widen(g);
#pragma unroll
    for (int i = 0; i < MX_GROUP; i += 8) {
        const float *v = g.values + i;
        const int64_t byte = t.in_tiles ? at.tile * tile_bytes(UNSCALED) +
                                              swizzled_byte(at.tile_row, (at.column % TILE_COLUMNS + i) * 2)
                                        : (at.row * t.cols + at.column + i) * 2;
        if (at.column + i < t.cols)
            *reinterpret_cast<uint4 *>(t.values + byte) = {pack_bf16(v[0], v[1]), pack_bf16(v[2], v[3]),
                                                           pack_bf16(v[4], v[5]), pack_bf16(v[6], v[7])};
    }
}

__device__ int64_t fp8_byte(const WeightTarget &t, const Spot &at) {
    return t.in_tiles ? at.tile * tile_bytes(t.format) + swizzled_byte(at.tile_row, at.column % BAND)
                      : tiled_index(at.row, at.column, t.cols);
}

__device__ float &fp8_scale_at(const WeightTarget &t, const Spot &at) {
    const int64_t square = at.row / BAND * (t.cols / BAND) + at.column / BAND;
    return t.scales[t.format == SCALED_FP8_ROWS ? at.row
                    : t.in_tiles                ? at.tile * 2 + at.tile_row / 8 % 2
                                 : square * t.scales_per_tile + at.row % BAND * t.scales_per_tile / BAND];
}

__device__ void store_fp8(const WeightTarget &t, const Spot &at, const Group &g) {
    auto word = [&](int i) {
        return __nv_fp8x4_e4m3(float4{g.values[i], g.values[i + 1], g.values[i + 2], g.values[i + 3]}).__x;
    };
#pragma unroll
    for (int i = 0; i < MX_GROUP; i += 16)
        *reinterpret_cast<uint4 *>(t.values + fp8_byte(t, {at.row, at.tile, at.tile_row, at.column + i})) = {
            word(i), word(i + 4), word(i + 8), word(i + 12)};
    // All threads that write one scale write the same.
    fp8_scale_at(t, at) = g.scale;
}

// A word holds two rows, which may come from two pieces.
__device__ void store_mxfp4(const WeightTarget &t, const Spot &at, const Group &g) {
    uint8_t *tile = t.values + at.tile * MXFP4_TILE_BYTES;
    const int group = at.column % TILE_COLUMNS / MX_GROUP, lower = at.tile_row / 8 % 2;
    tile[mxfp4_scale_byte(at.tile_row, group)] = g.mx_byte;
#pragma unroll
    for (int lane = 0; lane < 4; lane++) {
        unsigned long long two_steps = 0;
#pragma unroll
        for (int i = 0; i < 8; i++) {
            const int step = i / 4, right = i / 2 % 2, high = i % 2;
            const uint32_t code = e2m1_code(g.values[step * 16 + right * 8 + lane * 2 + high]);
            two_steps |= (uint64_t)mxfp4_word_bits(right * 2 + lower, code) << (step * 32 + high * 16);
        }
        const int byte = mxfp4_word_byte(at.tile_row / 16, at.tile_row % 8 * 4 + lane, group * 2);
        atomicOr(reinterpret_cast<unsigned long long *>(tile + byte), two_steps);
    }
}

// Widening would make a number of E4M3's NaN, so a block with one gets NaN for a scale, whose bits are the
// largest.
__device__ void store_small_block(const WeightTarget &t, const Spot &at, const Group &g) {
    const int row = at.row % BAND, group = at.column % BAND / MX_GROUP;
    const int64_t square = at.row / BAND * (t.padded_cols / BAND) + at.column / BAND;
    bool has_nan = isnan(g.scale);
#pragma unroll
    for (int lane = 0; lane < 4; lane++) {
        uint32_t steps[2] = {};
#pragma unroll
        for (int i = 0; i < 4; i++) {
            const float *left = g.values + i / 2 * 16 + lane * 2 + i % 2;
            steps[i / 2] |= small_block_bits(__nv_fp8_e4m3(left[0]).__x, __nv_fp8_e4m3(left[8]).__x)
                            << i % 2 * 16;
            has_nan |= isnan(left[0] + left[8]);
        }
        const int byte = small_block_byte(row / 16, group, row % 8 * 4 + lane) + row / 8 % 2 * sizeof steps;
        *reinterpret_cast<uint2 *>(t.values + square * BAND * BAND + byte) = {steps[0], steps[1]};
    }
    float *scale = t.scales + square * SCALES_IN_SQUARE + row / MX_GROUP * GROUPS + group;
    if (has_nan || row % MX_GROUP == 0)
        atomicMax(reinterpret_cast<uint32_t *>(scale),
                  __float_as_uint(has_nan ? NAN : g.scale * SMALL_BLOCK_GAIN));
}

__global__ __launch_bounds__(THREADS) void convert_weights(const WeightTarget t, const WeightPiece *pieces) {
    const WeightPiece p = pieces[blockIdx.z];
    if (blockIdx.y * BAND >= p.rows)
        return;
    const int row = blockIdx.y * BAND + threadIdx.x / GROUPS, within = threadIdx.x % GROUPS * MX_GROUP;
    // A scale for each row takes a pass to find it, and then the block has all of its rows' columns.
    uint32_t row_largest = 0;
    for (int pass = p.wanted == SCALED_FP8_ROWS ? 0 : 1; pass < 2; pass++) {
        for (int first = blockIdx.x * BAND; first < t.cols; first += gridDim.x * BAND) {
            Group g = read_group(p, row, first + within, t.cols);
            if (p.wanted != format_as_read(p)) {
                const uint32_t largest = widen(g);
                if (pass == 0) {
                    row_largest = max(row_largest, largest_in_row(largest));
                    continue;
                }
                if (p.wanted == SCALED_MXFP4)
                    quantise_mxfp4(g, largest);
                else
                    quantise_fp8(g, p.wanted == SCALED_FP8_ROWS ? row_largest : largest_in_block(largest));
            }
            if (row >= p.rows || first + within >= t.cols)
                continue;
            const Spot at = find_spot(t, p.matrix, p.first_row + row, first + within);
            if (t.format == UNSCALED)
                store_bf16(t, at, g);
            else if (t.format == SCALED_MXFP4)
                store_mxfp4(t, at, g);
            else if (t.format == SCALED_FP8_SMALL_BLOCKS)
                store_small_block(t, at, g);
            else
                store_fp8(t, at, g);
        }
    }
}

// As a product unpacks it.
__device__ float load_mxfp4(const WeightTarget &t, const Spot &at) {
    const uint8_t *tile = t.values + at.tile * MXFP4_TILE_BYTES;
    const int row = at.tile_row, column = at.column % TILE_COLUMNS;
    const uint8_t *word = tile + mxfp4_word_byte(row / 16, row % 8 * 4 + column % 8 / 2, column / 16);
    uint32_t operand[4];
    mxfp4_widen(operand, *reinterpret_cast<const uint32_t *>(word),
                *reinterpret_cast<const uint2 *>(tile + mxfp4_scale_byte(row & ~8, 0)), column / MX_GROUP);
    return __uint_as_float(operand[column / 8 % 2 * 2 + row / 8 % 2] >> column % 2 * 16 << 16);
}

__global__ void read_weights(float *out, const WeightTarget t, int matrix) {
    for (int column = threadIdx.x; column < t.cols; column += blockDim.x) {
        const Spot at = find_spot(t, matrix, blockIdx.x, column);
        out[blockIdx.x * t.cols + column] =
            t.format == SCALED_MXFP4 ? load_mxfp4(t, at)
                                     : load_float(t.values, DT_FP8, fp8_byte(t, at)) * fp8_scale_at(t, at);
    }
}

} // namespace

void convert_pieces(CudaDevice *d, const WeightTarget &target, const WeightPiece *pieces, int n_pieces,
                    int most_rows, bool scales_rows) {
    const dim3 blocks(scales_rows ? 1 : ceil_div(target.cols, BAND), ceil_div(most_rows, BAND), n_pieces);
    launch(d, convert_weights, {blocks, THREADS, 0, 1, false}, target, pieces);
}

void cuda_read_expert(device *base, float *values, const expert_matrices *w, int32_t expert) {
    CudaDevice *d = as_cuda(base);
    const TiledMatrices &held = as_cuda(w)->tiled;
    const WeightTarget t = {
        {held.format, w->rows, held.paired, 0, held.tiles_down * TILE_ROWS, held.tiles_across * TILE_COLUMNS},
        w->cols,
        true,
        const_cast<uint8_t *>(held.tiles),
        const_cast<float *>(held.scales)};
    const int64_t bytes = (int64_t)sizeof *values * w->rows * w->cols;
    auto *wide = static_cast<float *>(alloc_on_device(d, bytes));
    launch(d, read_weights, {dim3(w->rows), BAND, 0, 1, false}, wide, t, expert);
    CUDA_CHECK(d, cudaMemcpyAsync(values, wide, bytes, cudaMemcpyDeviceToHost, d->stream));
    CUDA_CHECK(d, cudaStreamSynchronize(d->stream));
}
