// What both ways to run experts share on the device: which experts are here, and what lies between products.
#pragma once
#include "ops/cuda/gated_unit.cuh"
#include "ops/cuda/packed_rows.cuh"

struct HeldExperts {
    int first, count;

    explicit HeldExperts(const mixture_layer *layer)
        : first(layer->first_held), count(layer->gate_up->count) {}

    // NO_EXPERT for padding and for another rank's.
    __device__ int matrix_of(int expert) const {
        return (unsigned)(expert - first) < (unsigned)count ? expert - first : NO_EXPERT;
    }
};

struct HiddenRule {
    gated_unit unit;
    bool rounds;    // as trained: both products' results and the hidden values go to BF16
    bool in_groups; // the hidden values then go through PACKED_FP8

    // `sums` holds two routes' gates and then their ups.
    __device__ float2 apply(float4 sums, float2 weights) const {
        if (rounds)
            sums = round_to_bf16(sums);
        return {apply_unit(unit, sums.x, sums.z) * weights.x, apply_unit(unit, sums.y, sums.w) * weights.y};
    }
};

inline HiddenRule hidden_rule(const device *d, const mixture_layer *layer) {
    return {layer->unit, d->options.rounds_as_trained, layer->down->input == FEED_FP8_GROUP};
}

// Four BF16 values. Whole warps call it, with eight threads for each group.
__device__ inline uint2 round_in_groups(uint2 bits) {
    return pack_bf16(pack4<PACKED_FP8, true>(unpack_bf16(bits)).rounded);
}

inline bf16 *bf16_form(const CudaRows *rows, feed form) {
    return form == FEED_FP8_GROUP ? rows->grouped : rows->plain;
}
