// Products of many rows with packed matrices. Weights are widened into registers, so they are wgmma's 64-row
// operand and N tokens the other. Each warpgroup takes one band, and each warp 32 rows of it in a run.
#include "ops/cuda/packed_squares.cuh"
#include "ops/cuda/product_waves.cuh"
#include "ops/cuda/products.cuh"
#include "ops/cuda/wgmma_widths.cuh"

using namespace waves;

namespace {

// Tiles of so many tokens are taken where no more of them are needed. Steps that verify drafts gain most.
constexpr int FEWER_TOKENS = 96;

template <scaled_format FORMAT, int N>
struct Memory {
    static constexpr int BOX_BYTES = N * 128, SQUARE_BYTES = PackedSquare<FORMAT>::BYTES;
    struct alignas(1024) Stage {
        uint8_t x[2][BOX_BYTES], w[2][(SQUARE_BYTES + 127) / 128 * 128];
    };
    static constexpr int STAGES = FORMAT == SCALED_MXFP4 ? 4 : 3;

    union {
        Stage stages[STAGES];
        uint8_t gathered[GATHER_BYTES];
    };
    uint4 turned[MATH_WARPS][2][8][5]; // 8 tokens' results, in rows that are padded against bank conflicts
    uint64_t full[STAGES], empty[STAGES];
};

// A matrix and its result. No tile serves two groups, since they read different columns of the tokens.
struct Target {
    PackedWeights w;
    float *floats; // or NULL, for `plain`
    bf16 *plain;
    int width, last_band;
    int group_rows, tiles_per_group, n_tiles;
};

struct Job {
    CUtensorMap x;
    Schedule schedule;
    Target targets[2];
    int n_rows, cols;
};

// Where a tile lies. Of its results, only the columns from `begin` to `end` are its group's.
struct Tile {
    const Target &target;
    int first_token, first_band, x_column, begin, end;
};

template <int N>
__device__ Tile find_tile(const Job &job, const Work &work) {
    const bool second = work.bands[0] / 2 >= job.targets[0].n_tiles;
    const Target &target = job.targets[second];
    const int tile = work.bands[0] / 2 - (second ? job.targets[0].n_tiles : 0);
    const int group = tile / target.tiles_per_group, begin = group * target.group_rows;
    return {target,
            work.first_token / TOKENS * N,
            begin / BAND + tile % target.tiles_per_group * 2,
            group * job.cols,
            begin,
            begin + target.group_rows};
}

template <scaled_format FORMAT, int N>
__device__ void stream_stages(const Job &job, Memory<FORMAT, N> &memory) {
    constexpr int STAGES = Memory<FORMAT, N>::STAGES;
    const Schedule &plan = job.schedule;
    const uint64_t shared = policy_evict_normal(),
                   w_policy = plan.m_tiles == 1 ? policy_evict_first() : shared;
    auto load_weights = [&](const Tile &tile, int s, int k) {
        const uint32_t full = shared_address(memory.full + s);
        if (!elect_one())
            return;
        barrier_expect(full, 2 * (memory.BOX_BYTES + memory.SQUARE_BYTES));
#pragma unroll
        for (int i = 0; i < 2; i++)
            PackedSquare<FORMAT>::copy(shared_address(memory.stages[s].w[i]), tile.target.w,
                                       min(tile.first_band + i, tile.target.last_band), k, full, w_policy);
    };
    Work work;
    for (int wave = 0, i = 0; find_work(work, plan, wave); wave++) {
        const Tile tile = find_tile<N>(job, work);
        const int n_early = wave == 0 ? min(work.k_end - work.k_begin, STAGES) : 0;
        for (int s = 0; s < n_early; s++)
            load_weights(tile, s, work.k_begin + s);
        if (wave == 0)
            wait_for_previous();
        for (int k = work.k_begin; k < work.k_end; k++, i++) {
            const int s = i % STAGES;
            barrier_wait(shared_address(memory.empty + s), (i / STAGES + 1) & 1);
            if (i >= n_early)
                load_weights(tile, s, k);
            if (elect_one())
                for (int box = 0; box < 2; box++)
                    copy_tile(shared_address(memory.stages[s].x[box]), &job.x,
                              tile.x_column + k * BAND + box * BAND / 2, tile.first_token,
                              shared_address(memory.full + s), shared);
        }
    }
}

#define SUMS_48(i) SUMS_40(i), SUMS_8((i) + 40)

template <int N>
__device__ void multiply_step(float (&sums)[N / 2], const uint32_t (&a)[4], uint64_t b) {
    ALONG_K(96, 48, "{%48, %49, %50, %51}, %52");
    ALONG_K(128, 64, "{%64, %65, %66, %67}, %68");
}

// One step's operands are widened while the step before it multiplies.
template <scaled_format FORMAT, int N>
__device__ void multiply_stage(float (&sums)[2][N / 2], const Memory<FORMAT, N> &memory, int s, int warp) {
    using Square = PackedSquare<FORMAT>;
    const uint8_t *w = memory.stages[s].w[warp / 4];
    const Square squares[] = {{w, warp % 4 * 2}, {w, warp % 4 * 2 + 1}};
    const uint32_t x = shared_address(memory.stages[s].x);
    uint4 runs[2];
#pragma unroll
    for (int step = 0; step < 8; step++) {
        uint32_t operands[2][4];
#pragma unroll
        for (int i = 0; i < 2; i++) {
            if (step % Square::STEPS == 0)
                runs[i] = squares[i].load(step / Square::STEPS);
            squares[i].widen(operands[i], runs[i], step);
            pin_operands(operands[i]);
        }
        wgmma_fence();
#pragma unroll
        for (int i = 0; i < 2; i++)
            multiply_step<N>(sums[i], operands[i], tile_at(x, step / 4 * memory.BOX_BYTES + step % 4 * 32));
        wgmma_commit();
        if (step < 7)
            wgmma_wait<1>();
    }
    wgmma_wait<0>();
    pin_registers(sums[0]);
    pin_registers(sums[1]);
}

template <class T, int N>
__device__ void store_each(T *out, const float (&sums)[N], const Tile &tile, int n_rows, int warp) {
    const int lane = threadIdx.x % 32, first_row = tile.first_token + lane % 4 * 2;
    const int first_column = tile.first_band * BAND + warp * 32 + lane / 4, width = tile.target.width;
    out += (int64_t)first_row * width + first_column;
#pragma unroll
    for (int i = 0; i < N; i++) {
        const int row = i / 8 * 8 + i % 8 / 4, column = i % 4 * 8;
        if (first_row + row < n_rows && first_column + column >= tile.begin &&
            first_column + column < tile.end)
            out[row * width + column] = T(sums[i % 4 / 2 * N / 2 + i / 8 * 4 + i % 2 * 2 + i % 8 / 4]);
    }
}

// Turns the sums round, so that a lane holds 8 columns of one token.
template <int N>
__device__ void store_runs(const float (&sums)[N], uint4 (&room)[2][8][5], const Tile &tile, int n_rows,
                           int warp) {
    const int lane = threadIdx.x % 32, column = tile.first_band * BAND + warp * 32 + lane % 4 * 8;
#pragma unroll
    for (int j = 0; j < N / 8; j++) {
        auto &turned = room[j % 2];
        const float *left = sums + 4 * j, *right = left + N / 2;
        const uint32_t pairs[] = {pack_bf16(left[0], left[1]), pack_bf16(left[2], left[3]),
                                  pack_bf16(right[0], right[1]), pack_bf16(right[2], right[3])};
        store_fragments_transposed(shared_address(&turned[lane % 8][lane / 8]), pairs);
        __syncwarp();
        const int64_t row = tile.first_token + 8 * j + lane / 4;
        if (row < n_rows && column >= tile.begin && column < tile.end)
            *reinterpret_cast<uint4 *>(tile.target.plain + row * tile.target.width + column) =
                turned[lane / 4][lane % 4];
    }
}

// No wait for the previous kernel here: the first stage fills only after the streaming thread's.
template <scaled_format FORMAT, int N>
__device__ void multiply_tiles(const Job &job, Memory<FORMAT, N> &memory, int warp) {
    constexpr int STAGES = Memory<FORMAT, N>::STAGES;
    Work work;
    for (int wave = 0, i = 0; find_work(work, job.schedule, wave); wave++) {
        const Tile tile = find_tile<N>(job, work);
        float sums[N] = {};
        for (int k = work.k_begin; k < work.k_end; k++, i++) {
            barrier_wait(shared_address(memory.full + i % STAGES), i / STAGES & 1);
            multiply_stage(reinterpret_cast<float(&)[2][N / 2]>(sums), memory, i % STAGES, warp);
            barrier_arrive(shared_address(memory.empty + i % STAGES));
        }
        if (work.n_pieces > 1 && !gather_pieces(sums, job.schedule, work, warp, memory.gathered))
            continue;
        if (tile.target.floats)
            store_each(tile.target.floats, sums, tile, job.n_rows, warp);
        else if (tile.target.width % 8 || tile.target.group_rows % 8)
            store_each(tile.target.plain, sums, tile, job.n_rows, warp);
        else
            store_runs(sums, memory.turned[warp], tile, job.n_rows, warp);
    }
}

template <scaled_format FORMAT, int N>
__global__ __launch_bounds__(THREADS, 1) void wide_packed_tiles(const __grid_constant__ Job job) {
    extern __shared__ __align__(1024) uint8_t shared[];
    auto &memory = *reinterpret_cast<Memory<FORMAT, N> *>(shared);
    if (threadIdx.x < memory.STAGES) {
        barrier_init(shared_address(memory.full + threadIdx.x), 1);
        barrier_init(shared_address(memory.empty + threadIdx.x), MATH_WARPS * 32);
        fence_async_proxy();
    }
    __syncthreads();
    let_next_start();
    const int warp = uniform_warp();
    if (warp < MATH_WARPS) {
        grow_registers<232>();
        multiply_tiles(job, memory, warp);
    } else {
        shrink_registers<40>();
        if (warp == MATH_WARPS)
            stream_stages(job, memory);
    }
}

Target make_target(const Product &product, int n_groups) {
    const CudaMatrix *w = product.w;
    CudaRows *out = product.out;
    const int group_rows = w->rows / n_groups;
    // A group's tiles start with the band in which it does.
    const int most_before = n_groups > 1 && group_rows % BAND ? BAND - 1 : 0;
    const int tiles_per_group = ceil_div(most_before + group_rows, 2 * BAND);
    out->split = {};
    return {{static_cast<const uint8_t *>(w->values), w->scales, ceil_div(w->cols, BAND)},
            holds_floats(out) ? out->sums : nullptr,
            out->plain,
            out->width,
            ceil_div(w->rows, BAND) - 1,
            group_rows,
            tiles_per_group,
            n_groups * tiles_per_group};
}

template <scaled_format FORMAT, int N>
void launch_tiles(CudaDevice *d, Job job, const void *x, int width) {
    job.x = tile_map(d, x, sizeof(bf16), job.n_rows, width, width * sizeof(bf16), N);
    launch(d, wide_packed_tiles<FORMAT, N>, {dim3(d->n_sms), THREADS, sizeof(Memory<FORMAT, N>)}, job);
}

} // namespace

void wide_packed_products(CudaDevice *d, const Product *products, int n_products, const CudaRows *in,
                          int n_rows) {
    const CudaMatrix *w = products->w;
    Job job = {};
    job.n_rows = n_rows, job.cols = w->cols;
    for (int i = 0; i < n_products; i++)
        job.targets[i] = make_target(products[i], count_groups(w, in));
    job.schedule = make_schedule(d, job.targets[0].n_tiles + job.targets[1].n_tiles, w->cols, n_rows, 1);
    const auto launch_as = w->format == SCALED_MXFP4 ? launch_tiles<SCALED_MXFP4, TOKENS>
                           : job.schedule.m_tiles * FEWER_TOKENS >= n_rows
                               ? launch_tiles<SCALED_FP8_SMALL_BLOCKS, FEWER_TOKENS>
                               : launch_tiles<SCALED_FP8_SMALL_BLOCKS, TOKENS>;
    launch_as(d, job, fed_rows(in, w->input).values, in->width);
}
