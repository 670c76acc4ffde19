// Takes queries into the latents' space. A block keeps half of the columns of one head's rows of `up` in
// shared memory, where they arrive while the kernel before still runs, and turns half of the rotary part.
#include "ops/cuda/latent_plan.cuh"

namespace {

constexpr int SIDE_DIMS = LATENT_RANK / 2, SIDE_PANELS = SIDE_DIMS / PANEL;
// Four threads share a group of columns, with a piece of 8 each.
constexpr int GROUP = 32;

// A thread's pieces of a head's query: one for each group of the plain part, and a rotary one.
template <int PLAIN>
struct QueryPieces {
    static constexpr int COUNT = PLAIN / GROUP + 1;
    int first_column, rotary_offset;
    int n_parts[COUNT], most_parts = 0;

    __device__ QueryPieces(const RowReader &queries, int head, int side)
        : first_column(head * (PLAIN + LATENT_ROTARY) + threadIdx.x % 4 * 8),
          rotary_offset(PLAIN + side * GROUP) {
#pragma unroll
        for (int i = 0; i < COUNT; i++) {
            n_parts[i] = RowSpot(queries, 0, column(i)).n_parts;
            most_parts = max(most_parts, n_parts[i]);
        }
    }

    __device__ int column(int i) const {
        return first_column + (i < COUNT - 1 ? i * GROUP : rotary_offset);
    }

    __device__ void load_plain(uint4 (&pieces)[COUNT], const bf16 *row) const {
#pragma unroll
        for (int i = 0; i < COUNT; i++)
            pieces[i] = __ldcg(reinterpret_cast<const uint4 *>(row + column(i)));
    }

    // Loads fill whole sectors, and leave the plain part as trade_far leaves that of load_plain.
    __device__ int part_column(int i, int quarter) const {
        const int t = threadIdx.x % 4;
        return column(i) + (i < COUNT - 1 ? quarter * 16 + t % 2 * 8 + t / 2 * 4 - t * 8 : quarter * 4);
    }

    __device__ void add_parts(uint4 (&pieces)[COUNT], const float *row, int part_stride) const {
        float4 sums[2 * COUNT] = {};
#pragma unroll 1
        for (int part = 0; part < most_parts; part += 2, row += 2 * part_stride) {
            float4 loaded[2][2 * COUNT];
#pragma unroll
            for (int i = 0; i < 4 * COUNT; i++) {
                const float *from = row + i % 2 * part_stride + part_column(i / 4, i / 2 % 2);
                loaded[i % 2][i / 2] =
                    part + i % 2 < n_parts[i / 4] ? __ldcg(reinterpret_cast<const float4 *>(from)) : float4{};
            }
#pragma unroll
            for (int i = 0; i < 2 * COUNT; i++)
                sums[i] = sums[i] + loaded[0][i] + loaded[1][i];
        }
#pragma unroll
        for (int i = 0; i < COUNT; i++) {
            const uint2 low = pack_bf16(sums[2 * i]), high = pack_bf16(sums[2 * i + 1]);
            pieces[i] = {low.x, low.y, high.x, high.y};
        }
    }

    __device__ void load(uint4 (&pieces)[COUNT], const RowReader &queries, int64_t row) const {
        if (queries.split.n_blocks == 0)
            load_plain(pieces, queries.plain + row * queries.width);
        else
            add_parts(pieces, queries.sums + row * queries.width, SKINNY_MAX_ROWS * queries.width);
    }
};

__device__ void store_rotary(LatentVector *to, const latent_layer &layer, uint4 piece, int position,
                             int side) {
    const int dim = side * GROUP + threadIdx.x % 4 * 8;
    const float4 a = PairTurns(layer, position, dim).apply(unpack_bf16({piece.x, piece.y}));
    const float4 b = PairTurns(layer, position, dim + 4).apply(unpack_bf16({piece.z, piece.w}));
    uint4 *rotary = to->pieces + LatentVector::MEAN_PIECES;
    if (layer.kv_type == DT_BF16) {
        rotary[dim / 8] = {pack_bf16(a.x, a.y), pack_bf16(a.z, a.w), pack_bf16(b.x, b.y),
                           pack_bf16(b.z, b.w)};
        return;
    }
    const uint32_t pairs[] = {pack_clamped_fp16(a.x, a.y), pack_clamped_fp16(a.z, a.w),
                              pack_clamped_fp16(b.x, b.y), pack_clamped_fp16(b.z, b.w)};
#pragma unroll
    for (int i = 0; i < 4; i++)
        (&rotary[dim / 2 % 8 + i].x)[dim / 16] = pairs[i];
}

// The whole warp calls this, for one of each thread's two rows. `to` is NULL for a row past the slice.
__device__ void store_absorbed(LatentVector *to, const latent_layer &layer, const float *sums, int side) {
    if (!__any_sync(WHOLE_WARP, to != nullptr))
        return;
    const auto dealt = [&](int i) { return pack_clamped_fp16(sums[i], sums[i + 1]); };
    const auto in_order = [&](int i) { return pack_bf16(sums[i], sums[i + 1]); };
#pragma unroll
    for (int group = 0; group < SIDE_DIMS / GROUP; group++) {
        const int i = group * 16, j = group / 2 * 32 + group % 2 * 4;
        const uint4 piece =
            layer.kv_type == DT_FP8
                ? uint4{dealt(j), dealt(j + 8), dealt(j + 16), dealt(j + 24)}
                : transpose_words({in_order(i), in_order(i + 4), in_order(i + 8), in_order(i + 12)});
        if (to)
            to->pieces[(side * SIDE_DIMS + group * GROUP) / 8 + threadIdx.x % 4] = piece;
    }
}

template <int PLAIN>
__device__ void absorb_tile(const Slice &s, const RowReader &queries, const QueryPieces<PLAIN> &own,
                            uint32_t weights, int first_row, int head, int side) {
    constexpr int PANEL_BYTES = PLAIN * PANEL_ROW_BYTES, N_GROUPS = PLAIN / GROUP;
    uint4 pieces[2][N_GROUPS + 1] = {};
    LatentVector *to[2] = {};
    int positions[2] = {};
#pragma unroll
    for (int half = 0; half < 2; half++) {
        const int row = first_row + dealt_row(threadIdx.x % 32 / 4 + half * 8);
        if (row >= s.n_rows)
            continue;
        to[half] = s.own + row * s.n_own_heads + head;
        positions[half] = s.step.positions[s.first_row + row];
        own.load(pieces[half], queries, s.first_row + row);
    }
    if (queries.split.n_blocks == 0)
#pragma unroll
        for (int i = 0; i < 2 * N_GROUPS; i++)
            pieces[i % 2][i / 2] = trade_far(pieces[i % 2][i / 2]);
    uint32_t operand[PLAIN / 4];
#pragma unroll
    for (int i = 0; i < N_GROUPS; i++)
        interleave_rows(operand + 8 * i, trade_near(pieces[0][i]), trade_near(pieces[1][i]));
    float sums[SIDE_DIMS / 2] = {};
    barrier_wait(weights + SIDE_PANELS * PANEL_BYTES, 0);
    pin_registers(sums);
    wgmma_fence();
#pragma unroll
    for (int dim = 0; dim < PLAIN; dim += 16)
        wgmma_registers<SIDE_DIMS>(sums, operand + dim / 4,
                                   panels_at(weights, dim * PANEL_ROW_BYTES, PANEL_BYTES));
    wgmma_commit();
#pragma unroll 1
    for (int half = 0; half < 2; half++)
        if (LatentVector *vector = half ? to[1] : to[0])
            store_rotary(vector, s.layer, half ? pieces[1][N_GROUPS] : pieces[0][N_GROUPS],
                         half ? positions[1] : positions[0], side);
    wgmma_wait<0>();
    pin_registers(sums);
    store_absorbed(to[0], s.layer, sums, side);
    store_absorbed(to[1], s.layer, sums + 2, side);
}

// The first block plans instead.
template <int PLAIN>
__global__ __launch_bounds__(WARPGROUP, 2) void latent_absorb(const __grid_constant__ Slice s,
                                                              const __grid_constant__ CUtensorMap up,
                                                              RowReader queries) {
    extern __shared__ __align__(1024) char shared[];
    let_next_start();
    if (blockIdx.x == 0) {
        if (blockIdx.y == 0)
            plan_slice(s, reinterpret_cast<int *>(shared));
        return wait_for_previous();
    }
    const int head = (blockIdx.x - 1) / 2, side = (blockIdx.x - 1) % 2;
    const uint32_t weights = shared_address(shared);
    request_panels<SIDE_PANELS>(weights, PLAIN * PANEL_ROW_BYTES, &up, side * SIDE_DIMS,
                                head * (PLAIN + s.layer.value_dim));
    const QueryPieces<PLAIN> own(queries, head, side);
    wait_for_previous();
    for (int row = blockIdx.y * TILE_QUERIES; row < s.n_rows; row += gridDim.y * TILE_QUERIES) {
        const int64_t later = row + gridDim.y * TILE_QUERIES + threadIdx.x / 2;
        for (int dim = threadIdx.x % 2 * PANEL; later < s.n_rows && dim < PLAIN + LATENT_ROTARY;
             dim += 2 * PANEL)
            prefetch_line(queries.plain + (s.first_row + later) * queries.width +
                          head * (PLAIN + LATENT_ROTARY) + dim);
        absorb_tile<PLAIN>(s, queries, own, weights, row, head, side);
    }
}

} // namespace

void launch_latent_absorb(CudaDevice *d, const Slice &s, const LatentWork &work) {
    const int plain_dim = s.layer.plain_dim, n_sides = 2 * s.n_own_heads;
    const int n_runs = count_row_runs(ceil_div(s.n_rows, TILE_QUERIES), n_sides, 2 * d->n_sms);
    launch(d, plain_dim == 128 ? latent_absorb<128> : latent_absorb<192>,
           {dim3(1 + n_sides, n_runs), WARPGROUP, SIDE_PANELS * plain_dim * PANEL_ROW_BYTES + 8}, s,
           map_up(d, s.layer, plain_dim), RowReader(work.queries));
}
