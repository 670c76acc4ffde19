// What latent and window attention share: tiles of keys that are also the values, and who fills which part.
#pragma once
#include "ops/cuda/attention_tile.cuh"

constexpr int TILE_KEYS = PAGE_TOKENS;
constexpr int PANEL_ROW_BYTES = PANEL * sizeof(bf16);

// The vectors of a tile that a filling thread helps with, as one of LANES threads.
template <int ROWS, int N_LANES>
struct Share {
    static constexpr int LANES = N_LANES, COUNT = ROWS * LANES / WARPGROUP;
    int indices[COUNT]; // negative where there is no vector

    __device__ static int lane() { return threadIdx.x % LANES; }
    __device__ static int row(int i) { return threadIdx.x % WARPGROUP / LANES + i * (WARPGROUP / LANES); }
};

// For vectors of 16-bit values, which lie in swizzled panels of 64 dimensions.
template <int ROWS>
using PanelShare = Share<ROWS, PANEL_ROW_BYTES / 16>;
