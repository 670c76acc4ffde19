// Lists a row's best pooled rows, and in another block its best blocks of candidates.
//
// The K best rows lie in the K best octets, ties included, since an octet ranks as its best row does. So of a
// long row only the octets' scores are searched, and then the rows of the winners.
#include "ops/cuda/index_select.cuh"
#include "ops/cuda/pooled_index.cuh"

namespace pooled {
namespace {

using indexer::MAX_SURVIVORS;

constexpr int HELD = 2 * MAX_SURVIVORS; // so that two blocks fit an SM

struct Memory {
    int best_octets[HELD / OCTET];
    indexer::Scanner::Memory totals;
    indexer::SelectMemory search; // without the orders past HELD
};

constexpr int SHARED_BYTES = sizeof(Memory) - (indexer::MOST_HELD - HELD) * sizeof(uint32_t);

__device__ Memory &block_memory() {
    extern __shared__ __align__(1024) uint8_t shared[];
    return *reinterpret_cast<Memory *>(shared);
}

// The index itself, unless only some octets count.
__device__ int among(const int *octets, unsigned index) {
    return octets ? octets[index / OCTET] * OCTET + index % OCTET : index;
}

// Puts the scores' orders in shared memory, and counts the first pass.
__device__ void hold(const indexer::HeldSearch &search, const float *scores, const int *octets) {
    constexpr int AT_ONCE = 4;
    search.clear_counts();
    __syncthreads();
#pragma unroll 1
    for (int first = 4 * threadIdx.x; first < search.n_keys; first += AT_ONCE * 4 * THREADS) {
        float4 fours[AT_ONCE];
#pragma unroll
        for (int i = 0, at = first; i < AT_ONCE; i++, at += 4 * THREADS)
            if (at < search.n_keys)
                fours[i] = __ldcg(reinterpret_cast<const float4 *>(scores + among(octets, at)));
#pragma unroll
        for (int i = 0, at = first; i < AT_ONCE; i++, at += 4 * THREADS) {
            const auto order = [&](int j) {
                return at + j < search.n_keys ? score_order((&fours[i].x)[j]) : 0;
            };
            if (at < search.n_keys)
                search.count_first_pass(*reinterpret_cast<uint4 *>(search.memory.orders + at) = {
                                            order(0), order(1), order(2), order(3)});
        }
    }
}

// Winners by rising index, wherever a search has left them.
struct Winners {
    const uint16_t *held; // or NULL
    const int *indices;   // or NULL

    __device__ int operator[](int i) const {
        i = held ? held[i] : i;
        return indices ? indices[i] : i;
    }
};

// The best top_k of more than that many scores. `list` takes them if shared memory cannot. With `octets`,
// both counts fit there.
__device__ __noinline__ Winners find_best(const float *scores, const int *octets, int count, int top_k,
                                          int32_t *list) {
    indexer::SelectMemory &memory = block_memory().search;
    indexer::Scanner scanner = {block_memory().totals};
    const selection wanted = {top_k};
    indexer::Selector selector = {{memory, scanner, wanted, 0, count}};
    Winners winners = {memory.winners};
    if (count <= HELD && top_k <= MAX_SURVIVORS) {
        hold(selector, scores, octets);
    } else {
        indexer::RowExchange alone = {};
        indexer::ScoreTiles tiles(scores, count, alone.meeting.share);
        const bool fit = selector.narrow_until_few(tiles, alone) <= MAX_SURVIVORS;
        int *indices = fit ? memory.survivors.positions : list;
        count = selector.list_survivors(tiles, [&](int place, float score, int index) {
            indices[place] = index;
            if (fit)
                memory.orders[place] = score_order(score);
        });
        if (fit && count + threadIdx.x < round_up(count, 4))
            memory.orders[count + threadIdx.x] = 0;
        winners = {fit ? memory.winners : nullptr, indices};
    }
    __syncthreads();
    if (winners.held) {
        const indexer::HeldOrders held(memory.orders, count);
        selector.narrow_held(held);
        selector.list_winners(held);
        __syncthreads();
    }
    return winners;
}

// The newest block is kept whatever it scores.
__device__ void list_blocks(const Work &work, const float *octet_scores, int row, int n_seen) {
    int32_t *list = work.blocks.keys + (int64_t)row * work.blocks.top_k;
    const int count = min(n_seen, work.n_blocks);
    const Winners older = count < n_seen && count > 1
                              ? find_best(octet_scores, nullptr, n_seen - 1, count - 1, list)
                              : Winners{};
    for (int i = threadIdx.x; i < count; i += THREADS)
        list[i] = i < count - 1 ? older[i] : n_seen - 1;
    if (threadIdx.x == 0)
        work.blocks.counts[row] = count;
}

__device__ const int *shortlist(const float *octet_scores, int n_octets, int top_k) {
    int *octets = block_memory().best_octets;
    const Winners best = find_best(octet_scores, nullptr, n_octets, top_k, nullptr);
    for (int i = threadIdx.x; i < top_k; i += THREADS)
        octets[i] = best[i];
    __syncthreads();
    return octets;
}

__global__ __launch_bounds__(THREADS, 2) void pooled_select(const __grid_constant__ Work work,
                                                            const __grid_constant__ Wave wave) {
    let_next_start();
    const int row = wave.first_row + blockIdx.x, top_k = work.chosen.top_k;
    const step_seq &seq = work.step.seqs[work.step.row_seqs[row]];
    const Candidates candidates = work.candidates(seq, row);
    const int pages_at = computed_now(seq.pages_at), count = computed_now(min(candidates.count, top_k));
    const float *scores = wave.scores(row);
    wait_for_previous();
    if (blockIdx.y)
        return list_blocks(work, scores + wave.stride, row, candidates.n_octets());
    int32_t *list = work.chosen.keys + (int64_t)row * top_k;
    const int32_t *listed = work.listed_blocks(candidates, row);
    const bool is_long = candidates.count > HELD && top_k <= HELD / OCTET;
    const int *octets = is_long ? shortlist(scores + wave.stride, candidates.n_octets(), top_k) : nullptr;
    const Winners best =
        count < candidates.count
            ? find_best(scores, octets, is_long ? top_k * OCTET : candidates.count, top_k, list)
            : Winners{};
    for (int i = threadIdx.x; i < count; i += THREADS)
        list[i] = work.keys.place(pages_at, among(listed, among(octets, best[i])));
    if (threadIdx.x == 0)
        work.chosen.counts[row] = count;
}

} // namespace

void launch_select(CudaDevice *d, const Work &work, const Wave &wave) {
    launch(d, pooled_select, {dim3(wave.n_rows, 1 + work.makes_blocks), THREADS, SHARED_BYTES}, work, wave);
}

} // namespace pooled
