// Sums and joins of rows over the ranks.
#include "ops/cuda/collective_links.cuh"
#include "ops/cuda/peer_sum.cuh"

#include <cassert>

namespace {

constexpr int THREADS = 256;
// A join takes a wave of rows at a time, so that what all ranks send fits this much of the scratch memory.
constexpr int64_t WAVE_BYTES = 64 << 20;

int64_t wave_bytes(int64_t max_rows, int64_t row_bytes, int n_ranks) {
    return min_i64(max_rows * row_bytes, max_i64(WAVE_BYTES / n_ranks, row_bytes));
}

bool prepare_peer_sums(CudaDevice *d, kaon_error *err) {
    Collectives *c = d->collectives;
    rank_group *g = d->options.ranks;
    if (c->sum_peers || !d->options.one_launch_collectives || d->options.one_launch_layers != TUNING_ON)
        return true;
    c->sum_peers = new_peers(d, g, SumPeers::buffer_bytes(min_int(g->n_ranks, MOST_PEERS)), err);
    return c->sum_peers;
}

bool record_peer_sum(CudaDevice *d, CudaRows *rows, int n_rows) {
    const Peers *peers = d->collectives->sum_peers;
    if (!are_mapped(peers) || rows->width > SumPeers::MOST_COLUMNS || n_rows > SKINNY_MAX_ROWS)
        return false;
    const SumPeers stage = {
        {{RunReader(all_columns(rows))}, n_rows}, RunWriter(all_columns(rows), FEED_PLAIN, n_rows), *peers};
    return record_stage(d, stage, stage.n_blocks(), 0);
}

// `bands` is [n_ranks][n_rows][band_width], and the grid (row, run of columns, rank).
template <class Unit>
__global__ void lay_bands_side_by_side(Unit *out, int out_width, const Unit *bands, int band_width) {
    const int column = blockIdx.y * THREADS + threadIdx.x, out_column = blockIdx.z * band_width + column;
    let_next_start();
    wait_for_previous();
    if (column < band_width && out_column < out_width)
        out[(int64_t)blockIdx.x * out_width + out_column] =
            __ldcg(bands + ((int64_t)blockIdx.z * gridDim.x + blockIdx.x) * band_width + column);
}

template <class Unit>
void lay_out_in(CudaDevice *d, void *out, int out_bytes, int band_bytes, int n_rows) {
    const int band_width = band_bytes / sizeof(Unit);
    launch(d, lay_bands_side_by_side<Unit>,
           {dim3(n_rows, ceil_div(band_width, THREADS), d->options.ranks->n_ranks), THREADS},
           static_cast<Unit *>(out), out_bytes / sizeof(Unit), static_cast<const Unit *>(d->scratch),
           band_width);
}

int value_bytes(const activation *rows) {
    return holds_floats(rows) ? sizeof(float) : sizeof(bf16);
}

CudaRows from_row(CudaRows rows, int64_t first) {
    rows.plain += rows.plain ? first * rows.width : 0;
    rows.sums += rows.sums ? first * rows.width : 0;
    return rows;
}

// The bands travel in out's precision.
void join_wave(CudaDevice *d, const CudaRows &out, CudaRows own, int width, int n_rows) {
    rank_group *g = d->options.ranks;
    const int band_bytes = width * value_bytes(&out), out_bytes = out.width * value_bytes(&out);
    const int64_t bytes = (int64_t)n_rows * band_bytes;
    void *place = static_cast<char *>(d->scratch) + g->rank * bytes;
    CudaRows packed = {{holds_floats(&out) ? ROWS_SCORES : ROWS_PLAIN, n_rows, width}};
    packed.plain = static_cast<bf16 *>(place);
    packed.sums = static_cast<float *>(place);
    const int n_own = min_int(width, own.width); // the last ranks may have less
    copy_columns(d, {&packed, 0, n_own}, FEED_PLAIN, {&own, 0, n_own}, n_rows);
    gather_ranks(d, g, d->scratch, place, bytes);
    const bool is_ragged = (band_bytes | out_bytes) % sizeof(uint4);
    (is_ragged ? lay_out_in<uint16_t>
               : lay_out_in<uint4>)(d, holds_floats(&out) ? static_cast<void *>(out.sums) : out.plain,
                                    out_bytes, band_bytes, n_rows);
}

} // namespace

bool cuda_prepare_collective(device *base, int32_t max_rows, int32_t width, kaon_error *err) {
    CudaDevice *d = as_cuda(base);
    const rank_group *g = d->options.ranks;
    const int n_ranks = g ? g->n_ranks : 1;
    const int64_t bytes = wave_bytes(max_rows, ceil_div(width, n_ranks) * sizeof(float), n_ranks);
    return reserve_collectives(d, g, bytes, err) && reserve_scratch(d, n_ranks * bytes, err) &&
           prepare_peer_sums(d, err);
}

void cuda_sum_ranks(device *base, activation *summed, int32_t n_rows) {
    CudaDevice *d = as_cuda(base);
    CudaRows *rows = as_cuda(summed);
    assert(!holds_floats(rows));
    if (n_rows == 0)
        return;
    if (!record_peer_sum(d, rows, n_rows)) {
        make_plain(d, rows, n_rows);
        sum_values(d, rows->plain, (int64_t)n_rows * rows->width);
    }
    rows->split = {};
}

void cuda_join_ranks(device *base, activation *out, activation *own, int32_t width, int32_t n_rows) {
    CudaDevice *d = as_cuda(base);
    const int64_t band_bytes = width * value_bytes(out);
    const int wave_rows = wave_bytes(n_rows, band_bytes, d->options.ranks->n_ranks) / band_bytes;
    for (int first = 0; first < n_rows; first += wave_rows)
        join_wave(d, from_row(*as_cuda(out), first), from_row(*as_cuda(own), first), width,
                  min_int(wave_rows, n_rows - first));
    as_cuda(out)->split = {};
}
