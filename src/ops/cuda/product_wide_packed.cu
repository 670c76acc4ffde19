// Products of many rows with packed matrices. Weights are widened into registers, so they are wgmma's 64-row
// operand and the tokens the other. A tile is one or two bands, of which each warp takes rows in a run.
#include "ops/cuda/mma.cuh"
#include "ops/cuda/product_waves.cuh"
#include "ops/cuda/products.cuh"
#include "ops/cuda/square_product.cuh"

#include <algorithm>

using namespace waves;

namespace {

template <scaled_format FORMAT_, int BANDS_, int N_>
struct TileShape {
    static constexpr scaled_format FORMAT = FORMAT_;
    static constexpr int BANDS = BANDS_, N = N_; // tokens
    static constexpr int SQUARE_BYTES = PackedSquare<FORMAT>::BYTES;

    struct alignas(1024) Stage {
        uint8_t x[2][N * 128], w[BANDS][(SQUARE_BYTES + 127) / 128 * 128];
    };
    static constexpr int STAGES = std::min<int>(216 * 1024 / sizeof(Stage), 6);
};

template <class Shape>
struct Memory {
    union {
        typename Shape::Stage stages[Shape::STAGES];
        uint8_t gathered[GATHER_BYTES];
    };
    uint4 turned[MATH_WARPS][2][8][5]; // 8 tokens' results, in rows that are padded against bank conflicts
    uint64_t full[Shape::STAGES], empty[Shape::STAGES];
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
    Target target;
    int first_token, first_band, x_column, begin, end;
};

template <class Shape>
__device__ Tile find_tile(const Job &job, const Work &work) {
    const bool second = work.bands[0] / 2 >= job.targets[0].n_tiles;
    const Target &target = job.targets[second];
    const int tile = work.bands[0] / 2 - (second ? job.targets[0].n_tiles : 0);
    const int group = tile / target.tiles_per_group, begin = group * target.group_rows;
    return {target,
            work.first_token / TOKENS * Shape::N,
            begin / BAND + tile % target.tiles_per_group * Shape::BANDS,
            group * job.cols,
            begin,
            begin + target.group_rows};
}

template <class Shape>
__device__ void stream_stages(const Job &job, Memory<Shape> &memory) {
    constexpr int STAGES = Shape::STAGES;
    const Schedule &plan = job.schedule;
    const uint64_t shared = policy_evict_normal(),
                   w_policy = plan.m_tiles == 1 ? policy_evict_first() : shared;
    auto load_weights = [&](const Tile &tile, int s, int k) {
        const uint32_t full = shared_address(memory.full + s);
        if (!elect_one())
            return;
        barrier_expect(full, sizeof memory.stages[s].x + Shape::BANDS * Shape::SQUARE_BYTES);
#pragma unroll
        for (int i = 0; i < Shape::BANDS; i++)
            PackedSquare<Shape::FORMAT>::copy(shared_address(memory.stages[s].w[i]), tile.target.w,
                                              min(tile.first_band + i, tile.target.last_band), k, full,
                                              w_policy);
    };
    if (elect_one())
        prefetch_map(&job.x);
    Work work;
    for (int wave = 0, i = 0; find_work(work, plan, wave); wave++) {
        const Tile tile = find_tile<Shape>(job, work);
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

template <class T, int BANDS, int N_SUMS>
__device__ void store_each(T *out, const float (&sums)[BANDS][N_SUMS], const Tile &tile, int n_rows,
                           int warp) {
    const int lane = threadIdx.x % 32, first_row = tile.first_token + lane % 4 * 2;
    const int first_column = tile.first_band * BAND + warp * BANDS * 16 + lane / 4, width = tile.target.width;
    out += (int64_t)first_row * width + first_column;
#pragma unroll
    for (int i = 0; i < BANDS * N_SUMS; i++) {
        const int eight = i % (2 * BANDS), token = i / (2 * BANDS);
        const int row = token / 2 * 8 + token % 2, column = eight * 8;
        if (first_row + row < n_rows && first_column + column >= tile.begin &&
            first_column + column < tile.end)
            out[row * width + column] = T(sums[eight / 2][token / 2 * 4 + eight % 2 * 2 + token % 2]);
    }
}

// Turns the sums round, so that a lane holds 8 columns of one token. A turn takes two bands' sums of 8
// tokens, or one band's of 16.
template <int BANDS, int N_SUMS>
__device__ void store_runs(const float (&sums)[BANDS][N_SUMS], uint4 (&room)[2][8][5], const Tile &tile,
                           int n_rows, int warp) {
    const int lane = threadIdx.x % 32, width = tile.target.width;
    const int column = tile.first_band * BAND + warp * BANDS * 16 + lane % (2 * BANDS) * 8;
    const int first_row = tile.first_token + lane / 4 + lane % 4 / (2 * BANDS) * 8;
    bf16 *out = computed_now(tile.target.plain + (int64_t)first_row * width + column);
    const int rows_left = computed_now(column >= tile.begin && column < tile.end ? n_rows - first_row : 0);
#pragma unroll
    for (int turn = 0; turn < BANDS * N_SUMS / 8; turn++) {
        auto &turned = room[turn % 2];
        const float *first = sums[0] + turn * 8 / BANDS, *second = BANDS == 2 ? first + N_SUMS : first + 4;
        const uint32_t pairs[] = {pack_bf16(first[0], first[1]), pack_bf16(first[2], first[3]),
                                  pack_bf16(second[0], second[1]), pack_bf16(second[2], second[3])};
        store_fragments_transposed(shared_address(&turned[lane % 8][lane / 8]), pairs);
        __syncwarp();
        const int row = turn * 16 / BANDS;
        if (row < rows_left)
            *reinterpret_cast<uint4 *>(out + row * width) = turned[lane / 4][lane % 4];
    }
}

// No wait for the previous kernel here: the first stage fills only after the streaming thread's.
template <class Shape>
__device__ void multiply_tiles(const Job &job, Memory<Shape> &memory, int warp) {
    constexpr int STAGES = Shape::STAGES, BANDS = Shape::BANDS, N = Shape::N;
    const int band = warp * BANDS / MATH_WARPS, first_sixteen = warp * BANDS % MATH_WARPS;
    Work work;
    for (int wave = 0, i = 0; find_work(work, job.schedule, wave); wave++) {
        const Tile tile = find_tile<Shape>(job, work);
        float sums[BANDS][N / 2] = {};
        uint32_t last_empty = 0;
        for (int k = work.k_begin; k < work.k_end; k++, i++) {
            const int s = i % STAGES;
            barrier_wait(shared_address(memory.full + s), i / STAGES & 1);
            start_square<Shape::FORMAT, N>(sums, memory.stages[s].w[band], first_sixteen,
                                           shared_address(memory.stages[s].x), last_empty);
            last_empty = shared_address(memory.empty + s);
        }
        finish_squares(sums, last_empty);
        if (work.n_pieces > 1 && !gather_pieces(reinterpret_cast<float(&)[BANDS * N / 2]>(sums), job.schedule,
                                                work, warp, memory.gathered))
            continue;
        if (tile.target.floats)
            store_each(tile.target.floats, sums, tile, job.n_rows, warp);
        else if (tile.target.width % 8 || tile.target.group_rows % 8)
            store_each(tile.target.plain, sums, tile, job.n_rows, warp);
        else
            store_runs(sums, memory.turned[warp], tile, job.n_rows, warp);
    }
}

template <class Shape>
__global__ __launch_bounds__(THREADS, 1) void wide_packed_tiles(const __grid_constant__ Job job) {
    extern __shared__ __align__(1024) uint8_t shared[];
    auto &memory = *reinterpret_cast<Memory<Shape> *>(shared);
    if (threadIdx.x < Shape::STAGES) {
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

Target make_target(const Product &product, int n_groups, int bands) {
    const CudaMatrix *w = product.w;
    CudaRows *out = product.out;
    const int group_rows = w->rows / n_groups;
    // A group's tiles start with the band in which it does.
    const int most_before = n_groups > 1 && group_rows % BAND ? BAND - 1 : 0;
    const int tiles_per_group = ceil_div(most_before + group_rows, bands * BAND);
    return {{static_cast<const uint8_t *>(w->values), w->scales, ceil_div(w->cols, BAND)},
            holds_floats(out) ? out->sums : nullptr,
            out->plain,
            out->width,
            ceil_div(w->rows, BAND) - 1,
            group_rows,
            tiles_per_group,
            n_groups * tiles_per_group};
}

struct Kernel {
    scaled_format format;
    int bands, tokens, shared_bytes;
    void (*entry)(Job);
    float stage_us; // on an H100
};

template <scaled_format FORMAT, int BANDS, int N>
constexpr Kernel kernel_of(float stage_us) {
    using Shape = TileShape<FORMAT, BANDS, N>;
    return {FORMAT, BANDS, N, sizeof(Memory<Shape>), wide_packed_tiles<Shape>, stage_us};
}

// Small tiles keep the SMs busy with fewer pieces to add up. Steps that verify five drafts have multiples of
// 48 rows.
const Kernel KERNELS[] = {
    kernel_of<SCALED_MXFP4, 2, 128>(1.2f),
    kernel_of<SCALED_FP8_SMALL_BLOCKS, 2, 128>(1.2f),
    kernel_of<SCALED_FP8_SMALL_BLOCKS, 2, 96>(1.0f),
    kernel_of<SCALED_FP8_SMALL_BLOCKS, 1, 96>(0.6f),
    kernel_of<SCALED_FP8_SMALL_BLOCKS, 1, 48>(0.42f),
};

// Fitted to 96 to 768 rows of DeepSeek-V4.1's matrices.
float estimate_us(const Kernel &kernel, const Schedule &s) {
    const float size = kernel.bands * kernel.tokens / (2.0f * TOKENS), store_us = 2 * size;
    const float gather_us = s.n_pieces > 1 ? 2.5f + 0.7f * size * (s.n_pieces - 1) : 0;
    const float last_wave_us = ceil_div(s.k_tiles, s.n_pieces) * kernel.stage_us + gather_us + store_us;
    return s.n_waves * (s.k_tiles * kernel.stage_us + store_us) + (s.n_left ? last_wave_us : 0);
}

Job make_job(const CudaDevice *d, const Kernel &kernel, const Product *products, int n_products,
             const CudaRows *in, int n_rows) {
    Job job = {};
    job.n_rows = n_rows, job.cols = products->w->cols;
    for (int i = 0; i < n_products; i++)
        job.targets[i] = make_target(products[i], count_groups(products->w, in), kernel.bands);
    job.schedule = make_schedule(d, ceil_div(n_rows, kernel.tokens),
                                 job.targets[0].n_tiles + job.targets[1].n_tiles, job.cols, 1);
    split_last_wave(job.schedule, [&](const Schedule &s) { return estimate_us(kernel, s); });
    return job;
}

} // namespace

void wide_packed_products(CudaDevice *d, const Product *products, int n_products, const CudaRows *in,
                          int n_rows) {
    const Kernel *best = nullptr;
    Job job = {};
    for (const Kernel &kernel : KERNELS) {
        if (kernel.format != products->w->format)
            continue;
        const Job tried = make_job(d, kernel, products, n_products, in, n_rows);
        if (!best || estimate_us(kernel, tried.schedule) < estimate_us(*best, job.schedule))
            best = &kernel, job = tried;
    }
    job.x = tile_map(d, fed_rows(in, products->w->input).values, sizeof(bf16), readable_rows(in), in->width,
                     in->width * sizeof(bf16), best->tokens);
    for (int i = 0; i < n_products; i++)
        products[i].out->split = {};
    launch(d, best->entry, {dim3(d->n_sms), THREADS, best->shared_bytes}, job);
}
