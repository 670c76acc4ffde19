// Scores the candidates of a wave's rows, and their octets.
//
// A job is some rows of one sequence, which share their keys, or one row with listed candidates. Its keys
// come in tiles of 64. All jobs' tiles are laid end to end by their cost, and each block takes an equal run,
// so the grid does not depend on contexts. Warpgroups take tiles in turn. A warp copies its own 16 keys, and
// widens them to BF16 registers, which hold them exactly. The heads of two rows are wgmma's columns.
#include "ops/cuda/index_scores.cuh"
#include "ops/cuda/pooled_index.cuh"
#include "ops/cuda/thread_copies.cuh"

namespace pooled {
namespace {

constexpr int GROUPS = WARPS / 4, TILE_OCTETS = 8, TILE_KEYS = TILE_OCTETS * OCTET;
constexpr int OCTET_BYTES = OCTET * KEY_BYTES, STAGES = 4, MOST_JOB_ROWS = 16, STEPS = KEY_WIDTH / 16;
constexpr int PAIR_BYTES = 2 * QUERY_BYTES;

// A kernel with smaller jobs leaves out the last queries.
struct Memory {
    uint8_t stages[WARPS][STAGES][2 * OCTET_BYTES];
    float head_weights[MOST_JOB_ROWS][HEADS];
    int starts[MOST_WAVE_ROWS + 1]; // the cost before each row's job
    indexer::Scanner::Memory totals;
    alignas(1024) uint8_t queries[MOST_JOB_ROWS / 2][PAIR_BYTES]; // [slices][rows of a pair][SLICE_BYTES]
};

struct Job {
    // In the time that the tensor cores take for one row and a tile.
    static constexpr int START_COST = 24, TILE_COST = 1;
    int first_row, n_rows; // none if the row is in another's job, or needs no scores
    int position, pages_at;
    Candidates last; // of its last row

    __device__ Job(const Work &work, const Wave &wave, int job_rows, int row) : first_row(row) {
        const step_seq &seq = work.step.seqs[work.step.row_seqs[row]];
        const int first = row - (row - max(seq.first_row, wave.first_row)) % job_rows;
        const int end = min(first + job_rows, min(seq.first_row + seq.n_rows, wave.first_row + wave.n_rows));
        n_rows = work.candidates(seq, end - 1).are_listed ? 1 : row == first ? end - first : 0;
        last = work.candidates(seq, row + max(n_rows - 1, 0));
        n_rows = work.needs_scores(last) ? n_rows : 0;
        position = seq.position + row - seq.first_row;
        pages_at = seq.pages_at;
    }

    __device__ int n_tiles() const { return (last.count + TILE_KEYS - 1) / TILE_KEYS; }
    __device__ int cost() const { return n_rows ? START_COST + n_tiles() * (TILE_COST + n_rows) : 0; }
    __device__ int tiles_before(int spent) const {
        return min(ceil_div(max(spent - START_COST, 0), TILE_COST + n_rows), n_tiles());
    }
};

// A warp's keys on their way through shared memory. Each half of the warp copies an octet of each tile.
struct KeyStream {
    static constexpr int HALF = 16;
    const PagedRows &keys;
    uint8_t (&stages)[STAGES][2 * OCTET_BYTES];
    int pages_at, first_octet, last_octet, n_tiles;
    const int32_t *listed = nullptr;
    const uint8_t *found = nullptr; // a lane looks up one of its half's next octets

    // Past a row's end there may be no page, so the last octet stands in.
    __device__ void look_up(int first_tile) {
        const int tile = first_tile + lane_index() % HALF;
        const int octet = min(first_octet + tile * GROUPS * TILE_OCTETS + lane_index() / HALF, last_octet);
        if (tile < n_tiles)
            found = keys.at(pages_at, (listed ? __ldcg(listed + octet) : octet) * OCTET);
    }

    // Needs nothing that this step writes, unless the candidates are listed.
    __device__ void warm_up() {
        look_up(0);
        if (lane_index() % HALF < min(n_tiles, STAGES))
            for (int byte = 0; byte < OCTET_BYTES; byte += 128)
                prefetch_line(found + byte);
    }

    __device__ void fetch(int tile) {
        if (tile < n_tiles) {
            const int chunk = lane_index() % HALF;
            const auto *from = reinterpret_cast<const float4 *>(
                __shfl_sync(WHOLE_WARP, reinterpret_cast<uint64_t>(found), tile % HALF, HALF));
            auto *to = reinterpret_cast<float4 *>(stages[tile % STAGES] + lane_index() / HALF * OCTET_BYTES);
#pragma unroll
            for (int first = 0; first < OCTET_BYTES / 16; first += HALF)
                if (first + chunk < OCTET_BYTES / 16)
                    start_copy(to + first + chunk, from + first + chunk);
            if (tile % HALF == HALF - 1)
                look_up(tile + 1);
        }
        commit_copies();
    }

    __device__ const uint8_t *take(int tile) {
        finish_copies_but<STAGES - 2>();
        __syncwarp();
        fetch(tile + STAGES - 1);
        return stages[tile % STAGES];
    }
};

using Operands = uint32_t[STEPS][4];

// Nibbles j and j + 4, as BF16 of their values times 2^-126. A product copies each to the two places where
// its size and its sign belong.
__device__ uint32_t spread_nibbles(uint32_t word, int j) {
    const uint32_t nibbles = (j < 2 ? word : word >> 8) & (j % 2 ? 0x00f000f0 : 0x000f000f);
    return nibbles * (j % 2 ? 0x104 : 0x1040) & 0x81c081c0;
}

__device__ void widen_keys(Operands &operands, const uint8_t *stage) {
    constexpr uint32_t TWO_TO_126 = 0x7e807e80, BOTH_NAN = 0x7fff7fff;
    const int group = lane_index() % 4;
#pragma unroll
    for (int octet = 0; octet < 2; octet++) {
        const uint8_t *key = stage + octet * OCTET_BYTES + lane_index() / 4 * KEY_BYTES;
        const uint32_t byte = key[KEY_WIDTH / 2 + group], scale = byte == 0xff ? BOTH_NAN : byte * 0x00800080;
#pragma unroll
        for (int i = 0; i < 16; i++) {
            uint32_t &pair = operands[i / 2][i % 2 * 2 + octet];
            pair = spread_nibbles(reinterpret_cast<const uint32_t *>(key)[4 * group + i / 4], i % 4);
            asm("mul.bf16x2 %0, %0, %1; mul.bf16x2 %0, %0, %2;" : "+r"(pair) : "r"(TWO_TO_126), "r"(scale));
        }
    }
#pragma unroll
    for (auto &step : operands)
        pin_operands(step);
}

// For the key of octet lane % 2, and the row lane / 2 % ROWS of the pair that starts at `row`.
template <int ROWS>
__device__ float score_key(const Operands &keys, const Memory &memory, int row) {
    float dots[ROWS * HEADS / 2] = {}, sums[2 * ROWS] = {};
    const uint32_t queries = shared_address(memory.queries) + row * QUERY_BYTES;
    pin_registers(dots);
    wgmma_fence();
#pragma unroll
    for (int step = 0; step < STEPS; step++)
        wgmma_unpacked<ROWS * HEADS>(dots, keys[step],
                                     tile_at(queries, step / 4 * 2 * SLICE_BYTES + step % 4 * 32));
    wgmma_commit();
    float4 weights[ROWS][2];
#pragma unroll
    for (int i = 0; i < 2 * ROWS; i++)
        weights[i / 2][i % 2] =
            reinterpret_cast<const float4 *>(memory.head_weights[row + i / 2])[lane_index() % 4 * 2 + i % 2];
    wgmma_wait<0>();
    pin_registers(dots);
#pragma unroll
    for (int i = 0; i < ROWS * HEADS / 2; i++) {
        float &sum = sums[i / 16 * 2 + i / 2 % 2];
        sum = fmaf(indexer::relu(dots[i]), (&weights[i / 16][i / 8 % 2].x)[i / 4 % 2 * 2 + i % 2], sum);
    }
    return indexer::add_heads(sums);
}

struct Scorer {
    const Work &work;
    const Wave &wave;
    Memory &memory;
    const Job &job;

    __device__ void fetch_queries() const {
        static_assert(QUERY_BYTES == THREADS * sizeof(float4));
        const int byte = threadIdx.x * sizeof(float4), place = byte + byte / SLICE_BYTES * SLICE_BYTES;
#pragma unroll 1
        for (int row = 0; row < job.n_rows; row++)
            start_copy(reinterpret_cast<float4 *>(memory.queries[row / 2] + row % 2 * SLICE_BYTES + place),
                       reinterpret_cast<const float4 *>(work.queries +
                                                        (int64_t)(job.first_row + row) * QUERY_BYTES + byte));
        if (threadIdx.x < job.n_rows * HEADS / 4)
            start_copy(reinterpret_cast<float4 *>(memory.head_weights) + threadIdx.x,
                       reinterpret_cast<const float4 *>(work.head_weights + job.first_row * HEADS) +
                           threadIdx.x);
        commit_copies();
    }

    // Eight lanes have an octet's scores for one row. fmaxf passes over NaN, which ranks lowest.
    __device__ void store(float *scores, int row, int octet, float score) const {
        const int count = min((job.position + row + 1) >> work.keys.ratio_shift, job.last.count);
        const int key = octet * OCTET + lane_index() / 4;
        float best = score = key < count ? score : NAN;
#pragma unroll
        for (int distance = 4; distance < 32; distance *= 2)
            best = fmaxf(best, __shfl_xor_sync(WHOLE_WARP, best, distance));
        if (row < job.n_rows)
            scores[key] = score;
        if (row < job.n_rows && lane_index() < 4)
            scores[wave.stride + octet] = best;
    }

    __device__ void score_tiles(KeyStream &stream, int n_rows) const {
        const int own_row = lane_index() / 2 % 2;
        float *const first_scores = wave.scores(job.first_row + own_row);
#pragma unroll 1
        for (int tile = 0; tile < stream.n_tiles; tile++) {
            Operands keys;
            widen_keys(keys, stream.take(tile));
            const int octet = stream.first_octet + tile * GROUPS * TILE_OCTETS + lane_index() % 2;
            float *scores = first_scores;
            int row = 0;
#pragma unroll 1
            for (; row + 1 < n_rows; row += 2, scores += 2 * Wave::row_floats(wave.stride))
                store(scores, row + own_row, octet, score_key<2>(keys, memory, row));
            if (row < n_rows)
                store(scores, row + own_row, octet, score_key<1>(keys, memory, row));
        }
    }

    __device__ void run(int first_tile, int end_tile) const {
        const int warp = uniform_warp(), own_first = first_tile + warp / 4;
        const int n_own = __shfl_sync(WHOLE_WARP, (end_tile - own_first + GROUPS - 1) / GROUPS, 0);
        KeyStream stream = {work.keys,
                            memory.stages[warp],
                            job.pages_at,
                            own_first * TILE_OCTETS + warp % 4 * 2,
                            job.last.n_octets() - 1,
                            n_own};
        if (!job.last.are_listed)
            stream.warm_up();
        wait_for_previous();
        __syncthreads(); // the last job's queries have been read
        fetch_queries();
        if ((stream.listed = work.listed_blocks(job.last, job.first_row)))
            stream.look_up(0);
#pragma unroll 1
        for (int tile = 0; tile < STAGES - 1; tile++)
            stream.fetch(tile);
        finish_copies_but<STAGES - 1>();
        fence_async_proxy();
        __syncthreads();
        score_tiles(stream, __shfl_sync(WHOLE_WARP, job.n_rows, 0));
    }
};

// Fills the starts, and returns the cost of all jobs.
__device__ int add_up_costs(Memory &memory, const Work &work, const Wave &wave, int job_rows) {
    indexer::Scanner scanner = {memory.totals};
    int total = 0;
#pragma unroll 1
    for (int first = 0; first < wave.n_rows; first += THREADS) {
        const int i = first + threadIdx.x;
        const int cost = i < wave.n_rows ? Job(work, wave, job_rows, wave.first_row + i).cost() : 0;
        const indexer::Scan scan = scanner.over_threads(cost);
        memory.starts[i + 1] = total + scan.before + cost;
        total += scan.total;
    }
    if (threadIdx.x == 0)
        memory.starts[0] = 0;
    __syncthreads();
    return total;
}

__device__ int last_start_up_to(const int *starts, int count, int spent) {
    int found = 0;
    for (int step = 1 << (31 - __clz(count)); step; step /= 2)
        found += found + step < count && starts[found + step] <= spent ? step : 0;
    return found;
}

__global__ __launch_bounds__(THREADS, 1) void pooled_scores(const __grid_constant__ Work work,
                                                            const __grid_constant__ Wave wave, int job_rows) {
    extern __shared__ __align__(1024) uint8_t shared[];
    auto &memory = *reinterpret_cast<Memory *>(shared);
    let_next_start();
    const int64_t total = add_up_costs(memory, work, wave, job_rows);
    const int end = total * (blockIdx.x + 1) / gridDim.x;
#pragma unroll 1
    for (int spent = total * blockIdx.x / gridDim.x; spent < end;) {
        const int index = last_start_up_to(memory.starts, wave.n_rows, spent), start = memory.starts[index];
        const Job job(work, wave, job_rows, wave.first_row + index);
        const int first_tile = job.tiles_before(spent - start), end_tile = job.tiles_before(end - start);
        if (first_tile < end_tile)
            Scorer{work, wave, memory, job}.run(first_tile, end_tile);
        spent = memory.starts[index + 1];
    }
    // Idle blocks make room for the next kernel, but this one may not end before the last has.
    if (blockIdx.x == gridDim.x - 1)
        wait_for_previous();
}

} // namespace

void launch_scores(CudaDevice *d, const Work &work, const Wave &wave, int job_rows) {
    job_rows = min_int(max_int(job_rows, 1), MOST_JOB_ROWS);
    const int bytes = offsetof(Memory, queries) + ceil_div(job_rows, 2) * PAIR_BYTES;
    launch(d, pooled_scores, {dim3(d->n_sms), THREADS, bytes}, work, wave, job_rows);
}

} // namespace pooled
