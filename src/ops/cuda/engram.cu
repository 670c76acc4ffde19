// Engram on the GPU: the classes that precede each token, and the gates through which the streams take a row.
#include "ops/cuda/block_sums.cuh"
#include "ops/cuda/stream_ops.cuh"
#include "ops/cuda/trained_rows.cuh"

namespace {

constexpr int THREADS = 256;

__device__ int32_t *ring_entry(const batch &b, const ngram_history &history, int slot, int position) {
    return reinterpret_cast<int32_t *>(b.pool + slot * b.page_bytes + history.ring_offset) +
           position % history.n_ring_rows;
}

// A block for each sequence, which reads its ring before it writes it.
__global__ void recall_ngrams(int32_t *ngrams, ngram_history history, batch b) {
    let_next_start();
    wait_for_previous();
    const step_seq *seq = b.seqs + blockIdx.x;
    const int slot = __ldcg(&seq->slot), first_row = __ldcg(&seq->first_row), n_rows = __ldcg(&seq->n_rows);
    const int start = __ldcg(&seq->position);
    const bool is_real = __ldcg(&seq->seat) >= 0;
    const auto class_of_row = [&](int i) {
        return __ldg(history.classes + __ldcg(b.tokens + first_row + i));
    };
    for (int at = threadIdx.x; at < n_rows * history.longest; at += THREADS) {
        const int i = at / history.longest - at % history.longest;
        ngrams[(int64_t)first_row * history.longest + at] =
            !is_real || start + i < 0 ? history.pad_class
            : i >= 0                  ? class_of_row(i)
                                      : __ldcg(ring_entry(b, history, slot, start + i));
    }
    __syncthreads();
    for (int back = threadIdx.x; is_real && back < min(n_rows, history.n_ring_rows); back += THREADS)
        *ring_entry(b, history, slot, start + n_rows - 1 - back) = class_of_row(n_rows - 1 - back);
}

// From the n-gram that ends at the checkpoint.
__global__ void keep_ngram(const int32_t *ngram, ngram_history history, batch b, step_checkpoint c) {
    let_next_start();
    wait_for_previous();
    const int position = c.position - 1 - threadIdx.x;
    if (position >= 0)
        *ring_entry(b, history, c.slot, position) = __ldcg(ngram + threadIdx.x);
}

// A block for each stream of each row.
__global__ __launch_bounds__(1024) void gate_engrams(bf16 *streams, TrainedReader in,
                                                     const float *gate_weights, int width, float eps) {
    const int row = blockIdx.x, first = blockIdx.y * width;
    auto *stream = reinterpret_cast<uint2 *>(streams + (int64_t)row * N_STREAMS * width + first);
    let_next_start();
    wait_for_previous();
    float sums[3] = {};
    for (int column = threadIdx.x * 4; column < width; column += blockDim.x * 4) {
        const float4 weight = __ldg(reinterpret_cast<const float4 *>(gate_weights + first + column));
        const float4 x = unpack_bf16(__ldcg(stream + column / 4)),
                     key = in.load4(in.spot(row, first + column));
        sums[0] += dot(x * weight, key);
        sums[1] += dot(x, x);
        sums[2] += dot(key, key);
    }
    sum_over_block(sums);
    const float match =
        sums[0] * rsqrtf(sums[1] / width + eps) * rsqrtf(sums[2] / width + eps) * rsqrtf(width);
    // Unlike fmaxf, this keeps a NaN.
    const float size = fabsf(match) < 1e-6f ? 1e-6f : fabsf(match);
    const float gate = sigmoid(copysignf(sqrtf(size), match));
    for (int column = threadIdx.x * 4; column < width; column += blockDim.x * 4)
        stream[column / 4] = pack_bf16(unpack_bf16(__ldcg(stream + column / 4)) +
                                       in.load4(in.spot(row, N_STREAMS * width + column)) * gate);
}

} // namespace

void cuda_recall_classes(device *base, int32_t *ngrams, const ngram_history *history, const batch *b) {
    CudaDevice *d = as_cuda(base);
    launch(d, recall_ngrams, {dim3(b->n_seqs), THREADS}, ngrams, *history, *b);
    for (const step_checkpoint *c = b->host_checkpoints; c < b->host_checkpoints + b->n_checkpoints; c++) {
        const step_seq &seq = b->host_seqs[c->seq];
        const int64_t row = seq.first_row + c->position - 1 - seq.position;
        launch(d, keep_ngram, {dim3(1), history->longest - 1}, ngrams + row * history->longest, *history, *b,
               *c);
    }
}

void cuda_add_engrams(device *d, const residual_streams *s, activation *in, const engram_layer *layer,
                      int32_t n_rows) {
    const int width = s->values->width / N_STREAMS;
    launch(as_cuda(d), gate_engrams, {dim3(n_rows, N_STREAMS), threads_for_row(width)},
           as_cuda(s->values)->plain, TrainedReader(in), layer->gate_weights, width, layer->rms_eps);
}
