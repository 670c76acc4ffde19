// Deals the tiles of a product of few rows to its blocks.
#include "ops/cuda/product_packed.cuh"
#include "ops/cuda/products.cuh"

using namespace skinny;

namespace {

// To split so few tiles would save less than the readers lose by adding up the parts.
constexpr int SHORT_BAND = 2;
// Tiles of a block. Up to here, much of a product is loaded while the small kernels before it run.
constexpr int TWO_LAPS = 12;

int count_tiles(const CudaMatrix *w) {
    const int columns = is_packed(w) ? BAND : TILE_WIDTH / w->value_bytes();
    return ceil_div(w->rows, BAND) * ceil_div(w->cols, columns);
}

int scales_per_tile(const CudaMatrix *w) {
    return w->format == SCALED_FP8_BLOCKS ? w->scales_per_tile : 0;
}

Tiles deal_tiles(const Product &product, int max_blocks) {
    const CudaMatrix *w = product.w;
    const bool whole_bands = holds_floats(product.out);
    const int n_tiles = count_tiles(w), n_bands = ceil_div(w->rows, BAND), per_band = n_tiles / n_bands;
    // A run this long keeps a band within most_parts runs.
    const int shortest_run =
        whole_bands || per_band <= SHORT_BAND ? per_band : ceil_div(per_band, product.most_parts - 1);
    int n_blocks = min_int(max_blocks, n_tiles / shortest_run);
    // A few blocks with one band more than the rest could not keep the memory busy at the end.
    if (whole_bands)
        n_blocks = ceil_div(n_bands, ceil_div(n_bands, n_blocks));
    if (const int per_tile = scales_per_tile(w))
        n_blocks = max_int(n_blocks, whole_bands ? ceil_div(n_bands, MOST_SCALES / per_tile / per_band)
                                                 : ceil_div(n_tiles, MOST_SCALES / per_tile));
    return {w->tiles,
            static_cast<const uint8_t *>(w->values),
            {n_blocks, n_tiles, per_band},
            TILE_WIDTH / w->value_bytes(),
            whole_bands};
}

Job make_job(CudaDevice *d, const Product &product, const CudaRows *in, int n_rows, int max_blocks) {
    const CudaMatrix *w = product.w;
    const FedRows x = fed_rows(in, w->input);
    // The map has the padding too, since the copy engine is slow to fill in rows.
    Job job = {deal_tiles(product, max_blocks),
               tile_map(d, x.values, w->value_bytes(), padded_rows(n_rows), count_groups(w, in) * w->cols,
                        (int64_t)in->width * w->value_bytes(), padded_rows(n_rows)),
               w->scales,
               x.scales,
               product.out->sums,
               product.out->width,
               scales_per_tile(w)};
    product.out->split = job.w.split;
    return job;
}

// A ring fills while earlier kernels run, but a second lap must wait for them. So where one row needs nearly
// two laps, a second block takes most of the second. Some half SMs stay free for the recurrence that follows.
int count_blocks(const CudaDevice *d, const Product *products, int n_products, int n_rows) {
    const int n_tiles = n_products == 2 ? count_tiles(products[0].w) + count_tiles(products[1].w) : 0;
    const bool doubles = n_rows == 1 && n_tiles > TWO_LAPS * 3 / 4 * d->n_sms &&
                         n_tiles <= TWO_LAPS * d->n_sms && !is_packed(products[0].w) && !d->is_recording;
    return doubles ? 7 * d->n_sms / 4 : d->n_sms;
}

template <int M, scaled_format FORMAT>
void launch_packed(CudaDevice *d, const Jobs &all, BandGroups groups, int n_blocks) {
    launch_stage(d, PackedProduct<M, FORMAT>{all, groups}, n_blocks, PackedRing<M, FORMAT>::SHARED_BYTES);
}

template <int M>
void launch_skinny(CudaDevice *d, const Jobs &all, const CudaMatrix *w, int n_groups, bool shares_sms) {
    const int n_blocks = all.jobs[0].w.split.n_blocks + all.jobs[1].w.split.n_blocks;
    const BandGroups groups = {n_groups > 1 ? w->rows / n_groups / BAND : INT32_MAX, w->cols};
    if (w->format == SCALED_MXFP4)
        return launch_packed<M, SCALED_MXFP4>(d, all, groups, n_blocks);
    if (w->format == SCALED_FP8_SMALL_BLOCKS)
        return launch_packed<M, SCALED_FP8_SMALL_BLOCKS>(d, all, groups, n_blocks);
    if (w->holds_integers)
        return launch_stage(d, SkinnyProduct<M, true>{all}, n_blocks, Ring<M>::SHARED_BYTES);
    launch_stage(d, SkinnyProduct<M, false>{all}, n_blocks,
                 shares_sms ? Ring<M>::W_SCALES_OFFSET + MOST_SCALES * (int)sizeof(float)
                            : Ring<M>::SHARED_BYTES);
}

} // namespace

bool skinny_prepare(const CudaMatrix *w, kaon_error *err) {
    const int per_tile = scales_per_tile(w);
    return w->cols / BAND * per_tile <= MOST_SCALES ||
           refuse(err, "a matrix in block FP8 has %d columns, and the GPU takes at most %d", w->cols,
                  MOST_SCALES / per_tile * BAND);
}

Jobs skinny::plan_jobs(CudaDevice *d, const Product *products, int n_products, const CudaRows *in,
                       int n_rows) {
    const CudaMatrix *w = products[0].w;
    Jobs all = {};
    all.n_rows = n_rows;
    const int n_blocks = count_blocks(d, products, n_products, n_rows);
    if (n_products == 2) {
        const int n_tiles = count_tiles(products[1].w);
        const int share = min_int(ceil_div(n_tiles * n_blocks, n_tiles + count_tiles(w)), n_blocks - 1);
        all.jobs[1] = make_job(d, products[1], in, n_rows, share);
    }
    all.jobs[0] = make_job(d, products[0], in, n_rows, n_blocks - all.jobs[1].w.split.n_blocks);
    return all;
}

void skinny_products(CudaDevice *d, const Product *products, int n_products, const CudaRows *in, int n_rows) {
    const CudaMatrix *w = products[0].w;
    Jobs all = plan_jobs(d, products, n_products, in, n_rows);
    const TileSplit &split = all.jobs[0].w.split;
    if (n_rows == 1 && split.n_tiles <= TWO_LAPS * d->n_sms && w->format != SCALED_MXFP4 && !d->is_recording)
        all.pace = cycles_per_load(split.n_blocks, d->n_sms);
    const int m = padded_rows(n_rows);
    (m == 8    ? launch_skinny<8>
     : m == 16 ? launch_skinny<16>
     : m == 32 ? launch_skinny<32>
               : launch_skinny<64>)(d, all, w, count_groups(w, in),
                                    count_blocks(d, products, n_products, n_rows) > d->n_sms);
}
