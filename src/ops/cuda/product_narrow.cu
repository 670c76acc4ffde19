// Spreads a narrow product of few rows over the SMs.
#include "ops/cuda/product_narrow.cuh"
#include "ops/cuda/products.cuh"

namespace {

constexpr int SIDE = NarrowProduct::SIDE;
// The skinny kernel splits a band only MAX_PARTS ways.
constexpr int FEW_BANDS = 2;

int count_blocks(const CudaMatrix *w, int n_rows) {
    return ceil_div(w->rows, SIDE) * ceil_div(n_rows, SIDE);
}

// Each block reads its rows of both operands from L2, so many blocks are slower than a split of the depth.
bool needs_no_parts(const CudaDevice *d, const CudaMatrix *w, int n_rows) {
    return w->format == UNSCALED && w->cols <= NarrowProduct::MOST_DEPTH &&
           count_blocks(w, n_rows) <= 2 * d->n_sms;
}

} // namespace

bool is_narrow(const CudaDevice *d, const Product &product) {
    const int n_bands = ceil_div(product.w->rows, BAND);
    // The parts of so many bands fit the scratch memory that wide_prepare reserves.
    if (product.out->kind == ROWS_SCORES)
        return n_bands <= d->n_sms / 2;
    return n_bands <= FEW_BANDS && product.w->format == UNSCALED;
}

void narrow_product(CudaDevice *d, const Product &product, const CudaRows *in, int n_rows) {
    const CudaMatrix *w = product.w;
    CudaRows *out = product.out;
    out->split = {1, 1 << 30, 1}; // a single part
    if (needs_no_parts(d, w, n_rows)) {
        const auto *x = static_cast<const bf16 *>(fed_rows(in, w->input).values);
        const NarrowProduct whole = {
            static_cast<const bf16 *>(w->values), x, out->sums, w->rows, w->cols, n_rows};
        return launch_stage(d, whole, count_blocks(w, n_rows), NarrowProduct::SHARED_BYTES);
    }
    CudaRows parts = *out;
    parts.kind = ROWS_PRODUCT;
    parts.sums = static_cast<float *>(d->scratch);
    const Product split = {&parts, w, AddManyParts::MOST_PARTS};
    skinny_products(d, &split, 1, in, n_rows);
    const int count = n_rows * out->width;
    launch_stage(d, AddManyParts{parts.sums, parts.split, out->sums, out->width, count},
                 ceil_div(count, AddManyParts::THREADS));
}
