// Chooses how far the last wave's tiles are split, and reserves the memory in which their pieces meet.
#include "ops/cuda/product_waves.cuh"
#include "ops/cuda/products.cuh"

using namespace waves;

// In steps of K: a piece's share, and what handing on and adding the pieces costs.
static float piece_cost(int k_tiles, int n_pieces) {
    return ceil_div(k_tiles, n_pieces) + (n_pieces > 1 ? 3 + 0.5f * (n_pieces - 1) : 0);
}

Schedule waves::make_schedule(const CudaDevice *d, int n_tiles, int cols, int n_rows, int cluster) {
    constexpr int GROUP_TILES = 16;
    Schedule s = {cluster, d->n_sms / cluster};
    s.m_tiles = ceil_div(n_rows, TOKENS * cluster), s.n_tiles = n_tiles;
    s.k_tiles = ceil_div(cols, BAND);
    s.group = GROUP_TILES / cluster;
    s.n_waves = s.m_tiles * s.n_tiles / s.n_clusters;
    s.n_left = s.m_tiles * s.n_tiles % s.n_clusters;
    s.n_pieces = 1;
    for (int n = 2; n <= MATH_WARPS && n * s.n_left <= s.n_clusters; n++)
        if (piece_cost(s.k_tiles, n) < piece_cost(s.k_tiles, s.n_pieces))
            s.n_pieces = n;
    s.partials = static_cast<float *>(d->scratch), s.arrivals = d->wide_arrivals;
    return s;
}

bool wide_prepare(CudaDevice *d, kaon_error *err) {
    const int64_t n_warps = (int64_t)d->n_sms * MATH_WARPS;
    if (!d->wide_arrivals && !(d->wide_arrivals = static_cast<int *>(alloc_zeroed(d, n_warps * sizeof(int)))))
        return refuse_as(err, KAON_FAILED, "", "the GPU has no room for a product's counters");
    return reserve_scratch(d, n_warps * WARP_PARTIAL_FLOATS * sizeof(float), err);
}
