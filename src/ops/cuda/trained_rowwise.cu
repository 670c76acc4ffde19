// The small ops between products, on a device that rounds as trained.
#include "ops/cuda/block_sums.cuh"
#include "ops/cuda/gated_unit.cuh"
#include "ops/cuda/stream_ops.cuh"
#include "ops/cuda/trained_rows.cuh"

namespace {

constexpr int THREADS = 256;

dim3 slices(int n_rows, int count) {
    return dim3(n_rows, ceil_div(count, 4 * THREADS));
}

__device__ int slice_column() {
    return (blockIdx.y * THREADS + threadIdx.x) * 4;
}

__global__ void take_rounded(TrainedWriter out, int out_column, TrainedReader in, int count) {
    const int row = blockIdx.x, column = slice_column();
    const RowSpot spot = in.spot(row, column);
    let_next_start();
    wait_for_previous();
    if (column < count)
        out.store4(row, out_column + column, in.load4(spot));
}

__global__ void activate_rounded(TrainedWriter out, TrainedReader in, gated_unit unit) {
    const int row = blockIdx.x, column = slice_column();
    const RowSpot gate_spot = in.spot(row, column), up_spot = in.spot(row, out.width + column);
    let_next_start();
    wait_for_previous();
    if (column >= out.width)
        return;
    RowSpot::Load<1, 4> gates(gate_spot), ups(up_spot);
    const float4 gate = round_to_bf16(gates.finish()), up = round_to_bf16(ups.finish());
    out.store4(row, column,
               {apply_unit(unit, gate.x, up.x), apply_unit(unit, gate.y, up.y),
                apply_unit(unit, gate.z, up.z), apply_unit(unit, gate.w, up.w)});
}

// The first lap's values stay in registers, and those of wider rows are read again.
__global__ __launch_bounds__(1024) void norm_rounded(TrainedWriter out, int out_column, TrainedReader in,
                                                     int count, rms_norm norm) {
    const int row = blockIdx.x, first = threadIdx.x * 4, lap = blockDim.x * 4;
    const auto weight_at = [&](int column) {
        return __ldg(reinterpret_cast<const float4 *>(norm.weight + column));
    };
    const RowSpot spot = in.spot(row, first);
    const float4 weight = first < count ? weight_at(first) : float4{};
    let_next_start();
    wait_for_previous();
    const float4 own = first < count ? in.load4(spot) : float4{};
    float squares[] = {dot(own, own)};
    for (int column = first + lap; column < count; column += lap) {
        const float4 v = in.load4(in.spot(row, column));
        squares[0] += dot(v, v);
    }
    sum_over_block(squares);
    const float scale = rsqrtf(squares[0] / count + norm.eps);
    if (first < count)
        out.store4(row, out_column + first, own * scale * weight);
    for (int column = first + lap; column < count; column += lap)
        out.store4(row, out_column + column, in.load4(in.spot(row, column)) * scale * weight_at(column));
}

// Any step has these shapes, so the model fails as it loads.
bool has_whole_groups(CudaDevice *d, int count, int offsets) {
    if ((count % PACKED_GROUP || offsets % 4) && d->lost.status == KAON_OK)
        error_set(&d->lost, KAON_INVALID, "",
                  "the GPU needs this model's widths to be multiples of %d; %d columns, or those beside "
                  "them, are not",
                  PACKED_GROUP, count);
    return d->lost.status == KAON_OK;
}

} // namespace

void take_as_trained(CudaDevice *d, activation *out, unsigned feeds, int out_column, const column_run &in,
                     const rms_norm *n, int n_rows) {
    if (!has_whole_groups(d, in.count, in.first | in.rows->width | out_column | out->width))
        return;
    const TrainedWriter writer(out, feeds);
    if (n)
        launch(d, norm_rounded, {dim3(n_rows), threads_for_row(in.count)}, writer, out_column,
               TrainedReader(in), in.count, *n);
    else
        launch(d, take_rounded, {slices(n_rows, in.count), THREADS}, writer, out_column, TrainedReader(in),
               in.count);
    as_cuda(out)->split = {};
}

void activate_as_trained(CudaDevice *d, activation *out, unsigned feeds, activation *gate_up,
                         const gated_unit &unit, int n_rows) {
    if (has_whole_groups(d, out->width, gate_up->width))
        launch(d, activate_rounded, {slices(n_rows, out->width), THREADS}, TrainedWriter(out, feeds),
               TrainedReader(gate_up), unit);
}
