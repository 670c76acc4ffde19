// Experts for many rows: sort, gate_up, down, and the weighted sum. Down runs in passes over its slabs, so
// that few results are held at once.
#include "ops/cuda/experts_grouped.cuh"
#include "ops/cuda/row_forms.cuh"

namespace {

constexpr int WARPS = 8, THREADS = WARPS * 32, SUM_LOADS = 8;

// Rows whose width is not whole tiles get zeros for the rest.
__global__ __launch_bounds__(THREADS) void pad_rows(TiledRows out, const bf16 *in, int width) {
    let_next_start();
    wait_for_previous();
    bf16 *to = reinterpret_cast<bf16 *>(out.values + (int64_t)blockIdx.x * out.row_bytes);
    for (int i = threadIdx.x; i < out.row_bytes / (int)sizeof(bf16); i += THREADS)
        to[i] = i < width ? __ldcg(in + (int64_t)blockIdx.x * width + i) : bf16{};
}

// A warp for each row.
__global__ __launch_bounds__(THREADS) void quantise_hidden(TiledRows out, TiledRows in, const int *n_slots) {
    const int lane = threadIdx.x % 32, n_bands = out.row_bytes / BAND;
    const int64_t slot = (int64_t)blockIdx.x * WARPS + threadIdx.x / 32;
    let_next_start();
    // The routes were sorted before this kernel could start; see grouped_product.
    const bool exists = slot < __ldcg(n_slots);
    wait_for_previous();
    if (!exists)
        return;
    const bf16 *from = reinterpret_cast<const bf16 *>(in.values + slot * in.row_bytes) + lane * 4;
    uint32_t *to = reinterpret_cast<uint32_t *>(out.values + slot * out.row_bytes) + lane;
    float largest = 0;
#pragma unroll 4
    for (int band = 0; band < n_bands; band++)
        largest = fmaxf(largest, largest_magnitude(load_plain(from + band * BAND)));
    const RowScale of_row(warp_largest(largest));
#pragma unroll 4
    for (int band = 0; band < n_bands; band++)
        to[band * 32] = quantise4(load_plain(from + band * BAND), of_row.scale, of_row.reciprocal);
    if (lane == 0)
        out.scales[slot] = of_row.scale;
}

struct SumJob {
    bf16 *out;
    float *exact_out; // instead, unless it is NULL
    SlabResults results;
    const int *route_slots;
    const float *weights; // NULL if the results hold them
    int n_rows, n_chosen, width;
};

// A lane holds two neighbouring columns in four places. After a trade it has four in two places.
__device__ void store_slab(const SumJob &job, int row, int slab, float4 even, float4 odd) {
    const int lane = threadIdx.x % 32;
    const float4 tiles[] = {{even.x, odd.x, even.y, odd.y}, {even.z, odd.z, even.w, odd.w}};
    const int column =
        slab * SLAB_ROWS + lane / 16 * 128 + lane / 4 % 4 * 16 + lane % 2 * 8 + lane % 4 / 2 * 4;
#pragma unroll
    for (int tile = 0; tile < 2; tile++) {
        const float4 own = tiles[tile];
        const float first = __shfl_xor_sync(WHOLE_WARP, lane % 2 ? own.x : own.z, 1),
                    second = __shfl_xor_sync(WHOLE_WARP, lane % 2 ? own.y : own.w, 1);
        const float4 four =
            lane % 2 ? float4{first, second, own.z, own.w} : float4{own.x, own.y, first, second};
        const int64_t at = (int64_t)row * job.width + column + tile * TILE_ROWS;
        if (column + tile * TILE_ROWS >= job.width)
            continue;
        if (job.exact_out)
            *reinterpret_cast<float4 *>(job.exact_out + at) = four;
        else
            *reinterpret_cast<uint2 *>(job.out + at) = pack_bf16(four);
    }
}

// A warp for each slab of each row.
__global__ __launch_bounds__(THREADS) void sum_experts(const SumJob job) {
    const int lane = threadIdx.x % 32, row = blockIdx.x * WARPS + threadIdx.x / 32;
    let_next_start();
    // The routes were sorted before this kernel could start; see grouped_product.
    const bool has_route = row < job.n_rows && lane < job.n_chosen;
    const int own_slot = has_route ? __ldcg(job.route_slots + row * job.n_chosen + lane) : NO_SLOT;
    const float own_weight =
        own_slot == NO_SLOT || !job.weights ? 1 : __ldcg(job.weights + row * job.n_chosen + lane);
    const bf16 *results =
        job.results.values + (int64_t)blockIdx.y * job.results.n_slots * SLAB_ROWS + lane * 8;
    wait_for_previous();
    if (row >= job.n_rows)
        return;
    float4 even = {}, odd = {};
    for (int first = 0; first < job.n_chosen; first += SUM_LOADS) {
        uint4 bits[SUM_LOADS];
#pragma unroll
        for (int i = 0; i < SUM_LOADS; i++) {
            const int64_t slot = __shfl_sync(WHOLE_WARP, own_slot, first + i);
            bits[i] = slot == NO_SLOT ? uint4{}
                                      : __ldcg(reinterpret_cast<const uint4 *>(results + slot * SLAB_ROWS));
        }
#pragma unroll
        for (int i = 0; i < SUM_LOADS; i++) {
            const float weight = __shfl_sync(WHOLE_WARP, own_weight, first + i);
            even = even + unpack_bf16({bits[i].x, bits[i].y}) * weight;
            odd = odd + unpack_bf16({bits[i].z, bits[i].w}) * weight;
        }
    }
    store_slab(job, row, job.results.first_slab + blockIdx.y, even, odd);
}

// The scratch memory.
struct Layout {
    SortedRoutes sorted;
    TiledRows hidden, down_input; // they differ if down takes a scale for each whole row
    TiledRows padded_input;       // like down_input, it is done with before the results overwrite it
    SlabResults results;          // of the first pass
    int n_slabs;
    int64_t bytes;
};

// Short runs leave room for more stages, which keeps more weights on their way.
int run_limit(const mixture_layer &layer, int n_slots) {
    const int longest = min_int(longest_run(as_cuda(layer.gate_up)->tiled.format),
                                longest_run(as_cuda(layer.down)->tiled.format));
    const int mean = n_slots / layer.n_experts;
    // MXFP4's kernel for short runs is so much faster that it pays to cut some runs in two.
    const bool is_packed = as_cuda(layer.gate_up)->tiled.format == SCALED_MXFP4;
    return mean <= (is_packed ? 2 : 1) * SHORT_RUN / 3 ? SHORT_RUN
                                                       : min_int(longest, round_up(48 + 2 * mean, RUN_STEP));
}

// The bytes never fall as the rows grow.
Layout lay_out(void *scratch, const mixture_layer &layer, int n_rows) {
    const int n_slots = n_rows * layer.n_chosen, hidden_cols = round_up(layer.down->cols, TILE_COLUMNS);
    Layout l = {};
    const auto take = [&](auto *&piece, int64_t count) {
        piece = reinterpret_cast<decltype(+piece)>(reinterpret_cast<uintptr_t>(scratch) + l.bytes);
        l.bytes += round_up_i64(count * sizeof *piece, 1024);
    };
    const auto take_rows = [&](TiledRows &rows, feed form, int64_t count, int cols) {
        rows.row_bytes = cols * (is_fp8(form) ? 1 : sizeof(bf16));
        rows.scale_stride = form == FEED_FP8 ? count : 0;
        take(rows.values, count * rows.row_bytes);
        if (is_fp8(form))
            take(rows.scales, count * (form == FEED_FP8 ? cols / BAND : 1));
    };
    l.sorted.run_limit = run_limit(layer, n_slots);
    take(l.sorted.n_runs, 1);
    take(l.sorted.n_slots, 1);
    take(l.sorted.claims, MAX_PRODUCTS);
    take(l.sorted.runs, layer.n_experts + n_slots / RUN_STEP);
    take(l.sorted.slot_rows, n_slots);
    if (layer.weighs_hidden)
        take(l.sorted.slot_weights, n_slots);
    take(l.sorted.route_slots, n_slots);
    take_rows(l.down_input, layer.down->input, n_slots, hidden_cols);

    const int64_t kept_bytes = l.bytes, slab_bytes = (int64_t)n_slots * SLAB_ROWS * sizeof(bf16);
    l.hidden = l.down_input;
    if (layer.down->input == FEED_FP8_ROW)
        take_rows(l.hidden = {}, FEED_PLAIN, n_slots, hidden_cols);
    if (layer.gate_up->cols % TILE_COLUMNS)
        take_rows(l.padded_input, FEED_PLAIN, n_rows, round_up(layer.gate_up->cols, TILE_COLUMNS));

    l.n_slabs = ceil_div(layer.down->rows, SLAB_ROWS);
    const int64_t least = ceil_div(l.n_slabs, MAX_PRODUCTS - 1) * slab_bytes;
    const int64_t result_bytes = max_i64(least, min_i64(l.n_slabs * slab_bytes, EXPERT_RESULT_BYTES));
    const int n_passes = ceil_div(l.n_slabs, result_bytes / slab_bytes);
    l.results = {reinterpret_cast<bf16 *>(reinterpret_cast<uintptr_t>(scratch) + kept_bytes), 0,
                 ceil_div(l.n_slabs, n_passes), n_slots};
    l.bytes = max_i64(l.bytes, kept_bytes + result_bytes);
    return l;
}

TiledRows tiled_input(CudaDevice *d, const Layout &l, const ExpertWork &work) {
    const CudaRows *in = work.in;
    if (work.layer->gate_up->input == FEED_FP8)
        return {in->fp8, in->scales, in->width, padded_rows(work.n_rows)};
    if (work.layer->gate_up->input == FEED_FP8_ROW)
        return {in->row_fp8, in->row_scales, in->width, 0};
    bf16 *values = bf16_form(in, work.layer->gate_up->input);
    if (in->width % TILE_COLUMNS == 0)
        return {reinterpret_cast<uint8_t *>(values), nullptr, in->width * (int)sizeof(bf16)};
    launch(d, pad_rows, {dim3(work.n_rows), THREADS}, l.padded_input, values, in->width);
    return l.padded_input;
}

} // namespace

bool grouped_experts_prepare(CudaDevice *d, const mixture_layer *layer, kaon_error *err) {
    const int max_rows = d->options.max_rows;
    if ((int64_t)max_rows * layer->n_chosen > 1 << 30)
        return refuse(err, "a step of %d rows with %d experts each is too large", max_rows, layer->n_chosen);
    return reserve_scratch(d, lay_out(nullptr, *layer, max_rows).bytes, err);
}

void grouped_experts_run(CudaDevice *d, const ExpertWork &work) {
    const mixture_layer &layer = *work.layer;
    const Layout l = lay_out(d->scratch, layer, work.n_rows);
    SlabResults results = l.results;
    // As one part, which has the room of all.
    const bool stays_exact = d->options.rounds_as_trained && work.n_rows <= PART_ROOM * SKINNY_MAX_ROWS;
    sort_routes(d, l.sorted, work);
    multiply_gate_up(d, l.hidden, tiled_input(d, l, work), l.sorted, layer);
    if (layer.down->input == FEED_FP8_ROW)
        launch(d, quantise_hidden, {dim3(ceil_div(results.n_slots, WARPS)), THREADS}, l.down_input, l.hidden,
               l.sorted.n_slots);
    for (int pass = 0; results.first_slab < l.n_slabs; pass++, results.first_slab += results.n_slabs) {
        results.n_slabs = min_int(results.n_slabs, l.n_slabs - results.first_slab);
        multiply_down(d, results, l.down_input, l.sorted, layer, pass);
        launch(d, sum_experts, {dim3(ceil_div(work.n_rows, WARPS), results.n_slabs), THREADS},
               SumJob{work.out->plain, stays_exact ? work.out->sums : nullptr, results, l.sorted.route_slots,
                      layer.weighs_hidden ? nullptr : work.chosen.weights, work.n_rows, layer.n_chosen,
                      work.out->width});
    }
    work.out->split = stays_exact ? in_parts(work.out->width, 1) : TileSplit{};
}
