// The ops of window attention, as ops.h describes them.
#pragma once
#include "ops/cuda/device.cuh"

bool cuda_prepare_window(device *d, const window_layer *layer, kaon_error *err);
void cuda_window_attention(device *d, activation *out, unsigned feeds, activation *queries,
                           const column_run *keys, const selection *chosen, const row_stretch *stretches,
                           const window_layer *layer, const batch *b);
void cuda_write_window(device *d, const column_run *keys, const row_stretch *stretches,
                       const window_layer *layer, const batch *b);
void cuda_cut_stretches(device *d, const batch *out, int32_t *source_rows, const row_stretch *stretches,
                        const batch *whole);
