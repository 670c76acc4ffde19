// The ops of pooled rows and of their indexers, as ops.h describes them.
#pragma once
#include "ops/cuda/device.cuh"

bool cuda_prepare_pooling(device *d, const pooled_layer *layer, kaon_error *err);
void cuda_pool_rows(device *d, activation *out, unsigned feeds, activation *in, const pooled_layer *layer,
                    const batch *b);
void cuda_write_pooled_keys(device *d, activation *keys, const pooled_layer *layer, const batch *b);
bool cuda_prepare_pooled_index(device *d, const pooled_indexer *layer, kaon_error *err);
void cuda_select_pooled(device *d, const selection *chosen, const selection *blocks, activation *queries,
                        activation *head_weights, const pooled_indexer *layer, const batch *b);
