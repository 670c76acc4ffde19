// Cuts the absorbed form's rows into slices, which bounds its scratch memory, and sizes their teams.
#include "ops/cuda/latent_absorbed.cuh"

#include "ops/cuda/collectives.cuh"

namespace {

constexpr int MAX_SLICE_ROWS = 2048, MAX_SLICE_QUERIES = 96 * 1024;
constexpr int MAX_TEAM = 16;

// Byte offsets into scratch memory. The vectors come first.
struct ScratchLayout {
    int slice_rows;
    int64_t rank_bytes; // of one rank's heads
    int64_t own, by_rank, spans, cuts, end;

    ScratchLayout(const CudaDevice *d, const latent_layer &layer) {
        const int n_ranks = ContextShare(d->options.context_ranks).n_ranks, n_heads = n_ranks * layer.n_heads;
        const int most_rows = min_int(MAX_SLICE_QUERIES / n_heads / 64 * 64, MAX_SLICE_ROWS);
        slice_rows = min_int(most_rows, d->options.max_rows);
        rank_bytes = slice_rows * layer.n_heads * sizeof(LatentVector);
        by_rank =
            n_ranks * rank_bytes + 2 * max_int(d->n_sms, MAX_TEAM) * TILE_QUERIES * sizeof(LatentVector);
        own = d->options.context_ranks ? by_rank + n_ranks * rank_bytes : 0;
        spans = d->options.context_ranks ? own + rank_bytes : by_rank;
        cuts = spans + (d->n_sms + slice_rows) * sizeof(Span);
        end = cuts + slice_rows * sizeof(Cut);
    }
};

int count_tiles(int n_rows, int n_heads) {
    return ceil_div(n_rows * n_heads, TILE_QUERIES);
}

// Decodes of equal length are a bundle each. Other bundles are small, since a team waits for its busiest
// block, but have the few tiles that make attention bound by arithmetic.
int choose_bundle_rows(const LatentWork &work, int n_heads, bool are_decodes, int n_rows) {
    const int decode_rows = work.b->decode_rows;
    if (work.chosen)
        return 1;
    if (!are_decodes)
        return max_int(4 * TILE_QUERIES / n_heads, 1);
    if (n_rows == work.b->n_decodes * decode_rows && count_tiles(decode_rows, n_heads) <= MAX_TEAM)
        return decode_rows;
    return min_int(ceil_div(2 * TILE_QUERIES, n_heads), decode_rows);
}

int choose_tile_queries(const latent_layer &layer, int bundle_rows) {
    // Reading a tile's keys costs about as much as this many queries.
    constexpr int TILE_OVERHEAD = 8;
    const auto cost = [&](int size) {
        return ceil_div(bundle_rows * layer.n_heads, size) * (size + TILE_OVERHEAD);
    };
    const bool is_short = layer.kv_type == DT_FP8 && cost(SHORT_TILE_QUERIES) < cost(TILE_QUERIES);
    return is_short ? SHORT_TILE_QUERIES : TILE_QUERIES;
}

// The host knows where prefills start, but not how decodes share their rows.
int first_row_of(const batch *b, int seq) {
    return seq == 0 ? 0 : seq == b->n_seqs ? b->n_rows : b->host_seqs[seq].first_row;
}

} // namespace

bool absorbed_prepare(CudaDevice *d, const latent_layer *layer, kaon_error *err) {
    const ScratchLayout layout(d, *layer);
    const rank_group *group = d->options.context_ranks;
    return reserve_scratch(d, layout.end, err) &&
           (!group || reserve_collectives(d, group, layout.rank_bytes, err));
}

void absorbed_attention(CudaDevice *d, const LatentWork &work, int first_seq, int end_seq) {
    const ScratchLayout layout(d, *work.layer);
    char *scratch = static_cast<char *>(d->scratch);
    const int end_row = first_row_of(work.b, end_seq);
    const bool are_decodes = first_seq < work.b->n_decodes;
    Slice s = {*work.layer, *work.b, work.chosen ? *work.chosen : selection{},
               ContextShare(d->options.context_ranks), work.layer->n_heads};
    s.layer.n_heads *= s.share.n_ranks;
    s.queries_per_key = s.layer.n_heads * s.share.n_ranks;
    s.first_row = first_row_of(work.b, first_seq);
    s.bundle_rows = choose_bundle_rows(work, s.layer.n_heads, are_decodes, end_row - s.first_row);
    s.tile_queries = choose_tile_queries(s.layer, s.bundle_rows);
    s.team_size = ceil_div(s.bundle_rows * s.layer.n_heads, s.tile_queries);
    s.n_teams = max_int(d->n_sms / s.team_size, 1);
    s.reads_keys_once = are_decodes && !work.chosen && s.team_size == 1;
    s.vectors = reinterpret_cast<LatentVector *>(scratch);
    s.own = reinterpret_cast<LatentVector *>(scratch + layout.own);
    s.by_rank = reinterpret_cast<LatentVector *>(scratch + layout.by_rank);
    s.spans = reinterpret_cast<Span *>(scratch + layout.spans);
    s.cuts = reinterpret_cast<Cut *>(scratch + layout.cuts);
    for (; s.first_row < end_row; s.first_row += s.n_rows) {
        s.n_rows = min_int(end_row - s.first_row, layout.slice_rows);
        launch_latent_absorb(d, s, work);
        if (d->options.context_ranks)
            gather_latent_queries(d, s);
        (s.layer.kv_type == DT_FP8 ? launch_latent_attend_fp8 : launch_latent_attend_bf16)(d, s);
        launch_latent_merge(d, s);
        if (d->options.context_ranks)
            return_latent_means(d, s);
        launch_latent_values(d, s, work);
    }
}
