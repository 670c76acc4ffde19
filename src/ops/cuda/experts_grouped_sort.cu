// Sorts the routes by expert and then by row. Every block counts all routes for itself, which is quicker than
// a second launch, and places those of its own rows.
#include "ops/cuda/experts_grouped.cuh"
#include "ops/cuda/rows.cuh"

namespace {

constexpr int THREADS = 1024, MASK_WORDS = 8, BLOCK_ROWS = MASK_WORDS * 32, LOADS = 16;

struct Job {
    SortedRoutes out;
    routes chosen;
    HeldExperts held;
    int n_rows, n_chosen;

    __device__ int expert(int route) const { return held.matrix_of(__ldcg(chosen.experts + route)); }
};

// For each expert that is held.
struct Tables {
    int *before, *rest; // its routes in earlier blocks' rows, and in all others
    uint32_t *masks;    // [MASK_WORDS][experts] the block's rows that chose it
};

__device__ void count_routes(const Tables &tables, const Job &job, int first, int end) {
    const int n_routes = job.n_rows * job.n_chosen;
    for (int start = threadIdx.x; start < n_routes; start += LOADS * THREADS) {
        int experts[LOADS];
#pragma unroll
        for (int i = 0; i < LOADS; i++) {
            const int route = start + i * THREADS;
            experts[i] = route < n_routes ? __ldcg(job.chosen.experts + route) : NO_EXPERT;
        }
#pragma unroll
        for (int i = 0; i < LOADS; i++)
            if (const int expert = job.held.matrix_of(experts[i]); expert != NO_EXPERT)
                atomicAdd((start + i * THREADS < first ? tables.before : tables.rest) + expert, 1);
    }
    for (int route = first + threadIdx.x; route < end; route += THREADS) {
        const int expert = job.expert(route), row = (route - first) / job.n_chosen;
        if (expert != NO_EXPERT)
            atomicOr(tables.masks + row / 32 * job.held.count + expert, 1u << row % 32);
    }
}

// Two counts in one word, so that one scan adds both.
__device__ uint64_t warp_scan(uint64_t x) {
    for (int distance = 1; distance < 32; distance *= 2) {
        const uint64_t below = __shfl_up_sync(WHOLE_WARP, x, distance);
        x += threadIdx.x % 32 >= distance ? below : 0;
    }
    return x;
}

// Returns `total` plus the earlier threads' values, and adds all to `total`.
__device__ uint64_t block_scan(uint64_t x, uint64_t &total) {
    __shared__ uint64_t warp_totals[THREADS / 32];
    const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
    const uint64_t within = warp_scan(x);
    if (lane == 31)
        warp_totals[warp] = within;
    __syncthreads();
    const uint64_t warps = warp_scan(warp_totals[lane]);
    const uint64_t start = total + __shfl_sync(WHOLE_WARP, warps, warp) - warp_totals[warp] + within - x;
    total += __shfl_sync(WHOLE_WARP, warps, 31);
    __syncthreads();
    return start;
}

// An expert's runs are as equal as whole steps allow. `before` becomes the slot of the block's first route.
__device__ void list_runs(const Tables &tables, const Job &job) {
    uint64_t total = 0;
    for (int expert = threadIdx.x; expert < round_up(job.held.count, THREADS); expert += THREADS) {
        const int n_slots = expert < job.held.count ? tables.before[expert] + tables.rest[expert] : 0;
        const int n_steps = (n_slots + RUN_STEP - 1) / RUN_STEP;
        const int n_runs = (n_slots + job.out.run_limit - 1) / job.out.run_limit;
        const uint64_t start = block_scan((uint64_t)n_runs << 32 | n_slots, total);
        const int first_slot = (int)start, first_run = start >> 32;
        if (n_slots)
            tables.before[expert] += first_slot;
        for (int i = blockIdx.x; i < n_runs; i += gridDim.x) {
            const auto edge = [&](int run) {
                return min((run * (n_steps / n_runs) + min(run, n_steps % n_runs)) * RUN_STEP, n_slots);
            };
            job.out.runs[first_run + i] = {expert, first_slot + edge(i), edge(i + 1) - edge(i), n_runs == 1};
        }
    }
    if (blockIdx.x == 0 && threadIdx.x < MAX_PRODUCTS)
        job.out.claims[threadIdx.x] = 0;
    if (blockIdx.x == 0 && threadIdx.x == 0)
        *job.out.n_runs = total >> 32, *job.out.n_slots = (int)total;
}

__device__ void place_routes(const Tables &tables, const Job &job, int first, int end) {
    for (int route = first + threadIdx.x; route < end; route += THREADS) {
        const int expert = job.expert(route), row = (route - first) / job.n_chosen;
        const float weight = job.out.slot_weights ? __ldcg(job.chosen.weights + route) : 0;
        int slot = NO_SLOT;
        if (expert != NO_EXPERT) {
            const uint32_t *masks = tables.masks + expert;
            slot = tables.before[expert] + __popc(masks[row / 32 * job.held.count] & ((1u << row % 32) - 1));
            for (int word = 0; word < row / 32; word++)
                slot += __popc(masks[word * job.held.count]);
            job.out.slot_rows[slot] = blockIdx.x * BLOCK_ROWS + row;
            if (job.out.slot_weights)
                job.out.slot_weights[slot] = weight;
        }
        job.out.route_slots[route] = slot;
    }
}

__global__ __launch_bounds__(THREADS) void sort_by_expert(const Job job) {
    extern __shared__ int words[];
    const Tables tables = {words, words + job.held.count,
                           reinterpret_cast<uint32_t *>(words + 2 * job.held.count)};
    const int first = blockIdx.x * BLOCK_ROWS * job.n_chosen;
    const int end = min(first + BLOCK_ROWS * job.n_chosen, job.n_rows * job.n_chosen);
    let_next_start();
    for (int i = threadIdx.x; i < (2 + MASK_WORDS) * job.held.count; i += THREADS)
        words[i] = 0;
    __syncthreads();
    wait_for_previous();
    count_routes(tables, job, first, end);
    __syncthreads();
    list_runs(tables, job);
    __syncthreads();
    place_routes(tables, job, first, end);
}

} // namespace

void sort_routes(CudaDevice *d, const SortedRoutes &out, const ExpertWork &work) {
    const mixture_layer &layer = *work.layer;
    const int shared_bytes = (2 + MASK_WORDS) * layer.gate_up->count * sizeof(int);
    launch(d, sort_by_expert, {dim3(ceil_div(work.n_rows, BLOCK_ROWS)), THREADS, shared_bytes},
           Job{out, work.chosen, HeldExperts(&layer), work.n_rows, layer.n_chosen});
}
