// How a grouped product's operands reach shared memory. One warp claims tasks and copies their weights, and
// three gather the rows. The math warps take each task's stages from a ring.
#pragma once
#include "ops/cuda/cluster_copy.cuh"
#include "ops/cuda/experts_grouped.cuh"
#include "ops/cuda/rows.cuh"
#include "ops/cuda/thread_copies.cuh"

constexpr int MATH_WARPS = 8, GATHER_WARPS = 3, GATHER_THREADS = GATHER_WARPS * 32;
constexpr int STAGING_TOKENS = 64, MAX_STAGES = 8;
constexpr int ROW_ROOM = 2 * GATHER_THREADS; // holds the longest run

struct GroupedProduct {
    TiledMatrices w;
    TiledRows in;
    SortedRoutes sorted;
    unsigned *claims;
    int first_slab, n_slabs;
    int n_stages, stage_bytes;
    bool is_gate_up; // it finds its rows through the slots, and writes `hidden`; else `results`
    HiddenRule rule;
    TiledRows hidden;
    SlabResults results;
};

// A stage is a piece of each of a slab's tiles, the scales of FP8, and slices of 128 bytes of each row.
template <scaled_format FORMAT>
struct StageShape {
    static constexpr bool FP8 = FORMAT == SCALED_FP8_BLOCKS;
    static constexpr int PER_TILE = FORMAT == UNSCALED ? 2 : 1, SLICES = FORMAT == SCALED_MXFP4 ? 2 : 1;
    static constexpr int PIECE_BYTES = tile_bytes(FORMAT) / PER_TILE;
    static constexpr int W_SCALES = SLAB_TILES * PIECE_BYTES, X_SCALES = W_SCALES + 1024;
    static constexpr int ROWS = W_SCALES + (FP8 ? 2048 : 0);
    static_assert(ROWS % 1024 == 0, "swizzled rows must be aligned");
};

struct alignas(16) Task {
    int expert, first_slot, n_slots; // no slots: the block is done
    int16_t slab, is_only_run;
};

struct alignas(1024) GroupedMemory {
    uint8_t staging[2][STAGING_TOKENS * 128]; // for each math warpgroup
    Task tasks[2];
    int rows[2][ROW_ROOM];
    uint64_t posted[2], taken[2], full[MAX_STAGES], empty[MAX_STAGES];
};

// A warp's place in the ring, which follows the GroupedMemory, and in the block's series of tasks.
struct RingCursor {
    GroupedMemory &memory;
    int stage = 0, parity = 0, n_tasks = 0;

    __device__ uint32_t address(const GroupedProduct &job) const {
        return shared_address(&memory + 1) + stage * job.stage_bytes;
    }
    __device__ uint32_t full() const { return shared_address(memory.full + stage); }
    __device__ uint32_t empty() const { return shared_address(memory.empty + stage); }
    __device__ void wait_full() const { barrier_wait(full(), parity); }
    __device__ void wait_empty() const { barrier_wait(empty(), parity ^ 1); }
    __device__ void free_stage() const {
        if (elect_one())
            barrier_arrive(empty());
    }
    __device__ void advance(const GroupedProduct &job) {
        if (++stage == job.n_stages)
            stage = 0, parity ^= 1;
    }

    __device__ Task wait_task() const {
        barrier_wait(shared_address(memory.posted + n_tasks % 2), n_tasks / 2 % 2);
        return memory.tasks[n_tasks % 2];
    }
    __device__ void free_task() {
        barrier_arrive(shared_address(memory.taken + n_tasks % 2));
        n_tasks++;
    }
};

__device__ inline void init_ring(GroupedMemory &memory) {
    if (threadIdx.x < MAX_STAGES) {
        barrier_init(shared_address(memory.full + threadIdx.x), 1 + GATHER_THREADS);
        barrier_init(shared_address(memory.empty + threadIdx.x), MATH_WARPS);
    }
    if (threadIdx.x < 2) {
        barrier_init(shared_address(memory.posted + threadIdx.x), 32);
        barrier_init(shared_address(memory.taken + threadIdx.x), (MATH_WARPS + GATHER_WARPS) * 32);
    }
    fence_async_proxy();
    __syncthreads();
}

// A slab that reaches past the matrix repeats the last tile, and nobody reads those results.
__device__ inline int tile_row(const GroupedProduct &job, const Task &task, int tile) {
    return min(task.slab * SLAB_TILES + tile, job.w.tiles_down - 1);
}

// The task's stages from `first` to `end`.
template <scaled_format FORMAT>
__device__ void copy_weights(const GroupedProduct &job, RingCursor &ring, const Task &task, int first,
                             int end) {
    using Shape = StageShape<FORMAT>;
    const uint64_t policy = task.is_only_run ? policy_evict_first() : policy_evict_normal();
    const uint8_t *matrix = job.w.tiles + job.w.tile_index(task.expert, 0, 0) * tile_bytes(FORMAT);
    const int n_pieces = job.w.tiles_across * Shape::PER_TILE;
#pragma unroll 1
    for (int k = first; k < end; k++, ring.advance(job)) {
        ring.wait_empty();
        if (!elect_one())
            continue;
        barrier_expect(ring.full(), SLAB_TILES * Shape::PIECE_BYTES);
#pragma unroll
        for (int tile = 0; tile < SLAB_TILES; tile++)
            copy_bytes(ring.address(job) + tile * Shape::PIECE_BYTES,
                       matrix + int64_t(tile_row(job, task, tile) * n_pieces + k) * Shape::PIECE_BYTES,
                       Shape::PIECE_BYTES, ring.full(), policy);
    }
}

// Finding a task takes three loads, each of which needs the one before. Tasks are claimed in order, so those
// that share weights or rows run at about the same time and meet in L2.
class NextTask {
    const GroupedProduct &job;
    const int lane = threadIdx.x % 32, n_tasks = __ldcg(job.sorted.n_runs) * job.n_slabs;
    int index = (int)blockIdx.x - (int)gridDim.x; // claims count from the end of the blocks' first tasks
    int rows[ROW_ROOM / 32];
    Run run;

  public:
    __device__ explicit NextTask(const GroupedProduct &job) : job(job) {}

    __device__ void claim() {
        if (lane == 0)
            index = atomicInc(job.claims, UINT32_MAX);
    }

    __device__ void load_run() {
        index = gridDim.x + __shfl_sync(WHOLE_WARP, index, 0);
        run = {};
        if (index < n_tasks)
            reinterpret_cast<int4 &>(run) =
                __ldcg(reinterpret_cast<const int4 *>(job.sorted.runs + index / job.n_slabs));
    }

    __device__ void load_rows() {
#pragma unroll
        for (int i = 0; i < COUNT_OF(rows); i++) {
            const int token = i * 32 + lane, slot = run.first_slot + token;
            rows[i] = job.is_gate_up && token < run.n_slots ? __ldcg(job.sorted.slot_rows + slot) : slot;
        }
    }

    __device__ Task post(RingCursor &ring) const {
        const auto uniform = [](int x) { return __shfl_sync(WHOLE_WARP, x, 0); };
        const Task task = {uniform(run.expert), run.first_slot, uniform(run.n_slots),
                           int16_t(job.first_slab + index % job.n_slabs), int16_t(uniform(run.is_only))};
        const int place = ring.n_tasks % 2;
        barrier_wait(shared_address(ring.memory.taken + place), (ring.n_tasks++ / 2 + 1) % 2);
#pragma unroll
        for (int i = 0; i < COUNT_OF(rows); i++)
            ring.memory.rows[place][i * 32 + lane] = rows[i];
        if (lane == 0)
            ring.memory.tasks[place] = task;
        barrier_arrive(shared_address(ring.memory.posted + place));
        return task;
    }
};

// The next task is found during the last stages of each.
template <scaled_format FORMAT>
__device__ void lead_tasks(const GroupedProduct &job, RingCursor ring) {
    const int end = job.w.tiles_across * StageShape<FORMAT>::PER_TILE, gap = min(end / 3, 2);
    NextTask next(job);
    next.load_run();
    next.load_rows();
    for (Task task; (task = next.post(ring)).n_slots;) {
        copy_weights<FORMAT>(job, ring, task, 0, end - 3 * gap);
        next.claim();
        copy_weights<FORMAT>(job, ring, task, end - 3 * gap, end - 2 * gap);
        next.load_run();
        copy_weights<FORMAT>(job, ring, task, end - 2 * gap, end - gap);
        next.load_rows();
        copy_weights<FORMAT>(job, ring, task, end - gap, end);
    }
}

// A predicate keeps these out of branches.
__device__ inline void gather_chunk(uint32_t to, const void *from, bool wanted) {
    asm volatile("{.reg .pred p; setp.ne.u32 p, %2, 0;"
                 " @p cp.async.cg.shared.global.L2::256B [%0], [%1], 16;}" ::"r"(to),
                 "l"(from), "r"(int{wanted})
                 : "memory");
}

__device__ inline void gather_float(uint32_t to, const float *from, bool wanted) {
    asm volatile("{.reg .pred p; setp.ne.u32 p, %2, 0;"
                 " @p cp.async.ca.shared.global [%0], [%1], 4;}" ::"r"(to),
                 "l"(from), "r"(int{wanted})
                 : "memory");
}

// A copy is slow to release the registers of its address. After an integer addition, ptxas moves all
// addresses through one pair, and each copy waits for the last. Below 2^53, adding them as doubles gives the
// same bits.
template <class T>
__device__ void advance_in_place(const T *&address, int count) {
    asm volatile("add.f64 %0, %0, %1;" : "+l"(address) : "l"(count * sizeof(T)));
}

// A thread's share of an FP8 task's scales. The weights' land as one for each row, or as two for each tile.
template <class Shape>
class ScaleGather {
    static constexpr int PASSES = (longest_run(SCALED_FP8_BLOCKS) + GATHER_THREADS - 1) / GATHER_THREADS;
    const int thread = computed_now(threadIdx.x - MATH_WARPS * 32);
    const float *x_scales[PASSES], *w_scales;

  public:
    __device__ ScaleGather(const GroupedProduct &job, const Task &task, const int *rows) {
#pragma unroll
        for (int i = 0; i < PASSES; i++)
            x_scales[i] = job.in.scales + rows[i * GATHER_THREADS + thread];
        const bool by_row = job.w.format == SCALED_FP8_ROWS;
        const int64_t down =
            (int64_t)task.expert * job.w.tiles_down + tile_row(job, task, by_row ? thread / 16 : thread / 2);
        w_scales = job.w.scales +
                   (by_row ? down * TILE_ROWS + thread % 16 * 4 : down * job.w.tiles_across * 2 + thread % 2);
    }

    __device__ void start(const GroupedProduct &job, int n_tokens, uint32_t stage) const {
        const bool by_row = job.w.format == SCALED_FP8_ROWS;
#pragma unroll
        for (int i = 0; i < PASSES; i++)
            gather_float(stage + Shape::X_SCALES + (i * GATHER_THREADS + thread) * 4, x_scales[i],
                         i * GATHER_THREADS + thread < n_tokens);
        gather_float(stage + Shape::W_SCALES + thread * 4, w_scales, !by_row && thread < 2 * SLAB_TILES);
        gather_chunk(stage + Shape::W_SCALES + thread * 16, w_scales, by_row && thread < SLAB_ROWS / 4);
    }

    __device__ void advance(const GroupedProduct &job) {
#pragma unroll
        for (int i = 0; i < PASSES; i++)
            advance_in_place(x_scales[i], job.in.scale_stride);
        advance_in_place(w_scales, job.w.format == SCALED_FP8_ROWS ? 0 : 2);
    }
};

// Eight threads take a row. Rows past the run's end keep old bytes, which reach only sums that are dropped.
template <scaled_format FORMAT, int LONGEST>
__device__ void gather_rows(const GroupedProduct &job, RingCursor ring) {
    using Shape = StageShape<FORMAT>;
    constexpr int PASS_ROWS = GATHER_THREADS / 8, PASSES = (LONGEST + PASS_ROWS - 1) / PASS_ROWS;
    static_assert(PASSES * PASS_ROWS <= ROW_ROOM);
    const int chunk = threadIdx.x % 8, first_token = (threadIdx.x - MATH_WARPS * 32) / 8;
    wait_for_previous();
    for (int n_tokens; (n_tokens = __shfl_sync(WHOLE_WARP, ring.wait_task().n_slots, 0));) {
        const int *rows = ring.memory.rows[ring.n_tasks % 2];
        ScaleGather<Shape> scales(job, ring.memory.tasks[ring.n_tasks % 2], rows);
        const uint8_t *from[PASSES];
#pragma unroll
        for (int i = 0; i < PASSES; i++)
            from[i] =
                job.in.values + (int64_t)rows[first_token + i * PASS_ROWS] * job.in.row_bytes + chunk * 16;
        ring.free_task();
#pragma unroll 1
        for (int k = 0; k < job.w.tiles_across * Shape::PER_TILE; k++, ring.advance(job)) {
            const int n_left = computed_now(n_tokens - first_token);
            uint32_t to[2][Shape::SLICES]; // the swizzle repeats after two passes
#pragma unroll
            for (int i = 0; i < 2 * Shape::SLICES; i++)
                to[i % 2][i / 2] =
                    computed_now(ring.address(job) + Shape::ROWS + i / 2 * job.sorted.run_limit * 128 +
                                 swizzled_chunk(first_token + i % 2 * PASS_ROWS, chunk));
            ring.wait_empty();
            if constexpr (Shape::FP8)
                scales.start(job, n_tokens, ring.address(job));
#pragma unroll
            for (int i = 0; i < PASSES; i++) {
                if (i % 6 == 3 && i * PASS_ROWS >= n_tokens)
                    break;
#pragma unroll
                for (int slice = 0; slice < Shape::SLICES; slice++)
                    gather_chunk(to[i % 2][slice] + i / 2 * 2 * PASS_ROWS * 128, from[i] + slice * 128,
                                 i * PASS_ROWS < n_left);
            }
            arrive_when_copied(ring.full());
#pragma unroll
            for (const uint8_t *&address : from)
                advance_in_place(address, Shape::SLICES * 128);
            if constexpr (Shape::FP8)
                scales.advance(job);
        }
    }
    finish_copies();
}
