// The products of experts' runs. Weights are wgmma's 64-row operand and the run's tokens the other, whose
// width is chosen for each run. Each of two warpgroups takes two tiles of the slab.
#include "ops/cuda/cluster_copy.cuh"
#include "ops/cuda/experts_grouped_ring.cuh"
#include "ops/cuda/mma.cuh"
#include "ops/cuda/wgmma_widths.cuh"

namespace {

constexpr int THREADS = (MATH_WARPS + 4) * 32, SHARED_BYTES = 227 * 1024;

using SlabSums = AnySums[2];

template <int N>
__device__ void pin_sums(AnySums &sums) {
#pragma unroll
    for (int i = 0; i < N / 2; i++)
        asm volatile("" : "+f"(sums[i])::"memory");
}

// The other warpgroup keeps the tensor cores busy meanwhile.
template <int N>
__device__ void finish_stage(SlabSums &sums, const RingCursor &ring) {
    wgmma_wait<0>();
    pin_sums<N>(sums[0]);
    pin_sums<N>(sums[1]);
    ring.free_stage();
}

template <int N>
__device__ void add_bf16_stage(SlabSums &sums, const GroupedProduct &job, const RingCursor &ring, int warp) {
    using Shape = StageShape<UNSCALED>;
    const uint32_t stage = ring.address(job), w = stage + warp / 4 * 2 * Shape::PIECE_BYTES;
    wgmma_fence();
#pragma unroll
    for (int i = 0; i < 8; i++)
        add_bf16_product<N>(sums[i % 2], tile_at(w, i % 2 * Shape::PIECE_BYTES + i / 2 * 32),
                            tile_at(stage, Shape::ROWS + i / 2 * 32));
    wgmma_commit();
    finish_stage<N>(sums, ring);
}

// The tensor cores sum FP8 with few bits, and scales change with K, so each stage starts afresh and is added
// in FP32.
template <int N>
__device__ void add_fp8_stage(SlabSums &sums, const GroupedProduct &job, const RingCursor &ring, int warp) {
    using Shape = StageShape<SCALED_FP8_BLOCKS>;
    const int lane = threadIdx.x % 32;
    const bool by_row = job.w.format == SCALED_FP8_ROWS;
    const uint32_t stage = ring.address(job);
    // Reads of shared memory are slow beside wgmma, so all that the registers allow are made while it runs.
    constexpr int HELD = N <= 80 ? N / 8 : 4;
    const uint32_t x_scales = stage + Shape::X_SCALES + lane % 4 * 8;
    float2 held[HELD];
    AnySums part;
#pragma unroll
    for (int t = 0; t < 2; t++) {
        const int tile = warp / 4 * 2 + t;
        const uint32_t w = stage + tile * Shape::PIECE_BYTES;
        wgmma_fence();
        set_fp8_product<N>(part, tile_at(w, 0), tile_at(stage, Shape::ROWS));
#pragma unroll
        for (int k = 32; k < 128; k += 32)
            add_fp8_product<N>(part, tile_at(w, k), tile_at(stage, Shape::ROWS + k));
        wgmma_commit();
        const uint32_t w_scales =
            stage + Shape::W_SCALES + 4 * (by_row ? tile * TILE_ROWS + warp % 4 * 16 + lane / 4 : 2 * tile);
        const float upper = load_shared_float(w_scales),
                    lower = load_shared_float(w_scales + (by_row ? 32 : 4));
#pragma unroll
        for (int i = 0; i < HELD; i++)
            if (t == 0 || HELD < N / 8)
                held[i] = load_shared_float2(x_scales + i * 32);
        wgmma_wait<0>();
        pin_sums<N>(part);
#pragma unroll
        for (int i = 0; i < N / 8; i++) {
            const float2 x = held[i % HELD];
            if (i + HELD < N / 8)
                held[i % HELD] = load_shared_float2(x_scales + (i + HELD) * 32);
            sums[t][4 * i] += upper * x.x * part[4 * i];
            sums[t][4 * i + 1] += upper * x.y * part[4 * i + 1];
            sums[t][4 * i + 2] += lower * x.x * part[4 * i + 2];
            sums[t][4 * i + 3] += lower * x.y * part[4 * i + 3];
        }
    }
    __syncwarp();
    ring.free_stage();
}

// Some steps' operands are unpacked while those before them multiply.
template <int N, int AT_ONCE>
__device__ void add_mxfp4_stage(SlabSums &sums, const GroupedProduct &job, const RingCursor &ring, int warp) {
    using Shape = StageShape<SCALED_MXFP4>;
    const int lane = threadIdx.x % 32;
    const uint32_t x = ring.address(job) + Shape::ROWS;
    const uint8_t *w = reinterpret_cast<const uint8_t *>(&ring.memory + 1) + ring.stage * job.stage_bytes +
                       warp / 4 * 2 * Shape::PIECE_BYTES;
    uint2 scales[2];
    uint4 words[2];
#pragma unroll
    for (int first = 0; first < 8; first += AT_ONCE) {
        uint32_t operands[2 * AT_ONCE][4];
#pragma unroll
        for (int i = 0; i < 2 * AT_ONCE; i++) {
            const int step = first + i / 2, t = i % 2;
            const uint8_t *tile = w + t * Shape::PIECE_BYTES;
            if (step == 0)
                scales[t] =
                    *reinterpret_cast<const uint2 *>(tile + mxfp4_scale_byte(warp % 4 * 16 + lane / 4, 0));
            if (step % 4 == 0)
                words[t] = *reinterpret_cast<const uint4 *>(tile + mxfp4_word_byte(warp % 4, lane, step));
            const uint32_t four[] = {words[t].x, words[t].y, words[t].z, words[t].w};
            mxfp4_widen(operands[i], four[step % 4], scales[t], step / 2);
            pin_operands(operands[i]);
        }
        wgmma_fence();
#pragma unroll
        for (int i = 0; i < 2 * AT_ONCE; i++) {
            const int step = first + i / 2;
            add_bf16_product<N>(sums[i % 2], operands[i],
                                tile_at(x + step / 4 * job.sorted.run_limit * 128, step % 4 * 32));
        }
        wgmma_commit();
        if (first + AT_ONCE < 8)
            wgmma_wait<1>();
    }
    finish_stage<N>(sums, ring);
}

// At the least width that holds the run.
template <scaled_format FORMAT, int LONGEST, int N = RUN_STEP>
__device__ void multiply_run(SlabSums &sums, const GroupedProduct &job, RingCursor &ring, int warp,
                             int n_tokens) {
    if constexpr (N < LONGEST)
        if (n_tokens > N)
            return multiply_run<FORMAT, LONGEST, N + RUN_STEP>(sums, job, ring, warp, n_tokens);
#pragma unroll
    for (int i = 0; i < N / 2; i++)
        sums[0][i] = sums[1][i] = 0;
#pragma unroll 1
    for (int k = 0; k < job.w.tiles_across * StageShape<FORMAT>::PER_TILE; k++, ring.advance(job)) {
        ring.wait_full();
        if constexpr (FORMAT == UNSCALED)
            add_bf16_stage<N>(sums, job, ring, warp);
        else if constexpr (FORMAT == SCALED_MXFP4)
            add_mxfp4_stage<N, LONGEST == SHORT_RUN ? 4 : 1>(sums, job, ring, warp);
        else
            add_fp8_stage<N>(sums, job, ring, warp);
    }
    // Unset or constant, the other sums would hold registers all through FP8's loop.
    if constexpr (FORMAT == SCALED_FP8_BLOCKS)
#pragma unroll
        for (int i = N / 2; i < LONGEST / 2; i++)
            sums[0][i] = sums[1][i] = sums[0][0];
}

template <int LONGEST>
__device__ void store_results(const SlabSums &sums, const SlabResults &out, const Task &task, int warp) {
    const int lane = threadIdx.x % 32, first_token = lane % 4 * 2;
    const int64_t slot = int64_t(task.slab - out.first_slab) * out.n_slots + task.first_slot + first_token;
    bf16 *to = out.values + slot * SLAB_ROWS + warp * 32 + lane / 4 * 4;
#pragma unroll
    for (int i = 0; i < LONGEST / 4; i++) {
        const int token = i / 2 * 8 + i % 2, at = i / 2 * 4 + i % 2;
        if (token % RUN_STEP == 0 && token >= task.n_slots)
            return;
        if (token < task.n_slots - first_token)
            *reinterpret_cast<uint2 *>(to + token * SLAB_ROWS) =
                pack_bf16(float4{sums[0][at], sums[0][at + 2], sums[1][at], sums[1][at + 2]});
    }
}

// The weights of the tokens that a warp stages at once.
struct TokenWeights {
    float held[STAGING_TOKENS / 32];

    __device__ void load(const float *slot_weights, const Task &task, int first) {
#pragma unroll
        for (int i = 0, token = first + threadIdx.x % 32; i < COUNT_OF(held); i++, token += 32)
            held[i] =
                slot_weights && token < task.n_slots ? __ldcg(slot_weights + task.first_slot + token) : 1;
    }

    // The lane's two of the eight from this one on.
    __device__ float2 pair(int token) const {
        const float own = held[token % STAGING_TOKENS / 32];
        const int lane = token % 32 + threadIdx.x % 4 * 2;
        return {__shfl_sync(WHOLE_WARP, own, lane), __shfl_sync(WHOLE_WARP, own, lane + 1)};
    }
};

// Applies the unit to 16 tokens, and leaves them as rows of the warpgroup's 64 hidden columns.
// Only the clamped one weighs and rounds, which keeps the others short.
template <auto KIND>
__device__ void stage_hidden(uint32_t staging, const SlabSums &sums, HiddenRule rule,
                             const TokenWeights &weights, int token, int warp) {
    constexpr bool PLAIN = KIND != gated_unit::UNIT_CLAMPED;
    const int lane = threadIdx.x % 32;
    uint32_t pairs[4];
    rule.unit.kind = KIND;
    rule.rounds &= !PLAIN;
#pragma unroll
    for (int i = 0; i < 4; i++) {
        const float *s = sums[i % 2] + token / 2 + i / 2 * 4;
        const float2 values =
            rule.apply({s[0], s[1], s[2], s[3]}, PLAIN ? float2{1, 1} : weights.pair(token + i / 2 * 8));
        pairs[i] = pack_bf16(values.x, values.y);
    }
    const int row = token % STAGING_TOKENS + lane / 16 * 8 + lane % 8;
    store_fragments_transposed(staging + swizzled_chunk(row, lane / 8 % 2 * 4 + warp % 4), pairs);
}

__device__ uint4 staged_chunk(const GroupedMemory &memory, int token, int chunk) {
    return *reinterpret_cast<const uint4 *>(memory.staging[chunk / 8] + swizzled_chunk(token, chunk % 8));
}

__device__ void send_plain(const TiledRows &out, const GroupedMemory &memory, int slab, int first_slot,
                           int n_tokens) {
    const int chunk = threadIdx.x / 128 * 8 + threadIdx.x % 8;
    uint8_t *to = out.values + (int64_t)first_slot * out.row_bytes + slab * BAND * sizeof(bf16) + chunk * 16;
#pragma unroll
    for (int i = 0; i < STAGING_TOKENS; i += 16)
        if (const int token = i + threadIdx.x % 128 / 8; token < n_tokens)
            *reinterpret_cast<uint4 *>(to + token * out.row_bytes) = staged_chunk(memory, token, chunk);
}

__device__ void send_groups(const TiledRows &out, const GroupedMemory &memory, int slab, int first_slot,
                            int n_tokens) {
    const int half = threadIdx.x / 128, quad = threadIdx.x % 16;
    uint8_t *to = out.values + (int64_t)first_slot * out.row_bytes + (2 * slab + half) * 128 + quad * 8;
#pragma unroll 1
    for (int first = 0; first < min(n_tokens, STAGING_TOKENS); first += 16) {
#pragma unroll
        for (int i = 0; i < 16; i += 8) {
            const int token = first + i + threadIdx.x % 128 / 16;
            const uint2 rounded = round_in_groups(reinterpret_cast<const uint2 *>(
                memory.staging[half] + swizzled_chunk(token, quad / 2))[quad % 2]);
            if (token < n_tokens)
                *reinterpret_cast<uint2 *>(to + token * out.row_bytes) = rounded;
        }
    }
}

__device__ void send_fp8(const TiledRows &out, const GroupedMemory &memory, int slab, int first_slot,
                         int n_tokens) {
    const int chunk = threadIdx.x % 16;
    uint8_t *to = out.values + (int64_t)first_slot * out.row_bytes + slab * BAND + chunk * 8;
#pragma unroll
    for (int i = 0; i < STAGING_TOKENS; i += 16) {
        const int token = i + threadIdx.x / 16;
        const uint4 bits = staged_chunk(memory, token, chunk);
        const float4 low = unpack_bf16({bits.x, bits.y}), high = unpack_bf16({bits.z, bits.w});
        float largest = fmaxf(largest_magnitude(low), largest_magnitude(high));
        for (int distance = 1; distance < 16; distance *= 2)
            largest = fmaxf(largest, __shfl_xor_sync(WHOLE_WARP, largest, distance));
        const float scale = fp8_scale(largest), inverse = __fdividef(1, scale);
        if (token < n_tokens)
            *reinterpret_cast<uint2 *>(to + token * out.row_bytes) = {__nv_fp8x4_e4m3(low * inverse).__x,
                                                                      __nv_fp8x4_e4m3(high * inverse).__x};
        if (token < n_tokens && chunk == 0)
            out.scales[(int64_t)slab * out.scale_stride + first_slot + token] = scale;
    }
}

// A slab makes one band of the hidden rows. Only for its FP8 scale must the warpgroups meet.
template <scaled_format FORMAT, int LONGEST>
__device__ void store_hidden(const SlabSums &sums, const GroupedProduct &job, GroupedMemory &memory,
                             const Task &task, int warp) {
    const bool is_fp8 = job.hidden.scales;
    const uint32_t staging = shared_address(memory.staging[warp / 4]);
    const auto meet = [&] { sync_named(is_fp8 ? 1 : 2 + warp / 4, is_fp8 ? 256 : 128); };
    TokenWeights weights;
    weights.load(job.sorted.slot_weights, task, 0);
#pragma unroll
    for (int first = 0; first < LONGEST; first += STAGING_TOKENS) {
        if (first >= task.n_slots)
            return;
        meet();
#pragma unroll
        for (int i = 0; i < STAGING_TOKENS; i += 16) {
            if (first + i >= LONGEST || first + i >= task.n_slots)
                break;
            if (job.rule.unit.kind == gated_unit::UNIT_SITU)
                stage_hidden<gated_unit::UNIT_SITU>(staging, sums, job.rule, weights, first + i, warp);
            else if (job.rule.unit.kind == gated_unit::UNIT_CLAMPED)
                stage_hidden<gated_unit::UNIT_CLAMPED>(staging, sums, job.rule, weights, first + i, warp);
            else
                stage_hidden<gated_unit::UNIT_SWIGLU>(staging, sums, job.rule, weights, first + i, warp);
        }
        if (first + STAGING_TOKENS < LONGEST)
            weights.load(job.sorted.slot_weights, task, first + STAGING_TOKENS);
        meet();
        if (is_fp8)
            send_fp8(job.hidden, memory, task.slab, task.first_slot + first, task.n_slots - first);
        else if (FORMAT == SCALED_MXFP4 && job.rule.in_groups)
            send_groups(job.hidden, memory, task.slab, task.first_slot + first, task.n_slots - first);
        else
            send_plain(job.hidden, memory, task.slab, task.first_slot + first, task.n_slots - first);
    }
}

template <scaled_format FORMAT, int LONGEST>
__device__ void multiply_tasks(const GroupedProduct &job, RingCursor ring, int warp) {
    for (;;) {
        Task task = ring.wait_task();
        ring.free_task();
        // Tells the compiler that it is uniform.
        task.n_slots = __shfl_sync(WHOLE_WARP, task.n_slots, 0);
        if (!task.n_slots)
            return;
        SlabSums sums;
        multiply_run<FORMAT, LONGEST>(sums, job, ring, warp, task.n_slots);
        if (job.is_gate_up)
            store_hidden<FORMAT, LONGEST>(sums, job, ring.memory, task, warp);
        else
            store_results<LONGEST>(sums, job.results, task, warp);
    }
}

// No later kernel starts before gate_up has seen the sort end. So a down product claims tasks and copies
// weights at once, and only its rows wait. Nothing is written before rows have come.
template <scaled_format FORMAT, int LONGEST>
__global__ __launch_bounds__(THREADS, 1) void grouped_product(const __grid_constant__ GroupedProduct job) {
    extern __shared__ __align__(1024) uint8_t shared[];
    GroupedMemory &memory = *reinterpret_cast<GroupedMemory *>(shared);
    init_ring(memory);
    if (job.is_gate_up)
        wait_for_previous();
    let_next_start();
    const int warp = uniform_warp();
    if (warp >= MATH_WARPS) {
        shrink_registers<56>();
        if (warp < MATH_WARPS + GATHER_WARPS)
            gather_rows<FORMAT, LONGEST>(job, {memory});
        else
            lead_tasks<FORMAT>(job, {memory});
    } else {
        grow_registers<224>();
        multiply_tasks<FORMAT, LONGEST>(job, {memory}, warp);
    }
}

template <scaled_format FORMAT, int LONGEST = longest_run(FORMAT)>
void launch_format(CudaDevice *d, GroupedProduct job) {
    using Shape = StageShape<FORMAT>;
    job.stage_bytes = Shape::ROWS + Shape::SLICES * job.sorted.run_limit * 128;
    job.n_stages = min_int((SHARED_BYTES - sizeof(GroupedMemory)) / job.stage_bytes, MAX_STAGES);
    launch(d, grouped_product<FORMAT, LONGEST>, {dim3(d->n_sms), THREADS, SHARED_BYTES}, job);
}

// MXFP4's short runs are bound by unpacking. A kernel for them alone has the registers to do it in batches.
void launch_product(CudaDevice *d, const GroupedProduct &job) {
    if (job.w.format == UNSCALED)
        launch_format<UNSCALED>(d, job);
    else if (job.w.format == SCALED_MXFP4 && job.sorted.run_limit <= SHORT_RUN)
        launch_format<SCALED_MXFP4, SHORT_RUN>(d, job);
    else if (job.w.format == SCALED_MXFP4)
        launch_format<SCALED_MXFP4>(d, job);
    else
        launch_format<SCALED_FP8_BLOCKS>(d, job);
}

} // namespace

void multiply_gate_up(CudaDevice *d, const TiledRows &hidden, const TiledRows &in, const SortedRoutes &sorted,
                      const mixture_layer &layer) {
    const TiledMatrices &w = as_cuda(layer.gate_up)->tiled;
    GroupedProduct job = {w, in, sorted, sorted.claims, 0, w.tiles_down / SLAB_TILES};
    job.is_gate_up = true;
    job.rule = hidden_rule(d, &layer);
    if (layer.unit.kind == gated_unit::UNIT_SWIGLU && (job.rule.rounds || layer.weighs_hidden))
        job.rule.unit = {gated_unit::UNIT_CLAMPED, INFINITY, INFINITY};
    job.hidden = hidden;
    launch_product(d, job);
}

void multiply_down(CudaDevice *d, const SlabResults &out, const TiledRows &hidden, const SortedRoutes &sorted,
                   const mixture_layer &layer, int pass) {
    GroupedProduct job = {as_cuda(layer.down)->tiled, hidden,         sorted,
                          sorted.claims + 1 + pass,   out.first_slab, out.n_slabs};
    job.results = out;
    launch_product(d, job);
}
