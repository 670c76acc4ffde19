// Hyper-connections. A read is a pass over the streams, and then a kernel that adds up the bands' sums: one
// of a row's blocks chooses its next weights, while the others take the norm.
#include "ops/cuda/stream_bands.cuh"
#include "ops/cuda/stream_ops.cuh"

using namespace streams;

namespace {

// Bounds the scratch memory.
constexpr int WAVE_ROWS = 2048;

__global__ void copy_to_streams(bf16 *values, float *weights, const bf16 *in, int width) {
    const int64_t row = blockIdx.x;
    const int column = (blockIdx.y * THREADS + threadIdx.x) * 4;
    let_next_start();
    wait_for_previous();
    if (column >= width)
        return;
    const uint2 bits = __ldcg(reinterpret_cast<const uint2 *>(in + row * width + column));
    for (int i = 0; i < N_STREAMS; i++)
        *reinterpret_cast<uint2 *>(values + (row * N_STREAMS + i) * width + column) = bits;
    if (column == 0)
        *reinterpret_cast<float4 *>(weights + row * N_STREAM_WEIGHTS + CARRIED) = {1, 0, 0, 0};
}

// What the matrix's rows, or its columns, have been divided by so far.
struct Divisors {
    float values[N_STREAMS] = {1, 1, 1, 1}, inverses[N_STREAMS] = {1, 1, 1, 1};

    template <bool OF_COLUMNS>
    __device__ void divide(const float (&m)[N_STREAMS][N_STREAMS], const Divisors &other, float eps) {
#pragma unroll
        for (int line = 0; line < N_STREAMS; line++) {
            values[line] *= eps;
#pragma unroll
            for (int i = 0; i < N_STREAMS; i++)
                values[line] += other.inverses[i] * (OF_COLUMNS ? m[i][line] : m[line][i]);
            asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(inverses[line]) : "f"(values[line]));
        }
    }
};

// Sinkhorn's iteration. The step waits for it, so the matrix itself is divided only at the end.
__device__ void balance(float (&m)[N_STREAMS][N_STREAMS], const stream_site &site) {
    Divisors rows, columns;
    if (site.n_rounds > 0)
        columns.divide<true>(m, rows, site.eps);
#pragma unroll 1
    for (int round = 1; round < site.n_rounds; round++) {
        rows.divide<false>(m, columns, site.eps);
        columns.divide<true>(m, rows, site.eps);
    }
#pragma unroll
    for (int i = 0; i < N_STREAMS * N_STREAMS; i++)
        m[i / N_STREAMS][i % N_STREAMS] *= rows.inverses[i / N_STREAMS] * columns.inverses[i % N_STREAMS];
}

// A warp's; lane i has logit i.
__device__ void choose_weights(float *weights, float logit, const stream_site &site) {
    const int lane = threadIdx.x;
    if (lane < MIXING - PRE)
        weights[PRE + lane] = lane < N_STREAMS ? sigmoid(logit) + site.eps : 2 * sigmoid(logit);
    float top = logit;
    for (int distance = 1; distance < N_STREAMS; distance *= 2)
        top = fmaxf(top, __shfl_xor_sync(WHOLE_WARP, top, distance));
    const float power = __expf(logit - top),
                share = __fdividef(power, sum_over_lanes(power, 1, 2)) + site.eps;
    float m[N_STREAMS][N_STREAMS];
#pragma unroll
    for (int i = 0; i < N_STREAMS * N_STREAMS; i++)
        m[i / N_STREAMS][i % N_STREAMS] = __shfl_sync(WHOLE_WARP, share, MIXING - PRE + i);
    balance(m, site);
#pragma unroll
    for (int j = 0; j < N_STREAMS && lane == 0; j++)
        reinterpret_cast<float4 *>(weights + MIXING)[j] = {m[j][0], m[j][1], m[j][2], m[j][3]};
}

struct Finish {
    Pass pass;
    stream_site site;
    TrainedWriter out;
    int n_bands;

    __device__ int row() const { return pass.first_row + blockIdx.x; }
    __device__ float band_sum(int band, int index) const {
        return __ldcg(pass.band_sums + (blockIdx.x * n_bands + band) * N_BAND_SUMS + index);
    }

    __device__ void weigh() const {
        __shared__ float of_warps[WARPS][32];
        const int warp = threadIdx.x / 32, lane = threadIdx.x % 32, index = min(lane, N_STREAM_LOGITS - 1);
        const float scale = __ldg(site.scales + min(index / N_STREAMS, 2)), bias = __ldg(site.bias + index);
        wait_for_previous();
        float sum = 0;
#pragma unroll 5
        for (int band = warp; band < n_bands; band += WARPS)
            sum += band_sum(band, min(lane, STREAM_SQUARES));
        of_warps[warp][lane] = sum;
        __syncthreads();
        if (warp > 0)
            return;
#pragma unroll
        for (int from = 1; from < WARPS; from++)
            sum += of_warps[from][lane];
        const float squares = __shfl_sync(WHOLE_WARP, sum, STREAM_SQUARES);
        const float logit = scale * (sum * rsqrtf(squares / (N_STREAMS * pass.width) + site.rms_eps)) + bias;
        choose_weights(pass.weights + (int64_t)row() * N_STREAM_WEIGHTS, logit, site);
    }

    __device__ void normalise(int column) const {
        const bool exists = column < pass.width;
        const float4 weight = exists && site.norm.weight
                                  ? __ldg(reinterpret_cast<const float4 *>(site.norm.weight + column))
                                  : float4{1, 1, 1, 1};
        wait_for_previous();
        const auto *from = reinterpret_cast<const uint2 *>(pass.sum + (int64_t)row() * pass.width + column);
        const uint2 bits = exists ? __ldcg(from) : uint2{};
        float squares = 0;
#pragma unroll 2
        for (int band = threadIdx.x % 32; band < n_bands; band += 32)
            squares += band_sum(band, SUM_SQUARES);
        const float scale = rsqrtf(warp_sum(squares) / pass.width + site.norm.eps);
        if (exists)
            out.store4(row(), column, unpack_bf16(bits) * (site.norm.weight ? scale : 1) * weight);
    }
};

__global__ __launch_bounds__(THREADS) void finish_read(const __grid_constant__ Finish f) {
    const int slice = blockIdx.y - (f.site.projection != nullptr);
    let_next_start();
    if (slice < 0)
        f.weigh();
    else
        f.normalise((slice * THREADS + threadIdx.x) * 4);
}

Pass pass_of(const residual_streams *s, activation *update, int n_rows) {
    Pass p = {as_cuda(s->values)->plain, as_cuda(s->weights)->sums,
              TrainedReader(update ? update : s->values), update != nullptr};
    p.width = s->values->width / N_STREAMS;
    p.end_row = n_rows;
    return p;
}

void launch_pass(CudaDevice *d, const Pass &p) {
    const int n_bands = ceil_div(p.width, BAND), n_tiles = ceil_div(p.end_row - p.first_row, TILE);
    launch(d, p.projection ? pass_over_streams<true> : pass_over_streams<false>,
           {dim3(n_bands, min_int(n_tiles, max_int(2 * d->n_sms / n_bands, 1))), THREADS}, p);
}

} // namespace

bool cuda_prepare_streams(device *d, int32_t width, kaon_error *err) {
    if (width % PACKED_GROUP)
        return refuse(err, "hidden_size is %d, and the GPU needs a multiple of %d", width, PACKED_GROUP);
    const int64_t n_rows = min_int(d->options.max_rows, WAVE_ROWS);
    return reserve_scratch(as_cuda(d), n_rows * ceil_div(width, BAND) * N_BAND_SUMS * sizeof(float), err);
}

void cuda_begin_streams(device *d, const residual_streams *s, activation *in, int32_t n_rows) {
    make_plain(as_cuda(d), as_cuda(in), n_rows);
    launch(as_cuda(d), copy_to_streams, {dim3(n_rows, ceil_div(in->width, 4 * THREADS)), THREADS},
           as_cuda(s->values)->plain, as_cuda(s->weights)->sums, as_cuda(in)->plain, in->width);
}

void cuda_add_to_streams(device *d, const residual_streams *s, activation *update, int32_t n_rows) {
    launch_pass(as_cuda(d), pass_of(s, update, n_rows));
}

void cuda_read_streams(device *base, activation *out, unsigned feeds, const residual_streams *s,
                       activation *update, const stream_site *site, int32_t n_rows) {
    CudaDevice *d = as_cuda(base);
    Pass p = pass_of(s, update, n_rows);
    p.sum = as_cuda(out)->plain;
    p.sum_stride = out->width;
    p.projection = site->projection;
    p.band_sums = static_cast<float *>(d->scratch);
    const int n_blocks = ceil_div(p.width, 4 * THREADS) + (site->projection != nullptr);
    for (; p.first_row < n_rows; p.first_row = p.end_row) {
        p.end_row = min_int(p.first_row + WAVE_ROWS, n_rows);
        launch_pass(d, p);
        launch(d, finish_read, {dim3(p.end_row - p.first_row, n_blocks), THREADS},
               Finish{p, *site, TrainedWriter(out, feeds), ceil_div(p.width, BAND)});
    }
}

void cuda_average_streams(device *d, activation *out, int32_t out_column, const residual_streams *s,
                          int32_t n_rows) {
    Pass p = pass_of(s, nullptr, n_rows);
    p.averages = true;
    p.sum = as_cuda(out)->plain + out_column;
    p.sum_stride = out->width;
    launch_pass(as_cuda(d), p);
}
