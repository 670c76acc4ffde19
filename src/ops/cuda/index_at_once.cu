// The one-launch indexer: the steps of index.cu and the product before them in one kernel, with a resident
// block on each SM. Unlike the separate kernels, it shares a long row's selection among blocks.
//
//     the product             sends its sums to the warps that make queries; beside it, keys are written
//     queries                 are sent to the blocks that score
//     scores of a short row   are sent to the block that selects; those of long rows wait for a meeting
//
// Blocks wait for each other, and all do become resident: earlier kernels end without them, and a later one
// starts only when all of them have. Each does its part of a step before it waits for that step's results.
// Counters and mail are touched only after the kernel before has ended.
//
// One of several ranks does all this with its own keys, and then ends each row's search with its peers.
#include "ops/cuda/index_inputs.cuh"
#include "ops/cuda/index_peers.cuh"
#include "ops/cuda/index_product.cuh"
#include "ops/cuda/index_select.cuh"
#include "ops/cuda/kernels.cuh"
#include "ops/cuda/products.cuh"
#include "ops/cuda/thread_copies.cuh"

#include <new>

namespace indexer {
namespace {

constexpr int MAX_ROWS = SKINNY_MAX_ROWS;
constexpr int COUNTER_STRIDE = 32; // the grid's counter and then each row's have a cache line each
constexpr int LEAST_PART_KEYS = 4096;

// It is empty between launches.
struct Mail {
    float sums[MAX_PARTS][MAX_ROWS][HEADS * DIM]; // of the product, for the warps that make queries of them
    uint8_t queries[MAX_ROWS][HEADS * DIM * sizeof(bf16)];
    float head_weights[MAX_ROWS][HEADS];
    uint32_t orders[MAX_ROWS][MOST_HELD]; // of the scores of rows that one block holds whole
};

struct Lasting {
    unsigned counters[1 + MAX_ROWS][COUNTER_STRIDE];
    Mail mail;
};

// What CudaDevice::index_lasting points to.
struct LastingRecord {
    Lasting *on_device;
    const Peers *peers; // NULL on one rank
};

// In the scratch memory.
struct Exchanges {
    int histograms[MAX_ROWS][RowExchange::HISTOGRAMS][BINS];
    int n_survivors[THREADS];
    Survivors survivors[1]; // of each block

    static int64_t bytes(int n_blocks) { return sizeof(Exchanges) + (n_blocks - 1) * sizeof survivors; }
};

struct Arguments {
    skinny::Jobs product;
    CUtensorMap keys;
    Work work;
    Inputs in;
    selection out;
    key_scores scores;
    Exchanges *exchanges;
    Lasting *lasting;
    bool keeps_all_scores;
    int block_heads; // of one row: a block makes their queries
    Peers peers;
};

struct SelectJob {
    int row, n_keys, pages_at;
    Share share; // not this block's if it is idle
};

struct Memory {
    union {
        ScoreMemory scoring; // the product and the selection use only its tiles
        SelectMemory selecting;
    };
    Scanner::Memory totals;
    SelectJob job;
    RowInputs query_inputs[32]; // of each lane
};

static_assert(sizeof(SelectMemory) <= ScoreMemory::TILE_BYTES);

// Of one of the sequences, each of which has a thread.
__device__ int some_context(const batch &step) {
    const step_seq &seq = step.seqs[min(threadIdx.x, step.n_seqs - 1)];
    const int seat = seq.seat, n_keys = seq.position + seq.n_rows;
    return seat < 0 ? 0 : n_keys;
}

// Without scores nothing is projected, and no block needs another.
template <bool RANKS>
__device__ void serve_short_row(const Arguments &a, Memory &memory) {
    const int row = min(blockIdx.x, a.work.step.n_rows - 1);
    const RowInputs inputs(a.work, row);
    Scanner scanner = {memory.totals};
    wait_for_previous();
    if (row != blockIdx.x)
        return;
    if (threadIdx.x / 32 == WARPS - 1)
        inputs.write_key(a.work, a.in, a.work.deal_for<RANKS>());
    const int32_t *pages = a.work.step.words + inputs.place.pages_at;
    RankSearch({memory.selecting, scanner, a.out, row, inputs.place.n_keys, pages}, a.work.deal_for<RANKS>())
        .list_stored();
}

// The scanner has a thread for each row. A short one gets a block that has nothing to score, if there is one.
__device__ void deal_rows(SelectJob &job, Scanner &scanner, const Work &work, const KeyDeal &deal) {
    const int row = scanner.thread();
    const RowPlace place = row < work.step.n_rows ? find_row(work.step, row) : RowPlace{};
    const int n_own = deal.count(place.n_keys), most_parts = n_own > MOST_HELD ? n_own / LEAST_PART_KEYS : 1;
    if (row == 0)
        job = {};
    const Share share =
        deal_blocks(scanner, row < work.step.n_rows ? most_parts : 0, most_parts, Taking::LAST_BLOCKS);
    if (share.is_mine())
        job = {row, place.n_keys, place.pages_at, share};
}

// The product has the shared memory, so the first pages wait in L2.
__device__ void prefetch_keys(const Work &work, const KeyDeal &deal, const ScoreJob &job) {
    if (lane_index() >= min(job.n_pages, MAX_SLOTS))
        return;
    for (int piece = 0; piece < deal.n_storing(); piece++) {
        const int page = pool_page(work, deal, job, lane_index(), piece);
        prefetch_bytes(work.step.pool + page * work.step.page_bytes + work.layer.page_offset,
                       deal.stored_share(index_page_bytes(DIM, work.value_bytes())));
    }
}

__device__ Meeting grid_meeting(const Arguments &a) {
    return {a.lasting->counters[0], {(int)blockIdx.x, (int)gridDim.x}};
}

__device__ RowInputs inputs_of(const Work &work, int row) {
    return {work, row < work.step.n_rows ? row : RowInputs::NO_ROW};
}

// A warp returns from this once every row's key is in the cache.
template <bool RANKS>
__device__ void write_keys(const Arguments &a) {
    const RowInputs inputs = inputs_of(a.work, blockIdx.x);
    wait_for_previous();
    inputs.write_key(a.work, a.in, a.work.deal_for<RANKS>());
    fence_all_proxies();
    __syncwarp();
    Meeting writers = grid_meeting(a);
    writers.sign_in();
    writers.await_others();
}

// The warps that the product leaves idle plan the later steps, and write the keys.
template <bool RANKS>
__device__ void work_beside_product(const Arguments &a, Memory &memory) {
    constexpr int DEALERS = MAX_ROWS / 32, FOR_QUERIES = PRODUCT_WARPS, FOR_KEYS = FOR_QUERIES + 1,
                  FOR_ROWS = FOR_KEYS + 1, FOR_SCORES = FOR_ROWS + DEALERS;
    static_assert(FOR_SCORES + DEALERS == WARPS);
    const int warp = uniform_warp();
    if (warp >= FOR_SCORES) {
        Scanner scanner = {memory.totals, FOR_SCORES, DEALERS, PRODUCT_BARRIER + 1};
        prefetch_map(&a.keys);
        deal_decodes<RANKS>(memory.scoring.job, scanner, a.work, 0, a.work.step.n_rows);
        scanner.sync();
        if (warp == FOR_SCORES)
            prefetch_keys(a.work, a.work.deal_for<RANKS>(), memory.scoring.job);
    } else if (warp >= FOR_ROWS) {
        Scanner scanner = {memory.totals, FOR_ROWS, DEALERS, PRODUCT_BARRIER + 2};
        if (warp == FOR_ROWS)
            prefetch_late_weights(a.product.jobs[0].w);
        deal_rows(memory.job, scanner, a.work, a.work.deal_for<RANKS>());
    } else if (warp == FOR_KEYS) {
        write_keys<RANKS>(a);
    } else if (warp == FOR_QUERIES) {
        memory.query_inputs[lane_index()] = inputs_of(a.work, blockIdx.x * a.block_heads / HEADS);
    }
}

__device__ void take_sums(QueryLoad &load) {
    auto part = [&](int i) { return static_cast<const float4 *>(load.spot.at) + i * load.spot.part_stride; };
    poll_until([&] {
        bool are_here = true;
#pragma unroll
        for (int i = 0; i < MAX_PARTS; i++) {
            if (has_arrived(load.parts[i][0]))
                continue;
            are_here = false;
            load.parts[i][0] = read_mail(part(i));
        }
        return are_here;
    });
#pragma unroll 1
    for (int i = 0; i < load.spot.n_parts; i++)
        empty_mail(part(i));
}

// The last warps come first, since they are the least likely to have a page to start.
__device__ void write_queries(const Arguments &a, const RowInputs &inputs) {
#pragma unroll 1
    for (int i = WARPS - 1 - threadIdx.x / 32; i < a.block_heads && inputs.row != RowInputs::NO_ROW;
         i += WARPS)
        inputs.write_query(a.work, a.in, blockIdx.x * a.block_heads % HEADS + i, take_sums);
}

__device__ void empty_queries(const Work &work, int row) {
    if (threadIdx.x < work.query_bytes() / sizeof(uint4))
        empty_mail(work.queries + row * work.query_bytes() + threadIdx.x * sizeof(uint4));
    if (threadIdx.x < HEADS / 4)
        empty_mail(work.head_weights + row * HEADS + threadIdx.x * 4);
}

__device__ RowExchange exchange_of(const Arguments &a, const SelectJob &job) {
    const int first_block = blockIdx.x - job.share.part;
    return {{a.lasting->counters[1 + job.row], job.share},
            a.exchanges->histograms[job.row],
            a.exchanges->survivors + first_block,
            a.exchanges->n_survivors + first_block};
}

struct ScoreSink {
    uint32_t *orders;
    float *scores;

    __device__ ScoreSink(const Arguments &a, int row, int n_keys, int first_key)
        : orders(n_keys <= MOST_HELD ? a.lasting->mail.orders[0] + row * MOST_HELD + first_key : nullptr),
          scores(!orders || a.keeps_all_scores ? a.scores.values + row * a.scores.stride + first_key
                                               : nullptr) {}

    __device__ void operator()(int key, float score) const {
        if (orders)
            orders[key] = score_order(score);
        if (scores)
            scores[key] = score;
    }
};

__device__ int receive_row(HeldSearch &search, uint32_t *mail) {
    constexpr int AT_ONCE = 8, STEP = 4 * THREADS;
    const int n_keys = search.n_keys;
    for (int i = n_keys; threadIdx.x == n_keys / 4 % THREADS && i % 4; i++)
        mail[i] = 0;
    // The block has time to fetch the page table, in which the winners will look.
    for (int page = threadIdx.x; page * PAGE_TOKENS < n_keys; page += THREADS)
        start_copy(reinterpret_cast<float *>(search.memory.pages + page),
                   reinterpret_cast<const float *>(search.pages + page));
    search.pages = search.memory.pages;
    search.clear_counts();
    __syncthreads();
#pragma unroll 1
    for (int start = 0; start < n_keys; start += AT_ONCE * STEP) {
        const int first = start + 4 * threadIdx.x;
        uint4 fours[AT_ONCE] = {};
        poll_until([&] {
            bool are_here = true;
#pragma unroll
            for (int i = 0; i < AT_ONCE; i++)
                if (first + i * STEP < n_keys)
                    fours[i] = read_mail(reinterpret_cast<const uint4 *>(mail + first + i * STEP));
#pragma unroll
            for (const uint4 &four : fours)
                are_here &= has_arrived(four);
            return are_here;
        });
#pragma unroll
        for (int i = 0; i < AT_ONCE && first + i * STEP < n_keys; i++) {
            *reinterpret_cast<uint4 *>(search.memory.orders + first + i * STEP) = fours[i];
            search.count_first_pass(fours[i]);
            empty_mail(mail + first + i * STEP);
        }
    }
    finish_copies();
    return n_keys;
}

// Returns how many orders the block holds: none if it shares the row, and another block ends the search.
__device__ int hold_keys(const Arguments &a, const SelectJob &job, Selector &selector) {
    RowExchange others = exchange_of(a, job);
    return selector.n_keys <= MOST_HELD
               ? receive_row(selector, a.lasting->mail.orders[job.row])
               : selector.hold_survivors(a.scores.values + job.row * a.scores.stride, others);
}

__device__ void select_row(const Arguments &a, Memory &memory, const Meeting &scorers) {
    const SelectJob &job = memory.job;
    Scanner scanner = {memory.totals};
    Selector selector = {
        {memory.selecting, scanner, a.out, job.row, job.n_keys, a.work.step.words + job.pages_at}};
    if (job.n_keys <= a.work.top_k)
        return selector.list_all();
    const bool holds_row = job.n_keys <= MOST_HELD;
    if (!holds_row)
        scorers.wait();
    if (const int n_held = hold_keys(a, job, selector))
        selector.end_search(n_held, holds_row);
    // Each block that reads the row's queries scores some of its keys, so none needs them now.
    if (job.share.part == 0)
        empty_queries(a.work, job.row);
}

// A rank may have none of a row's keys, so only the meeting says that its queries have been read.
__device__ void select_row_with_peers(const Arguments &a, Memory &memory, const Meeting &scorers) {
    const SelectJob &job = memory.job;
    Scanner scanner = {memory.totals};
    const int32_t *pages = a.work.step.words + job.pages_at;
    RankSearch ranks({memory.selecting, scanner, a.out, job.row, job.n_keys, pages}, a.work.deal);
    if (job.n_keys <= a.work.top_k)
        return ranks.list_stored();
    scorers.wait();
    if (job.share.part == 0)
        empty_queries(a.work, job.row);
    Selector own = {{memory.selecting, scanner, a.out, job.row, a.work.deal.count(job.n_keys), pages}};
    const bool holds_row = own.n_keys <= MOST_HELD;
    const int n_held = hold_keys(a, job, own);
    if (!holds_row && n_held == 0)
        return;
    if (!search_with_peers(ranks, {n_held, memory.selecting, holds_row}, a.peers) && threadIdx.x == 0)
        a.out.counts[job.row] = 0;
}

template <bool FP8, bool RANKS>
__global__ __launch_bounds__(THREADS, 1) void index_at_once(const __grid_constant__ Arguments a) {
    extern __shared__ __align__(1024) uint8_t shared[];
    Memory &memory = *reinterpret_cast<Memory *>(shared);
    const Work &work = a.work;
    let_next_start();
    if (threadIdx.x < 2)
        prefetch_map(threadIdx.x ? &a.product.jobs[0].x : &a.product.jobs[0].w.tiles.map);
    const int context = some_context(work.step);
    if (!__syncthreads_or(context > work.top_k))
        return serve_short_row<RANKS>(a, memory);

    project(a.product, shared);
    work_beside_product<RANKS>(a, memory);
    wait_for_previous();
    fence_async_proxy();
    const bool scorers_meet = __syncthreads_or(RANKS || context > MOST_HELD);

    Scorer<FP8, RANKS> scorer = {work, a.keys, memory.scoring, uniform_job(memory.scoring.job)};
    scorer.start();
    scorer.fetch_new_pages();
    write_queries(a, RowInputs(memory.query_inputs[lane_index()]));
    const SelectJob &job = memory.job;
    if (job.share.n_parts > 1)
        exchange_of(a, job).clear(0);
    scorer.await_queries();
    scorer.finish([&](int row, int n_keys, int first_key) { return ScoreSink(a, row, n_keys, first_key); });
    Meeting grid = grid_meeting(a);
    if (scorers_meet)
        grid.arrive();
    else
        __syncthreads();
    if (job.share.is_mine())
        RANKS ? select_row_with_peers(a, memory, grid) : select_row(a, memory, grid);
}

int heads_for_a_block(int n_rows, int n_blocks) {
    int n_heads = 1;
    while (n_rows * HEADS > n_heads * n_blocks)
        n_heads *= 2;
    return n_heads;
}

bool make_lasting(CudaDevice *d, kaon_error *why) {
    auto *lasting = static_cast<Lasting *>(alloc_zeroed(d, sizeof(Lasting)));
    if (!lasting || !CUDA_CHECK(d, cudaMemsetAsync(&lasting->mail, EMPTY & 0xff, sizeof(Mail), d->stream)))
        return refuse(why, "the GPU has no room for what its blocks exchange");
    rank_group *g = scoring_group(d);
    const Peers *peers =
        g ? new_peers(d, g, MAX_ROWS * min_int(g->n_ranks, MOST_PEERS) * sizeof(Inbox), why) : nullptr;
    if (g && !peers)
        return false;
    d->index_lasting = new (alloc_record(d, sizeof(LastingRecord))) LastingRecord{lasting, peers};
    return true;
}

bool serves(const CudaDevice *d, const batch *b) {
    const auto *record = static_cast<const LastingRecord *>(d->index_lasting);
    return b->n_decodes == b->n_seqs && b->n_rows <= MAX_ROWS && record &&
           (!record->peers || are_mapped(record->peers));
}

} // namespace
} // namespace indexer

using namespace indexer;

bool cuda_admits_index(device *base, const index_layer *layer, const matrix *query_up, int32_t top_k,
                       kaon_error *why) {
    CudaDevice *d = as_cuda(base);
    // The user has not asked for it, so there is nothing to warn of: it just serves no batch.
    if (scoring_group(d) && !d->options.one_launch_collectives)
        return true;
    const CudaMatrix *w = as_cuda(query_up);
    const int n_scales = ceil_div(w->rows, BAND) * ceil_div(w->cols, BAND) * w->scales_per_tile;
    if (is_packed(w))
        return refuse(why, "wq_b is in %s, and one launch reads BF16 or FP8",
                      w->format == SCALED_MXFP4 ? "MXFP4" : "blocks of 32 x 32");
    if (CudaRows queries = {{ROWS_PRODUCT}}; is_narrow(d, {&queries, w}))
        return refuse(why, "wq_b has only %d rows, for which a product has its own kernel", w->rows);
    if (top_k > MAX_SURVIVORS)
        return refuse(why, "index_topk is %d, and one launch selects up to %d keys", top_k, MAX_SURVIVORS);
    if (n_scales > d->n_sms * skinny::MOST_SCALES)
        return refuse(why, "wq_b is too large for one round of blocks");
    if (d->n_sms < MAX_ROWS || d->n_sms > THREADS / 2)
        return refuse(why, "the GPU has %d SMs, and one launch needs %d to %d", d->n_sms, MAX_ROWS,
                      THREADS / 2);
    if (!d->index_lasting && !make_lasting(d, why))
        return false;
    return reserve_scratch(d, Scratch(d, layer).end + Exchanges::bytes(d->n_sms), why);
}

bool cuda_index_at_once(device *base, const selection *out, const key_scores *scores, const index_inputs *in,
                        const index_layer *layer, const batch *b) {
    CudaDevice *d = as_cuda(base);
    if (!serves(d, b))
        return false;
    const auto [lasting, peers] = *static_cast<const LastingRecord *>(d->index_lasting);
    Mail &mail = lasting->mail;
    const Work work = {*layer, *b, out->top_k, mail.queries[0], mail.head_weights[0], deal_of(d)};
    CudaRows sums = *as_cuda(in->queries);
    sums.sums = mail.sums[0][0];
    const Product product = {&sums, as_cuda(in->query_up)};
    const skinny::Jobs jobs = skinny::plan_jobs(d, &product, 1, as_cuda(in->low_query), b->n_rows);
    const Arguments arguments = {
        jobs,
        key_map(d, work),
        work,
        {RowReader(product.out), RowReader(as_cuda(in->keys)), RowReader(as_cuda(in->head_weights))},
        *out,
        scores ? *scores : scratch_scores(d, layer),
        reinterpret_cast<Exchanges *>(static_cast<char *>(d->scratch) + Scratch(d, layer).end),
        lasting,
        scores != nullptr,
        heads_for_a_block(b->n_rows, d->n_sms),
        peers ? *peers : Peers{}};
    const bool is_fp8 = work.value_bytes() == 1;
    const auto kernel = peers    ? is_fp8 ? index_at_once<true, true> : index_at_once<false, true>
                           : is_fp8 ? index_at_once<true, false>
                                 : index_at_once<false, false>;
    launch(d, kernel, {dim3(d->n_sms), THREADS, sizeof(Memory)}, arguments);
    // Among ranks that divide a card's SMs, a kernel that started early could take those of a peer.
    d->next_waits = peers && d->options.n_sms;
    return true;
}
