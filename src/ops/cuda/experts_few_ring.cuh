// How the experts' weights and their visitors' inputs reach shared memory, when the rows are few.
//
// strip  TILE_ROWS rows of one job's matrix; the strips are dealt to the blocks in turn
// span   the columns of a strip that one copy brings in, about 16 KB
// slot   a place in the ring: a span, the inputs that it meets, and a note. Each has a warp that fills it
#pragma once
#include "ops/cuda/cluster_copy.cuh"
#include "ops/cuda/experts_few_plan.cuh"
#include "ops/cuda/thread_copies.cuh"
#include "ops/cuda/weight_tiles.cuh"

namespace few {

constexpr int INPUT_TILE_BYTES = GROUP * 128, MOST_SLOTS = 8;

enum class Values { BF16, FP8, MXFP4 };

template <Values V>
struct Span {
    static constexpr int TILES = V == Values::BF16 ? 1 : V == Values::FP8 ? 2 : 4;
    static constexpr int TILE_BYTES = tile_bytes(V == Values::BF16  ? UNSCALED
                                                 : V == Values::FP8 ? SCALED_FP8_BLOCKS
                                                                    : SCALED_MXFP4);
    static constexpr int BYTES = TILES * TILE_BYTES;
    static constexpr int INPUT_ROW_BYTES = TILES * TILE_COLUMNS * (V == Values::FP8 ? 1 : 2);
    static constexpr int SLOT_BYTES = BYTES + GROUP * INPUT_ROW_BYTES;

    int job, down, across;

    // The block's span of this number.
    template <class Place>
    __device__ Span(const Place &at, const TiledMatrices &w, unsigned number) {
        const unsigned per_strip = ceil_div(w.tiles_across, TILES), turn = number / per_strip;
        const unsigned strip = at.block() + turn * at.n_blocks();
        job = strip / w.tiles_down;
        down = strip - job * w.tiles_down;
        across = (number - turn * per_strip) * TILES;
    }

    __device__ Span &found_now() {
        job = computed_now(job), down = computed_now(down), across = computed_now(across);
        return *this;
    }

    __device__ Span of_lane(int lane) const {
        Span span = *this;
        span.job = __shfl_sync(WHOLE_WARP, job, lane);
        span.down = __shfl_sync(WHOLE_WARP, down, lane);
        span.across = __shfl_sync(WHOLE_WARP, across, lane);
        return span;
    }

    __device__ int n_tiles(const TiledMatrices &w) const { return min(TILES, w.tiles_across - across); }
    __device__ unsigned first_tile(const TiledMatrices &w, int expert) const {
        return (expert * w.tiles_down + down) * w.tiles_across + across;
    }
    __device__ bool ends_strip(const TiledMatrices &w) const { return across + TILES >= w.tiles_across; }
};

// All that the multiplying warps need to know, so that they spend no time on the plan.
struct alignas(16) Note {
    // For FP8: by tile, then like the sums of a lane % 4. Weights' block scales times the inputs' scales.
    float4 scales[2][GROUP / 2];
    // The rest is for a strip's last span.
    float row_scales[TILE_ROWS]; // for SCALED_FP8_ROWS
    int starts[GROUP];           // of each visit's results; negative past the last visit
    float weights[GROUP];
    int n_columns;
    uint64_t full, empty;
};

// What a product multiplies: the block's input, or what the first product left for each route.
struct Inputs {
    // BF16 or E4M3. FP8 products take the first product's results as FP32, and quantise them.
    const uint8_t *values;
    int row_bytes;
    const float *scales; // of E4M3 values: [bands][scale_stride]
    int scale_stride;
    const float *largest; // for one scale a row: the largest magnitude of every 8 FP32 values
};

// One warp's work on one span's inputs. A lane stands for visit lane % GROUP and tile lane / 16, and gets
// their scale if they have one.
template <Values V>
struct InputCopy {
    const Inputs &in;
    int row; // of the lane's visit
    int n_visits, first_tile, n_tiles;
    uint8_t *to;

    __device__ uint8_t *place(unsigned visit, unsigned byte) const {
        return to + byte / 128 * INPUT_TILE_BYTES + swizzled_chunk(visit, byte % 128 / 16) + byte % 16;
    }

    // The values have come after finish_copies.
    __device__ float start_copies() const {
        constexpr int CHUNKS = Span<V>::INPUT_ROW_BYTES / 16;
        const int lane = threadIdx.x % 32, start = first_tile * (Span<V>::INPUT_ROW_BYTES / Span<V>::TILES);
#pragma unroll 1
        for (int first = 0; first < n_visits * CHUNKS; first += 32) {
            const unsigned chunk = first + lane, visit = chunk / CHUNKS, byte = chunk % CHUNKS * 16;
            const int64_t from = __shfl_sync(WHOLE_WARP, row, visit);
            const bool exists = start + byte < in.row_bytes;
            start_copy_or_zeros(place(visit, byte),
                                in.values + from * in.row_bytes + (exists ? start + byte : 0), exists);
        }
        float scale = 0;
        if (V == Values::FP8 && lane / 16 < n_tiles)
            scale = __ldcg(in.scales + (first_tile + lane / 16) * in.scale_stride + row);
        return scale;
    }

    // Of the lane's visit, which four lanes share.
    __device__ float largest_of_row() const {
        const int count = in.row_bytes / 128;
        const float4 *from = reinterpret_cast<const float4 *>(in.largest) + (int64_t)row * count;
        float largest = 0;
#pragma unroll 4
        for (int i = 0; i < count; i += 32 / GROUP)
            largest = fmaxf(largest, largest_magnitude(__ldcg(from + i + threadIdx.x % 32 / GROUP)));
        for (int distance = GROUP; distance < 32; distance *= 2)
            largest = fmaxf(largest, __shfl_xor_sync(WHOLE_WARP, largest, distance));
        return largest;
    }

    __device__ float quantise() const {
        constexpr int AT_ONCE = 3;
        const int lane = threadIdx.x % 32;
        const float of_row = in.largest ? largest_of_row() : 0;
        float own_scale = 0;
        for (int first = 0; first < n_visits; first += AT_ONCE) {
            float4 values[AT_ONCE][2];
#pragma unroll
            for (int i = 0; i < AT_ONCE; i++) {
                if (first + i == n_visits)
                    break;
                const int64_t route = __shfl_sync(WHOLE_WARP, row, first + i);
                const auto *from = reinterpret_cast<const float4 *>(in.values + route * in.row_bytes);
#pragma unroll
                for (int tile = 0; tile < 2; tile++)
                    values[i][tile] = __ldcg(from + (first_tile + min(tile, n_tiles - 1)) * 32 + lane);
            }
#pragma unroll
            for (int i = 0; i < AT_ONCE; i++) {
                if (first + i == n_visits)
                    break;
                const float least = __shfl_sync(WHOLE_WARP, of_row, first + i);
#pragma unroll
                for (int tile = 0; tile < 2; tile++) {
                    const float scale =
                        fp8_scale(warp_largest(fmaxf(least, largest_magnitude(values[i][tile]))));
                    *reinterpret_cast<uint32_t *>(place(first + i, tile * 128 + lane * 4)) =
                        quantise4(values[i][tile], scale, __frcp_rn(scale));
                    own_scale = lane % GROUP == first + i && lane / 16 == tile ? scale : own_scale;
                }
            }
        }
        return own_scale;
    }
};

} // namespace few
