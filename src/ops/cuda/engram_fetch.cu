// Brings rows of Engram's tables from the host. Only the GPU knows a decode's tokens, so it hashes them into
// pinned memory. On a second stream the host then gathers the rows, while the layers below run.
#include "ops/cuda/collective_ops.cuh"
#include "ops/cuda/kernels.cuh"
#include "ops/cuda/stream_ops.cuh"
#include "ops/cuda/trained_rows.cuh"
extern "C" {
#include "base/memory.h"
#include "ops/host_table.h"
}

// One for all tables, so that the lowest layer's is served first.
struct Fetcher {
    cudaStream_t stream;
};

namespace {

constexpr int THREADS = 256;

// In pinned memory.
struct Delivery {
    int32_t *request; // how many rows, and then which
    uint8_t *codes, *scales;
};

struct CudaTable : host_table {
    const host_table *stored;
    Delivery delivery;
    cudaEvent_t asked, gathered;
};

CudaTable *table_of(const engram_layer *layer) {
    return static_cast<CudaTable *>(const_cast<host_table *>(layer->table));
}

// A block for each row, and a thread for each column.
__global__ void hash_ngrams(int32_t *table_rows, int32_t *request, const int32_t *ngrams,
                            const __grid_constant__ engram_layer layer) {
    const int column = threadIdx.x, longest = 1 + layer.n_columns / layer.n_heads;
    int64_t first = 0;
    for (int i = 0; i < column; i++)
        first += layer.primes[i];
    let_next_start();
    wait_for_previous();
    uint64_t hash = 0;
    for (int back = 0; back < 2 + column / layer.n_heads; back++)
        hash ^= (uint64_t)__ldcg(ngrams + blockIdx.x * longest + back) * (uint64_t)layer.multipliers[back];
    const int at = blockIdx.x * layer.n_columns + column;
    request[1 + at] = table_rows[at] = first + hash % (uint64_t)layer.primes[column];
    if (at == 0)
        request[0] = gridDim.x * layer.n_columns;
}

void gather_rows(void *pointer) {
    const auto *table = static_cast<const CudaTable *>(pointer);
    const Delivery &to = table->delivery;
    table_gather(to.codes, to.scales, table->stored, to.request + 1, to.request[0]);
}

__global__ void widen_engrams(TrainedWriter out, Delivery in) {
    const int column = (blockIdx.y * THREADS + threadIdx.x) * 4;
    const int64_t at = (int64_t)blockIdx.x * out.width + column;
    let_next_start();
    wait_for_previous();
    if (column >= out.width)
        return;
    __nv_fp8x4_e4m3 codes;
    codes.__x = __ldcv(reinterpret_cast<const uint32_t *>(in.codes + at));
    const uint32_t scale = __ldcv(in.scales + at / MX_GROUP);
    out.store4(blockIdx.x, column, float4(codes) * (scale ? power_of_two(scale) : 0x1p-127f));
}

cudaEvent_t new_event(CudaDevice *d) {
    cudaEvent_t event = nullptr;
    if (CUDA_CHECK(d, cudaEventCreateWithFlags(&event, cudaEventDisableTiming)))
        keep(d, event, [](void *p) { cudaEventDestroy(static_cast<cudaEvent_t>(p)); });
    return event;
}

// A gather that nothing took may still be running when the device closes.
void finish_gathers(void *stream) {
    cudaStreamSynchronize(static_cast<cudaStream_t>(stream));
}

} // namespace

host_table *cuda_load_host_table(device *base, const stored_tensor *values, const stored_tensor *scales,
                                 int64_t n_rows, int32_t width, kaon_error *err) {
    CudaDevice *d = as_cuda(base);
    const auto allocate = [](device *owner, int64_t bytes) { return alloc_record(as_cuda(owner), bytes); };
    const host_table *stored = table_open(d, allocate, values, scales, n_rows, width, err);
    if (!stored)
        return nullptr;
    if (!d->fetcher) {
        d->fetcher = static_cast<Fetcher *>(alloc_record(d, sizeof(Fetcher)));
        if (CUDA_CHECK(d, cudaStreamCreateWithFlags(&d->fetcher->stream, cudaStreamNonBlocking)))
            keep(d, d->fetcher->stream, [](void *p) { cudaStreamDestroy(static_cast<cudaStream_t>(p)); });
    }
    auto *table = static_cast<CudaTable *>(alloc_record(d, sizeof(CudaTable)));
    *table = {*stored, stored, {}, new_event(d), new_event(d)};
    return table;
}

bool cuda_prepare_engram(device *base, const engram_layer *layer, kaon_error *err) {
    CudaDevice *d = as_cuda(base);
    const int64_t n_rows = (int64_t)d->options.max_rows * layer->n_columns,
                  n_codes = n_rows * layer->table->width;
    const int64_t request_bytes = (1 + n_rows) * sizeof(int32_t),
                  bytes = n_codes + request_bytes + n_codes / MX_GROUP;
    auto *memory = static_cast<uint8_t *>(cuda_alloc_host(d, bytes));
    if (!memory)
        return refuse_as(err, KAON_FAILED, "", "cannot pin %.2f GiB of host memory for Engram's rows",
                         to_gib(bytes));
    table_of(layer)->delivery = {reinterpret_cast<int32_t *>(memory + n_codes), memory,
                                 memory + n_codes + request_bytes};
    keep(d, d->fetcher->stream, finish_gathers);
    return true;
}

void cuda_fetch_engrams(device *base, int32_t *table_rows, const int32_t *ngrams, const engram_layer *layer,
                        int32_t n_rows) {
    CudaDevice *d = as_cuda(base);
    CudaTable *table = table_of(layer);
    const cudaStream_t beside = d->fetcher->stream;
    launch(d, hash_ngrams, {dim3(n_rows), layer->n_columns}, table_rows, table->delivery.request, ngrams,
           *layer);
    CUDA_CHECK(d, cudaEventRecord(table->asked, d->stream));
    CUDA_CHECK(d, cudaStreamWaitEvent(beside, table->asked));
    CUDA_CHECK(d, cudaLaunchHostFunc(beside, gather_rows, table));
    CUDA_CHECK(d, cudaEventRecord(table->gathered, beside));
    if (captures_pause(d))
        CUDA_CHECK(d, cudaStreamWaitEvent(d->stream, table->gathered));
}

void cuda_take_engrams(device *base, activation *out, unsigned feeds, const int32_t *,
                       const engram_layer *layer, int32_t n_rows) {
    CudaDevice *d = as_cuda(base);
    const CudaTable *table = table_of(layer);
    if (!captures_pause(d))
        CUDA_CHECK(d, cudaStreamWaitEvent(d->stream, table->gathered));
    launch(d, widen_engrams,
           {.blocks = dim3(n_rows, ceil_div(out->width, 4 * THREADS)), .threads = THREADS, .overlaps = false},
           TrainedWriter(out, feeds), table->delivery);
}
