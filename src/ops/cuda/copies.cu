// Host memory for the GPU, and copies: in order with the ops, and beside them.
#include "ops/cuda/kernels.cuh"
extern "C" {
#include "base/log.h"
#include "base/memory.h"
#include "ops/cuda/pinned.h"
}

namespace {

constexpr int THREADS = 256, BLOCKS_PER_SM = 64;

__global__ void copy_words(uint32_t *to, const uint32_t *from, int64_t n_words, int64_t n_quads) {
    const int64_t first = (int64_t)blockIdx.x * THREADS + threadIdx.x, stride = (int64_t)gridDim.x * THREADS;
    for (int64_t i = first; i < n_quads; i += stride)
        reinterpret_cast<uint4 *>(to)[i] = __ldcg(reinterpret_cast<const uint4 *>(from) + i);
    for (int64_t i = 4 * n_quads + first; i < n_words; i += stride)
        to[i] = __ldcg(from + i);
}

// NULL for ordinary host memory.
uint32_t *seen_by_kernels(const void *pointer) {
    cudaPointerAttributes known;
    const bool found =
        cudaPointerGetAttributes(&known, pointer) == cudaSuccess && known.type != cudaMemoryTypeUnregistered;
    return found ? static_cast<uint32_t *>(known.devicePointer) : nullptr;
}

// The event's waiter sleeps, which leaves its core to the engine.
cudaError_t record_new_event(cudaEvent_t *event, cudaStream_t stream) {
    const cudaError_t status =
        cudaEventCreateWithFlags(event, cudaEventDisableTiming | cudaEventBlockingSync);
    return status ? status : cudaEventRecord(*event, stream);
}

cudaError_t wait_and_destroy(cudaEvent_t event) {
    const cudaError_t status = cudaEventSynchronize(event);
    cudaEventDestroy(event);
    return status;
}

// Whatever fails, no copy is running when this returns.
cudaError_t copy_and_wait(cudaStream_t stream, const byte_copy *copies, int n_copies) {
    cudaError_t status = cudaSuccess;
    cudaEvent_t done;
    for (const byte_copy *c = copies; !status && c < copies + n_copies; c++)
        status = cudaMemcpyAsync(c->to, c->from, c->bytes, cudaMemcpyDefault, stream);
    status = status ? status : record_new_event(&done, stream);
    status = status ? status : wait_and_destroy(done);
    if (status)
        cudaStreamSynchronize(stream);
    return status;
}

} // namespace

void *cuda_alloc_host(device *d, int64_t bytes) {
    pinned_memory *memory = pinned_new(bytes);
    if (!memory)
        return nullptr;
    keep(as_cuda(d), memory, [](void *p) { pinned_free(static_cast<pinned_memory *>(p)); });
    return memory->data;
}

// By a kernel where one can, since the copy engines may have gigabytes of copy_beside to get through first.
void cuda_copy(device *base, void *to, const void *from, int64_t bytes) {
    CudaDevice *d = as_cuda(base);
    use_own_gpu(d);
    const uintptr_t low_bits = reinterpret_cast<uintptr_t>(to) | reinterpret_cast<uintptr_t>(from);
    uint32_t *target = seen_by_kernels(to);
    const uint32_t *source = seen_by_kernels(from);
    if (target && source && bytes > 0 && (low_bits | bytes) % sizeof(uint32_t) == 0) {
        const dim3 blocks(min_i64(ceil_div_i64(bytes, THREADS * sizeof(uint4)), d->n_sms * BLOCKS_PER_SM));
        launch(d, copy_words, {.blocks = blocks, .threads = THREADS, .overlaps = false}, target, source,
               bytes / sizeof(uint32_t), low_bits % sizeof(uint4) ? 0 : bytes / sizeof(uint4));
    } else {
        CUDA_CHECK(d, cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, d->stream));
    }
    d->next_waits = true;
}

void *cuda_new_mark(device *d) {
    use_own_gpu(as_cuda(d));
    cudaEvent_t mark;
    return record_new_event(&mark, as_cuda(d)->stream) ? nullptr : mark;
}

bool cuda_copy_beside(device *d, int lane, void *mark, const byte_copy *copies, int32_t n_copies) {
    // A call that finds the driver's queue full waits inside the driver, where it can hold up launches.
    constexpr int MAX_QUEUED = 128;
    use_own_gpu(as_cuda(d));
    cudaError_t status =
        mark ? wait_and_destroy(static_cast<cudaEvent_t>(mark)) : cudaErrorInvalidResourceHandle;
    for (int first = 0; !status && first < n_copies; first += MAX_QUEUED)
        status = copy_and_wait(as_cuda(d)->copy_lanes[lane], copies + first,
                               min_int(MAX_QUEUED, n_copies - first));
    if (status)
        log_warning("a copy between the GPU and host memory failed: %s", cudaGetErrorString(status));
    return !status;
}
