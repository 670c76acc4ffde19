// The stages that a one-launch layer can run. Any other ends the launch, and runs alone.
#pragma once
#include "ops/cuda/delta_channel_decode.cuh"
#include "ops/cuda/experts_few.cuh"
#include "ops/cuda/norms_gathered.cuh"
#include "ops/cuda/peer_sum.cuh"
#include "ops/cuda/product_narrow.cuh"
#include "ops/cuda/product_skinny.cuh"
#include "ops/cuda/route.cuh"
#include "ops/cuda/rowwise.cuh"

template <class... Stages>
struct StageList {};

// clang-format off
using LayerStages = StageList<
    skinny::SkinnyProduct<8, false>, skinny::SkinnyProduct<16, false>,
    skinny::SkinnyProduct<32, false>, skinny::SkinnyProduct<64, false>,
    NarrowProduct, AddManyParts, channel_decode::ChannelDeltaDecode,
    GatheredNorm, QuantiseRows,
    TakeColumns<false>, TakeColumns<true>, GatedRows<false>, GatedRows<true>, AddRows<false>, AddRows<true>,
    RouteRows, few::AddChoices, few::ExpertProduct<few::Values::MXFP4>, SumPeers>;
// clang-format on

// Whether a stage reads what the last but one wrote, without a wait of its own. In a chain of kernels it may,
// if the one between lets it start only after waiting.
template <class Stage>
__device__ bool reads_ahead(const Stage &) {
    return false;
}

template <few::Values V>
__device__ bool reads_ahead(const few::ExpertProduct<V> &stage) {
    return !stage.w.paired;
}
