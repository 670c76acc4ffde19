// The indexer of pooled rows: its scratch memory, its queries and its waves.
#include "ops/cuda/cluster_copy.cuh"
#include "ops/cuda/pooled_index.cuh"
#include "ops/cuda/pooled_ops.cuh"

namespace pooled {
namespace {

constexpr int QUERY_WARPS = 4;

__device__ void store_query(uint8_t *query, int head, float4 v) {
    const int lane = lane_index(), half = lane % 2, chunk = lane % 8 * 2;
    const uint2 bits = pack_bf16(v);
    const uint32_t other = __shfl_xor_sync(WHOLE_WARP, half ? bits.x : bits.y, 1);
    const uint32_t low = half ? other : bits.x, high = half ? bits.y : other;
    uint8_t *to = query + chunk / 8 * SLICE_BYTES + lane / 8 * 4;
#pragma unroll
    for (int i = 0; i < 2; i++)
        *reinterpret_cast<uint32_t *>(to + swizzled_chunk(head, chunk % 8 + i)) =
            __byte_perm(low, high, i ? 0x7632 : 0x5410);
}

struct QueryInputs {
    TrainedReader queries, head_weights;
    end_rotation rotation;
    int n_heads; // the rest are zeros
};

// A warp takes `warp_heads` heads of a row.
__global__ __launch_bounds__(QUERY_WARPS * 32) void pooled_queries(const __grid_constant__ Work work,
                                                                   const __grid_constant__ QueryInputs in,
                                                                   int warp_heads) {
    let_next_start();
    const int row = blockIdx.x, first = (blockIdx.y * QUERY_WARPS + threadIdx.x / 32) * warp_heads;
    const step_seq &seq = work.step.seqs[work.step.row_seqs[row]];
    if (!work.needs_scores(work.candidates(seq, row)))
        return wait_for_previous();
    const int column = 4 * lane_index(), weighed = first + lane_index();
    const ColumnTurn turn(in.rotation, KEY_WIDTH, column, seq.position + row - seq.first_row);
    const bool weighs = lane_index() < warp_heads;
    const RowSpot weight_spot = in.head_weights.spot(row, min(weighed, in.n_heads - 1));
    const auto spot_of = [&](int head) {
        return in.queries.spot(row, min(head, in.n_heads - 1) * KEY_WIDTH + column);
    };
    const RowSpot first_spot = spot_of(first);
    wait_for_previous();
    RowSpot::Load<1, MAX_PARTS> first_load(first_spot);
    float weight = weighs && weighed < in.n_heads ? weight_spot.value() : 0;
    float4 next = first_load.finish();
#pragma unroll 1
    for (int head = first; head < first + warp_heads; head++) {
        const float4 v = head >= in.n_heads ? float4{} : in.queries.rounds ? round_to_bf16(next) : next;
        if (head + 1 < first + warp_heads)
            next = in.queries.load4(spot_of(head + 1));
        store_query(work.queries + (int64_t)row * QUERY_BYTES, head,
                    pack4<PACKED_FP4>(turn.apply(v)).rounded);
    }
    weight = in.head_weights.rounds ? __bfloat162float(__float2bfloat16(weight)) : weight;
    if (weighs)
        work.head_weights[row * HEADS + weight_place(weighed)] = weight / sqrtf(in.n_heads * KEY_WIDTH);
}

// The room that the scores of a row take, if it stands before this position.
int stride_before(const pooled_indexer *layer, int position) {
    const int64_t most =
        layer->candidates == pooled_indexer::CANDIDATES_READ ? (int64_t)layer->n_blocks * OCTET : position;
    return round_up(max_int(min_i64(position / layer->pooled->ratio, most), 1), OCTET * OCTET);
}

// It holds the queries, their heads' weights and a wave's scores.
struct Scratch {
    // A wave has a row for nearly every SM even at the longest context, and more at shorter ones.
    static constexpr int64_t LEAST_WAVE_ROWS = 128, LEAST_WAVE_FLOATS = 36 << 20;
    int64_t weights_at, scores_at, n_floats;

    Scratch(const device *d, const pooled_indexer *layer) {
        const int64_t max_rows = d->options.max_rows;
        const int64_t row_floats = Wave::row_floats(stride_before(layer, d->options.max_context));
        weights_at = max_rows * QUERY_BYTES;
        scores_at = weights_at + max_rows * HEADS * sizeof(float);
        n_floats = min_i64(min_i64(max_rows, MOST_WAVE_ROWS) * row_floats,
                           max_i64(LEAST_WAVE_ROWS * row_floats, LEAST_WAVE_FLOATS));
    }
};

// For rows that stand before `end_position`.
void run_waves(CudaDevice *d, const Work &work, const pooled_indexer *layer, int first_row, int end_row,
               int end_position, int job_rows) {
    const Scratch scratch(d, layer);
    auto *scores = reinterpret_cast<float *>(work.queries + scratch.scores_at);
    const int stride = stride_before(layer, end_position);
    const int64_t fitting = min_i64(scratch.n_floats / Wave::row_floats(stride), MOST_WAVE_ROWS);
    const int most_rows =
        fitting >= end_row - first_row ? fitting : fitting - fitting % Scratch::LEAST_WAVE_ROWS;
    for (int row = first_row; row < end_row; row += most_rows) {
        const Wave wave = {row, min_int(most_rows, end_row - row), scores, stride};
        launch_scores(d, work, wave, job_rows);
        launch_select(d, work, wave);
    }
}

} // namespace
} // namespace pooled

using namespace pooled;

bool cuda_prepare_pooled_index(device *d, const pooled_indexer *layer, kaon_error *err) {
    if (layer->n_heads < 1 || layer->n_heads > HEADS)
        return refuse(err, "the indexer has %d heads; the GPU runs from 1 to %d", layer->n_heads, HEADS);
    if (!cuda_prepare_pooling(d, layer->pooled, err))
        return false;
    if (layer->candidates != pooled_indexer::CANDIDATES_UNUSED &&
        (layer->block_rows != OCTET || layer->n_blocks < 1))
        return refuse(err, "the indexer keeps %d blocks of %d candidates; the GPU keeps one or more of %d",
                      layer->n_blocks, layer->block_rows, OCTET);
    const Scratch scratch(d, layer);
    return reserve_scratch(as_cuda(d), scratch.scores_at + scratch.n_floats * sizeof(float), err);
}

void cuda_select_pooled(device *base, const selection *chosen, const selection *blocks, activation *queries,
                        activation *head_weights, const pooled_indexer *layer, const batch *b) {
    CudaDevice *d = as_cuda(base);
    auto *scratch = static_cast<uint8_t *>(d->scratch);
    const Work work = {*b,
                       paged_keys(layer->pooled, b),
                       *chosen,
                       layer->candidates == pooled_indexer::CANDIDATES_UNUSED ? selection{} : *blocks,
                       layer->n_blocks,
                       layer->candidates == pooled_indexer::CANDIDATES_MADE,
                       layer->candidates == pooled_indexer::CANDIDATES_READ,
                       scratch,
                       reinterpret_cast<float *>(scratch + Scratch(d, layer).weights_at)};
    const int warp_heads = b->n_rows <= 256 ? 1 : HEADS / QUERY_WARPS;
    launch(d, pooled_queries, {dim3(b->n_rows, HEADS / QUERY_WARPS / warp_heads), QUERY_WARPS * 32}, work,
           {TrainedReader(queries), TrainedReader(head_weights), layer->pooled->rotation, layer->n_heads},
           warp_heads);
    // The host knows where prefills stand, but not where decodes do.
    const int n_decode_rows = count_decode_rows(*b);
    int prefills_end = 0;
    for (int i = b->n_decodes; i < b->n_seqs; i++)
        prefills_end = max_int(prefills_end, b->host_seqs[i].position + b->host_seqs[i].n_rows);
    run_waves(d, work, layer, 0, n_decode_rows, d->options.max_context, b->decode_rows);
    run_waves(d, work, layer, n_decode_rows, b->n_rows, prefills_end, b->n_rows);
}
