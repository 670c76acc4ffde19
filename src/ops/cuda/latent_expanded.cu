// Tells where the expanded form pays, cuts a sequence into pieces, and makes their keys and values.
#include "ops/cuda/latent_expanded.cuh"

#include "ops/cuda/products.cuh"

namespace {

// A piece has at most this many heads times tokens, and heads times rows.
constexpr int MAX_PIECE_VECTORS = 192 * 1024, MAX_PIECE_TOKENS = 16 * 1024;
constexpr int GATHER_TOKENS = 4, TOKEN_THREADS = LATENT_WIDTH / 8;
static_assert(EXPANDED_TILE == PREFILL_QUERIES, "whatever has room for the rows has room for a tile");

__device__ uint4 load_eight(const bf16 *from) {
    return __ldcg(reinterpret_cast<const uint4 *>(from));
}

__device__ uint4 load_eight(const uint8_t *from) {
    const uint2 bytes = __ldcg(reinterpret_cast<const uint2 *>(from));
    const auto *quads = reinterpret_cast<const __nv_fp8x4_e4m3 *>(&bytes);
    const uint2 low = pack_bf16(float4(quads[0])), high = pack_bf16(float4(quads[1]));
    return {low.x, low.y, high.x, high.y};
}

__global__ void latent_gather(latent_layer layer, batch b, ExpandedPiece piece) {
    let_next_start();
    const int index = blockIdx.x * GATHER_TOKENS + threadIdx.x / TOKEN_THREADS;
    const int token = piece.first_token + index, column = threadIdx.x % TOKEN_THREADS * 8;
    const int page = b.words[piece.seq.pages_at + min(token, piece.context() - 1) / PAGE_TOKENS];
    const int key = page * PAGE_TOKENS + token % PAGE_TOKENS;
    bf16 *to = column < LATENT_RANK ? piece.latents + index * LATENT_RANK + column
                                    : piece.shared_keys + index * LATENT_ROTARY + column - LATENT_RANK;
    wait_for_previous();
    *reinterpret_cast<uint4 *>(to) = token >= piece.context() ? uint4{}
                                     : layer.kv_type == DT_FP8
                                         ? load_eight(cached_latent<uint8_t>(layer, b, key) + column)
                                         : load_eight(cached_latent<bf16>(layer, b, key) + column);
}

void expand(CudaDevice *d, const ExpandedPiece &piece, const latent_layer &layer) {
    CudaMatrix up = *as_cuda(layer.up);
    up.values = static_cast<bf16 *>(up.values) + (int64_t)piece.first_head * 2 * EXPANDED_HEAD * LATENT_RANK;
    up.rows = piece.n_heads * 2 * EXPANDED_HEAD;
    CudaRows in = {}, out = {};
    in.kind = ROWS_INPUT, in.width = LATENT_RANK, in.plain = piece.latents;
    out.kind = ROWS_PRODUCT, out.width = up.rows, out.plain = piece.expanded;
    blas_product(d, {&out, &up}, &in, piece.n_tokens);
}

// Queries are read where their product left them, so they cannot turn. Fewer rows may be partial sums. A
// context rank lacks the other ranks' rows of `up`.
bool can_expand(const CudaDevice *d, const latent_layer &layer, int n_rows) {
    return layer.plain_dim == EXPANDED_HEAD && layer.value_dim == EXPANDED_HEAD && !layer.inv_freq &&
           !layer.sees_block && n_rows > SKINNY_MAX_ROWS && !d->options.context_ranks;
}

// Byte offsets into scratch memory. The expanded keys and values come first.
struct ScratchLayout {
    int n_vectors, n_tokens;
    int64_t latents, shared_keys, carried, end;

    ScratchLayout(const CudaDevice *d, const latent_layer &layer) {
        const int n_rows = round_up(d->options.max_rows, PREFILL_QUERIES);
        const int context = max_int(round_up(d->options.max_context, EXPANDED_TILE), n_rows);
        n_vectors = min_i64((int64_t)layer.n_heads * context, max_int(MAX_PIECE_VECTORS, n_rows));
        n_tokens = min_int(context, MAX_PIECE_TOKENS);
        latents = (int64_t)n_vectors * 2 * EXPANDED_HEAD * sizeof(bf16);
        shared_keys = latents + n_tokens * LATENT_RANK * sizeof(bf16);
        carried = shared_keys + n_tokens * LATENT_ROTARY * sizeof(bf16);
        end = carried + n_vectors / PREFILL_QUERIES * sizeof(CarriedRun);
    }
};

// As many heads as there is room for, since they make the jobs that fill the SMs.
struct PieceSize {
    int n_heads, n_tokens;

    PieceSize(const ScratchLayout &layout, const latent_layer &layer, const step_seq &seq) {
        const int most_heads = layout.n_vectors / round_up(seq.n_rows, PREFILL_QUERIES);
        n_heads = ceil_div(layer.n_heads, ceil_div(layer.n_heads, most_heads));
        n_tokens = min_int(layout.n_vectors / n_heads / EXPANDED_TILE * EXPANDED_TILE, layout.n_tokens);
    }
};

// Estimates for an H100, in nanoseconds.
double absorbed_time(const latent_layer &layer, const step_seq &seq) {
    constexpr double PER_QUERY = 2, PER_SCORE = 0.0034;
    return (double)layer.n_heads * seq.n_rows * (PER_QUERY + PER_SCORE * (seq.position + seq.n_rows / 2));
}

double expanded_time(const CudaDevice *d, const latent_layer &layer, const step_seq &seq) {
    constexpr double PER_PIECE = 18000, PER_KEY = 0.42, PER_TILE = 2200;
    const PieceSize size(ScratchLayout(d, layer), layer, seq);
    const int context = seq.position + seq.n_rows, n_groups = ceil_div(layer.n_heads, size.n_heads);
    const int n_waves = ceil_div(size.n_heads * ceil_div(seq.n_rows, PREFILL_QUERIES), d->n_sms);
    const int mean_tiles = 1 + (seq.position + seq.n_rows / 2) / EXPANDED_TILE;
    return n_groups * (PER_PIECE * ceil_div(context, size.n_tokens) + PER_KEY * size.n_heads * context +
                       PER_TILE * n_waves * mean_tiles);
}

} // namespace

bool expanded_prepare(CudaDevice *d, const latent_layer *layer, kaon_error *err) {
    return !can_expand(d, *layer, d->options.max_rows) ||
           reserve_scratch(d, ScratchLayout(d, *layer).end, err);
}

bool expanding_pays(const CudaDevice *d, const LatentWork &work, int index) {
    const step_seq &seq = work.b->host_seqs[index];
    const bool is_aligned =
        (work.queries->width | (work.gate ? work.gate->first | work.gate->rows->width : 0)) % 8 == 0;
    return !work.chosen && seq.seat >= 0 && is_aligned && can_expand(d, *work.layer, seq.n_rows) &&
           expanded_time(d, *work.layer, seq) < absorbed_time(*work.layer, seq);
}

void expanded_attention(CudaDevice *d, const LatentWork &work, int index) {
    const latent_layer &layer = *work.layer;
    const ScratchLayout layout(d, layer);
    char *scratch = static_cast<char *>(d->scratch);
    ExpandedPiece piece = {.seq = work.b->host_seqs[index],
                           .latents = reinterpret_cast<bf16 *>(scratch + layout.latents),
                           .shared_keys = reinterpret_cast<bf16 *>(scratch + layout.shared_keys),
                           .expanded = reinterpret_cast<bf16 *>(scratch),
                           .carried = reinterpret_cast<CarriedRun *>(scratch + layout.carried)};
    const PieceSize size(layout, layer, piece.seq);
    const int end_token = round_up(piece.context(), EXPANDED_TILE);
    for (; piece.first_head < layer.n_heads; piece.first_head += size.n_heads)
        for (piece.first_token = 0; piece.first_token < end_token; piece.first_token += size.n_tokens) {
            piece.n_heads = min_int(size.n_heads, layer.n_heads - piece.first_head);
            piece.n_tokens = min_int(size.n_tokens, end_token - piece.first_token);
            if (piece.first_head == 0 || piece.n_tokens < end_token)
                launch(d, latent_gather,
                       {dim3(piece.n_tokens / GATHER_TOKENS), GATHER_TOKENS * TOKEN_THREADS}, layer, *work.b,
                       piece);
            expand(d, piece, layer);
            launch_attend_expanded(d, piece, work);
        }
}
