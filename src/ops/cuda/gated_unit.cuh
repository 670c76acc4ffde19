// The activation between a feed-forward block's two products.
#pragma once
#include "ops/cuda/rows.cuh"

// bound * tanh(x / bound). tanh.approx is off by 2^-11, which would show beside BF16's rounding.
// Near 0, where the exponential's form would cancel, it is Taylor's series.
__device__ inline float soft_clamp(float x, float bound) {
    const float y = __fdividef(x, bound), far = bound - __fdividef(2 * bound, __expf(2 * y) + 1);
    return y * y < 0x1p-8f ? x * (1 - y * y * (1.0f / 3)) : far;
}

// Unlike fminf, it keeps a NaN.
__device__ inline float at_most(float x, float bound) {
    return x > bound ? bound : x;
}

__device__ inline float apply_unit(const gated_unit &unit, float gate, float up) {
    if (unit.kind == gated_unit::UNIT_SWIGLU)
        return silu(gate) * up;
    if (unit.kind == gated_unit::UNIT_CLAMPED)
        return silu(at_most(gate, unit.gate_bound)) * copysignf(at_most(fabsf(up), unit.up_bound), up);
    return soft_clamp(gate, unit.gate_bound) * sigmoid(gate) * soft_clamp(up, unit.up_bound);
}
