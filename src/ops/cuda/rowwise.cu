// The small ops between products that need no sum over a row.
#include "ops/cuda/kernels.cuh"
#include "ops/cuda/rowwise.cuh"
#include "ops/cuda/stream_ops.cuh"

namespace {

constexpr int THREADS = 256;

// A table is BF16, or FP8 with block scales. It has `n_held` tokens from `first` on.
__global__ void embed_rows(bf16 *out, const void *table, const float *scales, const int32_t *picks, int first,
                           int n_held, int width) {
    let_next_start();
    wait_for_previous();
    const int64_t row = __ldcg(picks + blockIdx.x) - first;
    for (int column = threadIdx.x * 4; column < width; column += THREADS * 4) {
        const int64_t at = scales ? tiled_index(row, column, width) : row * width + column;
        const float4 v = row < 0 || row >= n_held ? float4{}
                         : scales ? float4(static_cast<const __nv_fp8x4_e4m3 *>(table)[at / 4]) *
                                        scales[at / (BAND * BAND)]
                                  : load_plain(static_cast<const bf16 *>(table) + at);
        *reinterpret_cast<uint2 *>(out + (int64_t)blockIdx.x * width + column) = pack_bf16(v);
    }
}

// While all warps fit the GPU at once, each takes one row and so can have more parts in flight.
template <template <bool> class Stage, int N, class... Rest>
void launch_map(CudaDevice *d, const ColumnMap<N, false> &map, const Rest &...rest) {
    const bool is_ragged = map.in[0].is_ragged || map.in[N - 1].is_ragged;
    if (is_ragged || map.n_blocks() <= d->n_sms * map.BLOCKS_PER_SM)
        return launch_stage(d, Stage<false>{map, rest...}, map.n_blocks());
    const Stage<true> many = {map.for_many(), rest...};
    launch_stage(d, many, many.n_blocks());
}

void activate(CudaDevice *d, CudaRows *out, unsigned feeds, CudaRows *gate_up, const gated_unit &unit,
              int n_rows) {
    if (d->options.rounds_as_trained)
        return activate_as_trained(d, out, feeds, gate_up, unit, n_rows);
    const int width = out->width;
    const FeedPlan plan(all_columns(out), feeds, FEED_FP8);
    launch_map<GatedRows, 2>(d,
                             {{RunReader({gate_up, 0, width}), RunReader({gate_up, width, width})}, n_rows},
                             RunWriter(all_columns(out), plan.now, n_rows), unit);
    quantise_forms(d, out, plan.later, n_rows);
}

} // namespace

void cuda_embed_held(device *d, activation *out, const matrix *table, int32_t first, const int32_t *tokens,
                     int32_t n_rows) {
    const CudaMatrix *w = as_cuda(table);
    launch(as_cuda(d), embed_rows, {dim3(n_rows), THREADS}, as_cuda(out)->plain, w->values, w->scales, tokens,
           first, w->rows, out->width);
}

void cuda_embed(device *d, activation *out, const matrix *table, const int32_t *tokens, int32_t n_rows) {
    cuda_embed_held(d, out, table, 0, tokens, n_rows);
}

void cuda_gather(device *d, activation *out, activation *in, const int32_t *rows, int32_t n_rows) {
    const TakeColumns<false> stage = {
        {{RunReader(all_columns(in))}, n_rows}, RunWriter({out, 0, in->width}, FEED_PLAIN, n_rows), rows};
    launch_stage(as_cuda(d), stage, stage.n_blocks());
    as_cuda(out)->split = {};
}

void copy_columns(CudaDevice *d, const column_run &out, unsigned feeds, const column_run &in, int n_rows) {
    launch_map<TakeColumns, 1>(d, {{RunReader(in)}, n_rows}, RunWriter(out, feeds, n_rows), nullptr);
}

void make_plain(CudaDevice *d, CudaRows *rows, int n_rows) {
    if (rows->split.n_blocks)
        copy_columns(d, all_columns(rows), FEED_PLAIN, all_columns(rows), n_rows);
    rows->split = {};
}

void cuda_add_rows(device *d, activation *sum, activation *extra, const column_run *gate, int32_t n_rows) {
    launch_map<AddRows, 2>(
        as_cuda(d), {{RunReader(all_columns(sum)), RunReader({extra, 0, sum->width})}, n_rows},
        RunWriter(all_columns(sum), FEED_PLAIN, n_rows), RunReader(gate ? *gate : column_run{sum, 0, 0}),
        d->options.rounds_as_trained && !holds_floats(extra));
    as_cuda(sum)->split = {};
}

void cuda_write_sigmoids(device *d, float *out, int32_t stride, activation *in, const float *bias,
                         int32_t n_rows) {
    launch_stage(as_cuda(d), WriteSigmoids{out, RowReader(as_cuda(in)), bias, stride, n_rows},
                 ceil_div(n_rows, WriteSigmoids::THREADS));
}

void cuda_swiglu(CudaDevice *d, CudaRows *out, unsigned feeds, CudaRows *gate_up, int n_rows) {
    activate(d, out, feeds, gate_up, {gated_unit::UNIT_SWIGLU, 0, 0}, n_rows);
}

void cuda_linear_gated(device *d, activation *out, unsigned feeds, activation *scratch, activation *in,
                       const matrix *w, const gated_unit *unit, int32_t n_rows) {
    if (unit->kind == gated_unit::UNIT_SWIGLU)
        return cuda_linear_swiglu(d, out, feeds, scratch, in, w, n_rows);
    cuda_linear(d, scratch, in, w, n_rows);
    activate(as_cuda(d), as_cuda(out), feeds, as_cuda(scratch), *unit, n_rows);
}
