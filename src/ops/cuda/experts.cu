// Chooses the kernels for routed experts.
#include "ops/cuda/experts.cuh"
#include "ops/cuda/kernels.cuh"
#include "ops/cuda/route.cuh"
extern "C" {
#include "ops/mixture.h"
}

static bool takes_formats(const mixture_layer *layer, kaon_error *err) {
    if (as_cuda(layer->gate_up)->tiled.format == SCALED_FP8_SMALL_BLOCKS ||
        as_cuda(layer->down)->tiled.format == SCALED_FP8_SMALL_BLOCKS)
        return refuse(err, "the GPU has no routed experts in FP8 with blocks of %d", MX_GROUP);
    if (layer->down->input == FEED_FP8_GROUP && layer->gate_up->input != FEED_FP8_GROUP)
        return refuse(err,
                      "to round as trained, the GPU needs an expert's gate and up in MXFP4 if its down is");
    return true;
}

bool cuda_prepare_mixture(device *d, const mixture_layer *layer, kaon_error *err) {
    if (!check_mixture(layer, err))
        return false;
    if (layer->gate_up->cols % 8 || layer->down->rows % 4)
        return refuse(err, "experts take %d values and give %d, and the GPU needs multiples of 8 and 4",
                      layer->gate_up->cols, layer->down->rows);
    if (!as_cuda(layer->gate_up)->tiled.paired || as_cuda(layer->down)->tiled.paired)
        return refuse(err, "the GPU needs an expert's gate and up as two parts, and its down matrix as one");
    if (!takes_formats(layer, err))
        return false;
    if (layer->unit.kind == gated_unit::UNIT_SITU && (layer->weighs_hidden || d->options.rounds_as_trained))
        return refuse(err,
                      "the GPU has no experts with SiTU that round as trained or weigh their hidden rows");
    return few_experts_prepare(as_cuda(d), layer, err) &&
           (d->options.max_rows <= SKINNY_MAX_ROWS || grouped_experts_prepare(as_cuda(d), layer, err));
}

void cuda_run_experts(device *d, activation *out, activation *in, const routes *chosen,
                      const mixture_layer *layer, int32_t n_rows) {
    (n_rows <= SKINNY_MAX_ROWS ? few_experts_run : grouped_experts_run)(
        as_cuda(d), {as_cuda(out), as_cuda(in), *chosen, layer, n_rows});
}

void cuda_route_and_run(device *d, activation *out, activation *in, const routes *chosen, activation *logits,
                        const mixture_layer *layer, const batch *b) {
    const Router router(as_cuda(logits), layer, b);
    if (few_experts_can_route(router, b->n_rows))
        return few_experts_run(as_cuda(d), {as_cuda(out), as_cuda(in), {}, layer, b->n_rows, &router});
    cuda_route(d, chosen, logits, layer, b);
    cuda_run_experts(d, out, in, chosen, layer, b->n_rows);
}
