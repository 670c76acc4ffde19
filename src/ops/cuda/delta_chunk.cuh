// How a warpgroup convolves a chunk's rows and makes its solver, with either kind of decay.
#pragma once
#include "ops/cuda/delta_prefill.cuh"
#include "ops/cuda/mma.cuh"

constexpr int CHUNK_WARPS = WARPGROUP / 32, WARP_ROWS = CHUNK / CHUNK_WARPS;

// The padding spreads the rows that a warp reads for one product over all banks.
using Triangle = float[CHUNK][CHUNK + 4];

struct Chunk {
    const DeltaCall &call;
    const Piece &piece;
    const ChunkRows &rows;
    const int n_rows = rows.n_rows, first_row = piece.first_row + rows.start;
    const int lowest = -(rows.start + piece.n_before); // the sequence's first row in the step

    // The convolution's input at a row below the lowest.
    __device__ float4 from_ring(int row, int column) const {
        const int position = piece.position + rows.start + row;
        return position < 0 ? float4{} : __ldcg(call.layer.ring(piece.slot, position, column));
    }

    // Each of the first warps gives the checkpoint one of the inputs before it.
    __device__ void leave_history(const uint2 *first_input, int column) const {
        const int row = n_rows - HISTORY + (int)threadIdx.x / 32,
                  position = piece.position + rows.start + row;
        if (row < n_rows && position >= 0)
            *call.layer.ring(rows.checkpoint, position, column) =
                row < lowest ? from_ring(row, column)
                             : unpack_bf16(__ldcg(first_input + row * (call.qkvz.width / 4)));
    }

    // Each warp convolves its 16 rows, and gives them to store(row, column within the head, four values).
    template <bool NORMALISES, class Store>
    __device__ void convolve_rows(int part, Head head, Store store) const {
        const int top = threadIdx.x / 32 * WARP_ROWS, within = threadIdx.x % 32 * 4;
        const int column = call.layer.column(part, head) + within;
        float4 taps[DELTA_CONV], inputs[HISTORY + WARP_ROWS];
#pragma unroll
        for (int i = 0; i < DELTA_CONV; i++)
            taps[i] = __ldg(call.layer.tap(i, column));
        const uint2 *from =
            reinterpret_cast<const uint2 *>(call.qkvz.plain + (int64_t)first_row * call.qkvz.width + column);
        uint2 packed[HISTORY + WARP_ROWS];
#pragma unroll
        for (int i = 0; i < HISTORY + WARP_ROWS; i++) {
            const int row = min(top + i - HISTORY, n_rows - 1);
            packed[i] = __ldcg(from + (i < HISTORY ? max(row, lowest) : row) * (call.qkvz.width / 4));
        }
#pragma unroll
        for (int i = 0; i < HISTORY; i++)
            inputs[i] = unpack_bf16(packed[i]);
        if (top - HISTORY < lowest)
#pragma unroll
            for (int i = 0; i < HISTORY; i++)
                if (i - HISTORY < lowest)
                    inputs[i] = from_ring(i - HISTORY, column);
#pragma unroll
        for (int i = 0; i < WARP_ROWS; i++) {
            inputs[HISTORY + i] = unpack_bf16(packed[HISTORY + i]);
            const float4 active = quick_silu(convolve(taps, inputs + i)),
                         x = NORMALISES ? normalise(active, part) : active;
            store(top + i, within,
                  top + i < n_rows ? uint2{pack_fp16(x.x, x.y), pack_fp16(x.z, x.w)} : uint2{});
        }
        if (rows.checkpoint)
            leave_history(from, column);
    }

    __device__ void write_keys(KeyTiles &to, Head head) const {
#pragma unroll 1
        for (int part = Q; part <= K; part++)
            convolve_rows<true>(part, head, [&](int row, int column, uint2 bits) {
                *reinterpret_cast<uint2 *>((part == Q ? to.q : to.k).at(row, column)) = bits;
            });
    }

    __device__ void write_values(HeadTile &to, int head) const {
        convolve_rows<false>(V, {.value = head}, [&](int row, int column, uint2 bits) {
            *reinterpret_cast<uint2 *>(to.at(row, column)) = bits;
        });
    }

    __device__ float gate(int row, int column) const {
        const int64_t at = (int64_t)(first_row + min(row, n_rows - 1)) * call.gates.width + column;
        return __bfloat162float(__ldcg(call.gates.plain + at));
    }
};

// Each warp replaces its diagonal block of A with that of (I + A)^-1, a column in each lane. Substitution
// stays accurate when keys are alike, which a series in powers of A does not.
__device__ inline void invert_diagonal(Triangle &a) {
    const int top = threadIdx.x / 32 * WARP_ROWS, column = threadIdx.x % WARP_ROWS;
    float x[WARP_ROWS];
    __syncwarp();
#pragma unroll
    for (int i = 0; i < WARP_ROWS; i++) {
        x[i] = i == column;
#pragma unroll
        for (int j = 0; j < i; j += 4) {
            const float4 quad = *reinterpret_cast<const float4 *>(&a[top + i][top + j]);
            const float row[] = {quad.x, quad.y, quad.z, quad.w};
#pragma unroll
            for (int m = 0; m < 4; m++)
                if (j + m < i)
                    x[i] -= row[m] * x[j + m];
        }
    }
    __syncwarp();
    if (threadIdx.x % 32 < WARP_ROWS)
#pragma unroll
        for (int i = 0; i < WARP_ROWS; i++)
            a[top + i][top + column] = x[i];
}

// sum += left times a 16 x 16 block of `a`. Both lie as eight values of Sums do.
__device__ inline void multiply_block(float *sum, const float *left, const Triangle &a, int block_row,
                                      int block_column) {
    const int lane = threadIdx.x % 32;
#pragma unroll
    for (int step = 0; step < 2; step++)
#pragma unroll
        for (int half = 0; half < 2; half++) {
            const int i = 16 * block_row + 8 * step + lane % 4 * 2,
                      j = 16 * block_column + 8 * half + lane / 4;
            multiply_tf32(sum + 4 * half, left + 4 * step, a[i][j], a[i + 1][j]);
        }
}

// Each warp finds its rows of T = (I + A)^-1 from T (I + A) = I, block by block from the diagonal leftwards.
__device__ inline void write_solver(SquareTile &solver, const Triangle &a, const float *betas) {
    const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
    Sums t = {};
#pragma unroll
    for (int block = CHUNK_WARPS - 1; block >= 0; block--) {
        if (block == warp) {
#pragma unroll
            for (int i = 0; i < 8; i++)
                t[8 * block + i] =
                    a[16 * block + lane / 4 + i / 2 % 2 * 8][16 * block + i / 4 * 8 + lane % 4 * 2 + i % 2];
        } else if (block < warp) {
            float sum[8] = {};
#pragma unroll
            for (int right = block + 1; right < CHUNK_WARPS; right++)
                if (right <= warp)
                    multiply_block(sum, t + 8 * right, a, right, block);
#pragma unroll
            for (float &x : sum)
                x = -x;
            multiply_block(t + 8 * block, sum, a, block, block);
        }
    }
#pragma unroll
    for (int p = 0; p < SUM_PAIRS; p++) {
        const float2 beta = *reinterpret_cast<const float2 *>(betas + p / 2 * 8 + lane % 4 * 2);
        solver.pair(p) = pack_fp16(t[2 * p] * beta.x, t[2 * p + 1] * beta.y);
    }
}
