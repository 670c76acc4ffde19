// Folds a slot's records into its state, outside a step.
#include "ops/cuda/delta.cuh"
#include "ops/cuda/kernels.cuh"

constexpr int FOLD_THREADS = 256;

// The grid is [parts of a state][value heads]. A thread takes four neighbouring values of one key.
static __global__ void delta_fold(const __grid_constant__ DeltaLayer layer, char *slot, int n_records) {
    let_next_start();
    wait_for_previous();
    const int index = blockIdx.x * FOLD_THREADS + threadIdx.x, key = index / HEAD_QUADS,
              quad = index % HEAD_QUADS;
    const Record *records = reinterpret_cast<const Record *>(layer.records(slot, blockIdx.y));
    float4 *stored = reinterpret_cast<float4 *>(layer.state(slot, blockIdx.y) + state_index(key, 4 * quad));
    float4 values = __ldcg(stored);
    for (const Record *r = records; r < records + n_records; r++)
        values = multiply_add(__ldcg(r->change + quad), __ldcg(reinterpret_cast<const float *>(r->key) + key),
                              values * __ldcg(&r->decay));
    *stored = values;
}

void cuda_delta_fold(device *d, char *slot, const delta_layer *layer, int32_t n_records) {
    const dim3 blocks(DELTA_HEAD * HEAD_QUADS / FOLD_THREADS, layer->n_value_heads);
    launch(as_cuda(d), delta_fold, {blocks, FOLD_THREADS}, {*layer}, slot, n_records);
    // A decode reads its state before it waits.
    as_cuda(d)->next_waits = true;
}
