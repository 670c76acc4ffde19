#pragma once
#include "ops/cuda/device.cuh"

// `is_tainted` is from alloc_host, and has its marks after the next fence.
void cuda_find_tainted(device *d, bool *is_tainted, activation *rows, const batch *b);
