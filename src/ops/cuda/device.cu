// The CUDA device: memory, launches, fences and graphs.
#include "ops/cuda/collective_ops.cuh"
#include "ops/cuda/kernels.cuh"
#include "ops/cuda/one_launch.cuh"
#include "ops/cuda/pooled_ops.cuh"
#include "ops/cuda/products.cuh"
#include "ops/cuda/stream_ops.cuh"
#include "ops/cuda/window_ops.cuh"
extern "C" {
#include "base/memory.h"
#include "ops/backends.h"
#include "ops/cuda/upload.h"
}

#include <cstdio>
#include <dlfcn.h>
#include <initializer_list>

// Something that the device releases when it closes.
struct Allocation {
    void *pointer;
    void (*release)(void *);
    Allocation *next;
};

void *keep(CudaDevice *d, void *pointer, void (*release)(void *)) {
    auto *kept = static_cast<Allocation *>(xmalloc(sizeof(Allocation)));
    *kept = {pointer, release, d->allocations};
    d->allocations = kept;
    return pointer;
}

bool cuda_check(CudaDevice *d, cudaError_t status, const char *what) {
    if (status != cudaSuccess && d->lost.status == KAON_OK)
        error_set(&d->lost, KAON_FAILED, "", "the GPU failed: %s, in %s", cudaGetErrorString(status), what);
    return status == cudaSuccess;
}

static bool still_alive(CudaDevice *d, kaon_error *err) {
    if (d->lost.status != KAON_OK)
        *err = d->lost;
    return d->lost.status == KAON_OK;
}

void *alloc_record(CudaDevice *d, size_t bytes) {
    // A tensor map inside a record must be aligned.
    constexpr size_t ALIGNMENT = alignof(CUtensorMap);
    char *block = static_cast<char *>(keep(d, xcalloc(1, bytes + ALIGNMENT), free));
    return block + -reinterpret_cast<uintptr_t>(block) % ALIGNMENT;
}

void *alloc_on_device(CudaDevice *d, int64_t bytes) {
    void *pointer;
    if (cudaMalloc(&pointer, max_i64(bytes, 1)) == cudaSuccess)
        return keep(d, pointer, [](void *p) { cudaFree(p); });
    cudaGetLastError();
    return nullptr;
}

void *alloc_zeroed(CudaDevice *d, int64_t bytes) {
    void *pointer = alloc_on_device(d, bytes);
    if (pointer)
        CUDA_CHECK(d, cudaMemsetAsync(pointer, 0, bytes, d->stream));
    return pointer;
}

bool reserve_scratch(CudaDevice *d, int64_t bytes, kaon_error *err) {
    if (bytes <= d->scratch_bytes)
        return true;
    CUDA_CHECK(d, cudaFree(d->scratch));
    d->scratch = nullptr;
    d->scratch_bytes = 0;
    if (cudaMalloc(&d->scratch, bytes) != cudaSuccess)
        return refuse_as(err, KAON_FAILED, "", "the GPU has no room for %.2f GiB of scratch memory",
                         to_gib(bytes));
    d->scratch_bytes = bytes;
    return true;
}

void *open_toolkit_library(const char *name, kaon_error *err) {
    char path[256];
    for (const char *folder : {"", "/usr/local/cuda/lib64/", "/usr/local/cuda/extras/CUPTI/lib64/"}) {
        snprintf(path, sizeof path, "%slib%s.so.%d", folder, name, CUDART_VERSION / 1000);
        if (void *library = dlopen(path, RTLD_LAZY | RTLD_LOCAL))
            return library;
    }
    error_set(err, KAON_FAILED, "",
              "cannot load lib%s.so.%d: install the CUDA toolkit of that version from "
              "https://developer.nvidia.com/cuda-downloads, or add its folder to LD_LIBRARY_PATH",
              name, CUDART_VERSION / 1000);
    return nullptr;
}

CUtensorMap tile_map(CudaDevice *d, const void *base, int value_bytes, int64_t rows, int64_t cols,
                     int64_t stride_bytes, int box_rows) {
    // Looked up through the runtime, so that the binary does not link the driver.
    static decltype(&cuTensorMapEncodeTiled) encode;
    CUtensorMap map = {};
    use_own_gpu(d);
    if (!encode && !CUDA_CHECK(d, cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", (void **)&encode,
                                                                   12000, cudaEnableDefault)))
        return map;
    const CUtensorMapDataType type = value_bytes == 1   ? CU_TENSOR_MAP_DATA_TYPE_UINT8
                                     : value_bytes == 2 ? CU_TENSOR_MAP_DATA_TYPE_UINT16
                                                        : CU_TENSOR_MAP_DATA_TYPE_UINT32;
    const cuuint64_t dims[] = {(cuuint64_t)cols, (cuuint64_t)rows}, strides[] = {(cuuint64_t)stride_bytes};
    const cuuint32_t box[] = {128u / value_bytes, (cuuint32_t)box_rows}, steps[] = {1, 1};
    if (encode(&map, type, 2, const_cast<void *>(base), dims, strides, box, steps,
               CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B, CU_TENSOR_MAP_L2_PROMOTION_NONE,
               CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE))
        cuda_check(d, cudaErrorInvalidValue, "cuTensorMapEncodeTiled");
    return map;
}

// A new thread has no GPU. The runtime would give it the first, and the driver's own functions none.
void use_own_gpu(CudaDevice *d) {
    static thread_local int current = -1;
    if (current != d->gpu && cudaSetDevice(d->gpu) == cudaSuccess)
        current = d->gpu;
}

// Kernels that overlap must agree on how an SM divides its memory, so all ask for the most shared memory.
static void configure_once(CudaDevice *d, const void *kernel) {
    constexpr int SLOTS = 1024, MOST_SHARED_BYTES = 227 * 1024;
    static thread_local const void *configured[SLOTS];
    const void *&slot = configured[mix64(reinterpret_cast<uintptr_t>(kernel)) % SLOTS];
    cudaFuncAttributes known;
    if (slot == kernel || !CUDA_CHECK(d, cudaFuncGetAttributes(&known, kernel)))
        return;
    CUDA_CHECK(d, cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                       MOST_SHARED_BYTES - (int)known.sharedSizeBytes));
    CUDA_CHECK(d, cudaFuncSetAttribute(kernel, cudaFuncAttributePreferredSharedMemoryCarveout, 100));
    slot = kernel;
}

void launch_kernel(CudaDevice *d, const void *kernel, const Grid &grid, void **args) {
    if (d->is_recording)
        launch_recorded(d);
    use_own_gpu(d);
    configure_once(d, kernel);
    cudaLaunchAttribute attributes[2] = {};
    cudaLaunchConfig_t config = {grid.blocks, dim3(grid.threads), (size_t)grid.shared_bytes,
                                 d->stream,   attributes,         0};
    if (grid.overlaps && !d->next_waits) {
        attributes[config.numAttrs].id = cudaLaunchAttributeProgrammaticStreamSerialization;
        attributes[config.numAttrs++].val.programmaticStreamSerializationAllowed = 1;
    }
    if (grid.cluster > 1) {
        attributes[config.numAttrs].id = cudaLaunchAttributeClusterDimension;
        attributes[config.numAttrs++].val.clusterDim = {(unsigned)grid.cluster, 1, 1};
    }
    d->next_waits = false;
    const cudaError_t status = cudaLaunchKernelExC(&config, kernel, args);
    const char *name = "a launch";
    if (status != cudaSuccess)
        cudaFuncGetName(&name, kernel);
    cuda_check(d, status, name);
}

static void cuda_close(device *base) {
    CudaDevice *d = as_cuda(base);
    use_own_gpu(d);
    // The loss of a rank ends the process, and only that ends NCCL's kernels.
    if (may_never_drain(d))
        return;
    cudaStreamSynchronize(d->stream);
    uploader_free(d->uploader);
    blas_close(d->blas);
    while (Allocation *first = d->allocations) {
        d->allocations = first->next;
        first->release(first->pointer);
        free(first);
    }
    cudaFree(d->scratch);
    for (cudaEvent_t fence : d->fences)
        cudaEventDestroy(fence);
    for (cudaStream_t lane : d->copy_lanes)
        cudaStreamDestroy(lane);
    cudaStreamDestroy(d->stream);
    free(d);
}

static int64_t cuda_free_bytes(device *d) {
    size_t free_bytes = 0, total;
    CUDA_CHECK(as_cuda(d), cudaMemGetInfo(&free_bytes, &total));
    return (int64_t)free_bytes;
}

static void *cuda_alloc(device *d, int64_t bytes) {
    auto address = reinterpret_cast<int64_t>(alloc_on_device(as_cuda(d), bytes + CACHE_ALIGNMENT));
    return reinterpret_cast<void *>(round_up_i64(address, CACHE_ALIGNMENT));
}

static bool cuda_finish_loading(device *base, kaon_error *err) {
    CudaDevice *d = as_cuda(base);
    uploader_free(d->uploader);
    d->uploader = nullptr;
    CUDA_CHECK(d, cudaStreamSynchronize(d->stream));
    return still_alive(d, err);
}

static void cuda_set_fence(device *base, int fence) {
    CudaDevice *d = as_cuda(base);
    CUDA_CHECK(d, cudaEventRecord(d->fences[fence], d->stream));
}

static bool cuda_wait_fence(device *base, int fence, kaon_error *err) {
    CudaDevice *d = as_cuda(base);
    use_own_gpu(d);
    if (d->collectives)
        await_with_ranks(d, d->fences[fence]);
    else
        CUDA_CHECK(d, cudaEventSynchronize(d->fences[fence]));
    return still_alive(d, err);
}

static void cuda_begin_capture(device *base) {
    CudaDevice *d = as_cuda(base);
    CUDA_CHECK(d, cudaStreamBeginCapture(d->stream, cudaStreamCaptureModeRelaxed));
}

cudaGraphExec_t finish_graph(CudaDevice *d) {
    cudaGraph_t graph;
    cudaGraphExec_t runnable;
    if (!CUDA_CHECK(d, cudaStreamEndCapture(d->stream, &graph)))
        return nullptr;
    const bool made = CUDA_CHECK(d, cudaGraphInstantiate(&runnable, graph, 0));
    CUDA_CHECK(d, cudaGraphDestroy(graph));
    if (!made)
        return nullptr;
    CUDA_CHECK(d, cudaGraphUpload(runnable, d->stream));
    keep(d, runnable, [](void *p) { cudaGraphExecDestroy(static_cast<cudaGraphExec_t>(p)); });
    return runnable;
}

struct Capture {
    Pause *pauses;
    cudaGraphExec_t rest;
};

static void *cuda_end_capture(device *base) {
    CudaDevice *d = as_cuda(base);
    auto *capture = static_cast<Capture *>(alloc_record(d, sizeof(Capture)));
    *capture = {take_pauses(d), finish_graph(d)};
    return capture;
}

static void cuda_replay(device *base, void *graph) {
    CudaDevice *d = as_cuda(base);
    const auto *capture = static_cast<const Capture *>(graph);
    run_pauses(d, capture->pauses);
    CUDA_CHECK(d, cudaGraphLaunch(capture->rest, d->stream));
    d->next_waits = true;
}

static constexpr device_ops make_ops() {
    device_ops ops = {};
    ops.close = cuda_close;
    ops.free_bytes = cuda_free_bytes;
    ops.alloc = cuda_alloc;
    ops.alloc_host = cuda_alloc_host;
    ops.copy = cuda_copy;
    ops.new_mark = cuda_new_mark;
    ops.copy_beside = cuda_copy_beside;
    ops.load_matrix = cuda_load_matrix;
    ops.load_experts = cuda_load_experts;
    ops.new_activation = cuda_new_activation;
    ops.prepare_delta = cuda_prepare_delta;
    ops.finish_loading = cuda_finish_loading;
    ops.write_rows = cuda_write_rows;
    ops.read_rows = cuda_read_rows;
    ops.set_fence = cuda_set_fence;
    ops.wait_fence = cuda_wait_fence;
    ops.begin_capture = cuda_begin_capture;
    ops.end_capture = cuda_end_capture;
    ops.replay = cuda_replay;
    ops.begin_profile = cuda_begin_profile;
    ops.end_profile = cuda_end_profile;
    ops.prepare_mixture = cuda_prepare_mixture;
    ops.route = cuda_route;
    ops.run_experts = cuda_run_experts;
    ops.route_and_run = cuda_route_and_run;
    ops.prepare_branch = cuda_prepare_branch;
    ops.begin_branch = cuda_begin_branch;
    ops.end_branch = cuda_end_branch;
    ops.join_branch = cuda_join_branch;
    ops.begin_one_launch = cuda_begin_one_launch;
    ops.end_one_launch = cuda_end_one_launch;
    ops.prepare_collective = cuda_prepare_collective;
    ops.connect_ranks = cuda_connect_ranks;
    ops.sum_ranks = cuda_sum_ranks;
    ops.join_ranks = cuda_join_ranks;
    ops.embed_held = cuda_embed_held;
    ops.embed = cuda_embed;
    ops.add_norm = cuda_add_norm;
    ops.gather = cuda_gather;
    ops.take_columns = cuda_take_columns;
    ops.add_rows = cuda_add_rows;
    ops.write_sigmoids = cuda_write_sigmoids;
    ops.mix_norm = cuda_mix_norm;
    ops.linear_gated = cuda_linear_gated;
    ops.linear = cuda_linear;
    ops.linear_pair = cuda_linear_pair;
    ops.linear_groups = cuda_linear_groups;
    ops.linear_swiglu = cuda_linear_swiglu;
    ops.prepare_streams = cuda_prepare_streams;
    ops.begin_streams = cuda_begin_streams;
    ops.add_to_streams = cuda_add_to_streams;
    ops.read_streams = cuda_read_streams;
    ops.average_streams = cuda_average_streams;
    ops.load_host_table = cuda_load_host_table;
    ops.prepare_engram = cuda_prepare_engram;
    ops.recall_classes = cuda_recall_classes;
    ops.fetch_engrams = cuda_fetch_engrams;
    ops.take_engrams = cuda_take_engrams;
    ops.add_engrams = cuda_add_engrams;
    ops.delta_net = cuda_delta_net;
    ops.channel_delta = cuda_channel_delta;
    ops.delta_fold = cuda_delta_fold;
    ops.prepare_attention = cuda_prepare_attention;
    ops.attention = cuda_attention;
    ops.prepare_latent = cuda_prepare_latent;
    ops.write_latents = cuda_write_latents;
    ops.latent_attention = cuda_latent_attention;
    ops.prepare_index = cuda_prepare_index;
    ops.select_keys = cuda_select_keys;
    ops.score_keys = cuda_score_keys;
    ops.best_keys = cuda_best_keys;
    ops.admits_index = cuda_admits_index;
    ops.index_at_once = cuda_index_at_once;
    ops.prepare_pooling = cuda_prepare_pooling;
    ops.pool_rows = cuda_pool_rows;
    ops.write_pooled_keys = cuda_write_pooled_keys;
    ops.prepare_pooled_index = cuda_prepare_pooled_index;
    ops.select_pooled = cuda_select_pooled;
    ops.prepare_window = cuda_prepare_window;
    ops.window_attention = cuda_window_attention;
    ops.write_window = cuda_write_window;
    ops.cut_stretches = cuda_cut_stretches;
    ops.find_tainted = cuda_find_tainted;
    ops.sample = cuda_sample;
    ops.argmax = cuda_argmax;
    ops.new_screen = cuda_new_screen;
    ops.best_tokens = cuda_best_tokens;
    ops.apply_rule = cuda_apply_rule;
    return ops;
}

// A host's ranks take the GPUs that they see in turn.
static bool choose_gpu(int *number, cudaDeviceProp *gpu, int place_on_host, kaon_error *err) {
    int driver = 0, n_gpus = 0;
    if (cudaDriverGetVersion(&driver) != cudaSuccess || driver == 0)
        return refuse(err, "no NVIDIA driver is loaded");
    cudaError_t status = cudaGetDeviceCount(&n_gpus);
    *number = place_on_host % max_int(n_gpus, 1);
    status = status ? status : cudaGetDeviceProperties(gpu, *number);
    if (status == cudaErrorInsufficientDriver)
        return refuse(err, "the NVIDIA driver supports CUDA %d.%d, and this binary needs %d.0 or later",
                      driver / 1000, driver % 1000 / 10, CUDART_VERSION / 1000);
    if (status != cudaSuccess)
        return refuse(err, "no usable GPU: %s", cudaGetErrorString(status));
    if (gpu->major != 9 || gpu->minor != 0)
        return refuse(err, "%s has compute capability %d.%d, and Kaon's kernels need Hopper (9.0)", gpu->name,
                      gpu->major, gpu->minor);
    return true;
}

bool cuda_device_present(kaon_error *err) {
    cudaDeviceProp gpu;
    int number;
    return choose_gpu(&number, &gpu, 0, err);
}

static uint64_t card_of(const cudaUUID_t &uuid) {
    uint64_t halves[2];
    memcpy(halves, uuid.bytes, sizeof halves);
    return mix64(mix64(halves[0]) ^ halves[1]) | 1;
}

device *cuda_device_open(const device_options *options, kaon_error *err) {
    static constexpr device_ops ops = make_ops();
    cudaDeviceProp gpu;
    int number;
    if (!choose_gpu(&number, &gpu, options->place_on_host, err))
        return nullptr;
    auto *d = static_cast<CudaDevice *>(xcalloc(1, sizeof(CudaDevice)));
    d->ops = &ops;
    d->kind = DEVICE_CUDA;
    d->options = *options;
    d->total_bytes = (int64_t)gpu.totalGlobalMem;
    d->card = card_of(gpu.uuid);
    d->gpu = number;
    d->n_sms = options->n_sms ? options->n_sms : gpu.multiProcessorCount;
    use_own_gpu(d);
    collectives_open(d);
    snprintf(d->name, sizeof d->name, "%.90s", gpu.name);
    CUDA_CHECK(d, cudaStreamCreateWithFlags(&d->stream, cudaStreamNonBlocking));
    for (cudaStream_t &lane : d->copy_lanes)
        CUDA_CHECK(d, cudaStreamCreateWithFlags(&lane, cudaStreamNonBlocking));
    for (cudaEvent_t &fence : d->fences)
        CUDA_CHECK(d, cudaEventCreateWithFlags(&fence, cudaEventDisableTiming));
    if (!recorder_open(d))
        cuda_check(d, cudaErrorMemoryAllocation, "the counter of one-launch layers");
    if (still_alive(d, err))
        return d;
    cuda_close(d);
    return nullptr;
}
