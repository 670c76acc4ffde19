// The search of index_ranks.cuh as a kernel between each two collectives. A block takes a row.
#include "ops/cuda/index_ranks.cuh"

#include "ops/cuda/collectives.cuh"

namespace indexer {
namespace {

// A search has room for this many rows of the usual top_k, and for one of any.
constexpr int SEARCH_ROWS = 1024, USUAL_TOP_K = 2048;
constexpr int MERGE_STEP = RANK_PASSES + 1;

// Some rows' search, in scratch memory.
struct Search {
    selection out;
    batch step;
    KeyDeal deal;
    key_scores scores;
    int first_row, n_rows;
    int32_t *histograms, *contenders; // [n_ranks][n_rows] messages
    key_search *states;               // [n_rows]
    selection candidates;             // as the rank's own keys

    __host__ __device__ int64_t list_words() const { return Contenders::words(out.top_k); }
};

int64_t search_row_bytes(int n_ranks, int top_k) {
    return (n_ranks * (RADIX_BINS + Contenders::words(top_k)) + top_k + 1) * sizeof(int32_t) +
           sizeof(key_search);
}

int64_t search_bytes(const CudaDevice *d) {
    const int n_ranks = deal_of(d).n_ranks, max_context = d->options.max_context;
    return max_i64(min_int(d->options.max_rows, SEARCH_ROWS) * search_row_bytes(n_ranks, USUAL_TOP_K),
                   search_row_bytes(n_ranks, max_context));
}

void lay_out(Search &s, char *room) {
    const int64_t n_messages = s.deal.n_ranks * s.n_rows, top_k = s.out.top_k;
    s.histograms = reinterpret_cast<int32_t *>(room);
    s.contenders = s.histograms + n_messages * RADIX_BINS;
    s.states = reinterpret_cast<key_search *>(s.contenders + n_messages * s.list_words());
    int32_t *counts = reinterpret_cast<int32_t *>(s.states + s.n_rows);
    s.candidates = {s.out.top_k, counts - s.first_row, counts + s.n_rows - s.first_row * top_k};
}

struct ListedCandidates {
    int count;
    const int32_t *keys;
    const float *scores;

    __device__ int own_key(int i) const { return __ldcg(keys + i); }
    __device__ uint32_t order(int i) const { return score_order(__ldcg(scores + own_key(i))); }
};

// Reads what the ranks wrote in the step before, and writes this one's message.
__global__ __launch_bounds__(THREADS, 2) void index_search_step(const __grid_constant__ Search s, int step) {
    extern __shared__ __align__(1024) uint8_t shared[];
    auto &memory = *reinterpret_cast<SelectingBlock *>(shared);
    let_next_start();
    const int64_t index = blockIdx.x;
    const int row = s.first_row + index;
    const RowPlace place = find_row(s.step, row);
    Scanner scanner = {memory.totals};
    RankSearch ranks({memory.own, scanner, s.out, row, place.n_keys, s.step.words + place.pages_at}, s.deal);
    wait_for_previous();
    if (place.n_keys <= s.out.top_k)
        return step == MERGE_STEP ? ranks.list_stored() : void();
    const Messages histograms = {s.histograms + index * RADIX_BINS, s.n_rows * RADIX_BINS},
                   contenders = {s.contenders + index * s.list_words(), s.n_rows * s.list_words()};
    if (step > 0)
        ranks.search = s.states[index];
    if (step == MERGE_STEP)
        return ranks.read_contenders(contenders);
    const ListedCandidates own = {__ldcg(s.candidates.counts + row),
                                  s.candidates.keys + (int64_t)row * s.out.top_k,
                                  s.scores.values + row * s.scores.stride};
    if (!ranks.search.has_ended) {
        if (step > 0)
            ranks.read_histograms(histograms);
        if (threadIdx.x == 0)
            s.states[index] = ranks.search;
    }
    if (step == RANK_PASSES)
        ranks.write_contenders(contenders.of(s.deal.rank), own);
    else if (!ranks.search.has_ended)
        ranks.write_histogram(histograms.of(s.deal.rank), own);
}

void launch_step(CudaDevice *d, const Search &s, int step) {
    launch(d, index_search_step, {dim3(s.n_rows), THREADS, SelectingBlock::bytes()}, s, step);
}

void gather_messages(CudaDevice *d, const Search &s, int32_t *all, int64_t row_words) {
    const int64_t n_words = s.n_rows * row_words;
    gather_ranks(d, scoring_group(d), all, all + s.deal.rank * n_words, n_words * sizeof *all);
}

void run_search(CudaDevice *d, const Search &s) {
    launch_select(d, s.candidates, s.step, s.first_row, s.n_rows, s.scores);
    for (int step = 0; step < RANK_PASSES; step++) {
        launch_step(d, s, step);
        gather_messages(d, s, s.histograms, RADIX_BINS);
    }
    launch_step(d, s, RANK_PASSES);
    gather_messages(d, s, s.contenders, s.list_words());
    launch_step(d, s, MERGE_STEP);
}

} // namespace

bool prepare_ranks(CudaDevice *d, int64_t room_at, kaon_error *err) {
    const KeyDeal deal = deal_of(d);
    if (deal.splits_pages && (deal.n_ranks > MOST_SPLITTING_RANKS || PAGE_TOKENS % deal.n_ranks))
        return refuse(
            err,
            "--decode-context-parallel-size %d is not served by the indexer on a GPU. The sizes that "
            "are: 1, 2, 4, 8, 16",
            deal.n_ranks);
    return reserve_scratch(d, room_at + search_bytes(d), err) &&
           reserve_collectives(d, scoring_group(d), search_bytes(d) / deal.n_ranks, err);
}

void select_among_ranks(CudaDevice *d, const selection &out, const batch &b, int first_row, int n_rows,
                        const key_scores &scores, int64_t room_at) {
    Search s = {out, b, deal_of(d), scores, first_row, n_rows};
    if (scores.stride == 0 || out.top_k >= d->options.max_context)
        return launch_step(d, s, MERGE_STEP);
    const int most_rows = search_bytes(d) / search_row_bytes(s.deal.n_ranks, out.top_k);
    for (const int end_row = first_row + n_rows; s.first_row < end_row; s.first_row += s.n_rows) {
        s.n_rows = min_int(most_rows, end_row - s.first_row);
        lay_out(s, static_cast<char *>(d->scratch) + room_at);
        run_search(d, s);
    }
}

} // namespace indexer
