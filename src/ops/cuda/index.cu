// The indexer as separate kernels, for any batch. Rows are scored and selected a wave at a time, so the
// scores that exist at once do not grow with the prompt.
#include "ops/cuda/index_inputs.cuh"
#include "ops/cuda/index_scores.cuh"
#include "ops/cuda/index_select.cuh"
#include "ops/cuda/kernels.cuh"
#include "ops/cuda/thread_copies.cuh"

namespace indexer {

// A wave has a row for nearly every SM even at the longest context, and more at shorter ones.
constexpr int LEAST_WAVE_ROWS = 128;
constexpr int64_t LEAST_WAVE_SCORES = 32 << 20;
constexpr int ROW_ALIGNMENT = 32; // of scores, which are then stored in whole sectors

Scratch::Scratch(const CudaDevice *d, const index_layer *layer) {
    const int64_t max_rows = d->options.max_rows;
    stride = round_up_i64(max_int(deal_of(d).most_keys(d->options.max_context), 1), ROW_ALIGNMENT);
    weights_at = max_rows * HEADS * DIM * dtype_bytes(layer->cache_type);
    scores_at = weights_at + max_rows * HEADS * sizeof(float);
    n_scores = min_i64(max_rows * stride, max_i64(LEAST_WAVE_ROWS * stride, LEAST_WAVE_SCORES));
    end = scores_at + n_scores * sizeof(float);
}

Work make_work(const CudaDevice *d, const index_layer *layer, const batch *b, int top_k) {
    auto *scratch = static_cast<uint8_t *>(d->scratch);
    return {*layer,    *b, top_k, scratch, reinterpret_cast<float *>(scratch + Scratch(d, layer).weights_at),
            deal_of(d)};
}

key_scores scratch_scores(const CudaDevice *d, const index_layer *layer) {
    const Scratch scratch(d, layer);
    return {reinterpret_cast<float *>(static_cast<char *>(d->scratch) + scratch.scores_at), scratch.stride};
}

CUtensorMap key_map(CudaDevice *d, const Work &work) {
    const int key_bytes = DIM * work.value_bytes();
    const int64_t offset = work.layer.page_offset, bytes = work.step.n_pages * work.step.page_bytes - offset;
    return tile_map(d, work.step.pool + offset, 1, bytes / key_bytes, key_bytes, key_bytes,
                    PAGE_TOKENS / work.deal.n_storing());
}

namespace {

constexpr int INPUT_WARPS = 4;

// A row has a warp for every `warp_heads` heads, and one more if its key is to be written.
__global__ __launch_bounds__(INPUT_WARPS * 32) void index_vectors(const __grid_constant__ Work work,
                                                                  const __grid_constant__ Inputs in,
                                                                  int warp_heads, int row_warps) {
    let_next_start();
    const int task = blockIdx.x * INPUT_WARPS + threadIdx.x / 32, first_head = task % row_warps * warp_heads;
    const RowInputs inputs(work, task / row_warps < work.step.n_rows ? task / row_warps : RowInputs::NO_ROW);
    wait_for_previous();
    if (first_head == HEADS)
        return inputs.write_key(work, in, work.deal);
    if (inputs.place.n_keys <= work.top_k)
        return;
    for (int head = first_head; head < first_head + warp_heads; head++)
        inputs.write_query(work, in, head, [](QueryLoad &) {});
}

// Rows of one prefill, of which every JOB_ROWS have `n_parts` blocks, or with none the rows of decodes.
struct Wave {
    int first_row, n_rows, n_parts;
};

struct ScoringBlock {
    ScoreMemory own;
    Scanner::Memory totals;
};

template <bool FP8, bool RANKS>
__global__ __launch_bounds__(THREADS, 1) void index_scores(const __grid_constant__ Work work,
                                                           const __grid_constant__ CUtensorMap map, Wave wave,
                                                           key_scores out) {
    extern __shared__ __align__(1024) uint8_t shared[];
    auto &memory = *reinterpret_cast<ScoringBlock *>(shared);
    let_next_start();
    ScoreJob job;
    if (wave.n_parts) {
        const int first = blockIdx.x / wave.n_parts * JOB_ROWS, row = wave.first_row + first;
        job = make_job(row, min(JOB_ROWS, wave.n_rows - first), find_row(work.step, row),
                       {(int)blockIdx.x % wave.n_parts, wave.n_parts}, work.deal_for<RANKS>());
    } else {
        Scanner scanner = {memory.totals};
        deal_decodes<RANKS>(memory.own.job, scanner, work, wave.first_row, wave.n_rows);
        __syncthreads();
        job = memory.own.job;
    }
    Scorer<FP8, RANKS> scorer = {work, map, memory.own, uniform_job(job)};
    scorer.start();
    wait_for_previous();
    scorer.fetch_new_pages();
    scorer.fetch_queries();
    scorer.finish([&](int row, int, int first_key) {
        return [to = out.values + row * out.stride + first_key](int key, float score) { to[key] = score; };
    });
}

__device__ int hold_row(const HeldSearch &search, const float *scores) {
    uint32_t *orders = search.memory.orders;
    const int n_keys = search.n_keys;
#pragma unroll 1
    for (int i = 4 * threadIdx.x; i < n_keys; i += 4 * THREADS)
        start_copy(reinterpret_cast<float4 *>(orders + i), reinterpret_cast<const float4 *>(scores + i));
    search.clear_counts();
    __syncthreads();
    finish_copies();
    for (int i = n_keys; threadIdx.x == n_keys / 4 % THREADS && i % 4; i++)
        orders[i] = __float_as_uint(NAN);
    auto order_of = [](uint32_t bits) { return score_order(__uint_as_float(bits)); };
#pragma unroll 1
    for (int i = 4 * threadIdx.x; i < n_keys; i += 4 * THREADS) {
        uint4 four = *reinterpret_cast<uint4 *>(orders + i);
        four = {order_of(four.x), order_of(four.y), order_of(four.z), order_of(four.w)};
        *reinterpret_cast<uint4 *>(orders + i) = four;
        search.count_first_pass(four);
    }
    return n_keys;
}

template <bool RANKS>
__global__ __launch_bounds__(THREADS, 2) void index_select(const __grid_constant__ selection out,
                                                           const __grid_constant__ batch step, int first_row,
                                                           key_scores scores, KeyDeal deal) {
    extern __shared__ __align__(1024) uint8_t shared[];
    auto &memory = *reinterpret_cast<SelectingBlock *>(shared);
    let_next_start();
    const int row = first_row + blockIdx.x;
    const RowPlace place = find_row(step, row);
    Scanner scanner = {memory.totals};
    const int n_keys = RANKS ? deal.count(place.n_keys) : place.n_keys;
    Selector selector = {{memory.own, scanner, out, row, n_keys, step.words + place.pages_at, RANKS}};
    wait_for_previous();
    if (n_keys <= out.top_k)
        return selector.list_all();
    RowExchange alone = {};
    const float *own = scores.values + row * scores.stride;
    const bool holds_row = n_keys <= SelectingBlock::HELD && out.top_k <= MAX_SURVIVORS;
    if (const int n_held = holds_row ? hold_row(selector, own) : selector.hold_survivors(own, alone))
        selector.end_search(n_held, holds_row);
}

void launch_vectors(CudaDevice *d, const Work &work, const Inputs &in, bool writes_keys) {
    const int warp_heads = work.step.n_rows <= 256 ? 1 : 8, row_warps = HEADS / warp_heads + writes_keys;
    launch(d, index_vectors, {dim3(ceil_div(work.step.n_rows * row_warps, INPUT_WARPS)), INPUT_WARPS * 32},
           work, in, warp_heads, row_warps);
}

void launch_scores(CudaDevice *d, const Work &work, const Wave &wave, const key_scores &out) {
    // Many decodes need spare blocks, or a long context among short ones would get few.
    const bool are_few = min_int(wave.n_rows, work.step.n_decodes) <= d->n_sms / 2;
    const int n_blocks = wave.n_parts ? ceil_div(wave.n_rows, JOB_ROWS) * wave.n_parts
                         : are_few    ? d->n_sms
                                      : wave.n_rows + 3 * d->n_sms;
    const bool is_fp8 = work.value_bytes() == 1;
    const auto kernel = scoring_group(d) ? is_fp8 ? index_scores<true, true> : index_scores<false, true>
                        : is_fp8 ? index_scores<true, false>
                                         : index_scores<false, false>;
    launch(d, kernel, {dim3(n_blocks), THREADS, sizeof(ScoringBlock)}, work, key_map(d, work), wave, out);
}

void select_rows(CudaDevice *d, const selection &out, const batch &b, int first_row, int n_rows,
                 const key_scores &scores, int64_t room_at) {
    if (scoring_group(d))
        select_among_ranks(d, out, b, first_row, n_rows, scores, room_at);
    else
        launch_select(d, out, b, first_row, n_rows, scores);
}

// Into how many runs a prefill's pages are best cut, given that blocks run in rounds of one on each SM.
int choose_parts(int n_sms, int n_rows, int n_keys) {
    constexpr int START_PAGES = 6; // what a block costs to start
    const int n_jobs = ceil_div(n_rows, JOB_ROWS), n_pages = ceil_div(n_keys, PAGE_TOKENS);
    auto time = [&](int n_parts) {
        return (int64_t)ceil_div(n_jobs * n_parts, n_sms) * (ceil_div(n_pages, n_parts) + START_PAGES);
    };
    int best = 1;
    for (int n_parts = 2; n_parts <= min_int(n_sms, n_pages); n_parts++)
        best = time(n_parts) < time(best) ? n_parts : best;
    return best;
}

// Calls run(wave, the most keys that a rank scores of its rows, rounded up) for all rows. All ranks have the
// same waves. The host knows how long a prefill is, so rows that need no scores make a wave of their own,
// with no keys.
template <class Run>
void for_each_wave(const CudaDevice *d, const Work &work, Run run) {
    const batch &b = work.step;
    const Scratch scratch(d, &work.layer);
    const int n_decode_rows = count_decode_rows(b);
    const int most_decode_rows = min_i64(THREADS, scratch.n_scores / scratch.stride);
    for (int row = 0; row < n_decode_rows; row += most_decode_rows)
        run(Wave{row, min_int(most_decode_rows, n_decode_rows - row), 0}, scratch.stride);
    int n_done = n_decode_rows;
    for (const step_seq *seq = b.host_seqs + b.n_decodes; seq < b.host_seqs + b.n_seqs; seq++) {
        const int n_keys = seq->position + seq->n_rows;
        const int stride = round_up(work.deal.most_keys(n_keys), ROW_ALIGNMENT);
        if (n_keys <= work.top_k)
            continue;
        const int first = seq->first_row + max_int(work.top_k - seq->position, 0),
                  end = seq->first_row + seq->n_rows;
        if (first > n_done)
            run(Wave{n_done, first - n_done, 0}, 0);
        const int64_t fitting = scratch.n_scores / stride;
        const int most_rows =
            fitting >= end - first ? end - first : fitting / LEAST_WAVE_ROWS * LEAST_WAVE_ROWS;
        for (int row = first; row < end; row += most_rows) {
            const int n_rows = min_int(most_rows, end - row);
            const int n_scored = work.deal.most_keys(n_keys - (end - row - n_rows));
            run(Wave{row, n_rows, choose_parts(d->n_sms, n_rows, n_scored)}, stride);
        }
        n_done = end;
    }
    if (n_done < b.n_rows)
        run(Wave{n_done, b.n_rows - n_done, 0}, 0);
}

} // namespace

void launch_select(CudaDevice *d, const selection &out, const batch &b, int first_row, int n_rows,
                   const key_scores &scores) {
    launch(d, scoring_group(d) ? index_select<true> : index_select<false>,
           {dim3(n_rows), THREADS, SelectingBlock::bytes()}, out, b, first_row, scores, deal_of(d));
}

} // namespace indexer

using namespace indexer;

bool cuda_prepare_index(device *base, const index_layer *layer, kaon_error *err) {
    if (layer->head_dim != DIM)
        return refuse(err, "the indexer's heads have %d dimensions; the GPU runs only %d", layer->head_dim,
                      DIM);
    if (layer->n_heads > HEADS)
        return refuse(err, "the indexer has %d heads; the GPU runs up to %d", layer->n_heads, HEADS);
    if (layer->rotary_dim < 0 || layer->rotary_dim > DIM || layer->rotary_dim % 2)
        return refuse(err, "the indexer's rotary width is %d; the GPU turns pairs of its %d dimensions",
                      layer->rotary_dim, DIM);
    if (layer->cache_type != DT_BF16 && layer->cache_type != DT_FP8)
        return refuse(err, "the GPU keeps index keys in BF16 or FP8, not %s", dtype_name(layer->cache_type));
    CudaDevice *d = as_cuda(base);
    const int64_t bytes = Scratch(d, layer).end;
    return scoring_group(d) ? prepare_ranks(d, bytes, err) : reserve_scratch(d, bytes, err);
}

void cuda_select_keys(device *base, const selection *out, activation *queries, activation *keys,
                      activation *head_weights, const index_layer *layer, const batch *b) {
    CudaDevice *d = as_cuda(base);
    const Work work = make_work(d, layer, b, out->top_k);
    launch_vectors(d, work,
                   {RowReader(as_cuda(queries)), RowReader(as_cuda(keys)), RowReader(as_cuda(head_weights))},
                   true);
    for_each_wave(d, work, [&](const Wave &wave, int64_t stride) {
        const key_scores scores = {scratch_scores(d, layer).values - wave.first_row * stride, stride};
        if (stride)
            launch_scores(d, work, wave, scores);
        select_rows(d, *out, *b, wave.first_row, wave.n_rows, scores, Scratch(d, layer).end);
    });
}

void cuda_score_keys(device *base, const key_scores *out, activation *queries, activation *head_weights,
                     const index_layer *layer, const batch *b) {
    CudaDevice *d = as_cuda(base);
    const Work work = make_work(d, layer, b, 0);
    const RowReader query_rows(as_cuda(queries));
    launch_vectors(d, work, {query_rows, query_rows, RowReader(as_cuda(head_weights))}, false);
    for_each_wave(d, work, [&](const Wave &wave, int64_t) { launch_scores(d, work, wave, *out); });
}

void cuda_best_keys(device *d, const selection *out, const key_scores *scores, const batch *b) {
    select_rows(as_cuda(d), *out, *b, 0, b->n_rows, *scores, 0);
}
