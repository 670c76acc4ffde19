// Runs a program of stages in one kernel, with a resident block on each SM.
//
// A resident block takes its share of each stage's blocks in turn, and then adds one to a counter. It does so
// only once the stages before have ended, so the count alone tells how far the launch has got. The last
// arrival wraps it to 0, and a launch looks at it only after the kernel before has ended: no count is ever
// stale. Blocks wait for each other, and all do become resident: earlier kernels end without them, a later
// one starts only when all of them have, and no second stream runs beside them.
#include "ops/cuda/hopper.cuh"

// Without a branch.
static __device__ void trap_if(bool fails) {
    asm volatile("{.reg .pred p; setp.ne.b32 p, %0, 0; @p trap;}" ::"r"((int)fails));
}

// An SM caches its barriers, and may write one back over whatever a later stage keeps in its place. So every
// barrier that a stage makes is noted here, and invalidated when its block ends.
namespace {

constexpr int MOST_BARRIERS = 128;
__shared__ uint32_t n_live_barriers, live_barriers[MOST_BARRIERS];

__device__ void init_and_note_barrier(uint32_t barrier, int n_arrivals) {
    barrier_init(barrier, n_arrivals);
    const uint32_t index = atomicAdd(&n_live_barriers, 1);
    trap_if(index >= MOST_BARRIERS);
    live_barriers[index] = barrier;
}

} // namespace

#define barrier_init init_and_note_barrier

#include "ops/cuda/one_launch.cuh"
#include "ops/cuda/one_launch_stages.cuh"

namespace {

constexpr int STAGE_BARRIER = 8;

// What a block knows of the counter.
struct Progress {
    int seen, awaited;
};

// Whole warps call these and branch as one, or the compiler would keep no stage's values in uniform
// registers.
struct Arrivals {
    const Program &program;
    Progress &progress;

    __device__ bool seen(int count) const {
        int known;
        asm volatile("ld.acquire.cta.shared.s32 %0, [%1];"
                     : "=r"(known)
                     : "r"(shared_address(&progress.seen))
                     : "memory");
        return __all_sync(WHOLE_WARP, known >= count);
    }

    __device__ void poll(int count) const {
        wait_for_previous();
        int now = 0;
        for (int left = program.most_polls; __any_sync(WHOLE_WARP, now < count) && left; left--)
            asm volatile("ld.acquire.gpu.global.s32 %0, [%1];" : "=r"(now) : "l"(program.arrived) : "memory");
        trap_if(now < count);
    }

    // The first warp to ask polls for its block, since all of them would crowd out the arrivals.
    __device__ void wait(int count) const {
        if (__any_sync(WHOLE_WARP, elect_one() && atomicMax(&progress.awaited, count) < count)) {
            poll(count);
            if (elect_one())
                asm volatile("st.release.cta.shared.s32 [%0], %1;" ::"r"(shared_address(&progress.seen)),
                             "r"(count)
                             : "memory");
        }
        while (!seen(count)) {
        }
        // The copy engine may read what ordinary stores wrote.
        asm volatile("fence.proxy.async.global;" ::: "memory");
    }

    // A block that had nothing to read has not waited yet.
    __device__ void arrive(int n_earlier) const {
        if (!seen(n_earlier))
            poll(n_earlier);
        if (elect_one())
            asm volatile("red.release.gpu.global.inc.u32 [%0], %1;" ::"l"(program.arrived),
                         "r"(program.n_arrivals - 1)
                         : "memory");
    }
};

template <int THREADS>
struct InProgram {
    const Arrivals &arrivals;
    const ProgramStep &step;
    int index;

    __device__ int block() const { return index; }
    __device__ int n_blocks() const { return step.n_blocks; }
    __device__ void sync() const { sync_named(STAGE_BARRIER, THREADS); }
    __device__ void let_next_start() const {
        if (step.n_earlier + min(step.n_blocks, gridDim.x) == arrivals.program.n_arrivals)
            ::let_next_start();
    }
    __device__ void wait_for_previous() const { arrivals.wait(step.n_earlier); }
};

template <class Stage>
__device__ __forceinline__ void run_block(const Arrivals &arrivals, const ProgramStep &step, int block,
                                          uint8_t *shared) {
    const auto &stage = *reinterpret_cast<const Stage *>(arrivals.program.arguments + step.offset);
    if (reads_ahead(stage) && step.n_earlier)
        arrivals.wait((&step)[-1].n_earlier);
    if (uniform_warp() < Stage::THREADS / 32)
        stage.run(InProgram<Stage::THREADS>{arrivals, step, block}, shared);
}

template <class... Stages>
__device__ __forceinline__ void run_block_of(StageList<Stages...>, const Arrivals &arrivals,
                                             const ProgramStep &step, int block, uint8_t *shared) {
    int kind = 0;
    (void)((step.kind == kind++ && (run_block<Stages>(arrivals, step, block, shared), true)) || ...);
}

// Leaves the shared memory ready for any use, by the copy engine too.
__device__ void end_block() {
    __syncthreads();
    if (uniform_warp() == 0) {
        for (int i = threadIdx.x; i < n_live_barriers; i += 32)
            barrier_invalidate(live_barriers[i]);
        __syncwarp();
        n_live_barriers = 0;
    }
    fence_async_proxy();
    __syncthreads();
}

// The block of a stage that a resident block is at.
struct Turns {
    const Program &program;
    int index = -1, block = 0;

    __device__ const ProgramStep &step() const { return program.steps[index]; }
    __device__ bool has_block() const { return block < step().n_blocks; }

    __device__ bool find_next_step() {
        while (++index < program.n_steps) {
            block = blockIdx.x - step().first_resident + (blockIdx.x < step().first_resident ? gridDim.x : 0);
            if (has_block())
                return true;
        }
        return false;
    }
};

// Only the assembler sees through it.
__device__ bool hidden_false() {
    int zero;
    asm("mov.b32 %0, 0;" : "=r"(zero));
    return zero;
}

__global__ __launch_bounds__(STAGE_MAX_THREADS,
                             1) void one_launch_layer(const __grid_constant__ Program program) {
    extern __shared__ __align__(1024) uint8_t stage_memory[];
    __shared__ Progress progress;
    const Arrivals arrivals = {program, progress};
    if (threadIdx.x == 0)
        progress = {-1, -1}, n_live_barriers = 0;
    __syncthreads();
    Turns turns = {program};
    if (!turns.find_next_step())
        return;
    // The compiler would lift out of a loop all that any stage derives from its thread's index, and then
    // spill it. A cycle with a second way in is no loop to it.
    if (hidden_false())
        goto block_has_run;
next_block:
    run_block_of(LayerStages{}, arrivals, turns.step(), turns.block, stage_memory);
block_has_run:
    end_block();
    turns.block += gridDim.x;
    if (!turns.has_block()) {
        // Most stages leave the last warp idle, so the next one does not wait for its fence.
        if (uniform_warp() == STAGE_MAX_THREADS / 32 - 1)
            arrivals.arrive(turns.step().n_earlier);
        if (!turns.find_next_step())
            return;
    }
    goto next_block;
}

template <class... Stages>
const StageKind *find_in(StageList<Stages...>, const void *tag, int *kind) {
    static constexpr StageKind kinds[] = {{&stage_tag<Stages>, sizeof(Stages)}...};
    for (*kind = 0; *kind < COUNT_OF(kinds); ++*kind)
        if (kinds[*kind].tag == tag)
            return &kinds[*kind];
    return nullptr;
}

} // namespace

const StageKind *find_stage(const void *tag, int *kind) {
    return find_in(LayerStages{}, tag, kind);
}

void launch_program(CudaDevice *d, const Program &program, int shared_bytes, bool overlaps) {
    launch(d, one_launch_layer, {dim3(d->n_sms), STAGE_MAX_THREADS, shared_bytes, 1, overlaps}, program);
}
