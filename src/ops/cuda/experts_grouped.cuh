// The steps of experts for many rows.
//
// slot  a route's place once the routes are sorted by expert
// run   slots of one expert, which share a pass over its weights. An expert with many rows has several
// slab  SLAB_ROWS rows of an expert's matrix. A block multiplies one run by one slab at a time
#pragma once
#include "ops/cuda/experts.cuh"
#include "ops/cuda/experts_rules.cuh"

constexpr int SLAB_TILES = 4, SLAB_ROWS = SLAB_TILES * TILE_ROWS;
constexpr int RUN_STEP = 16;  // a run costs as much as the next multiple of this
constexpr int SHORT_RUN = 64; // the limit while experts have few rows
constexpr int MAX_PRODUCTS = 32, NO_SLOT = -1;
constexpr int64_t EXPERT_RESULT_BYTES = 256 << 20;

// The longest run whose sums fit the registers, and whose stages leave the ring deep enough.
__host__ __device__ constexpr int longest_run(scaled_format format) {
    return format == SCALED_MXFP4 ? 176 : format == UNSCALED ? 160 : 128;
}

struct alignas(16) Run {
    int expert, first_slot, n_slots;
    int is_only; // of its expert
};

struct SortedRoutes {
    int *n_runs, *n_slots;
    unsigned *claims; // [MAX_PRODUCTS] zeros, from which each product deals out its work
    Run *runs;        // by rising expert
    int *slot_rows;
    float *slot_weights; // NULL unless they multiply the hidden rows
    int *route_slots;    // NO_SLOT for padding and for other ranks' experts
    int run_limit;       // a multiple of RUN_STEP
};

void sort_routes(CudaDevice *d, const SortedRoutes &out, const ExpertWork &work);

// Rows as a product reads them: BF16 or E4M3, in whole tiles of columns.
struct TiledRows {
    uint8_t *values;
    float *scales; // [bands][scale_stride], or NULL for BF16
    int row_bytes, scale_stride;
};

// hidden[slot] = the unit of gate_up in[the slot's row]. FP8 gets a scale for each band.
void multiply_gate_up(CudaDevice *d, const TiledRows &hidden, const TiledRows &in, const SortedRoutes &sorted,
                      const mixture_layer &layer);

// Some slabs of the down products: [n_slabs][n_slots][SLAB_ROWS]. Within a slab, the values lie as threads
// hold them: [pair of tiles][warp][row % 8][tile % 2][row / 8 % 2].
struct SlabResults {
    bf16 *values;
    int first_slab, n_slabs, n_slots;
};

// `pass` counts the calls since the sort, from 0.
void multiply_down(CudaDevice *d, const SlabResults &out, const TiledRows &hidden, const SortedRoutes &sorted,
                   const mixture_layer &layer, int pass);
