// Turns stored or dummy weights into those that products read.
#pragma once
#include "ops/cuda/device.cuh"
extern "C" {
#include "ops/gpu_weights.h"
}

// Where a dense matrix or a set of experts goes. The memory starts as zeros.
struct WeightTarget : gpu_weights {
    int cols;
    bool in_tiles; // as weight_tiles.cuh says; else as CudaMatrix or packed_squares.cuh does
    uint8_t *values;
    float *scales;
};

// Whole bands of one part, or its last rows.
struct WeightPiece {
    dtype type, scale_type;
    scaled_format stored, wanted;
    const void *values, *scales; // on the device, as stored; NULL for dummy weights
    uint64_t seed;
    int rows;
    int matrix, first_row; // in the target
};

// `pieces` is on the device. Quantising gives the bits of weights/quantise.c.
void convert_pieces(CudaDevice *d, const WeightTarget &target, const WeightPiece *pieces, int n_pieces,
                    int most_rows, bool scales_rows);
