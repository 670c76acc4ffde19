// The attention op: checks a layer, lays out scratch memory, and picks a route for each sequence.
#include "ops/cuda/attention.cuh"
#include "ops/cuda/kernels.cuh"

#include <cmath>

namespace {

constexpr int MAX_GROUP = 16;
constexpr int MAX_HEADS = 4096; // keeps kv_head_of exact

// The split route has room for a full batch of decodes and a few short prefills.
int max_split_rows(const device_options &options) {
    return min_int(options.max_rows, options.max_seqs * MAX_DECODE_ROWS + 512);
}

Attention describe(const attention_layer &layer) {
    Attention a = {layer};
    const bool scaled = layer.kv_type == DT_FP8;
    a.group = layer.n_heads / layer.n_kv_heads;
    a.group_inverse = ceil_div(1 << 16, a.group);
    const float k_scale = scaled ? layer.k_scale : 1;
    a.v_scale = scaled ? layer.v_scale : 1;
    a.k_inverse = 1 / k_scale;
    a.v_inverse = 1 / a.v_scale;
    a.score_scale = static_cast<float>(k_scale * M_LOG2E / sqrt(layer.head_dim));
    return a;
}

// Byte offsets into scratch memory. The queries come first.
struct ScratchLayout {
    int64_t partials, weights, runs, end;

    ScratchLayout(const CudaDevice *d, const Attention &a) {
        const device_options &options = d->options;
        const int64_t n_kv_heads = a.layer.n_kv_heads, head_dim = a.layer.head_dim;
        const int64_t n_queries = n_kv_heads * a.stride_for(options.max_seqs, options.max_rows);
        const int64_t n_partials = max_i64(
            n_kv_heads * a.stride_for(options.max_seqs, max_split_rows(options)) + d->n_sms * TILE_QUERIES,
            d->n_sms * PrefillJobs::MAX_PARTS_PER_SM * PREFILL_QUERIES);
        const int64_t n_runs = options.max_rows * a.group / PREFILL_QUERIES + options.max_seqs;
        partials = n_queries * head_dim * sizeof(bf16);
        weights = partials + n_partials * head_dim * sizeof(float);
        runs = weights + n_partials * sizeof(float2);
        end = runs + n_runs * sizeof(QueryRun);
    }
};

// Short prefills behind long contexts make too few jobs for the prefill route. Times are counted in what that
// route takes for a page; an SM that reads the page from memory takes twice as long.
bool prefills_should_split(const CudaDevice *d, const Attention &a, const PrefillJobs &jobs) {
    constexpr int MERGE_TIME = 4;
    const batch &b = a.step;
    int64_t n_units = 0;
    for (const step_seq *seq = b.host_seqs + b.n_decodes; seq < b.host_seqs + b.n_seqs; seq++) {
        const int n_pages = ceil_div(seq->position + seq->n_rows, PAGE_TOKENS);
        n_units += (int64_t)n_pages * ceil_div(seq->n_rows * a.group, TILE_QUERIES) * a.layer.n_kv_heads;
    }
    return b.n_rows <= max_split_rows(d->options) &&
           2 * n_units / d->n_sms + MERGE_TIME < ceil_div_i64(jobs.time, PAGE_TOKENS);
}

} // namespace

bool cuda_prepare_attention(device *base, const attention_layer *layer, kaon_error *err) {
    const int head_dim = layer->head_dim;
    if (head_dim != 64 && head_dim != 128 && head_dim != 256)
        return refuse(err, "attention heads of size %d: CUDA runs sizes 64, 128 and 256", head_dim);
    if (layer->n_kv_heads < 1 || layer->n_heads < 1 || layer->n_heads % layer->n_kv_heads != 0 ||
        layer->n_heads / layer->n_kv_heads > MAX_GROUP)
        return refuse(err, "%d attention heads over %d KV heads: CUDA runs 1 to %d heads for each KV head",
                      layer->n_heads, layer->n_kv_heads, MAX_GROUP);
    if (layer->n_heads > MAX_HEADS)
        return refuse(err, "%d attention heads: CUDA runs at most %d", layer->n_heads, MAX_HEADS);
    if (layer->rotary_dim < 0 || layer->rotary_dim > head_dim || layer->rotary_dim % 16 != 0)
        return refuse(err, "%d rotary dimensions: CUDA runs multiples of 16, up to the head size of %d",
                      layer->rotary_dim, head_dim);
    if (layer->kv_type != DT_BF16 && layer->kv_type != DT_FP8)
        return refuse(err, "a KV cache in %s: CUDA keeps it in BF16 or FP8", dtype_name(layer->kv_type));
    if (layer->kv_type == DT_FP8 && !(layer->k_scale > 0 && layer->v_scale > 0))
        return refuse(err, "KV cache scales of %g and %g: both must be positive", layer->k_scale,
                      layer->v_scale);
    CudaDevice *d = as_cuda(base);
    return reserve_scratch(d, ScratchLayout(d, describe(*layer)).end, err);
}

void cuda_attention(device *base, activation *out, unsigned feeds, activation *qkv,
                    const attention_layer *layer, const batch *b) {
    CudaDevice *d = as_cuda(base);
    Attention a = describe(*layer);
    const ScratchLayout layout(d, a);
    char *scratch = static_cast<char *>(d->scratch);
    a.step = *b;
    a.queries = reinterpret_cast<bf16 *>(scratch);
    a.partials = reinterpret_cast<float *>(scratch + layout.partials);
    a.weights = reinterpret_cast<float2 *>(scratch + layout.weights);
    a.runs = reinterpret_cast<QueryRun *>(scratch + layout.runs);
    a.head_stride = a.stride_for(b->n_seqs, b->n_rows);

    SplitSeqs split = {b->n_decodes, count_decode_rows(*b), b->decode_rows};
    const PrefillJobs jobs = plan_prefill_jobs(d, a);
    if (jobs.count() > 0 && prefills_should_split(d, a, jobs)) {
        for (; split.count < b->n_seqs; split.count++)
            split.longest_rows = max_int(split.longest_rows, b->host_seqs[split.count].n_rows);
        split.n_rows = b->n_rows;
    }
    const bool has_prefills = split.count < b->n_seqs;
    a.partial_stride = a.stride_for(split.count, split.n_rows);

    if (has_prefills)
        make_plain(d, as_cuda(qkv), b->n_rows);
    const RowReader reader(as_cuda(qkv));
    launch_attention_prepare(d, a, reader);
    if (split.count > 0)
        launch_attention_split(d, a, reader, RowWriter(as_cuda(out), feeds, b->n_rows), split);
    if (has_prefills)
        launch_attention_prefill(d, a, reader, as_cuda(out), feeds, jobs);
    quantise_rows(d, as_cuda(out), feeds, b->n_rows);
}
