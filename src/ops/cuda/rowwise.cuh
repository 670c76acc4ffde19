// The stages that work on each column alone. A warp takes one band of one row, or with MANY of several rows.
#pragma once
#include "ops/cuda/column_runs.cuh"
#include "ops/cuda/gated_unit.cuh"

// N runs of equal length, and how they are dealt to the blocks.
template <int N, bool MANY>
struct ColumnMap {
    static constexpr int THREADS = 256, BLOCKS_PER_SM = 4, WARPS = THREADS / 32;
    static constexpr int ROWS = MANY ? 4 / N : 1, PARTS_AT_ONCE = 8 / (N * ROWS);
    RunReader in[N];
    int n_rows;

    __host__ __device__ int n_bands() const { return ceil_div(in[0].count, BAND); }
    int n_blocks() const { return ceil_div(n_bands() * ceil_div(n_rows, ROWS), WARPS); }

    ColumnMap<N, true> for_many() const {
        if constexpr (N == 1)
            return {{in[0]}, n_rows};
        else
            return {{in[0], in[1]}, n_rows};
    }

    // A thread's four columns of ROWS rows.
    struct Task {
        const ColumnMap &map;
        int row, column, n_rows; // no rows if there is nothing to do
        const char *at[N];
        int n_parts[N];

        __device__ Task(const ColumnMap &of, int block) : map(of) {
            const unsigned warp = block * WARPS + threadIdx.x / 32;
            row = warp / map.n_bands() * ROWS;
            column = warp % map.n_bands() * BAND + threadIdx.x % 32 * 4;
            n_rows = computed_now(column < map.in[0].count ? min(ROWS, map.n_rows - row) : 0);
            aim(row);
        }

        __device__ void aim(int source_row) {
#pragma unroll
            for (int i = 0; i < N; i++) {
                const RowSpot spot(map.in[i].rows, source_row, map.in[i].first + column);
                at[i] = static_cast<const char *>(spot.at);
                n_parts[i] = spot.n_parts;
            }
        }

        __device__ void add_parts(float4 (&values)[ROWS][N], int first) const {
            float4 parts[PARTS_AT_ONCE][ROWS * N] = {};
#pragma unroll
            for (int k = 0; k < PARTS_AT_ONCE * ROWS * N; k++) {
                const int part = first + k / (ROWS * N), r = k / N % ROWS, i = k % N;
                if (part < n_parts[i] && r < n_rows)
                    parts[k / (ROWS * N)][r * N + i] =
                        __ldcg(reinterpret_cast<const float4 *>(at[i]) +
                               (part * SKINNY_MAX_ROWS + r) * (map.in[i].rows.width / 4));
            }
#pragma unroll
            for (int k = 0; k < PARTS_AT_ONCE * ROWS * N; k++)
                values[k / N % ROWS][k % N] =
                    values[k / N % ROWS][k % N] + parts[k / (ROWS * N)][k % (ROWS * N)];
        }

        // Ragged runs are read only without MANY.
        __device__ void load(float4 (&values)[ROWS][N], int source_row) const {
            if (!MANY && (map.in[0].is_ragged || map.in[N - 1].is_ragged)) {
#pragma unroll
                for (int i = 0; i < N; i++)
                    values[0][i] = map.in[i].load_ragged(source_row, column);
                return;
            }
            uint2 plain[ROWS * N] = {};
#pragma unroll
            for (int k = 0; k < ROWS * N; k++) {
                if (!n_parts[k % N] && k / N < n_rows)
                    plain[k] = __ldcg(reinterpret_cast<const uint2 *>(at[k % N]) +
                                      k / N * (map.in[k % N].rows.width / 4));
                values[k / N][k % N] = {};
            }
            const int most_parts = max(n_parts[0], n_parts[N - 1]);
            if (most_parts)
                add_parts(values, 0);
#pragma unroll 1
            for (int first = PARTS_AT_ONCE; first < most_parts; first += PARTS_AT_ONCE)
                add_parts(values, first);
#pragma unroll
            for (int k = 0; k < ROWS * N; k++)
                if (!n_parts[k % N])
                    values[k / N][k % N] = unpack_bf16(plain[k]);
        }
    };
};

template <bool MANY>
struct TakeColumns : ColumnMap<1, MANY> {
    using Map = ColumnMap<1, MANY>;
    RunWriter out;
    const int32_t *picks; // NULL, or without MANY the row that each one reads

    template <class Place>
    __device__ void run(const Place &at, uint8_t *) const {
        typename Map::Task task(*this, at.block());
        at.let_next_start();
        at.wait_for_previous();
        if (task.n_rows <= 0)
            return;
        int source_row = task.row;
        if (!MANY && picks)
            task.aim(source_row = __ldcg(picks + task.row));
        float4 values[Map::ROWS][1];
        task.load(values, source_row);
#pragma unroll
        for (int r = 0; r < Map::ROWS; r++)
            if (r < task.n_rows)
                out.store4(task.row + r, task.column, values[r][0]);
    }
};

template <bool MANY>
struct AddRows : ColumnMap<2, MANY> {
    using Map = ColumnMap<2, MANY>;
    RunWriter out;
    RunReader gate;    // of no columns if there is none
    bool rounds_extra; // as trained, where it is still in partial sums

    template <class Place>
    __device__ void run(const Place &at, uint8_t *) const {
        const typename Map::Task task(*this, at.block());
        at.let_next_start();
        at.wait_for_previous();
        if (task.n_rows <= 0)
            return;
        float gates[Map::ROWS] = {};
#pragma unroll
        for (int r = 0; r < Map::ROWS; r++)
            if (gate.count && r < task.n_rows)
                gates[r] = RowSpot(gate.rows, task.row + r, gate.first).value();
        float4 values[Map::ROWS][2];
        task.load(values, task.row);
#pragma unroll
        for (int r = 0; r < Map::ROWS; r++) {
            const float4 extra = rounds_extra ? round_to_bf16(values[r][1]) : values[r][1];
            if (r < task.n_rows)
                out.store4(task.row + r, task.column,
                           values[r][0] + extra * (gate.count ? sigmoid(gates[r]) : 1));
        }
    }
};

template <bool MANY>
struct GatedRows : ColumnMap<2, MANY> {
    using Map = ColumnMap<2, MANY>;
    RunWriter out;
    gated_unit unit;

    __device__ float4 activate(float4 gate, float4 up) const {
        if (unit.kind == gated_unit::UNIT_SWIGLU)
            return silu(gate) * up;
        return {apply_unit(unit, gate.x, up.x), apply_unit(unit, gate.y, up.y),
                apply_unit(unit, gate.z, up.z), apply_unit(unit, gate.w, up.w)};
    }

    template <class Place>
    __device__ void run(const Place &at, uint8_t *) const {
        const typename Map::Task task(*this, at.block());
        at.let_next_start();
        at.wait_for_previous();
        if (task.n_rows <= 0)
            return;
        float4 values[Map::ROWS][2];
        task.load(values, task.row);
#pragma unroll
        for (int r = 0; r < Map::ROWS; r++) {
            const float4 v = activate(values[r][0], values[r][1]);
            if (!MANY && out.is_ragged)
                out.store4(task.row, task.column, v);
            else if (r < task.n_rows)
                out.forms.bands.store4(task.row + r, task.column,
                                       out.forms.bands.plain ? round_to_bf16(v) : v);
        }
    }
};

struct WriteSigmoids {
    static constexpr int THREADS = 64, BLOCKS_PER_SM = 1;
    float *out;
    RowReader in;
    const float *bias;
    int stride, n_rows;

    template <class Place>
    __device__ void run(const Place &at, uint8_t *) const {
        const int row = at.block() * THREADS + threadIdx.x;
        const float offset = __ldg(bias);
        at.let_next_start();
        at.wait_for_previous();
        if (row < n_rows)
            out[(int64_t)row * stride] = sigmoid(RowSpot(in, row, 0).value() + offset);
    }
};

// Copies a run to another of its length, in forms that need no more than a band.
void copy_columns(CudaDevice *d, const column_run &out, unsigned feeds, const column_run &in, int n_rows);
