// Deals tiles in waves, and reserves the memory in which the pieces of split ones meet.
#include "ops/cuda/product_waves.cuh"
#include "ops/cuda/products.cuh"

using namespace waves;

Schedule waves::make_schedule(const CudaDevice *d, int token_tiles, int weight_tiles, int cols, int cluster) {
    constexpr int GROUP_TILES = 16;
    Schedule s = {cluster, d->n_sms / cluster};
    s.m_tiles = ceil_div(token_tiles, cluster), s.n_tiles = weight_tiles;
    s.k_tiles = ceil_div(cols, BAND);
    s.group = GROUP_TILES / cluster;
    s.n_waves = s.m_tiles * s.n_tiles / s.n_clusters;
    s.n_left = s.m_tiles * s.n_tiles % s.n_clusters;
    s.n_pieces = 1;
    s.partials = static_cast<float *>(d->scratch), s.arrivals = d->wide_arrivals;
    return s;
}

bool wide_prepare(CudaDevice *d, kaon_error *err) {
    const int64_t n_warps = (int64_t)d->n_sms * MATH_WARPS;
    if (!d->wide_arrivals && !(d->wide_arrivals = static_cast<int *>(alloc_zeroed(d, n_warps * sizeof(int)))))
        return refuse_as(err, KAON_FAILED, "", "the GPU has no room for a product's counters");
    return reserve_scratch(d, n_warps * WARP_PARTIAL_FLOATS * sizeof(float), err);
}
