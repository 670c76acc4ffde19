// Brings rows of Engram's tables from the host. Only the GPU knows a decode's tokens, so it hashes them and
// orders the rows from a courier, which gathers them while the layers below run.
#include "ops/cuda/hopper.cuh"
#include "ops/cuda/kernels.cuh"
#include "ops/cuda/stream_ops.cuh"
#include "ops/cuda/trained_rows.cuh"
extern "C" {
#include "base/memory.h"
#include "ops/host_table.h"
#include "ops/table_courier.h"
}

namespace {

constexpr int THREADS = 256, HASHING_THREADS = 1024;
// A prefill's rows may all have to come from a slow disk.
constexpr uint64_t PATIENCE_NANOSECONDS = 120'000'000'000;

struct CudaTable : host_table {
    table_mailbox box;  // in pinned memory
    uint32_t *n_orders; // on the device
};

CudaTable *table_of(const engram_layer *layer) {
    return static_cast<CudaTable *>(const_cast<host_table *>(layer->table));
}

// One block, so that it knows when the order is whole. Each thread keeps to one column.
__global__ __launch_bounds__(HASHING_THREADS) void order_engrams(int32_t *table_rows, CudaTable table,
                                                                 const int32_t *ngrams, int n_rows,
                                                                 const __grid_constant__ engram_layer layer) {
    const int column = threadIdx.x % layer.n_columns, longest = 1 + layer.n_columns / layer.n_heads;
    int64_t first = 0;
    for (int i = 0; i < column; i++)
        first += layer.primes[i];
    let_next_start();
    wait_for_previous();
    const uint32_t number = __ldcg(table.n_orders) + 1;
    for (int at = threadIdx.x; at < n_rows * layer.n_columns; at += blockDim.x) {
        const int32_t *classes = ngrams + at / layer.n_columns * longest;
        uint64_t hash = 0;
#pragma unroll
        for (int back = 0; back < MAX_NGRAM; back++)
            if (back < 2 + column / layer.n_heads)
                hash ^= (uint64_t)__ldcg(classes + back) * (uint64_t)layer.multipliers[back];
        table.box.rows[at] = table_rows[at] = first + hash % (uint64_t)layer.primes[column];
    }
    __syncthreads();
    if (threadIdx.x > 0)
        return;
    volatile table_order *order = table.box.order;
    order->n_rows = n_rows * layer.n_columns;
    __threadfence_system();
    order->asked = *table.n_orders = number;
}

// One thread.
__global__ void await_engrams(CudaTable table) {
    let_next_start();
    wait_for_previous();
    const uint32_t number = __ldcg(table.n_orders);
    for (const uint64_t start = nanoseconds(); __ldcv(&table.box.order->answered) != number;)
        if (nanoseconds() - start > PATIENCE_NANOSECONDS)
            __trap();
}

__global__ void widen_engrams(TrainedWriter out, table_mailbox in) {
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

} // namespace

host_table *cuda_load_host_table(device *d, const stored_tensor *values, const stored_tensor *scales,
                                 int64_t n_rows, int32_t width, kaon_error *err) {
    const auto allocate = [](device *owner, int64_t bytes) { return alloc_record(as_cuda(owner), bytes); };
    const host_table *stored = table_open(d, allocate, values, scales, n_rows, width, err);
    if (!stored)
        return nullptr;
    auto *table = static_cast<CudaTable *>(allocate(d, sizeof(CudaTable)));
    *table = {*stored, {stored}};
    return table;
}

bool cuda_prepare_engram(device *base, const engram_layer *layer, kaon_error *err) {
    CudaDevice *d = as_cuda(base);
    CudaTable *table = table_of(layer);
    table_mailbox &box = table->box;
    const int64_t n_rows = (int64_t)d->options.max_rows * layer->n_columns, n_codes = n_rows * table->width;
    const auto pin = [&](auto *&to, int64_t count) {
        return (to = static_cast<decltype(+to)>(cuda_alloc_host(d, count * sizeof *to))) != nullptr;
    };
    table->n_orders = static_cast<uint32_t *>(alloc_zeroed(d, sizeof(uint32_t)));
    d->next_waits = true;
    if (!table->n_orders || !pin(box.order, 1) || !pin(box.rows, n_rows) || !pin(box.codes, n_codes) ||
        !pin(box.scales, n_codes / MX_GROUP))
        return refuse_as(err, KAON_FAILED, "", "cannot pin %.2f GiB of host memory for Engram's rows",
                         to_gib(n_codes));
    *box.order = {};
    table_courier *courier = courier_start(&box, err);
    return courier && keep(d, courier, [](void *p) { courier_stop(static_cast<table_courier *>(p)); });
}

void cuda_fetch_engrams(device *d, int32_t *table_rows, const int32_t *ngrams, const engram_layer *layer,
                        int32_t n_rows) {
    const int n_threads = min_int(n_rows, HASHING_THREADS / layer->n_columns) * layer->n_columns;
    launch(as_cuda(d), order_engrams, {dim3(1), n_threads}, table_rows, *table_of(layer), ngrams, n_rows,
           *layer);
}

void cuda_take_engrams(device *d, activation *out, unsigned feeds, const int32_t *, const engram_layer *layer,
                       int32_t n_rows) {
    launch(as_cuda(d), await_engrams, {dim3(1), 1}, *table_of(layer));
    launch(as_cuda(d), widen_engrams, {dim3(n_rows, ceil_div(out->width, 4 * THREADS)), THREADS},
           TrainedWriter(out, feeds), table_of(layer)->box);
}
