// Chooses the kernel for a norm.
#include "ops/cuda/kernels.cuh"
#include "ops/cuda/norms_gathered.cuh"
#include "ops/cuda/rowwise.cuh"
#include "ops/cuda/stream_ops.cuh"

#include <cassert>

namespace {

constexpr int BANDS_PER_WARP = 5, MAX_PLAIN_WIDTH = 32 * BANDS_PER_WARP * BAND;
static_assert(MAX_PLAIN_WIDTH <= MAX_CLUSTER * MAX_SPREAD_WARPS * BAND);

// Many plain rows without FP8 by row: a block for each, with all its loads in flight at once.
__global__ __maxnreg__(40) void norm_many(const __grid_constant__ RowNorm p) {
    __shared__ float of_warps[32];
    const int n_warps = blockDim.x / 32, warp = threadIdx.x / 32, lane = threadIdx.x % 32, row = blockIdx.x;
    const int64_t start = (int64_t)row * p.width();
    const bf16 *in = p.in.rows.plain + (int64_t)row * p.in.rows.width + p.in.first;
    if (row < 256)
        prefetch_bytes(p.weight, p.width() * sizeof(float), blockDim.x);
    let_next_start();
    wait_for_previous();
    uint2 plain[BANDS_PER_WARP] = {}, before[BANDS_PER_WARP] = {};
#pragma unroll
    for (int i = 0; i < BANDS_PER_WARP; i++) {
        const int column = lane_column(i * n_warps + warp);
        if (column < p.width())
            plain[i] = __ldcg(reinterpret_cast<const uint2 *>(in + column));
        if (column < p.width() && p.residual)
            before[i] = __ldcg(reinterpret_cast<const uint2 *>(p.residual + start + column));
    }
    float squares = 0;
#pragma unroll
    for (int i = 0; i < BANDS_PER_WARP; i++) {
        const int column = lane_column(i * n_warps + warp);
        if (column >= p.width())
            continue;
        const float4 x = p.keep(start + column, unpack_bf16(before[i]) + unpack_bf16(plain[i]));
        plain[i] = pack_bf16(x);
        squares += dot(x, x);
    }
    of_warps[warp] = warp_sum(squares);
    __syncthreads();
    const RowNorm::Scales scales = p.scales({warp_sum(lane < n_warps ? of_warps[lane] : 0), 0});
#pragma unroll
    for (int i = 0; i < BANDS_PER_WARP; i++) {
        const int column = lane_column(i * n_warps + warp);
        if (column < p.width())
            p.emit<false>(row, column, unpack_bf16(plain[i]) * p.load_weight(column), scales);
    }
}

template <class Stage>
void launch_rows(CudaDevice *d, const RowNorm &p, const BankMix &mix, int n_rows) {
    launch_stage(d, Stage{p, mix}, n_rows, Stage::SHARED_BYTES);
}

void launch_norm_stage(CudaDevice *d, const RowNorm &p, const BankMix &mix, bool is_ragged, int n_rows) {
    using Narrow = NormRows<2, false>;
    using Wide = NormRows<8, false>;
    if (p.in.count <= Wide::MAX_WIDTH)
        (is_ragged                         ? launch_rows<NormRows<8, true>>
         : p.in.count <= Narrow::MAX_WIDTH ? launch_rows<Narrow>
                                           : launch_rows<Wide>)(d, p, mix, n_rows);
    else if (d->lost.status == KAON_OK)
        error_set(&d->lost, KAON_FAILED, "", "CUDA cannot take this norm of %d columns; %d would fit",
                  p.in.count, Wide::MAX_WIDTH);
}

// Few rows get about a block on each SM. False if a block's part of a mix does not fit its shared memory.
template <int BANDS, int PARTS_AT_ONCE, bool MIXES>
bool launch_spread(CudaDevice *d, const RowNorm &p, const BankMix &mix, int n_rows) {
    constexpr int MOST_BYTES = 200 * 1024;
    const int n_tasks = ceil_div(p.in.count, BANDS * BAND);
    const int most_blocks = BANDS == 1 || n_rows <= 16 ? MAX_CLUSTER : n_rows <= 32 ? 4 : 2;
    const int n_warps = min_int(ceil_div(n_tasks, most_blocks), MAX_SPREAD_WARPS);
    const int n_blocks = max_int(ceil_div(n_tasks, n_warps), 2);
    const int bytes = MIXES ? (mix.n_banked + 1) * n_warps * BANDS * BAND * sizeof(bf16) : 0;
    if (bytes > MOST_BYTES || n_rows > UINT16_MAX)
        return false;
    const GatheredNorm stage = {p, mix, BANDS, n_warps, n_tasks};
    if (p.in.count <= stage.MAX_BANDS * BAND && record_stage(d, stage, n_rows, stage.shared_bytes()))
        return true;
    launch(d, norm_spread<BANDS, PARTS_AT_ONCE, MIXES>,
           {dim3(n_blocks, n_rows), 32 * n_warps, bytes, n_blocks}, p, mix);
    return true;
}

bool launch_mix(CudaDevice *d, const RowNorm &p, const BankMix &mix, int n_rows) {
    return mix.n_banked < MAX_CANDIDATES && (p.in.count | mix.stride) % 8 == 0 &&
           (n_rows <= 16                ? launch_spread<1, 5, true>
            : n_rows <= SKINNY_MAX_ROWS ? launch_spread<2, 4, true>
                                        : launch_spread<4, 0, true>)(d, p, mix, n_rows);
}

// The choice must not depend on the feeds, or fusing would change the order of sums.
bool launch_plain_norm(CudaDevice *d, const RowNorm &p, int n_rows) {
    const TileSplit &split = p.in.rows.split;
    const bool has_many_parts = split.n_blocks && split.n_parts(0) >= 5;
    if (n_rows <= SKINNY_MAX_ROWS)
        return (has_many_parts ? launch_spread<1, PART_ROOM, false>
                : n_rows <= 16 ? launch_spread<1, 5, false>
                               : launch_spread<2, 5, false>)(d, p, {}, n_rows);
    if (d->options.quantises_inputs)
        return launch_spread<4, 0, false>(d, p, {}, n_rows);
    launch(d, norm_many, {dim3(n_rows), 32 * ceil_div(p.in.count, BAND * BANDS_PER_WARP)}, p);
    return true;
}

void launch_norm(CudaDevice *d, const RowNorm &p, const BankMix &mix, int n_rows) {
    const bool is_ragged = p.in.is_ragged || p.out.is_ragged || mix.stride % 4;
    const bool needs_stage =
        is_ragged || p.in.count > MAX_PLAIN_WIDTH || (n_rows > SKINNY_MAX_ROWS && p.in.rows.split.n_blocks);
    if (needs_stage || !(mix.bank ? launch_mix(d, p, mix, n_rows) : launch_plain_norm(d, p, n_rows)))
        launch_norm_stage(d, p, mix, is_ragged, n_rows);
}

struct NormInput {
    column_run run;
    bf16 *residual;
    BankMix mix;
};

void run_norm(CudaDevice *d, const column_run &out, unsigned feeds, const NormInput &in, const rms_norm &n,
              int n_rows) {
    const bool fuses = d->options.fused_norms != TUNING_OFF || !n.weight;
    const FeedPlan plan(out, feeds, fuses ? FEED_FP8 | FEED_FP8_ROW : 0);
    launch_norm(d, {RunWriter(out, plan.now, n_rows), RunReader(in.run), in.residual, n.weight, n.eps},
                in.mix, n_rows);
    quantise_forms(d, as_cuda(out.rows), plan.later, n_rows);
}

NormInput residual_sum(CudaDevice *d, activation *residual, activation *delta, int n_rows) {
    // A product that is used as the residual stream must be added up first.
    make_plain(d, as_cuda(residual), n_rows);
    return {{delta ? delta : residual, 0, residual->width}, delta ? as_cuda(residual)->plain : nullptr, {}};
}

} // namespace

void cuda_add_norm(device *base, activation *out, unsigned feeds, int32_t out_column, activation *residual,
                   activation *delta, const rms_norm *n, int32_t n_rows) {
    CudaDevice *d = as_cuda(base);
    if (d->options.rounds_as_trained && !delta)
        return take_as_trained(d, out, feeds, out_column, all_columns(residual), n, n_rows);
    assert(!(feeds & FEED_FP8_GROUP)); // a model that rounds as trained has streams, and adds no delta here
    run_norm(d, {out, out_column, residual->width}, feeds, residual_sum(d, residual, delta, n_rows), *n,
             n_rows);
}

void cuda_mix_norm(device *base, activation *out, unsigned feeds, activation *residual, activation *delta,
                   const residual_mix *mix, const rms_norm *n, int32_t n_rows) {
    CudaDevice *d = as_cuda(base);
    NormInput in = residual_sum(d, residual, delta, n_rows);
    if (mix->n_banked || mix->banks)
        in.mix = {as_cuda(mix->bank)->plain,
                  mix->bank->width,
                  mix->n_banked,
                  mix->banks ? as_cuda(residual)->plain : nullptr,
                  mix->query,
                  mix->eps};
    run_norm(d, {out, 0, residual->width}, feeds, in, *n, n_rows);
}

void cuda_take_columns(device *base, activation *out, unsigned feeds, int32_t out_column,
                       const column_run *in, const rms_norm *n, int32_t n_rows) {
    CudaDevice *d = as_cuda(base);
    if (d->options.rounds_as_trained)
        return take_as_trained(d, out, feeds, out_column, *in, n, n_rows);
    const column_run to = {out, out_column, in->count};
    if (n || (feeds & FEED_FP8_ROW && in->count <= NormRows<8, false>::MAX_WIDTH))
        return run_norm(d, to, feeds, {*in, nullptr, {}}, n ? *n : rms_norm{}, n_rows);
    const FeedPlan plan(to, feeds, FEED_FP8);
    copy_columns(d, to, plan.now, *in, n_rows);
    quantise_forms(d, as_cuda(out), plan.later, n_rows);
}
