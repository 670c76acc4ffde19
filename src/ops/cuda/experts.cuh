// The two ways to run routed experts, between which experts.cu chooses.
#pragma once
#include "ops/cuda/weight_tiles.cuh"

struct Router;

struct ExpertWork {
    CudaRows *out;
    const CudaRows *in;
    routes chosen;
    const mixture_layer *layer;
    int n_rows;
    const Router *router; // NULL, or for few rows what makes the routes instead of `chosen`
};

inline TileSplit in_parts(int width, int n_parts) {
    const int n_tiles = ceil_div(width, BAND) * n_parts;
    return {n_tiles, n_tiles, n_parts};
}

// For up to SKINNY_MAX_ROWS rows, which are bound by reading the weights.
bool few_experts_prepare(CudaDevice *d, const mixture_layer *layer, kaon_error *err);
bool few_experts_can_route(const Router &router, int n_rows);
void few_experts_run(CudaDevice *d, const ExpertWork &work);

// For more rows: they are sorted by expert, and each expert's run is one product.
bool grouped_experts_prepare(CudaDevice *d, const mixture_layer *layer, kaon_error *err);
void grouped_experts_run(CudaDevice *d, const ExpertWork &work);
