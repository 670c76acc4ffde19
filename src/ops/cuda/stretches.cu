// Makes a batch of some stretches of another's rows, a block for each stretch.
#include "ops/cuda/rows.cuh"
#include "ops/cuda/window_ops.cuh"

namespace {

constexpr int THREADS = 256;

__device__ int rows_before(const row_stretch *stretches, int index) {
    int n_rows = 0;
    for (int i = threadIdx.x % 32; i < index; i += 32)
        n_rows += stretches[i].n_rows;
    return __reduce_add_sync(WHOLE_WARP, n_rows);
}

__global__ void cut_stretches(batch out, int32_t *source_rows, const row_stretch *stretches, batch whole) {
    wait_for_previous();
    const row_stretch stretch = stretches[blockIdx.x];
    step_seq seq = whole.seqs[stretch.seq];
    const int first_source = seq.first_row + stretch.first;
    seq.position += stretch.first;
    seq.tokens_at += is_decode(&seq) ? 0 : stretch.first;
    seq.first_row = rows_before(stretches, blockIdx.x);
    seq.n_rows = stretch.n_rows;
    if (threadIdx.x == 0)
        out.seqs[blockIdx.x] = seq;
    for (int i = threadIdx.x; i < seq.n_rows; i += THREADS) {
        const int row = seq.first_row + i, source = first_source + i;
        source_rows[row] = source;
        out.tokens[row] = whole.tokens[source];
        out.positions[row] = whole.positions[source];
        out.row_seqs[row] = blockIdx.x;
    }
}

} // namespace

void cuda_cut_stretches(device *d, const batch *out, int32_t *source_rows, const row_stretch *stretches,
                        const batch *whole) {
    launch(as_cuda(d), cut_stretches, {dim3(out->n_seqs), THREADS}, *out, source_rows, stretches, *whole);
    // Later kernels read the tables before they wait.
    as_cuda(d)->next_waits = true;
}
