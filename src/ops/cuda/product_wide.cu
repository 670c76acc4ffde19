// FP8 products of many rows, which are bound by the tensor cores.
//
// A block's tile is 128 tokens by two bands of weights: neighbours, or a gate band and its up band, so that
// SwiGLU and its quantiser run on the sums in registers. Two blocks with different tokens share each tile of
// weights.
#include "ops/cuda/cluster_copy.cuh"
#include "ops/cuda/mma.cuh"
#include "ops/cuda/product_waves.cuh"
#include "ops/cuda/products.cuh"
#include "ops/cuda/wgmma.cuh"
extern "C" {
#include "ops/gpu_weights.h"
}

using namespace waves;

namespace {

constexpr int STAGES = 4, WARP_TOKENS = TOKENS / MATH_WARPS;
constexpr int TILE_BYTES = BAND * BAND, STAGE_BYTES = 3 * TILE_BYTES, BOX_BYTES = WARP_TOKENS * 128;
static_assert(STAGES * STAGE_BYTES >= GATHER_BYTES);

// For each of a block's two bands, those of a tile's equal runs of rows.
template <int PER_TILE>
struct TileScales {
    float of_band[2][PER_TILE];
};

struct Memory {
    uint32_t base;

    __device__ uint32_t x(int s) const { return base + s * STAGE_BYTES; }
    __device__ uint32_t w(int s) const { return x(s) + TILE_BYTES; }
    __device__ uint32_t boxes(int warp) const { return x(STAGES) + warp * 2 * BOX_BYTES; }
    __device__ uint32_t x_scales(int s) const { return boxes(MATH_WARPS) + s * TOKENS * 4; }
    __device__ uint32_t full(int s) const { return x_scales(STAGES) + s * 8; }
    __device__ uint32_t empty(int s) const { return full(STAGES) + s * 8; }
    static constexpr int BYTES = STAGES * (STAGE_BYTES + TOKENS * 4 + 16) + MATH_WARPS * 2 * BOX_BYTES;
};

struct Job {
    WeightTiles w;
    CUtensorMap x, out;
    Schedule schedule;
    const float *x_scales, *w_scales;
    float *out_scales;
    float *logits; // or NULL
    bf16 *ragged;  // or NULL: a plain result whose rows the copy engine cannot address
    int padded_rows, n_bands, width;
    bool swiglu;
};

__device__ void stream_tiles(const Job &job, Memory memory) {
    const int rank = blockIdx.x % job.schedule.cluster;
    const uint64_t shared = policy_evict_normal(),
                   w_policy = job.schedule.m_tiles == 1 ? policy_evict_first() : shared;
    Work work = {};
    auto scale_bytes = [&] { return 4 * max(min(job.padded_rows - work.first_token, TOKENS), 0); };
    auto load_weights = [&](int s, int k) {
        if (!elect_one())
            return;
        barrier_expect(memory.full(s), STAGE_BYTES + scale_bytes());
#pragma unroll
        for (int i = 0; i < 2; i++) {
            const uint32_t to = memory.w(s) + i * TILE_BYTES;
            const int column = job.w.column(k), row = job.w.row(work.bands[i], k);
            if (job.schedule.cluster == 1)
                copy_tile(to, &job.w.map, column, row, memory.full(s), w_policy);
            else if (i == rank)
                multicast_tile(to, &job.w.map, column, row, memory.full(s), 3, w_policy);
        }
    };
    const int n_early =
        find_work(work, job.schedule, 0, job.swiglu) ? min(work.k_end - work.k_begin, STAGES) : 0;
    for (int s = 0; s < n_early; s++)
        load_weights(s, work.k_begin + s);
    wait_for_previous();
    int i = 0;
    for (int wave = 0; find_work(work, job.schedule, wave, job.swiglu); wave++) {
        for (int k = work.k_begin; k < work.k_end; k++, i++) {
            const int s = i % STAGES;
            barrier_wait(memory.empty(s), (i / STAGES + 1) & 1);
            if (i >= n_early)
                load_weights(s, k);
            if (!elect_one())
                continue;
            copy_tile(memory.x(s), &job.x, k * BAND, work.first_token, memory.full(s), shared);
            if (scale_bytes())
                copy_bytes(memory.x_scales(s), job.x_scales + k * job.padded_rows + work.first_token,
                           scale_bytes(), memory.full(s));
        }
    }
    // The other block still arrives at this one's barriers, so this one must outlast that.
    for (const int end = i + STAGES; i < end; i++)
        barrier_wait(memory.empty(i % STAGES), (i / STAGES + 1) & 1);
}

// The tensor cores sum FP8 with few bits, and scales change with K, so each stage starts afresh and is added
// in FP32. One warpgroup adds while the other multiplies.
template <int PER_TILE>
__device__ void multiply_stage(float (&sums)[SUMS], Memory memory, int cluster, int warp, int s,
                               const TileScales<PER_TILE> &w_scales) {
    const int lane = threadIdx.x % 32;
    const uint32_t x = memory.x(s) + warp / 4 * 64 * BAND;
    const uint32_t scales = memory.x_scales(s) + (warp * WARP_TOKENS + lane / 4) * 4;
    const float upper = load_shared_float(scales), lower = load_shared_float(scales + 8 * 4);
    float tile[SUMS / 2];
#pragma unroll
    for (int band = 0; band < 2; band++) {
        start_tile_product<BAND, true>(tile, x, memory.w(s), band * TILE_BYTES);
        wgmma_wait<0>();
        pin_registers(tile);
        if (band == 1 && lane < cluster)
            barrier_arrive_at(memory.empty(s), lane);
#pragma unroll
        for (int i = 0; i < SUMS / 2; i++) {
            const float w_scale = w_scales.of_band[band][i * PER_TILE / (SUMS / 2)];
            sums[band * SUMS / 2 + i] += (i % 4 < 2 ? upper : lower) * w_scale * tile[i];
        }
    }
}

__device__ void claim_boxes() {
    if (threadIdx.x % 32 == 0)
        wait_stores_read();
    __syncwarp();
}

__device__ void send_box(const Job &job, uint32_t box, int column, int token) {
    fence_async_proxy();
    __syncwarp();
    if (threadIdx.x % 32 == 0)
        store_tile(&job.out, column, token, box);
}

__device__ void store_bf16(const float (&sums)[SUMS], const Job &job, uint32_t boxes, int first_band,
                           int token) {
    const int lane = threadIdx.x % 32;
#pragma unroll
    for (int quarter = 0; quarter < 4; quarter++) {
        const uint32_t box = boxes + quarter % 2 * BOX_BYTES;
        if (quarter % 2 == 0)
            claim_boxes();
#pragma unroll
        for (int i = 0; i < 4; i++) {
            const float *v = sums + quarter * 32 + i * 8;
            store_matrices(box + swizzled_chunk(lane % 16, 2 * i + lane / 16), pack_bf16(v[0], v[1]),
                           pack_bf16(v[2], v[3]), pack_bf16(v[4], v[5]), pack_bf16(v[6], v[7]));
        }
        send_box(job, box, first_band * BAND + quarter * 64, token);
    }
}

template <class T>
__device__ void store_each(T *out, const float (&sums)[SUMS], const Job &job, int first_band, int token) {
    const int lane = threadIdx.x % 32, first_column = first_band * BAND + lane % 4 * 2;
    token += lane / 4;
    out += (int64_t)token * job.width + first_column;
#pragma unroll
    for (int i = 0; i < SUMS; i++) {
        const int row = i % 4 / 2 * 8, column = i / 4 * 8 + i % 2;
        if (token + row < job.padded_rows && first_column + column < job.width)
            out[row * job.width + column] = T(sums[i]);
    }
}

__device__ void store_swiglu(float (&sums)[SUMS], const Job &job, uint32_t box, int band, int token) {
    const int lane = threadIdx.x % 32;
    float largest[2] = {};
#pragma unroll
    for (int i = 0; i < 64; i++) {
        sums[i] = silu(sums[i]) * sums[64 + i];
        largest[i % 4 / 2] = fmaxf(largest[i % 4 / 2], fabsf(sums[i]));
    }
    claim_boxes();
#pragma unroll
    for (int half = 0; half < 2; half++) {
        const int row = lane / 4 + half * 8;
        for (int distance = 1; distance < 4; distance *= 2)
            largest[half] = fmaxf(largest[half], __shfl_xor_sync(WHOLE_WARP, largest[half], distance));
        const float scale = fp8_scale(largest[half]), inverse = __frcp_rn(scale);
        if (lane % 4 == 0 && token + row < job.padded_rows)
            job.out_scales[band * job.padded_rows + token + row] = scale;
#pragma unroll
        for (int j = 0; j < 16; j++) {
            const float2 pair = {sums[4 * j + 2 * half] * inverse, sums[4 * j + 2 * half + 1] * inverse};
            store_shared_u16(box + swizzled_chunk(row, j / 2) + j % 2 * 8 + lane % 4 * 2,
                             __nv_fp8x2_e4m3(pair).__x);
        }
    }
    send_box(job, box, band * BAND, token);
}

template <int PER_TILE>
__device__ TileScales<PER_TILE> load_scales(const float *const (&of_band)[2], int k) {
    TileScales<PER_TILE> scales = {};
#pragma unroll
    for (int i = 0; i < 2 * PER_TILE; i++)
        scales.of_band[i % 2][i / 2] = __ldg(of_band[i % 2] + k * PER_TILE + i / 2);
    return scales;
}

// `n_stages` counts those that the block has taken.
template <int PER_TILE>
__device__ void sum_scaled_by_blocks(float (&sums)[SUMS], const Job &job, Memory memory, int warp,
                                     const Work &work, unsigned &n_stages) {
    const int per_band = job.schedule.k_tiles * PER_TILE;
    const float *const scales[] = {job.w_scales + work.bands[0] * per_band,
                                   job.w_scales + min(work.bands[1], job.n_bands - 1) * per_band};
    TileScales<PER_TILE> next = load_scales<PER_TILE>(scales, work.k_begin);
    for (int k = work.k_begin; k < work.k_end; k++, n_stages++) {
        const int s = n_stages % STAGES;
        const TileScales<PER_TILE> w_scales = next;
        if (k + 1 < work.k_end)
            next = load_scales<PER_TILE>(scales, k + 1);
        barrier_wait(memory.full(s), n_stages / STAGES & 1);
        multiply_stage(sums, memory, job.schedule.cluster, warp, s, w_scales);
    }
}

// The weights' scales do not change with K, so they come last.
__device__ void sum_scaled_by_rows(float (&sums)[SUMS], const Job &job, Memory memory, int warp,
                                   const Work &work, unsigned &n_stages) {
    const int lane = threadIdx.x % 32;
    float2 w_scales[4];
#pragma unroll
    for (int i = 0; i < 4; i++) {
        const float *of_band = job.w_scales + min(work.bands[i / 2], job.n_bands - 1) * BAND;
        w_scales[i] = __ldg(reinterpret_cast<const float2 *>(of_band) + i % 2 * 32 + lane);
    }
    for (int k = work.k_begin; k < work.k_end; k++, n_stages++) {
        const int s = n_stages % STAGES;
        barrier_wait(memory.full(s), n_stages / STAGES & 1);
        multiply_stage(sums, memory, job.schedule.cluster, warp, s, TileScales<1>{{{1}, {1}}});
    }
#pragma unroll
    for (int j = 0; j < SUMS / 4; j++) {
        const int holder = j % 8 * 4 + lane % 4;
        const float even = __shfl_sync(WHOLE_WARP, w_scales[j / 8].x, holder);
        const float odd = __shfl_sync(WHOLE_WARP, w_scales[j / 8].y, holder);
        sums[4 * j] *= even, sums[4 * j + 1] *= odd, sums[4 * j + 2] *= even, sums[4 * j + 3] *= odd;
    }
}

// PER_TILE is 0 if each row of weights has a scale.
template <int PER_TILE>
__device__ void multiply_tiles(const Job &job, Memory memory, int warp) {
    Work work = {};
    unsigned n_stages = 0;
    // No wait for the previous kernel here: the first stage fills only after the streaming thread's.
    for (int wave = 0; find_work(work, job.schedule, wave, job.swiglu); wave++) {
        float sums[SUMS] = {};
        if constexpr (PER_TILE == 0)
            sum_scaled_by_rows(sums, job, memory, warp, work, n_stages);
        else
            sum_scaled_by_blocks<PER_TILE>(sums, job, memory, warp, work, n_stages);
        if (work.n_pieces > 1 &&
            !gather_pieces(sums, job.schedule, work, warp, __cvta_shared_to_generic(memory.base)))
            continue;
        const int token = work.first_token + warp * WARP_TOKENS;
        if (job.swiglu)
            store_swiglu(sums, job, memory.boxes(warp), work.bands[0], token);
        else if (job.logits)
            store_each(job.logits, sums, job, work.bands[0], token);
        else if (job.ragged)
            store_each(job.ragged, sums, job, work.bands[0], token);
        else
            store_bf16(sums, job, memory.boxes(warp), work.bands[0], token);
    }
    claim_boxes();
}

template <int PER_TILE>
__global__ __launch_bounds__(THREADS, 1) void wide_product_tiles(const __grid_constant__ Job job) {
    extern __shared__ __align__(1024) uint8_t shared[];
    const Memory memory = {shared_address(shared)};
    if (threadIdx.x < STAGES) {
        barrier_init(memory.full(threadIdx.x), 1);
        barrier_init(memory.empty(threadIdx.x), MATH_WARPS * job.schedule.cluster);
    }
    publish_barriers();
    let_next_start();
    const int warp = uniform_warp();
    if (warp >= MATH_WARPS) {
        shrink_registers<40>();
        if (warp == MATH_WARPS)
            stream_tiles(job, memory);
    } else {
        grow_registers<232>();
        multiply_tiles<PER_TILE>(job, memory, warp);
    }
}

// In steps of K: a piece's share, and what handing on and adding the pieces costs.
float piece_cost(const Schedule &s) {
    return ceil_div(s.k_tiles, s.n_pieces) + (s.n_pieces > 1 ? 3 + 0.5f * (s.n_pieces - 1) : 0);
}

} // namespace

void wide_product(CudaDevice *d, const Product &product, const CudaRows *in, int n_rows, bool swiglu) {
    const CudaMatrix *w = product.w;
    CudaRows *out = product.out;
    const int n_bands = ceil_div(w->rows, BAND), out_bytes = swiglu ? 1 : 2;
    const bool floats = holds_floats(out), ragged = !floats && out->width % 8;
    const FedRows x = fed_rows(in, w->input);
    // With few tiles of tokens, pairing off an odd number would waste more than sharing weights saves.
    const int token_tiles = ceil_div(n_rows, TOKENS), cluster = token_tiles % 2 && token_tiles < 8 ? 1 : 2;
    Schedule schedule = make_schedule(d, token_tiles, ceil_div(n_bands, 2), w->cols, cluster);
    split_last_wave(schedule, piece_cost);
    const Job job = {w->tiles,
                     tile_map(d, x.values, 1, readable_rows(in), w->cols, in->width, TOKENS),
                     floats || ragged ? CUtensorMap{}
                                      : tile_map(d, swiglu ? (void *)out->fp8 : out->plain, out_bytes, n_rows,
                                                 out->width, (int64_t)out->width * out_bytes, WARP_TOKENS),
                     schedule,
                     x.scales,
                     w->scales,
                     out->scales,
                     floats ? out->sums : nullptr,
                     ragged ? out->plain : nullptr,
                     padded_rows(n_rows),
                     n_bands,
                     out->width,
                     swiglu};
    out->split = {};
    const auto kernel = w->format == SCALED_FP8_ROWS ? wide_product_tiles<0>
                        : w->scales_per_tile == 1    ? wide_product_tiles<1>
                                                     : wide_product_tiles<BAND / STRIP_ROWS>;
    launch(
        d, kernel,
        {dim3(job.schedule.n_clusters * job.schedule.cluster), THREADS, Memory::BYTES, job.schedule.cluster},
        job);
}
