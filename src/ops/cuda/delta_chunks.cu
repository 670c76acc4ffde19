// The part of a Gated DeltaNet prefill that needs no state. A block takes one chunk of one head: for a value
// head it only convolves; for a key head it also makes the solver and scores of each value head of the group.
#include "ops/cuda/delta_prefill.cuh"

namespace {

constexpr int WARPS = WARPGROUP / 32, WARP_ROWS = CHUNK / WARPS, BLOCKS_PER_SM = 4;
constexpr float LOG2_E = 1.44269504f;

struct Gates {
    float beta[CHUNK], log2_decay[CHUNK]; // the decay is summed from the chunk's start
};

// The padding spreads the rows that a warp reads for one product over all banks.
using Triangle = float[CHUNK][CHUNK + 4];

// Gates for each value head of the group follow it.
union Shared {
    KeyTiles tiles;
    Triangle triangles[2]; // value heads take turns, which saves a barrier
};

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

    __device__ float gate(int row, int column) const {
        const int64_t at = (int64_t)(first_row + min(row, n_rows - 1)) * call.gates.width + column;
        return __bfloat162float(__ldcg(call.gates.plain + at));
    }

    // One warp; each lane takes two rows.
    __device__ void make_gates(Gates &gates, ValueTiles &tiles, int head) const {
        const DeltaLayer &layer = call.layer;
        const int lane = threadIdx.x % 32, row = 2 * lane;
        const float rate = layer.decay_rate[head] * LOG2_E, bias = layer.dt_bias[head];
        float b[2], a[2], own[2];
        for (int i = 0; i < 2; i++)
            b[i] = gate(row + i, head), a[i] = gate(row + i, layer.n_value_heads + head);
        for (int i = 0; i < 2; i++) {
            gates.beta[row + i] = row + i < n_rows ? sigmoid(b[i]) : 0;
            // A decay this fast leaves nothing in FP32, and a faster one would swamp the sums after it.
            own[i] = fmaxf(rate * softplus(a[i] + bias), -160) * (row + i < n_rows);
        }
        float sum = own[0] + own[1];
        for (int distance = 1; distance < 32; distance *= 2) {
            const float earlier = __shfl_up_sync(WHOLE_WARP, sum, distance);
            sum += lane >= distance ? earlier : 0;
        }
        const float total = __shfl_sync(WHOLE_WARP, sum, 31), sums[] = {sum - own[1], sum};
        for (int i = 0; i < 2; i++) {
            gates.log2_decay[row + i] = sums[i];
            tiles.from_start[row + i] = exp2f(sums[i]);
            tiles.to_end[row + i] = exp2f(total - sums[i]);
        }
    }
};

// sums = left keys^T
__device__ void multiply_by_keys(Sums &sums, HeadTile &left, const HeadTile &keys) {
    constexpr int STEPS = DELTA_HEAD / 16;
    const int lane = threadIdx.x % 32, row = threadIdx.x / 32 * WARP_ROWS + lane % 16;
    uint32_t fragments[4 * STEPS];
#pragma unroll
    for (int step = 0; step < STEPS; step++)
        load_fragments(fragments + 4 * step, shared_address(left.at(row, 16 * step + lane / 16 * 8)));
    wgmma_fence();
#pragma unroll
    for (int step = 0; step < STEPS; step++)
        start_product(sums, fragments + 4 * step, keys.columns(step), step > 0);
    wgmma_commit();
    wgmma_wait<0>();
    pin_registers(sums);
}

// Writes the scores, and A into the blocks of `a` up to the diagonal. Only its strictly lower part is valid.
__device__ void apply_decay(SquareTile &scores, Triangle &a, const Gates &gates, const Sums &qk,
                            const Sums &kk) {
    const int warp = threadIdx.x / 32, lane = threadIdx.x % 32, top = warp * WARP_ROWS + lane / 4;
    const float row_decay[] = {gates.log2_decay[top], gates.log2_decay[top + 8]};
    const float beta[] = {gates.beta[top], gates.beta[top + 8]};
#pragma unroll
    for (int block = 0; block < WARPS; block++) {
        if (block > warp) {
#pragma unroll
            for (int p = 4 * block; p < 4 * block + 4; p++)
                scores.pair(p) = 0;
            continue;
        }
#pragma unroll
        for (int p = 4 * block; p < 4 * block + 4; p++) {
            const int i = top + p % 2 * 8, j = p / 2 * 8 + lane % 4 * 2;
            const float2 decay = *reinterpret_cast<const float2 *>(gates.log2_decay + j);
            const float even = j <= i ? quick_exp2(row_decay[p % 2] - decay.x) : 0;
            const float odd = j < i ? quick_exp2(row_decay[p % 2] - decay.y) : 0;
            scores.pair(p) = pack_fp16(qk[2 * p] * even, qk[2 * p + 1] * odd);
            *reinterpret_cast<float2 *>(&a[i][j]) = {kk[2 * p] * even * beta[p % 2],
                                                     kk[2 * p + 1] * odd * beta[p % 2]};
        }
    }
}

// Each warp replaces its diagonal block of A with that of (I + A)^-1, a column in each lane. Substitution
// stays accurate when keys are alike, which a series in powers of A does not.
__device__ void invert_diagonal(Triangle &a) {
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
__device__ void multiply_block(float *sum, const float *left, const Triangle &a, int block_row,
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
__device__ void write_solver(SquareTile &solver, const Triangle &a, const Gates &gates) {
    const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
    Sums t = {};
#pragma unroll
    for (int block = WARPS - 1; block >= 0; block--) {
        if (block == warp) {
#pragma unroll
            for (int i = 0; i < 8; i++)
                t[8 * block + i] =
                    a[16 * block + lane / 4 + i / 2 % 2 * 8][16 * block + i / 4 * 8 + lane % 4 * 2 + i % 2];
        } else if (block < warp) {
            float sum[8] = {};
#pragma unroll
            for (int right = block + 1; right < WARPS; right++)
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
        const float2 beta = *reinterpret_cast<const float2 *>(gates.beta + p / 2 * 8 + lane % 4 * 2);
        solver.pair(p) = pack_fp16(t[2 * p] * beta.x, t[2 * p + 1] * beta.y);
    }
}

// `values` are those of the key head's first value head.
__device__ void prepare_key_head(const Chunk &chunk, Head first, KeyTiles &keys, ValueTiles *values) {
    Shared &s = aligned_shared<Shared>();
    const int group = chunk.call.layer.group(), warp = threadIdx.x / 32;
    Gates *gates = reinterpret_cast<Gates *>(&s + 1);
#pragma unroll 1
    for (int i = warp; i < group; i += WARPS)
        chunk.make_gates(gates[i], values[i], first.value + i);
#pragma unroll 1
    for (int part = Q; part <= K; part++)
        chunk.convolve_rows<true>(part, first, [&](int row, int column, uint2 bits) {
            *reinterpret_cast<uint2 *>((part == Q ? s.tiles.q : s.tiles.k).at(row, column)) = bits;
        });
    fence_async_proxy();
    __syncthreads();
    if (threadIdx.x == 0)
        start_store(&keys, &s.tiles, sizeof keys);
    Sums qk, kk;
    multiply_by_keys(qk, s.tiles.q, s.tiles.k);
    multiply_by_keys(kk, s.tiles.k, s.tiles.k);
    if (threadIdx.x == 0)
        wait_stores_read();
    __syncthreads(); // the triangles replace the tiles
    for (int i = 0; i < group; i++) {
        Triangle &a = s.triangles[i % 2];
        apply_decay(values[i].scores, a, gates[i], qk, kk);
        invert_diagonal(a);
        __syncthreads();
        write_solver(values[i].solver, a, gates[i]);
    }
}

__global__ __launch_bounds__(WARPGROUP,
                             BLOCKS_PER_SM) void delta_chunks(const __grid_constant__ DeltaCall call,
                                                              const __grid_constant__ Round round,
                                                              Turn turn) {
    let_next_start();
    const DeltaLayer &layer = call.layer;
    // Key heads take longest, so they go first.
    const int n_key_blocks = round.n_chunks * layer.n_key_heads;
    const bool is_key = blockIdx.x < n_key_blocks;
    const unsigned tile = is_key ? blockIdx.x : blockIdx.x - n_key_blocks;
    const unsigned n_heads = is_key ? layer.n_key_heads : layer.n_value_heads;
    const int index = tile / n_heads, head = tile % n_heads;
    const Piece *piece = round.pieces + round.n_pieces - 1;
    while (piece->first_chunk > index)
        piece--;
    const Chunk chunk = {call, *piece, round.chunks[index]};
    turn.begin();
    if (piece->slot && is_key)
        prepare_key_head(chunk, {head, head * layer.group()}, round.keys[tile],
                         round.values + tile * layer.group());
    else if (piece->slot)
        chunk.convolve_rows<false>(V, {.value = head}, [&](int row, int column, uint2 bits) {
            *reinterpret_cast<uint2 *>(round.values[tile].v.at(row, column)) = bits;
        });
    turn.end();
}

} // namespace

void launch_delta_chunks(CudaDevice *d, const DeltaCall &call, const Round &round, Turn turn) {
    const dim3 blocks((call.layer.n_key_heads + call.layer.n_value_heads) * round.n_chunks);
    const int shared_bytes = ALIGNED_SHARED_BYTES<Shared> + call.layer.group() * sizeof(Gates);
    launch(d, delta_chunks, {blocks, WARPGROUP, shared_bytes}, call, round, turn);
}
