// Products of few rows with narrow matrices, such as routers, which are bound by latency.
#pragma once
#include "ops/cuda/mma.cuh"
#include "ops/cuda/stage.cuh"

// A block finishes 8 columns of 8 rows, in BF16, and its warps share the depth. Both operands go straight to
// registers: a lane's 8 values in a run serve two steps of mma, whose order of K they permute alike.
struct NarrowProduct {
    static constexpr int WARPS = 8, THREADS = WARPS * 32, BLOCKS_PER_SM = 2, SIDE = 8;
    static constexpr int AT_ONCE = 8, STEP = WARPS * 32; // loads in flight, and the columns between them
    static constexpr int MOST_DEPTH = AT_ONCE * STEP;
    static constexpr int SHARED_BYTES = THREADS * sizeof(float2);
    const bf16 *w, *x;
    float *out;
    int width, depth, n_rows;

    __device__ static void multiply(float (&sums)[4], uint32_t x_low, uint32_t x_high, uint32_t w_low,
                                    uint32_t w_high) {
        const uint32_t a[] = {x_low, 0, x_high, 0}, b[] = {w_low, w_high};
        multiply_bf16(sums, a, b);
    }

    __device__ void load(uint4 (&values)[AT_ONCE], const bf16 *row, bool exists, int first) const {
#pragma unroll
        for (int i = 0; i < AT_ONCE; i++) {
            values[i] = {};
            if (exists && first + i * STEP < depth)
                asm volatile("ld.global.cg.v4.u32 {%0, %1, %2, %3}, [%4];"
                             : "=r"(values[i].x), "=r"(values[i].y), "=r"(values[i].z), "=r"(values[i].w)
                             : "l"(row + first + i * STEP));
        }
    }

    template <class Place>
    __device__ void run(const Place &at, uint8_t *shared) const {
        const int lane = threadIdx.x % 32, first = threadIdx.x / 32 * 32 + lane % 4 * 8;
        const int n_across = ceil_div(width, SIDE), left = at.block() % n_across * SIDE;
        const int row = at.block() / n_across * SIDE + lane / 4, w_row = left + lane / 4;
        const bf16 *weights = w + (int64_t)w_row * depth, *inputs = computed_now(x + row * depth);
        uint4 a[AT_ONCE], b[AT_ONCE];
        load(b, weights, w_row < width, first);
        at.let_next_start();
        at.wait_for_previous();
        float sums[2][4] = {};
        load(a, inputs, row < n_rows, first);
#pragma unroll
        for (int i = 0; i < AT_ONCE; i++) {
            multiply(sums[0], a[i].x, a[i].y, b[i].x, b[i].y);
            multiply(sums[1], a[i].z, a[i].w, b[i].z, b[i].w);
        }
        auto *parts = reinterpret_cast<float2 *>(shared);
        parts[threadIdx.x] = {sums[0][0] + sums[1][0], sums[0][1] + sums[1][1]};
        at.sync();
        const int half = threadIdx.x / 32, column = left + lane % 4 * 2 + half;
        if (half >= 2 || row >= n_rows || column >= width)
            return;
        float total = 0;
#pragma unroll
        for (int i = 0; i < WARPS; i++)
            total += half ? parts[i * 32 + lane].y : parts[i * 32 + lane].x;
        out[row * width + column] = total;
    }
};

// Adds up, in FP32, a skinny product's parts where they are more than other readers take.
struct AddManyParts {
    static constexpr int THREADS = 128, BLOCKS_PER_SM = 4, MOST_PARTS = 33;
    const float *parts;
    TileSplit split;
    float *out;
    int width, count;

    template <class Place>
    __device__ void run(const Place &at, uint8_t *) const {
        const int i = at.block() * THREADS + threadIdx.x;
        const int n_parts = computed_now(i < count ? split.n_parts(i % width / BAND) : 0);
        at.let_next_start();
        at.wait_for_previous();
        float values[MOST_PARTS], sum = 0;
#pragma unroll
        for (int part = 0; part < MOST_PARTS; part++)
            values[part] = part < n_parts ? __ldcg(parts + part * SKINNY_MAX_ROWS * width + i) : 0;
#pragma unroll
        for (int part = 0; part < MOST_PARTS; part++)
            sum += values[part];
        if (i < count)
            out[i] = sum;
    }
};
