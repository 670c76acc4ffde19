// Launches the experts' two products for few rows.
#include "ops/cuda/experts.cuh"
#include "ops/cuda/experts_few.cuh"

using namespace few;

namespace {

// Two blocks of this size share an SM, so that the second product's weights arrive beside the first's.
constexpr int HALF_AN_SM = 112 * 1024, MOST_ROWS_IN_HALF = 32;
// About what memory delivers in the time that routing takes.
constexpr int MOST_EARLY_BYTES = 8 << 20;
// In cycles, for one row. By then a small first product has asked for all its weights.
constexpr int SECOND_PRODUCT_DELAY = 3000;

struct Scratch {
    int64_t largest_at, parts_at, bytes; // the hidden rows come first

    explicit Scratch(const mixture_layer *layer) {
        const int64_t n_routes = SKINNY_MAX_ROWS * layer->n_chosen;
        largest_at = n_routes * round_up(layer->down->cols, TILE_COLUMNS) * sizeof(float);
        parts_at = largest_at + largest_at / 8;
        bytes = parts_at + (layer->n_chosen > PART_ROOM ? n_routes * layer->down->rows * sizeof(float) : 0);
    }
};

struct Launch {
    const ExpertWork &work;
    Hidden hidden;
    Parts parts;
};

int matrix_bytes(const TiledMatrices &w) {
    return min_i64((int64_t)w.tiles_down * w.tiles_across * tile_bytes(w.format), INT32_MAX);
}

template <Values V>
void launch_as(CudaDevice *d, const Launch &l, const TiledMatrices &w, const Inputs &in) {
    const ExpertWork &work = l.work;
    const mixture_layer *layer = work.layer;
    const TiledMatrices &down = as_cuda(layer->down)->tiled;
    using Stage = ExpertProduct<V>;
    Stage stage = {w,
                   w.paired && down.format == w.format ? down : TiledMatrices{},
                   in,
                   l.hidden,
                   l.parts,
                   work.router ? *work.router : Router{},
                   work.chosen,
                   HeldExperts(layer),
                   w.paired == layer->weighs_hidden,
                   work.n_rows,
                   layer->n_chosen};
    static_assert((HALF_AN_SM - Plan::bytes(SKINNY_MAX_ROWS, MAX_CHOSEN_EXPERTS)) / Stage::BYTES_PER_SLOT *
                      Span<V>::SLOT_BYTES >=
                  Planner<Stage::THREADS>::MOST_SCRATCH_BYTES);
    const int room =
        Stage::BLOCKS_PER_SM > 1 && work.n_rows <= MOST_ROWS_IN_HALF ? HALF_AN_SM : STAGE_MAX_SHARED_BYTES;
    stage.n_slots = min_int((room - stage.shared_bytes()) / Stage::BYTES_PER_SLOT, MOST_SLOTS);
    int n_blocks = d->n_sms;
    if (work.n_rows == 1 && stage.held.count == layer->n_experts) {
        // The strips are known. The shared expert's own blocks are done before the others have their weights.
        const int n_strips = layer->n_chosen * w.tiles_down, n_routed = n_strips - w.tiles_down;
        if (w.paired && !stage.weighs && shared_among(layer) && room == HALF_AN_SM && n_routed > 0 &&
            n_routed <= d->n_sms)
            stage.first_shared_block = n_routed, n_blocks = n_strips;
        else
            n_blocks = ceil_div(n_strips, ceil_div(n_strips, d->n_sms));
    }
    if (room == HALF_AN_SM && work.n_rows == 1 && work.router) {
        stage.pace = cycles_per_load(n_blocks, d->n_sms);
        stage.delay = w.paired ? 0 : SECOND_PRODUCT_DELAY;
    }
    if (w.paired && shared_among(layer)) {
        const int of_first = min_int(matrix_bytes(w), MOST_EARLY_BYTES);
        const int of_second = min_int(matrix_bytes(stage.next), MOST_EARLY_BYTES - of_first);
        stage.early_bytes[0] = round_up(ceil_div(of_first, n_blocks), 1024);
        stage.early_bytes[1] = round_up(ceil_div(of_second, n_blocks), 1024);
    }
    launch_stage(d, stage, n_blocks, stage.shared_bytes());
}

void launch_product(CudaDevice *d, const Launch &l, const expert_matrices *matrices, const Inputs &in) {
    const TiledMatrices &w = as_cuda(matrices)->tiled;
    (w.format == UNSCALED       ? launch_as<Values::BF16>
     : w.format == SCALED_MXFP4 ? launch_as<Values::MXFP4>
                                : launch_as<Values::FP8>)(d, l, w, in);
}

Inputs inputs_of(const CudaRows *rows, feed form, int n_rows) {
    if (!is_fp8(form))
        return {reinterpret_cast<const uint8_t *>(bf16_form(rows, form)), rows->width * (int)sizeof(bf16)};
    if (form == FEED_FP8)
        return {rows->fp8, rows->width, rows->scales, padded_rows(n_rows)};
    return {rows->row_fp8, rows->width, rows->row_scales, padded_rows(n_rows)};
}

Inputs inputs_of(const Hidden &hidden) {
    return {static_cast<const uint8_t *>(hidden.values), hidden.width * (hidden.are_floats ? 4 : 2), nullptr,
            0, hidden.largest};
}

void add_choices(CudaDevice *d, const ExpertWork &work, const Parts &parts) {
    AddChoices stage = {RowReader(work.out), work.out->sums};
    stage.parts.sums = parts.sums;
    work.out->split = in_parts(parts.width, 1);
    launch_stage(d, stage, stage.blocks_per_row() * work.n_rows);
}

} // namespace

bool few_experts_prepare(CudaDevice *d, const mixture_layer *layer, kaon_error *err) {
    return reserve_scratch(d, Scratch(layer).bytes, err);
}

bool few_experts_can_route(const Router &router, int n_rows) {
    return router.n_chunks() == 1 && n_rows <= ExpertProduct<Values::BF16>::WARPS;
}

void few_experts_run(CudaDevice *d, const ExpertWork &work) {
    const mixture_layer *layer = work.layer;
    const Scratch places(layer);
    const auto scratch_at = [d](int64_t at) {
        return reinterpret_cast<float *>(static_cast<char *>(d->scratch) + at);
    };
    const bool parts_fit = layer->n_chosen <= PART_ROOM;
    const Launch l = {work,
                      {d->scratch, round_up(layer->down->cols, TILE_COLUMNS), is_fp8(layer->down->input),
                       layer->down->input == FEED_FP8_ROW ? scratch_at(places.largest_at) : nullptr,
                       hidden_rule(d, layer)},
                      {parts_fit ? work.out->sums : scratch_at(places.parts_at), work.out->width}};
    launch_product(d, l, layer->gate_up, inputs_of(work.in, layer->gate_up->input, work.n_rows));
    launch_product(d, l, layer->down, inputs_of(l.hidden));
    work.out->split = in_parts(work.out->width, layer->n_chosen);
    if (!parts_fit)
        add_choices(d, work, l.parts);
}
