// Kimi Delta Attention for decodes, whole and in FP32. A task is one head of one sequence, and a block
// fetches its next task's state while it computes one.
//
// A block first brings the true state into registers: for its first task, before it waits for the products.
// The state then meets all the rows' keys and queries, each decayed from the step's start, and the rows'
// effect on each other is added from their dot products. Decays are only ever multiplied, so any of them may
// be 0.
#pragma once
#include "ops/cuda/delta_tile.cuh"
#include "ops/cuda/stage.cuh"
#include "ops/cuda/thread_copies.cuh"

#include <utility>

namespace channel_decode {

constexpr int WARPS = TILE_WARPS, THREADS = WARPS * 32, ROWS = MAX_DECODE_ROWS;
static_assert(WARPS == ROWS, "each row is finished by a warp of its own");

// A row's inputs: the parts, and then that of the decays. One of them in one row is a job for a warp.
constexpr int DECAY = N_PARTS, N_INPUTS = N_PARTS + 1;

constexpr int MAX_TASKS = 32; // of a block
constexpr int LINE_BYTES = 128;

struct Task {
    char *slot;    // NULL for padding
    int first_row; // negative past the block's last task
    int head;
    uint8_t n_rows, n_records, first_record, n_history, ring_row;
};

using Vector = float4[HEAD_QUADS];

// It fits an SM twice, or once beside a skinny product.
struct Shared {
    float4 state[TILE_QUADS][THREADS];
    union {
        struct {
            Vector keys[MAX_RECORDS], changes[MAX_RECORDS], decay; // keys are decayed to the last record
        } held;
        Vector window[Z][HISTORY + ROWS]; // the convolution's inputs
        Vector decayed[ROWS][V];
    };
    // Z becomes the gate times the norm's weight. What the state recalls replaces Q and K.
    Vector rows[ROWS][N_INPUTS];
    Vector taps[Z][DELTA_CONV], norm_weight, dt_bias;
    float dots[ROWS][V][ROWS]; // [i][part][j]: row i's query or key times key j, decayed from j to i
    float beta[ROWS], decay_rate;
    uint64_t fetched;
    Task tasks[MAX_TASKS + 1];
};

struct Arguments {
    DeltaLayer layer;
    RunReader inputs[N_INPUTS], b;
    RowWriter out;
    const step_seq *seqs;
    char *pool;
    int64_t page_bytes;
    int n_seqs;
    Turn turn;

    __device__ Task task(unsigned number) const {
        const int index = number / layer.n_value_heads;
        if (index >= n_seqs)
            return {.first_row = -1};
        const step_seq &seq = seqs[index];
        return {seq.seat >= 0 ? pool + seq.slot * page_bytes : nullptr,
                seq.first_row,
                (int)(number % layer.n_value_heads),
                (uint8_t)seq.n_rows,
                (uint8_t)seq.n_records,
                (uint8_t)delta_first_record(seq.n_records, seq.n_rows, layer.max_records),
                (uint8_t)min(seq.position, HISTORY),
                (uint8_t)(seq.position % layer.n_conv_rows)};
    }
};

template <class Place>
struct Decode {
    const Arguments &a;
    const Place &at;
    Shared &s;
    const Task &task;
    const unsigned thread = thread_index();
    const int warp = thread / 32, lane = thread % 32;

    __device__ int channel() const { return task.head * DELTA_HEAD + 4 * lane; }
    __device__ int conv_column(int part) const {
        return part * a.layer.n_value_heads * DELTA_HEAD + channel();
    }
    __device__ ChannelRecord *records() const { return a.layer.channel_records(task.slot, task.head); }

    // The place in the ring of a row of the step, or of its history.
    __device__ float4 *ring(int row, int part) const {
        const int size = a.layer.n_conv_rows, i = task.ring_row + row;
        return a.layer.ring_row(task.slot, i < 0 ? i + size : i < size ? i : i - size, conv_column(part));
    }

    __device__ void wait_once() const {
        if (&task == s.tasks && !a.turn.beside_scan)
            at.wait_for_previous();
    }

    // The state goes to shared memory. The rest has no room there yet, and waits in L2.
    __device__ void fetch() const {
        if (!task.slot)
            return;
        if (thread * LINE_BYTES < task.n_records * sizeof(ChannelRecord))
            prefetch_line(reinterpret_cast<const char *>(records()) + thread * LINE_BYTES);
        if (thread == THREADS - 1) {
            const uint32_t barrier = shared_address(&s.fetched);
            barrier_expect(barrier, sizeof s.state);
            copy_bytes(shared_address(s.state), a.layer.state(task.slot, task.head), sizeof s.state, barrier,
                       policy_evict_first());
        } else if (warp >= WARPS - Z && lane % 8 < task.n_history) {
            prefetch_line(ring(-1 - lane % 8, WARPS - 1 - warp));
        }
    }

    __device__ void fetch_next() const { Decode{a, at, s, (&task)[1], thread}.fetch(); }

    // A thread takes one channel.
    __device__ void decay_held_keys() const {
        const ChannelRecord *held = records();
        const int n_records = task.n_records;
        const auto mine = [&](const float4 *vector) { return __ldcg(&vector->x + thread); };
        float keys[MAX_RECORDS], decays[MAX_RECORDS], total = 1;
#pragma unroll
        for (int j = 0; j < MAX_RECORDS; j++) {
            keys[j] = j < n_records ? mine(held[j].key) : 0;
            decays[j] = j < n_records ? mine(held[j].decay) : 1;
        }
#pragma unroll
        for (int j = MAX_RECORDS - 1; j >= 0; j--) {
            reinterpret_cast<float *>(s.held.keys[j])[thread] = keys[j] * total;
            total *= decays[j];
        }
        reinterpret_cast<float *>(s.held.decay)[thread] = total;
    }

    __device__ void read_records() const {
        if (thread < DELTA_HEAD)
            return decay_held_keys();
        for (int j = WARPS - 1 - warp; j < task.n_records; j += WARPS / 2)
            start_copy(&s.held.changes[j][lane], &records()[j].change[lane]);
        finish_copies();
    }

    // No other kernel of a step touches this state, so it may be written before the wait as well as read.
    __device__ void apply_records(StateTile &tile) const {
        for_tile_keys(s.held.decay, lane, [&](int i, float x) { tile[i] = tile[i] * x; });
#pragma unroll 1
        for (int j = 0; j < task.n_records; j++)
            add_outer_product(tile, s.held.keys[j], s.held.changes[j][4 * warp + lane % 4], lane);
        if (task.first_record == task.n_records)
            return;
        float4 *stored = reinterpret_cast<float4 *>(a.layer.state(task.slot, task.head)) + thread;
#pragma unroll
        for (int i = 0; i < TILE_QUADS; i++)
            __stcg(stored + i * THREADS, tile[i]);
    }

    __device__ void fetch_weights_and_history() const {
        const DeltaLayer &layer = a.layer;
        const int part = warp % N_PARTS;
        if (warp < Z) {
#pragma unroll
            for (int i = 0; i < DELTA_CONV; i++)
                start_copy(&s.taps[part][i][lane], layer.tap(i, conv_column(part)));
        } else if (part < Z) {
#pragma unroll
            for (int back = 1; back <= HISTORY; back++)
                if (back <= task.n_history)
                    start_copy(&s.window[part][HISTORY - back][lane], ring(-back, part));
                else
                    s.window[part][HISTORY - back][lane] = {};
        } else if (warp == Z) {
            start_copy(&s.norm_weight[lane], reinterpret_cast<const float4 *>(layer.out_norm.weight) + lane);
            start_copy(&s.dt_bias[lane], reinterpret_cast<const float4 *>(layer.dt_bias + channel()));
            if (lane == 0)
                start_copy(&s.decay_rate, layer.decay_rate + task.head);
        }
    }

    // Past the last row it is that row's, which is read again.
    __device__ RowSpot input_spot(int job) const {
        const RunReader &run = a.inputs[job % N_INPUTS];
        return {run.rows, task.first_row + min(job / N_INPUTS, task.n_rows - 1), run.first + channel()};
    }

    __device__ void keep_input(int job, float4 x) const {
        const int row = job / N_INPUTS, part = job % N_INPUTS;
        if (row < task.n_rows)
            (part < Z ? s.window[part][HISTORY + row] : s.rows[row][part])[lane] = x;
    }

    // All but the last warp take a job for each of I, with all their loads in flight together.
    template <int AT_ONCE, int... I>
    __device__ void load_jobs(int first, std::integer_sequence<int, I...>) const {
        const RowSpot spots[] = {input_spot(first + I * (WARPS - 1))...};
        wait_once();
        RowSpot::Load<1, AT_ONCE> loads[] = {RowSpot::Load<1, AT_ONCE>(spots[I])...};
        (keep_input(first + I * (WARPS - 1), loads[I].finish()), ...);
    }

    __device__ void load_betas() const {
        const RowSpot spot(a.b.rows, task.first_row + min(lane, task.n_rows - 1), a.b.first + task.head);
        wait_once();
        if (lane < task.n_rows)
            s.beta[lane] = sigmoid(spot.value());
    }

    // Waits for the products.
    __device__ void load_inputs() const {
        constexpr int JOBS = 3;
        if (warp == WARPS - 1)
            return load_betas();
        if (task.n_rows == 1)
            return warp < N_INPUTS ? load_jobs<4>(warp, std::make_integer_sequence<int, 1>()) : wait_once();
#pragma unroll 1
        for (int first = warp; first < task.n_rows * N_INPUTS; first += JOBS * (WARPS - 1))
            load_jobs<2>(first, std::make_integer_sequence<int, JOBS>());
    }

    // The ring has room for the new rows beside the history.
    __device__ float4 convolve_row(int row, int part) const {
        float4 taps[DELTA_CONV], inputs[DELTA_CONV];
#pragma unroll
        for (int i = 0; i < DELTA_CONV; i++)
            taps[i] = s.taps[part][i][lane], inputs[i] = s.window[part][row + i][lane];
        *ring(row, part) = inputs[HISTORY];
        const float4 x = silu(convolve(taps, inputs));
        return part == V ? x : normalise(x, part);
    }

    __device__ void activate(int row, int part) const {
        float4 &x = s.rows[row][part][lane];
        if (part < Z) {
            x = convolve_row(row, part);
        } else if (part == Z) {
            x = sigmoid(x) * s.norm_weight[lane];
        } else {
            const ChannelDecay decay = {s.dt_bias[lane], s.decay_rate, a.layer.decay_floor};
            x = decay.floor < 0 ? decay.of<true>(x) : decay.of<false>(x);
        }
    }

    // Takes the row's query and key back through the decays, past each key, to the step's start.
    __device__ void take_dots(int row) const {
        float4 query = s.rows[row][Q][lane], key = s.rows[row][K][lane];
        ChannelRecord &record = records()[task.first_record + row];
        record.key[lane] = key;
        record.decay[lane] = s.rows[row][DECAY][lane];
        float dots[V * ROWS] = {};
#pragma unroll
        for (int j = ROWS - 1; j >= 0; j--) {
            if (j > row)
                continue;
            const float4 other = s.rows[j][K][lane], decay = s.rows[j][DECAY][lane];
            dots[Q * ROWS + j] = dot(query, other), dots[K * ROWS + j] = dot(key, other);
            query = query * decay, key = key * decay;
        }
        s.decayed[row][Q][lane] = query, s.decayed[row][K][lane] = key;
        const float sum = warp_sums(dots, lane);
        if (lane % 2 == 0)
            s.dots[row][lane / 2 / ROWS][lane / 2 % ROWS] = sum;
    }

    // The warp solves for the changes of all rows up to its own, which costs less than waiting for them.
    __device__ void finish_row(int row) const {
        float4 changes[ROWS], change, out = s.rows[row][Q][lane];
#pragma unroll
        for (int j = 0; j < ROWS; j++) {
            if (j > row)
                break;
            float4 error = multiply_add(s.rows[j][K][lane], -1, s.rows[j][V][lane]);
#pragma unroll
            for (int i = 0; i < j; i++)
                error = multiply_add(changes[i], -s.dots[j][K][i], error);
            change = changes[j] = error * s.beta[j];
            out = multiply_add(change, s.dots[row][Q][j], out);
        }
        records()[task.first_record + row].change[lane] = change;
        const float scale = quick_rsqrt(warp_sum(dot(out, out)) * (1.0f / DELTA_HEAD) + a.layer.out_norm.eps);
        a.out.store4(task.first_row + row, channel(), out * scale * s.rows[row][Z][lane]);
    }

    // `parity` is that of the count of real tasks so far.
    __device__ void run(int parity) const {
        read_records();
        StateTile tile;
        barrier_wait(shared_address(&s.fetched), parity);
#pragma unroll
        for (int i = 0; i < TILE_QUADS; i++)
            tile[i] = s.state[i][thread];
        fence_async_proxy(); // the next state will be copied over this one
        at.sync();
        fetch_next();
        apply_records(tile);
        at.sync();
        fetch_weights_and_history();
        load_inputs();
        finish_copies();
        at.sync();
#pragma unroll 1
        for (int job = warp; job < task.n_rows * N_INPUTS; job += WARPS)
            activate(job / N_INPUTS, job % N_INPUTS);
        at.sync();
        const int own_row = WARPS - 1 - warp;
        if (own_row < task.n_rows)
            take_dots(own_row);
        at.sync();
#pragma unroll 1
        for (int row = 0; row < task.n_rows; row++)
            recall(s.rows[row][lane / 16], tile, s.decayed[row], warp, lane);
        at.sync();
        if (own_row < task.n_rows)
            finish_row(own_row);
    }

    __device__ void pad() const {
        fetch_next();
        wait_once();
        write_zeros(a.out, task.first_row, task.n_rows, task.head, WARPS);
    }
};

// It has no more blocks than tasks, and at least one for each MAX_TASKS of them.
struct ChannelDeltaDecode {
    static constexpr int THREADS = channel_decode::THREADS, BLOCKS_PER_SM = 2;
    Arguments a;

    template <class Place>
    __device__ void run(const Place &at, uint8_t *shared) const {
        if (!a.turn.beside_scan)
            at.let_next_start();
        Shared &s = *reinterpret_cast<Shared *>(shared);
        if (threadIdx.x <= MAX_TASKS)
            s.tasks[threadIdx.x] = a.task(at.block() + threadIdx.x * at.n_blocks());
        if (threadIdx.x == THREADS - 1)
            barrier_init(shared_address(&s.fetched), 1);
        fence_async_proxy();
        at.sync();
        Decode<Place>{a, at, s, s.tasks[0]}.fetch();
        int parity = 0;
        for (const Task *task = s.tasks; task->first_row >= 0; task++) {
            const Decode<Place> decode = {a, at, s, *task};
            if (task->slot) {
                decode.run(parity);
                parity ^= 1;
            } else {
                decode.pad();
            }
        }
        if (a.turn.beside_scan && at.block() == at.n_blocks() - 1)
            at.wait_for_previous(); // see Turn
    }
};

} // namespace channel_decode
