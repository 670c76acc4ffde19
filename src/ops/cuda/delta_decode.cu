// Gated DeltaNet for decodes, whole and in FP32. A task is one value head of one sequence, and a block
// fetches its next task while it computes one.
//
// A block first brings the true state into registers: for its first task, before it waits for the products.
// After that the state only meets the new keys and queries, all at once, and the rows' effect on each other
// is added from their dot products.
#include "ops/cuda/delta_inputs.cuh"
#include "ops/cuda/delta_tile.cuh"
#include "ops/cuda/thread_copies.cuh"

namespace {

constexpr int WARPS = TILE_WARPS, THREADS = WARPS * 32, BLOCKS_PER_SM = 2;
static_assert(WARPS >= MAX_DECODE_ROWS, "each row is finished by a warp of its own");

// A block works out all its tasks at its start, one in each lane, which keeps divisions out of its loop.
constexpr int MAX_TASKS = 32;

struct Task {
    char *slot;    // NULL for padding
    int first_row; // negative past the block's last task
    uint16_t key_head, value_head;
    uint8_t n_parts[N_PARTS + 2]; // of the row's parts and of the two gates
    uint8_t n_rows, n_records, n_history, ring_row;
    bool leads_group;

    __device__ Head head() const { return {key_head, value_head}; }
};

// ROWS is the most rows that a sequence may have. Only the layer's max_records records are allocated.
template <int ROWS>
struct Shared {
    float4 state[TILE_QUADS][THREADS];
    float4 taps[Z][DELTA_CONV][HEAD_QUADS], norm_weight[HEAD_QUADS];
    float4 history[Z][HISTORY][HEAD_QUADS], inputs[N_PARTS][ROWS][HEAD_QUADS];
    float4 rows[ROWS][N_PARTS][HEAD_QUADS]; // after the convolution; Z holds the gate times the norm's weight
    float4 recalled[ROWS][V][HEAD_QUADS];   // the state times each query and key
    float dots[ROWS][ROWS];                 // [i][j]: key j times key i if i < j, else times query i
    float gates[ROWS][2], beta[ROWS], decay[ROWS], decay_rate, dt_bias;
    uint64_t fetched;
    Task tasks[MAX_TASKS + 1];
    Record records[MAX_RECORDS];
};

struct Arguments : DeltaCall {
    const step_seq *seqs;
    char *pool;
    int64_t page_bytes;
    int n_seqs;
    Turn turn;
};

// Each of the first warps fills some fields.
__device__ void plan_tasks(Task *tasks, const Arguments &a) {
    const DeltaLayer &layer = a.layer;
    const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
    const unsigned number = blockIdx.x + lane * gridDim.x, index = number / layer.n_value_heads;
    const int value_head = number % layer.n_value_heads;
    const Head head = {value_head / layer.group(), value_head};
    Task &task = tasks[lane];
    if (warp < N_PARTS) {
        task.n_parts[warp] = count_parts(a.qkvz, layer.column(warp, head));
    } else if (warp < N_PARTS + 2) {
        task.n_parts[warp] = count_parts(a.gates, (warp - N_PARTS) * layer.n_value_heads + head.value);
    } else if (warp == N_PARTS + 2) {
        const step_seq &seq = a.seqs[min(index, a.n_seqs - 1)];
        const bool exists = index < a.n_seqs;
        task.slot = exists && seq.seat >= 0 ? a.pool + seq.slot * a.page_bytes : nullptr;
        task.first_row = exists ? seq.first_row : -1;
        task.n_rows = seq.n_rows;
        task.key_head = head.key, task.value_head = head.value;
        task.n_records = seq.n_records;
        task.n_history = min(seq.position, HISTORY);
        task.ring_row = seq.position % layer.n_conv_rows;
        task.leads_group = head.value == head.key * layer.group();
    } else if (lane == 0) {
        tasks[MAX_TASKS] = {.first_row = -1};
    }
}

// With FEW tasks, states are marked to leave L2 first. With many that measures slower.
template <int ROWS, bool FEW>
struct Decode {
    static constexpr int WARP_ROWS = (ROWS + 1) / 2; // two warps share the rows of each part

    const Arguments &a;
    Shared<ROWS> &s;
    const unsigned thread = thread_index();
    const int warp = thread / 32, lane = thread % 32, part = warp % N_PARTS;

    __device__ int warp_row(int i) const { return warp / N_PARTS + 2 * i; }
    __device__ int n_rows(const Task &task) const { return ROWS == 1 ? 1 : task.n_rows; }
    __device__ int column(const Task &task) const { return a.layer.column(part, task.head()) + 4 * lane; }
    __device__ int first_record(const Task &task) const {
        return delta_first_record(task.n_records, n_rows(task), a.layer.max_records);
    }

    // The place in the ring of a row of the step, or of its history.
    __device__ float4 *ring(const Task &task, int row) const {
        const int size = a.layer.n_conv_rows, at = task.ring_row + row;
        return a.layer.ring_row(task.slot, at < 0 ? at + size : at < size ? at : at - size, column(task));
    }

    // By the copy engine, since ordinary loads this large would hold up all others.
    __device__ void fetch_state(const Task &task) const {
        if (thread != 32 * Z || !task.slot)
            return;
        const uint32_t barrier = shared_address(&s.fetched);
        const int record_bytes = task.n_records * sizeof(Record);
        const uint64_t policy = FEW ? policy_evict_first() : policy_evict_normal();
        barrier_expect(barrier, sizeof s.state + record_bytes);
        copy_bytes(shared_address(s.state), a.layer.state(task.slot, task.value_head), sizeof s.state,
                   barrier, policy);
        if (record_bytes)
            copy_bytes(shared_address(s.records), a.layer.records(task.slot, task.value_head), record_bytes,
                       barrier, policy);
    }

    __device__ void fetch_weights_and_history(const Task task) const {
        const DeltaLayer &layer = a.layer;
        if (!task.slot)
            return;
        if (warp < Z) {
#pragma unroll
            for (int i = 0; i < DELTA_CONV; i++)
                start_copy(&s.taps[part][i][lane], layer.tap(i, column(task)));
        } else if (part < Z) {
#pragma unroll
            for (int back = 1; back <= HISTORY; back++)
                if (back <= task.n_history)
                    start_copy(&s.history[part][HISTORY - back][lane], ring(task, -back));
                else
                    s.history[part][HISTORY - back][lane] = {};
        } else if (warp > Z && lane < 2) {
            start_copy(lane ? &s.dt_bias : &s.decay_rate,
                       (lane ? layer.dt_bias : layer.decay_rate) + task.value_head);
        }
    }

    __device__ void apply_records(StateTile &tile, int n_records) const {
        static_assert(MAX_RECORDS <= 16);
        float decay_from = lane < n_records ? s.records[lane].decay : 1; // from the lane's record to the last
        for (int distance = 1; distance < MAX_RECORDS; distance *= 2)
            decay_from *= __shfl_down_sync(WHOLE_WARP, decay_from, distance);
        const float total = __shfl_sync(WHOLE_WARP, decay_from, 0);
#pragma unroll
        for (float4 &quad : tile)
            quad = quad * total;
#pragma unroll 1
        for (int j = 0; j < n_records; j++) {
            const float4 change =
                s.records[j].change[4 * warp + lane % 4] * __shfl_sync(WHOLE_WARP, decay_from, j + 1);
            add_outer_product(tile, s.records[j].key, change, lane);
        }
    }

    // No other kernel of a step touches this state, so it may be written before the wait as well as read.
    __device__ void load_tile(StateTile &tile, const Task &task, int parity) const {
        barrier_wait(shared_address(&s.fetched), parity);
#pragma unroll
        for (int i = 0; i < TILE_QUADS; i++)
            tile[i] = s.state[i][thread];
        apply_records(tile, task.n_records);
        if (first_record(task) == task.n_records)
            return;
        float4 *stored = reinterpret_cast<float4 *>(a.layer.state(task.slot, task.value_head)) + thread;
#pragma unroll
        for (int i = 0; i < TILE_QUADS; i++)
            FEW ? __stcs(stored + i * THREADS, tile[i]) : __stcg(stored + i * THREADS, tile[i]);
    }

    // The last warps read the gates, 16 lanes for each row.
    __device__ int gate_index() const {
        return (THREADS - 1 - thread) / MAX_PARTS;
    }

    // Waits for the products.
    __device__ void load_inputs(const Task &task) const {
        const RowLoader<WARP_ROWS> loader(a.qkvz, task.first_row + min(warp_row(0), n_rows(task) - 1),
                                          column(task), task.n_parts[part],
                                          (n_rows(task) + 1 - warp_row(0)) / 2);
        const int which = gate_index() % 2;
        ValueLoader gate_loader(
            a.gates, task.first_row + gate_index() / 2, which * a.layer.n_value_heads + task.value_head,
            task.n_parts[N_PARTS + which], lane % MAX_PARTS, gate_index() < 2 * n_rows(task));
        a.turn.begin();
        gate_loader.start();
        float4 rows[WARP_ROWS];
        if (warp_row(0) < ROWS)
            loader.load(rows);
#pragma unroll
        for (int i = 0; i < WARP_ROWS; i++)
            if (warp_row(i) < ROWS)
                s.inputs[part][warp_row(i)][lane] = rows[i];
        if (WARPS - warp > WARP_ROWS)
            return;
        const float gate = gate_loader.finish();
        if (gate_index() < 2 * ROWS && lane % MAX_PARTS == 0)
            s.gates[gate_index() / 2][gate_index() % 2] = gate;
    }

    __device__ void activate_gates() const {
        if (warp == WARPS - 1 && lane < ROWS) {
            s.beta[lane] = sigmoid(s.gates[lane][0]);
            s.decay[lane] = expf(s.decay_rate * softplus(s.gates[lane][1] + s.dt_bias));
        }
        if (warp == Z)
#pragma unroll
            for (int row = 0; row < ROWS; row++)
                s.rows[row][Z][lane] = silu(s.inputs[Z][row][lane]) * s.norm_weight[lane];
    }

    __device__ void activate_inputs() const {
        if (part == Z || warp_row(0) >= ROWS)
            return activate_gates();
        float4 taps[DELTA_CONV], rows[WARP_ROWS];
#pragma unroll
        for (int j = 0; j < DELTA_CONV; j++)
            taps[j] = s.taps[part][j][lane];
#pragma unroll
        for (int i = 0; i < WARP_ROWS; i++) {
            float4 inputs[DELTA_CONV];
#pragma unroll
            for (int j = 0; j < DELTA_CONV; j++) {
                const int row = warp_row(i) + j - HISTORY;
                inputs[j] = (row < 0 ? s.history[part][HISTORY + row] : s.inputs[part][row])[lane];
            }
            rows[i] = silu(convolve(taps, inputs));
        }
#pragma unroll
        for (int i = 0; i < WARP_ROWS; i++) {
            const float4 normal = normalise(rows[i], part);
            s.rows[warp_row(i)][part][lane] = part == V ? rows[i] : normal;
        }
    }

    __device__ void take_dots() const {
        for (int first = 4 * warp; first < ROWS * ROWS; first += 4 * WARPS) {
            const int index = (first + lane / 8) % (ROWS * ROWS), i = index / ROWS, j = index % ROWS;
            float sum = 0;
#pragma unroll
            for (int quad = lane % 8; quad < HEAD_QUADS; quad += 8)
                sum += dot(s.rows[i][i < j ? K : Q][quad], s.rows[j][K][quad]);
            sum = octet_sum(sum);
            if (lane % 8 == 0 && first + lane / 8 < ROWS * ROWS)
                s.dots[i][j] = sum;
        }
    }

    // The warp solves for the changes of all rows up to its own, which costs less than waiting for them.
    __device__ void finish_row(const Task &task, int row) const {
        float4 changes[ROWS], change, out = s.recalled[row][Q][lane];
#pragma unroll
        for (int j = 0; j < ROWS; j++) {
            if (j > row)
                break;
            float4 known = s.recalled[j][K][lane];
#pragma unroll
            for (int i = 0; i < j; i++)
                known = multiply_add(changes[i], s.dots[i][j], known * s.decay[i]);
            change = changes[j] = multiply_add(known, -s.decay[j], s.rows[j][V][lane]) * s.beta[j];
            out = multiply_add(change, s.dots[row][j], out * s.decay[j]);
        }
        Record &record =
            reinterpret_cast<Record *>(a.layer.records(task.slot, task.value_head))[first_record(task) + row];
        record.key[lane] = s.rows[row][K][lane];
        record.change[lane] = change;
        if (lane == 0)
            record.decay = s.decay[row];
        const float scale = quick_rsqrt(warp_sum(dot(out, out)) * (1.0f / DELTA_HEAD) + a.layer.out_norm.eps);
        a.out.store4(task.first_row + row, task.value_head * DELTA_HEAD + 4 * lane,
                     out * scale * s.rows[row][Z][lane]);
    }

    // The ring has room for the new rows beside the history, which other blocks may still be reading.
    __device__ void extend_ring(const Task &task) const {
        if (part == Z || (part < V && !task.leads_group))
            return;
#pragma unroll
        for (int i = 0; i < WARP_ROWS; i++)
            if (warp_row(i) < n_rows(task))
                *ring(task, warp_row(i)) = s.inputs[part][warp_row(i)][lane];
    }

    // `parity` is that of the count of real tasks so far.
    __device__ void run(const Task &task, const Task &next, int parity) const {
        StateTile tile;
        load_tile(tile, task, parity);
        __syncthreads();
        fetch_state(next);
        load_inputs(task);
        finish_copies();
        __syncthreads();
        activate_inputs();
        __syncthreads();
        fetch_weights_and_history(next);
        take_dots();
#pragma unroll
        for (int row = 0; row < ROWS; row++)
            if (row <= ROWS / 2 || row < n_rows(task))
                recall(s.recalled[row][lane / 16], tile, s.rows[row], warp, lane);
        __syncthreads();
        if (WARPS - 1 - warp < n_rows(task))
            finish_row(task, WARPS - 1 - warp);
        extend_ring(task);
    }

    __device__ void fetch(const Task &task) const {
        fetch_state(task);
        fetch_weights_and_history(task);
    }
};

template <int ROWS, bool FEW>
__global__ __launch_bounds__(THREADS, BLOCKS_PER_SM) void delta_decode(const __grid_constant__ Arguments a) {
    extern __shared__ __align__(128) float4 shared[];
    if (!a.turn.beside_scan)
        let_next_start();
    Shared<ROWS> &s = *reinterpret_cast<Shared<ROWS> *>(shared);
    if (threadIdx.x == THREADS - 1) {
        barrier_init(shared_address(&s.fetched), 1);
        fence_async_proxy();
    }
    if (threadIdx.x < HEAD_QUADS)
        start_copy(s.norm_weight + threadIdx.x,
                   reinterpret_cast<const float4 *>(a.layer.out_norm.weight) + threadIdx.x);
    plan_tasks(s.tasks, a);
    __syncthreads();
    Decode<ROWS, FEW>{a, s}.fetch(s.tasks[0]);
    int parity = 0;
    for (const Task *task = s.tasks; task->first_row >= 0; task++) {
        const Decode<ROWS, FEW> decode = {a, s};
        if (task->slot) {
            decode.run(task[0], task[1], parity);
            parity ^= 1;
        } else {
            decode.fetch(task[1]);
            a.turn.begin();
            write_zeros(a.out, task->first_row, task->n_rows, task->value_head, WARPS);
        }
    }
    finish_copies();
    a.turn.begin(); // for a block without tasks
    a.turn.end();
}

template <int ROWS>
void launch_rows(CudaDevice *d, const Arguments &a) {
    constexpr int FEW_TASKS_PER_SM = 3, SM_BYTES = 228 * 1024, RESERVED_BYTES = 1024;
    constexpr bool FITS_TWICE = 2 * (sizeof(Shared<ROWS>) + RESERVED_BYTES) <= SM_BYTES;
    const int n_tasks = a.n_seqs * a.layer.n_value_heads;
    const bool few = n_tasks <= FEW_TASKS_PER_SM * d->n_sms;
    // Beside a scan the number of free SMs changes, so the hardware deals the tasks.
    int n_blocks = a.turn.beside_scan ? n_tasks : min_int(n_tasks, (FITS_TWICE ? 2 : 1) * d->n_sms);
    n_blocks = max_int(n_blocks, ceil_div(n_tasks, MAX_TASKS));
    const int shared_bytes = sizeof(Shared<ROWS>) - (MAX_RECORDS - a.layer.max_records) * sizeof(Record);
    launch(d, few ? delta_decode<ROWS, true> : delta_decode<ROWS, false>,
           {dim3(n_blocks), THREADS, shared_bytes}, a);
}

} // namespace

void launch_delta_decode(CudaDevice *d, const DeltaCall &call, const batch *b, Turn turn) {
    const int n = b->decode_rows;
    const auto start = n == 1   ? launch_rows<1>
                       : n == 2 ? launch_rows<2>
                       : n <= 4 ? launch_rows<4>
                                : launch_rows<8>;
    start(d, {call, b->seqs, b->pool, b->page_bytes, b->n_decodes, turn});
}
