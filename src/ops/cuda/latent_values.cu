// Takes means of latents through `up`, and gates them. A block makes one band of the result, with its rows of
// `up` in shared memory, and each of its warpgroups takes tiles of rows.
#include "ops/cuda/latent_absorbed.cuh"

namespace {

constexpr int UP_PANELS = LATENT_RANK / PANEL, UP_PANEL_BYTES = BAND * PANEL_ROW_BYTES;
constexpr int WARP_ROWS = TILE_QUERIES / 4;

// A warp's gates, on their way from the layout of rows to the tensor cores'. The padding spreads the banks.
using WarpGates = float[WARP_ROWS][BAND + 8];
constexpr int GATES_AT = UP_PANELS * UP_PANEL_BYTES + 16;

struct Results {
    RowWriter out;
    RowReader gates;
    int first_gate; // a column, or -1
};

__device__ void load_gates(WarpGates &gates, const Slice &s, const Results &results, int first_row) {
    constexpr int AT_ONCE = 8;
    const int own = threadIdx.x % 32 * 4, column = results.first_gate + blockIdx.x * BAND + own;
    const RowSpot first(results.gates, s.first_row, column);
    const int64_t row_bytes = results.gates.width * (first.n_parts ? sizeof(float) : sizeof(bf16));
    __syncwarp();
#pragma unroll 1
    for (int i = 0; i < WARP_ROWS && first_row + dealt_row(i) < s.n_rows; i += AT_ONCE) {
        const auto spot = [&](int j) {
            RowSpot moved = first;
            moved.at = static_cast<const char *>(first.at) +
                       min(first_row + dealt_row(i + j), s.n_rows - 1) * row_bytes;
            return moved;
        };
        using Load = RowSpot::Load<1, 3>;
        const RowSpot spots[AT_ONCE] = {spot(0), spot(1), spot(2), spot(3),
                                        spot(4), spot(5), spot(6), spot(7)};
        Load loads[AT_ONCE] = {Load(spots[0]), Load(spots[1]), Load(spots[2]), Load(spots[3]),
                               Load(spots[4]), Load(spots[5]), Load(spots[6]), Load(spots[7])};
#pragma unroll
        for (int j = 0; j < AT_ONCE; j++)
            *reinterpret_cast<float4 *>(&gates[i + j][own]) = sigmoid(loads[j].finish());
    }
    __syncwarp();
}

__device__ void multiply_means(float (&sums)[BAND / 2], const Slice &s, uint32_t weights, int first_row,
                               int head) {
    uint4 pieces[2][LATENT_RANK / 32];
#pragma unroll
    for (int half = 0; half < 2; half++) {
        const int row = first_row + dealt_row(threadIdx.x % 32 / 4 + half * 8);
        const uint4 *from = s.own[row * s.n_own_heads + head].pieces + threadIdx.x % 4;
#pragma unroll
        for (int i = 0; i < LATENT_RANK / 32; i++)
            pieces[half][i] = row < s.n_rows ? __ldcg(from + 4 * i) : uint4{};
    }
    uint32_t operand[LATENT_RANK / 4];
#pragma unroll
    for (int i = 0; i < LATENT_RANK / 4; i++) {
        const uint4 &piece = pieces[i % 2][i / 16 * 2 + i / 2 % 2];
        const uint32_t words[] = {piece.x, piece.y, piece.z, piece.w};
        operand[i] = words[i / 4 % 4];
        asm volatile("" : "+r"(operand[i])::"memory");
    }
    barrier_wait(weights + UP_PANELS * UP_PANEL_BYTES, 0);
    pin_registers(sums);
    wgmma_fence();
#pragma unroll
    for (int dim = 0; dim < LATENT_RANK; dim += 16) {
        const uint32_t *a = operand + dim / 4;
        WGMMA(128, "k16.f32.bf16.bf16", 64, "{%64, %65, %66, %67}, %68, 1, 1, 1, 0", "r"(a[0]), "r"(a[1]),
              "r"(a[2]), "r"(a[3]),
              "l"(tile_at(weights, dim / PANEL * UP_PANEL_BYTES + dim % PANEL * sizeof(bf16))));
    }
    wgmma_commit();
    wgmma_wait<0>();
    pin_registers(sums);
}

// Four threads hold a row's band: thread t has pair t of every 8 columns. The whole warp calls the stores.
struct BandShare {
    float2 pairs[BAND / 8];

    __device__ void store_plain(bf16 *band, bool exists) const {
        const auto word = [&](int i) { return pack_bf16(pairs[i].x, pairs[i].y); };
#pragma unroll
        for (int i = 0; i < BAND / 8; i += 4) {
            const uint4 piece = transpose_words({word(i), word(i + 1), word(i + 2), word(i + 3)});
            if (exists)
                reinterpret_cast<uint4 *>(band)[i + threadIdx.x % 4] = piece;
        }
    }

    __device__ void store_fp8(uint8_t *band, float &scale, bool exists) const {
        unsigned largest = 0; // as bits, among which NaN is the largest
        for (const float2 &pair : pairs)
            largest = max(largest, max(__float_as_uint(fabsf(pair.x)), __float_as_uint(fabsf(pair.y))));
        for (int distance = 1; distance < 4; distance *= 2)
            largest = max(largest, __shfl_xor_sync(WHOLE_WARP, largest, distance));
        const float own_scale = fp8_scale(__uint_as_float(largest)), inverse = __frcp_rn(own_scale);
        const auto word = [&](int i) {
            return __nv_fp8x4_e4m3(float4{pairs[i].x, pairs[i].y, pairs[i + 1].x, pairs[i + 1].y} * inverse)
                .__x;
        };
#pragma unroll
        for (int i = 0; i < BAND / 8; i += 8) {
            const uint4 v = transpose_words({word(i), word(i + 2), word(i + 4), word(i + 6)});
            if (exists)
                reinterpret_cast<uint4 *>(band)[i / 2 + threadIdx.x % 4] = {
                    __byte_perm(v.x, v.y, 0x5410), __byte_perm(v.z, v.w, 0x5410),
                    __byte_perm(v.x, v.y, 0x7632), __byte_perm(v.z, v.w, 0x7632)};
        }
        if (exists)
            scale = own_scale;
    }
};

// Bit i of `real_rows` is clear if the warp's i-th row is padding, whose gates may hold anything.
__device__ void write_rows(const Slice &s, const Results &results, float (&sums)[BAND / 2],
                           const WarpGates &gates, int first_row, unsigned real_rows) {
    const RowWriter &out = results.out;
#pragma unroll 1
    for (int half = 0; half < 2 && first_row + dealt_row(half * 8) < s.n_rows; half++) {
        const int index = threadIdx.x % 32 / 4 + half * 8, row = s.first_row + first_row + dealt_row(index);
        const bool exists = row < s.first_row + s.n_rows;
        const bool is_gated = results.first_gate >= 0 && exists && real_rows >> index & 1;
        const auto *own_gates = reinterpret_cast<const float2 *>(gates[index]) + threadIdx.x % 4;
        BandShare share;
#pragma unroll
        for (int i = 0; i < BAND / 8; i++) {
            const float2 gate = is_gated ? own_gates[4 * i] : float2{1, 1};
            share.pairs[i] = {sums[4 * i] * gate.x, sums[4 * i + 1] * gate.y};
            sums[4 * i] = sums[4 * i + 2], sums[4 * i + 1] = sums[4 * i + 3];
        }
        const int64_t at = (int64_t)row * out.width + blockIdx.x * BAND;
        if (out.plain)
            share.store_plain(out.plain + at, exists);
        if (out.fp8)
            share.store_fp8(out.fp8 + at, out.scale(row, blockIdx.x * BAND), exists);
    }
}

__global__ __launch_bounds__(2 * WARPGROUP, 1) void latent_values(const __grid_constant__ Slice s,
                                                                  const __grid_constant__ CUtensorMap up,
                                                                  const __grid_constant__ Results results) {
    extern __shared__ __align__(1024) char shared[];
    let_next_start();
    const int head = blockIdx.x * BAND / s.layer.value_dim, n_groups = blockDim.x / WARPGROUP;
    const uint32_t weights = shared_address(shared);
    request_panels<UP_PANELS>(weights, UP_PANEL_BYTES, &up, 0,
                              (head + 1) * s.layer.plain_dim + blockIdx.x * BAND);
    WarpGates &gates = reinterpret_cast<WarpGates *>(shared + GATES_AT)[threadIdx.x / 32];
    const int step = gridDim.y * n_groups * TILE_QUERIES;
    for (int row = (blockIdx.y * n_groups + warpgroup_index()) * TILE_QUERIES; row < s.n_rows; row += step) {
        const int own_row = min(row + dealt_row(threadIdx.x % WARP_ROWS), s.n_rows - 1);
        const int own_seq = s.step.row_seqs[s.first_row + own_row];
        if (results.first_gate >= 0)
            load_gates(gates, s, results, row);
        const int own_seat = s.step.seqs[own_seq].seat;
        wait_for_previous();
        const int later = row + step + threadIdx.x % WARPGROUP / 2;
        if (later < s.n_rows && threadIdx.x % 2 == 0)
            prefetch_bytes(s.own + later * s.n_own_heads + head, LATENT_RANK * sizeof(bf16));
        float sums[BAND / 2] = {};
        multiply_means(sums, s, weights, row, head);
        write_rows(s, results, sums, gates, row, __ballot_sync(WHOLE_WARP, own_seat >= 0));
    }
}

} // namespace

void launch_latent_values(CudaDevice *d, const Slice &s, const LatentWork &work) {
    const int n_bands = s.n_own_heads * s.layer.value_dim / BAND, n_groups = s.n_rows > TILE_QUERIES ? 2 : 1;
    const int n_runs = count_row_runs(ceil_div(s.n_rows, n_groups * TILE_QUERIES), n_bands, d->n_sms);
    const Results results = {RowWriter(work.out, work.feeds, work.b->n_rows),
                             RowReader(work.gate ? as_cuda(work.gate->rows) : work.queries),
                             work.gate ? work.gate->first : -1};
    const int shared_bytes = GATES_AT + (work.gate ? n_groups * 4 * sizeof(WarpGates) : 0);
    launch(d, latent_values, {dim3(n_bands, n_runs), n_groups * WARPGROUP, shared_bytes}, s,
           map_up(d, s.layer, BAND), results);
}
