// The part of a Gated DeltaNet prefill that needs no state. A block takes one chunk of one head: for a value
// head it only convolves; for a key head it also makes the solver and scores of each value head of the group.
#include "ops/cuda/delta_chunk.cuh"
#include "ops/cuda/mma.cuh"

namespace {

constexpr int WARPS = CHUNK_WARPS, BLOCKS_PER_SM = 4;

struct Gates {
    float beta[CHUNK], log2_decay[CHUNK]; // the decay is summed from the chunk's start
};

// Gates for each value head of the group follow it.
union Shared {
    KeyTiles tiles;
    Triangle triangles[2]; // value heads take turns, which saves a barrier
};

// One warp; each lane takes two rows.
__device__ void make_gates(Gates &gates, ValueTiles &tiles, const Chunk &chunk, int head) {
    const DeltaLayer &layer = chunk.call.layer;
    const int lane = threadIdx.x % 32, row = 2 * lane;
    const float rate = layer.decay_rate[head] * LOG2_E, bias = layer.dt_bias[head];
    float b[2], a[2], own[2];
    for (int i = 0; i < 2; i++)
        b[i] = chunk.gate(row + i, head), a[i] = chunk.gate(row + i, layer.n_value_heads + head);
    for (int i = 0; i < 2; i++) {
        gates.beta[row + i] = row + i < chunk.n_rows ? sigmoid(b[i]) : 0;
        // A decay this fast leaves nothing in FP32, and a faster one would swamp the sums after it.
        own[i] = fmaxf(rate * softplus(a[i] + bias), -160) * (row + i < chunk.n_rows);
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

// `values` are those of the key head's first value head.
__device__ void prepare_key_head(const Chunk &chunk, Head first, KeyTiles &keys, ValueTiles *values) {
    Shared &s = aligned_shared<Shared>();
    const int group = chunk.call.layer.group(), warp = threadIdx.x / 32;
    Gates *gates = reinterpret_cast<Gates *>(&s + 1);
#pragma unroll 1
    for (int i = warp; i < group; i += WARPS)
        make_gates(gates[i], values[i], chunk, first.value + i);
    chunk.write_keys(s.tiles, first);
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
        write_solver(values[i].solver, a, gates[i].beta);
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
    const Chunk chunk = {call, round.piece_of(index), round.chunks[index]};
    turn.begin();
    if (chunk.piece.slot && is_key)
        prepare_key_head(chunk, {head, head * layer.group()}, static_cast<KeyTiles *>(round.keys)[tile],
                         round.values + tile * layer.group());
    else if (chunk.piece.slot)
        chunk.write_values(round.values[tile].v, head);
    turn.end();
}

} // namespace

void launch_delta_chunks(CudaDevice *d, const DeltaCall &call, const Round &round, Turn turn) {
    const dim3 blocks((call.layer.n_key_heads + call.layer.n_value_heads) * round.n_chunks);
    const int shared_bytes = ALIGNED_SHARED_BYTES<Shared> + call.layer.group() * sizeof(Gates);
    launch(d, delta_chunks, {blocks, WARPGROUP, shared_bytes}, call, round, turn);
}
