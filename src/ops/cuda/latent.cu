// The latent ops: checks a layer, writes its cache, and picks a form of attention for each sequence.
#include "ops/cuda/kernels.cuh"
#include "ops/cuda/latent.cuh"

namespace {

constexpr int MAX_HEADS = 1024;
constexpr int NORM_WARPS = LATENT_RANK / BAND;

// A block takes a row. The warp after those of the norm takes the shared key.
__global__ __launch_bounds__((NORM_WARPS + 1) * 32) void latent_write(latent_layer layer, batch b,
                                                                      RowReader latents, ContextShare share) {
    __shared__ float squares[NORM_WARPS + 1];
    let_next_start();
    const int row = blockIdx.x, column = min(threadIdx.x * 4, LATENT_WIDTH - 4);
    const step_seq &seq = b.seqs[b.row_seqs[row]];
    const int position = seq.position + row - seq.first_row;
    if (seq.seat < 0 || !share.stores(position))
        return wait_for_previous();
    const bool is_normed = column < LATENT_RANK;
    const int page = b.words[seq.pages_at + position / PAGE_TOKENS];
    const int key = share.key_of(page * PAGE_TOKENS + position % PAGE_TOKENS);
    const float *w = layer.latent_norm.weight + column % LATENT_RANK;
    const float4 weight = {w[0], w[1], w[2], w[3]};
    const PairTurns turns(layer, position, column % LATENT_ROTARY);
    const RowSpot spot(latents, row, column);
    wait_for_previous();
    float4 x = RowSpot::Load<1, MAX_PARTS>(spot).finish();
    const float own_squares = warp_sum(dot(x, x));
    if (threadIdx.x % 32 == 0)
        squares[threadIdx.x / 32] = own_squares;
    __syncthreads();
    float sum = 0;
    for (int warp = 0; warp < NORM_WARPS; warp++)
        sum += squares[warp];
    x = is_normed ? x * rsqrtf(sum / LATENT_RANK + layer.latent_norm.eps) * weight : turns.apply(x);
    if (threadIdx.x * 4 >= LATENT_WIDTH)
        return;
    if (layer.kv_type == DT_FP8)
        *reinterpret_cast<uint32_t *>(cached_latent<uint8_t>(layer, b, key) + column) =
            __nv_fp8x4_e4m3(x).__x;
    else
        *reinterpret_cast<uint2 *>(cached_latent<bf16>(layer, b, key) + column) = pack_bf16(x);
}

} // namespace

bool cuda_prepare_latent(device *d, const latent_layer *layer, kaon_error *err) {
    if (layer->kv_type != DT_BF16 && layer->kv_type != DT_FP8)
        return refuse(err, "CUDA keeps latents in BF16 or FP8, not %s", dtype_name(layer->kv_type));
    if (layer->rank != LATENT_RANK || layer->rotary_dim != LATENT_ROTARY)
        return refuse(err, "attention's latents have %d dimensions and %d rotary ones; CUDA runs %d and %d",
                      layer->rank, layer->rotary_dim, LATENT_RANK, LATENT_ROTARY);
    if (layer->plain_dim != 128 && layer->plain_dim != 192)
        return refuse(err, "latent attention's heads have %d plain dimensions; CUDA runs 128 and 192",
                      layer->plain_dim);
    if (layer->value_dim % BAND != 0)
        return refuse(err, "latent attention's heads have %d values; CUDA runs multiples of %d",
                      layer->value_dim, BAND);
    if (const int n_heads = layer->n_heads * ContextShare(d->options.context_ranks).n_ranks;
        n_heads > MAX_HEADS)
        return refuse(err, "latent attention has %d heads; CUDA runs at most %d", n_heads, MAX_HEADS);
    return absorbed_prepare(as_cuda(d), layer, err) && expanded_prepare(as_cuda(d), layer, err);
}

void cuda_write_latents(device *d, activation *latents, const latent_layer *layer, const batch *b) {
    launch(as_cuda(d), latent_write, {dim3(b->n_rows), (NORM_WARPS + 1) * 32}, *layer, *b,
           RowReader(as_cuda(latents)), ContextShare(d->options.context_ranks));
}

void cuda_latent_attention(device *base, activation *out, unsigned feeds, activation *queries,
                           const column_run *gate, const selection *chosen, const latent_layer *layer,
                           const batch *b) {
    CudaDevice *d = as_cuda(base);
    const LatentWork work = {as_cuda(out), feeds, as_cuda(queries), gate, chosen, layer, b};
    if (b->n_decodes > 0)
        absorbed_attention(d, work, 0, b->n_decodes);
    for (int first = b->n_decodes, end; first < b->n_seqs; first = end + 1) {
        for (end = first; end < b->n_seqs && !expanding_pays(d, work, end);)
            end++;
        if (end > first)
            absorbed_attention(d, work, first, end);
        if (end < b->n_seqs)
            expanded_attention(d, work, end);
    }
    quantise_rows(d, work.out, feeds, b->n_rows);
}
