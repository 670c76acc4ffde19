// The serial part of a delta layer's prefill: one block carries one head's state through a piece's chunks.
//
// Everything is computed transposed, with values as rows. Then each product's result is the left operand of
// the next without leaving its registers, and two warpgroups take 64 values each without ever meeting.
// Two more norm, gate and write their output, and fetch the chunks.
#include "ops/cuda/delta_prefill.cuh"
#include "ops/cuda/mma.cuh"
#include "ops/cuda/thread_copies.cuh"

#include <type_traits>

namespace {

constexpr int CARRIERS = 2 * WARPGROUP, WRITERS = 2 * WARPGROUP, THREADS = CARRIERS + WRITERS;
constexpr int CARRIER_REGISTERS = 192, WRITER_REGISTERS = 64;
// Eight writers share a row, and each takes eight columns of either half of the head.
constexpr int PASS_ROWS = WRITERS / 8, PASSES = CHUNK / PASS_ROWS;
constexpr int CHUNK_STEPS = CHUNK / 16, HEAD_STEPS = DELTA_HEAD / 16;

// The output replaces values.v.
template <bool BY_CHANNEL>
struct Stage {
    using Keys = std::conditional_t<BY_CHANNEL, ChannelKeyTiles, KeyTiles>;
    Keys keys;
    alignas(1024) ValueTiles values;

    __device__ const HeadTile &added_keys() const {
        if constexpr (BY_CHANNEL)
            return keys.k_to_end;
        else
            return keys.k;
    }
};

template <bool BY_CHANNEL>
struct Shared {
    static constexpr int STAGES = BY_CHANNEL ? 2 : 3;
    Stage<BY_CHANNEL> stages[STAGES];
    uint4 gates[PASSES][2][WRITERS]; // each writer's own part of z
    float4 norm_weight[4][8];
    uint64_t fetched[STAGES], computed[STAGES];
};

// A warpgroup's 64 values for keys 0 to 63 and 64 to 127.
using State = Sums[2];

// Calls visit(value in a register, its place in the slot).
template <class Visit>
__device__ void for_state(State &state, float *stored, Visit visit) {
    const int lane = threadIdx.x % 32;
    // No bits of the lane's and the register's coordinates overlap, so their indices add.
    stored += state_index(lane % 4 * 2, threadIdx.x / 32 * 16 + lane / 4);
#pragma unroll
    for (int i = 0; i < 64; i++)
        visit(state[i / 32][i % 32], stored + state_index(i / 4 * 8 + i % 2, i / 2 % 2 * 8));
}

// The factors of the two tokens, or keys, that a pair of Sums stands for.
__device__ float2 pair_factors(const float *factors, int p) {
    return *reinterpret_cast<const float2 *>(factors + p / 2 * 8 + threadIdx.x % 4 * 2);
}

// The address that this lane gives to move 16 tokens of its warp's 16 values.
__device__ uint32_t fragment_address(HeadTile &tile, int step) {
    const int lane = threadIdx.x % 32;
    return shared_address(tile.at(lane / 16 * 8 + lane % 8, threadIdx.x / 32 * 16 + lane / 8 % 2 * 8)) +
           16 * step * HeadTile::ROW_BYTES;
}

__device__ void start_recall(Sums &sums, const uint32_t *state, const HeadTile &tile) {
#pragma unroll
    for (int step = 0; step < HEAD_STEPS; step++)
        start_product(sums, state + 4 * step, tile.columns(step), step > 0);
}

__device__ void start_mixing(Sums &sums, const uint32_t *left, const SquareTile &tile, bool adds) {
    wgmma_fence();
#pragma unroll
    for (int step = 0; step < CHUNK_STEPS; step++)
        start_product(sums, left + 4 * step, tile.columns(step), adds || step > 0);
    wgmma_commit();
}

// Starts `known` = K S and then `out` = Q S.
__device__ void start_recalling(Sums &known, Sums &out, const State &state, const KeyTiles &keys) {
    uint32_t packed[2 * SUM_PAIRS];
#pragma unroll
    for (int p = 0; p < 2 * SUM_PAIRS; p++)
        packed[p] = pack_fp16(state[p / SUM_PAIRS][2 * p % 32], state[p / SUM_PAIRS][2 * p % 32 + 1]);
    pin_operands(packed);
    wgmma_fence();
    start_recall(known, packed, keys.k);
    start_recall(out, packed, keys.q);
    wgmma_commit();
}

// Waits for both of those, and starts `changes` = U.
template <bool BY_CHANNEL>
__device__ void start_solving(Sums &changes, Sums &known, ValueTiles &tiles) {
    uint32_t errors[SUM_PAIRS];
#pragma unroll
    for (int step = 0; step < CHUNK_STEPS; step++)
        load_fragments_transposed(errors + 4 * step, fragment_address(tiles.v, step));
    wgmma_wait<0>();
    pin_registers(known);
#pragma unroll
    for (int p = 0; p < SUM_PAIRS; p++) {
        const float2 decay = BY_CHANNEL ? float2{1, 1} : pair_factors(tiles.from_start, p);
        const float2 v = unpack_fp16(errors[p]);
        errors[p] = pack_fp16(v.x - known[2 * p] * decay.x, v.y - known[2 * p + 1] * decay.y);
    }
    pin_operands(errors);
    start_mixing(changes, errors, tiles.solver, false);
}

__device__ void apply_decay(Sums &out, State &state, const Stage<false> &stage) {
    const ValueTiles &tiles = stage.values;
#pragma unroll
    for (int p = 0; p < SUM_PAIRS; p++) {
        const float2 decay = pair_factors(tiles.from_start, p);
        out[2 * p] *= decay.x, out[2 * p + 1] *= decay.y;
    }
    const float decay = tiles.from_start[CHUNK - 1];
#pragma unroll
    for (int i = 0; i < 64; i++)
        state[i / 32][i % 32] *= decay;
    pin_registers(out), pin_registers(state[0]), pin_registers(state[1]);
}

__device__ void apply_decay(Sums &, State &state, const Stage<true> &stage) {
#pragma unroll
    for (int p = 0; p < 2 * SUM_PAIRS; p++) {
        const float2 decay = pair_factors(stage.keys.decay, p);
        state[p / SUM_PAIRS][2 * p % 32] *= decay.x, state[p / SUM_PAIRS][2 * p % 32 + 1] *= decay.y;
    }
    pin_registers(state[0]), pin_registers(state[1]);
}

// Starts to add the changes to `out` and then to the state.
template <bool BY_CHANNEL>
__device__ void start_adding(Sums &out, State &state, const Sums &changes, const Stage<BY_CHANNEL> &stage) {
    uint32_t packed[SUM_PAIRS], decayed[SUM_PAIRS];
#pragma unroll
    for (int p = 0; p < SUM_PAIRS; p++)
        packed[p] = pack_fp16(changes[2 * p], changes[2 * p + 1]);
    pin_operands(packed);
    start_mixing(out, packed, stage.values.scores, true);
    if constexpr (!BY_CHANNEL) {
#pragma unroll
        for (int p = 0; p < SUM_PAIRS; p++) {
            const float2 decay = pair_factors(stage.values.to_end, p);
            decayed[p] = pack_fp16(changes[2 * p] * decay.x, changes[2 * p + 1] * decay.y);
        }
        pin_operands(decayed);
    }
    const uint32_t *left = BY_CHANNEL ? packed : decayed;
    wgmma_fence();
#pragma unroll
    for (int step = 0; step < CHUNK_STEPS; step++)
#pragma unroll
        for (int half = 0; half < 2; half++)
            start_product<true>(state[half], left + 4 * step, stage.added_keys().rows(step, half), true);
    wgmma_commit();
}

template <bool BY_CHANNEL>
__device__ void advance(State &state, Stage<BY_CHANNEL> &stage) {
    Sums known, changes, out;
    start_recalling(known, out, state, stage.keys);
    start_solving<BY_CHANNEL>(changes, known, stage.values);
    pin_registers(out);
    apply_decay(out, state, stage);
    wgmma_wait<0>();
    pin_registers(changes);
    start_adding(out, state, changes, stage);
    wgmma_wait<1>();
    pin_registers(out);
#pragma unroll
    for (int step = 0; step < CHUNK_STEPS; step++) {
        uint32_t packed[4];
#pragma unroll
        for (int p = 0; p < 4; p++)
            packed[p] = pack_fp16(out[8 * step + 2 * p], out[8 * step + 2 * p + 1]);
        store_fragments_transposed(fragment_address(stage.values.v, step), packed);
    }
    fence_async_proxy(); // a later chunk will be copied over the output
    wgmma_wait<0>();
    pin_registers(state[0]), pin_registers(state[1]);
}

template <bool BY_CHANNEL>
__device__ void carry_state(Shared<BY_CHANNEL> &s, const Piece &piece, const ChunkRows *chunks,
                            const DeltaLayer &layer, int head) {
    constexpr int STAGES = Shared<BY_CHANNEL>::STAGES;
    State state = {};
    const auto store = [&](char *slot) {
        for_state(state, layer.state(slot, head), [](float x, float *to) { *to = x; });
    };
    if (piece.position > 0)
        for_state(state, layer.state(piece.slot, head),
                  [](float &x, const float *from) { x = __ldcg(from); });
    for (int chunk = 0; chunk < piece.n_chunks; chunk++) {
        barrier_wait(shared_address(&s.fetched[chunk % STAGES]), chunk / STAGES % 2);
        advance(state, s.stages[chunk % STAGES]);
        barrier_arrive(shared_address(&s.computed[chunk % STAGES]));
        if (chunks[chunk].checkpoint)
            store(chunks[chunk].checkpoint);
    }
    store(piece.slot);
}

template <bool BY_CHANNEL>
using Call = std::conditional_t<BY_CHANNEL, ChannelCall, DeltaCall>;

template <bool BY_CHANNEL>
struct Writer {
    using Packed = uint4[2];
    using Keys = typename Stage<BY_CHANNEL>::Keys;
    static constexpr int STAGES = Shared<BY_CHANNEL>::STAGES;

    Shared<BY_CHANNEL> &s;
    const Call<BY_CHANNEL> &call;
    const Round &round;
    const Piece &piece;
    const Head head;
    const int thread = threadIdx.x - CARRIERS, top = thread / 8, within = thread % 8 * 8;

    __device__ void fetch(int chunk) const {
        if (thread != 0 || chunk >= piece.n_chunks)
            return;
        const DeltaLayer &layer = call.layer;
        const int index = piece.first_chunk + chunk;
        const uint32_t barrier = shared_address(&s.fetched[chunk % STAGES]);
        Stage<BY_CHANNEL> &stage = s.stages[chunk % STAGES];
        barrier_expect(barrier, sizeof(Keys) + sizeof(ValueTiles));
        copy_bytes(shared_address(&stage.keys),
                   static_cast<const Keys *>(round.keys) + (index * layer.n_key_heads + head.key),
                   sizeof(Keys), barrier);
        copy_bytes(shared_address(&stage.values), round.values + (index * layer.n_value_heads + head.value),
                   sizeof(ValueTiles), barrier);
    }

    __device__ const bf16 *input(int row, int column) const {
        return call.qkvz.plain + column + (int64_t)(piece.first_row + row) * call.qkvz.width;
    }

    // The sequence's first chunk has read the old window by now.
    __device__ void extend_ring() const {
        const int part = thread / 32, column = call.layer.column(part, head) + thread % 32 * 4;
        if (!piece.is_last || part > V || (part < V && blockIdx.x > 0))
            return;
#pragma unroll 1
        for (int row = max(piece.n_rows - HISTORY, -piece.n_before); row < piece.n_rows; row++)
            *call.layer.ring(piece.slot, piece.position + row, column) =
                unpack_bf16(__ldcg(reinterpret_cast<const uint2 *>(input(row, column))));
    }

    __device__ const bf16 *gate_input(int row) const {
        if constexpr (BY_CHANNEL)
            return plain_at(call.z, piece.first_row + row, head.value * DELTA_HEAD + within);
        else
            return input(row, call.layer.column(Z, head) + within);
    }

    __device__ void start_gate(int pass, int row) const {
        const bf16 *from = gate_input(min(row, piece.n_rows - 1));
        for (int half = 0; half < 2; half++)
            start_copy(reinterpret_cast<float4 *>(&s.gates[pass][half][thread]),
                       reinterpret_cast<const float4 *>(from + 64 * half));
        commit_copies();
    }

    static __device__ uint2 quad_of(const Packed &packed, int i) {
        const uint4 bits = packed[i / 2];
        return i % 2 ? uint2{bits.z, bits.w} : uint2{bits.x, bits.y};
    }

    // Writes gated * scale, where `largest` is the largest magnitude in the row's `gated`.
    __device__ void store(int row, const float4 (&gated)[4], float scale, float largest) const {
        const RowWriter &out = call.out;
        const int64_t at = (int64_t)row * out.width + (head.value * DELTA_HEAD + within);
        if (out.plain)
#pragma unroll
            for (int half = 0; half < 2; half++) {
                const uint2 low = pack_bf16(gated[2 * half] * scale),
                            high = pack_bf16(gated[2 * half + 1] * scale);
                *reinterpret_cast<uint4 *>(out.plain + at + 64 * half) = {low.x, low.y, high.x, high.y};
            }
        if (!out.fp8)
            return;
        const float band_scale = fp8_scale(largest * scale), factor = __fdividef(scale, band_scale);
#pragma unroll
        for (int half = 0; half < 2; half++)
            *reinterpret_cast<uint2 *>(out.fp8 + at +
                                       64 * half) = {__nv_fp8x4_e4m3(gated[2 * half] * factor).__x,
                                                     __nv_fp8x4_e4m3(gated[2 * half + 1] * factor).__x};
        if (within == 0)
            out.scale(row, head.value * DELTA_HEAD) = band_scale;
    }

    __device__ void write_row(int pass, const ChunkRows &rows, const Packed &raw) const {
        finish_copies_but<PASSES - 1>();
        const Packed z = {s.gates[pass][0][thread], s.gates[pass][1][thread]};
        float4 gated[4];
        float squares = 0, largest = 0;
#pragma unroll
        for (int i = 0; i < 4; i++) {
            const float2 low = unpack_fp16(quad_of(raw, i).x), high = unpack_fp16(quad_of(raw, i).y);
            const float4 x = {low.x, low.y, high.x, high.y};
            const float4 gate = unpack_bf16(quad_of(z, i));
            gated[i] = x * s.norm_weight[i][thread % 8] * (BY_CHANNEL ? sigmoid(gate) : quick_silu(gate));
            squares += dot(x, x);
            largest = fmaxf(largest, largest_magnitude(gated[i]));
        }
        for (int distance = 4; distance; distance /= 2)
            largest = fmaxf(largest, __shfl_xor_sync(WHOLE_WARP, largest, distance));
        const float scale = quick_rsqrt(octet_sum(squares) * (1.0f / DELTA_HEAD) + call.layer.out_norm.eps);
        const int row = pass * PASS_ROWS + top;
        start_gate(pass, rows.start + rows.n_rows + row);
        if (row < rows.n_rows)
            store(piece.first_row + rows.start + row, gated, scale, largest);
    }

    __device__ void write_chunk(int chunk) const {
        barrier_wait(shared_address(&s.computed[chunk % STAGES]), chunk / STAGES % 2);
        const char *first = s.stages[chunk % STAGES].values.v.at(top, within);
        Packed raw[PASSES];
#pragma unroll
        for (int pass = 0; pass < PASSES; pass++)
            for (int half = 0; half < 2; half++)
                raw[pass][half] = *reinterpret_cast<const uint4 *>(
                    first + pass * PASS_ROWS * HeadTile::ROW_BYTES + half * HeadTile::HALF_BYTES);
        fence_async_proxy(); // the loads may be queued behind a checkpoint's stores
        sync_named(1, WRITERS);
        fetch(chunk + STAGES);
#pragma unroll
        for (int pass = 0; pass < PASSES; pass++)
            write_row(pass, round.chunks[piece.first_chunk + chunk], raw[pass]);
    }

    __device__ void run() const {
        for (int chunk = 0; chunk < STAGES; chunk++)
            fetch(chunk);
        for (int pass = 0; pass < PASSES; pass++)
            start_gate(pass, pass * PASS_ROWS + top);
        if (top < 4)
            s.norm_weight[top][thread % 8] = *reinterpret_cast<const float4 *>(
                call.layer.out_norm.weight + top / 2 * 64 + within + top % 2 * 4);
        extend_ring();
#pragma unroll 1
        for (int chunk = 0; chunk < piece.n_chunks; chunk++)
            write_chunk(chunk);
        finish_copies();
    }
};

// The grid is [value heads of a key head][key heads][pieces].
template <bool BY_CHANNEL>
__global__ __launch_bounds__(THREADS, 1) void delta_scan(const __grid_constant__ Call<BY_CHANNEL> call,
                                                         const __grid_constant__ Round round) {
    Shared<BY_CHANNEL> &s = aligned_shared<Shared<BY_CHANNEL>>();
    const Piece &piece = round.pieces[blockIdx.z];
    const Head head = {(int)blockIdx.y, (int)(blockIdx.y * gridDim.x + blockIdx.x)};
    if (threadIdx.x < Shared<BY_CHANNEL>::STAGES) {
        barrier_init(shared_address(&s.fetched[threadIdx.x]), 1);
        barrier_init(shared_address(&s.computed[threadIdx.x]), CARRIERS);
        fence_async_proxy();
    }
    __syncthreads();
    wait_for_previous();
    let_next_start(); // not earlier: see Turn
    if (!piece.slot) {
        write_zeros(call.out, piece.first_row, piece.n_rows, head.value, THREADS / 32);
    } else if (threadIdx.x < CARRIERS) {
        grow_registers<CARRIER_REGISTERS>();
        carry_state(s, piece, round.chunks + piece.first_chunk, call.layer, head.value);
    } else {
        shrink_registers<WRITER_REGISTERS>();
        Writer<BY_CHANNEL>{s, call, round, piece, head}.run();
    }
}

template <bool BY_CHANNEL>
void launch_scan(CudaDevice *d, const Call<BY_CHANNEL> &call, const Round &round) {
    const dim3 blocks(call.layer.group(), call.layer.n_key_heads, round.n_pieces);
    launch(d, delta_scan<BY_CHANNEL>, {blocks, THREADS, ALIGNED_SHARED_BYTES<Shared<BY_CHANNEL>>}, call,
           round);
}

} // namespace

void launch_delta_scan(CudaDevice *d, const DeltaCall &call, const Round &round) {
    launch_scan<false>(d, call, round);
}

void launch_delta_scan(CudaDevice *d, const ChannelCall &call, const Round &round) {
    launch_scan<true>(d, call, round);
}
