// Finds the prefills that have a row which is not finite.
#include "ops/cuda/column_runs.cuh"
#include "ops/cuda/kernels.cuh"

namespace {

constexpr int THREADS = 256;

// A block for each row. Only a tainted one writes to the host.
__global__ __launch_bounds__(THREADS) void mark_tainted(bool *is_tainted, const RunReader in,
                                                        const int32_t *row_seqs, int first_row) {
    const int row = first_row + blockIdx.x;
    let_next_start();
    wait_for_previous();
    float zero = 0; // or NaN
    for (int column = threadIdx.x * 4; column < in.count; column += THREADS * 4) {
        const RowSpot spot(in.rows, row, column);
        zero += dot(in.is_ragged ? in.load_ragged(row, column) : RowSpot::Load<1, 1>(spot).finish(), {});
    }
    if (__syncthreads_or(isnan(zero)) && threadIdx.x == 0)
        is_tainted[__ldcg(row_seqs + row)] = true;
}

} // namespace

void cuda_find_tainted(device *base, bool *is_tainted, activation *rows, const batch *b) {
    CudaDevice *d = as_cuda(base);
    void *mapped;
    if (b->n_decodes == b->n_seqs || !CUDA_CHECK(d, cudaHostGetDevicePointer(&mapped, is_tainted, 0)))
        return;
    const int first_row = count_decode_rows(*b);
    launch(d, mark_tainted, {dim3(b->n_rows - first_row), THREADS}, static_cast<bool *>(mapped),
           RunReader(all_columns(rows)), b->row_seqs, first_row);
}
