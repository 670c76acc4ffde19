#include "models/layers/moe.h"

#include "models/collectives.h"
#include "models/layers/config.h"

#include <stdio.h>
#include <string.h>

enum { MAX_INNER = 1 << 16, MAX_SHARED = 4, MAX_JOINED_INNER = 1024 };

/* Each family has its own spelling of these settings, and transformers saves yet another. */
static bool read_counts(moe_config *c, const json_t *text, kaon_error *err) {
    int32_t n_shared = 0;
    if (!json_get_int(text, "num_local_experts", 1, MAX_EXPERTS, &c->n_experts, err) ||
        !json_get_int(text, "n_routed_experts", 1, MAX_EXPERTS, &c->n_experts, err) ||
        !config_size(text, "num_experts", MAX_EXPERTS, &c->n_experts, err) ||
        !json_get_int(text, "num_experts_per_token", 1, MAX_CHOSEN_EXPERTS, &c->n_chosen, err) ||
        !config_size(text, "num_experts_per_tok", MAX_CHOSEN_EXPERTS, &c->n_chosen, err) ||
        !config_size(text, "moe_intermediate_size", MAX_INNER, &c->inner, err) ||
        !json_get_int(text, "n_shared_experts", 0, MAX_SHARED, &n_shared, err) ||
        !json_get_int(text, "num_shared_experts", 0, MAX_SHARED, &n_shared, err))
        return false;
    c->shared_inner = n_shared * c->inner;
    if (c->gates_shared &&
        !config_size(text, "shared_expert_intermediate_size", MAX_INNER, &c->shared_inner, err))
        return false;
    return c->n_chosen <= c->n_experts ||
           refuse(err, "each token takes %d experts, but there are only %d", c->n_chosen, c->n_experts);
}

static bool read_routing(moe_config *c, const json_t *text, kaon_error *err) {
    const char *scoring = c->root_softplus ? "sqrtsoftplus" : c->sigmoid ? "sigmoid" : "softmax";
    c->renormalises = true;
    return config_expect_text(text, "scoring_func", scoring, err) &&
           config_expect_text(text, "moe_router_activation_func", scoring, err) &&
           config_expect_text(text, "topk_method", c->names.bias ? "noaux_tc" : "greedy", err) &&
           config_expect_size(text, "n_group", 1, err) &&
           config_expect_size(text, "num_expert_group", 1, err) &&
           json_get_bool(text, "norm_topk_prob", &c->renormalises, err) &&
           json_get_bool(text, "moe_renormalize", &c->renormalises, err) &&
           json_get_float(text, "routed_scaling_factor", 1e-3, 1e3, &c->scale, err);
}

bool moe_read_config(moe_config *c, const json_t *text, kaon_error *err) {
    return read_counts(c, text, err) && read_routing(c, text, err) &&
           json_get_int(text, "routed_expert_hidden_size", 1, MAX_INNER, &c->latent, err) &&
           json_get_bool(text, "latent_moe_use_norm", &c->norms_latent, err);
}

static bool has_whole_experts(const binder *b) {
    return b->place.splits_experts && b->place.n_ranks > 1;
}

/* As one of the routed experts, the shared one costs no launch. A wide one measures faster on its own stream,
 * since all rows visit it. To ask about streams is to keep it apart. So do trained roundings, whose
 * last one comes as the shared result is added. */
static bool shared_may_join(const binder *b, const moe_config *c) {
    return b->sizes.expert_streams == TUNING_AUTO && c->shared_inner == c->inner && !c->latent &&
           c->inner <= MAX_JOINED_INNER && c->n_experts < MAX_EXPERTS && c->n_chosen < MAX_CHOSEN_EXPERTS &&
           !has_whole_experts(b) && !b->sizes.rounds_as_trained;
}

static ffn_modules shared_modules(const moe_names *names) {
    if (!names->shared_is_named_alike)
        return ffn_modules_of(names->shared);
    ffn_modules m;
    snprintf(m.gate, sizeof m.gate, "%s.%s", names->shared, names->gate);
    snprintf(m.up, sizeof m.up, "%s.%s", names->shared, names->up);
    snprintf(m.down, sizeof m.down, "%s.%s", names->shared, names->down);
    return m;
}

static void bind_routed(mixture_layer *core, binder *b, const moe_config *c, int32_t width) {
    ffn_modules modules = shared_modules(&c->names);
    division held = has_whole_experts(b) ? evenly(c->n_experts, "experts") : UNDIVIDED;
    division inner = has_whole_experts(b) ? UNDIVIDED : ffn_channels(c->inner);
    const weight_part gate_up[] = {{c->names.gate, c->inner, inner}, {c->names.up, c->inner, inner}},
                      down = {c->names.down, width, UNDIVIDED};
    const weight_part shared[] = {
        {modules.gate, c->inner, inner}, {modules.up, c->inner, inner}, {modules.down, width, UNDIVIDED}};
    expert_names first = {"experts", "gate_up_proj", c->n_experts, c->n_chosen, shared, held, UNDIVIDED};
    expert_names second = {"experts", "down_proj", c->n_experts, c->n_chosen, shared + 2, held, inner};
    if (shared_may_join(b, c) && bind_shared_is_alike(b, &first, gate_up, COUNT_OF(gate_up)) &&
        bind_shared_is_alike(b, &second, &down, 1)) {
        core->shared = c->gates_shared ? SHARED_LAST_GATED : SHARED_LAST;
        core->n_experts++;
        core->n_chosen++;
    } else {
        first.shared = second.shared = NULL;
    }
    core->first_held = shard_of(b->place, held, c->n_experts).first;
    core->gate_up = bind_experts(b, &first, gate_up, COUNT_OF(gate_up), width);
    core->down = bind_experts(b, &second, &down, 1, c->inner);
    if (c->names.bias)
        core->bias = bind_upload(b, bind_floats(b, c->names.bias, c->n_experts, 1, 0, 0.001f), c->n_experts);
    if (b->device && !b->failed)
        b->failed = !b->device->ops->prepare_mixture(b->device, core, b->err);
}

/* Routed and shared results take one sum over the ranks: added up, or from a latent space side by side. */
static int32_t summed_width(const moe_config *c, int32_t hidden) {
    return c->latent + (c->shared_inner || !c->latent ? hidden : 0);
}

void moe_bind(moe_block *block, binder *b, const moe_config *c, int32_t hidden, gated_unit unit,
              norm_style style) {
    char layer_scope[sizeof b->scope];
    memcpy(layer_scope, b->scope, sizeof layer_scope);
    bind_scope(b, "%s%s.", layer_scope, c->names.block);
    *block = (moe_block){.core = {.n_experts = c->n_experts,
                                  .n_chosen = c->n_chosen,
                                  .sigmoid = c->sigmoid,
                                  .root_softplus = c->root_softplus,
                                  .weighs_hidden = c->weighs_hidden,
                                  .renormalises = c->renormalises,
                                  .scale = c->scale,
                                  .unit = unit}};
    weight_part router[] = {{"gate", c->n_experts, UNDIVIDED}, {"shared_expert_gate", 1, UNDIVIDED}};
    block->router = bind_stacked(b, WEIGHT_WIDE, router, 1 + c->gates_shared, hidden);
    bind_routed(&block->core, b, c, c->latent ? c->latent : hidden);
    if (c->latent) {
        block->to_latent = bind_matrix(b, WEIGHT_QUANTISED, "routed_expert_down_proj", c->latent, hidden);
        block->from_latent = bind_matrix(b, WEIGHT_QUANTISED, "routed_expert_up_proj", hidden, c->latent);
    }
    if (c->latent && c->norms_latent)
        block->latent_norm = bind_norm(b, "routed_expert_norm.weight", c->latent, style);
    bool has_own_shared = c->shared_inner && block->core.shared == SHARED_APART;
    if (has_own_shared)
        block->shared = ffn_bind(b, shared_modules(&c->names), hidden, c->shared_inner, unit);
    if (has_own_shared && b->device && b->device->ops->prepare_branch && !b->failed)
        b->failed = !b->device->ops->prepare_branch(b->device, b->err);
    bind_sum(b, summed_width(c, hidden));
    bind_scope(b, "%s", layer_scope);
}

moe_scratch moe_bind_scratch(binder *b, const moe_config *c, int32_t hidden) {
    int32_t rows = b->sizes.max_rows;
    int64_t n_routes = (int64_t)rows * (c->n_chosen + shared_may_join(b, c));
    moe_scratch s = {0};
    s.logits = bind_rows(b, ROWS_SCORES, rows, c->n_experts + c->gates_shared);
    s.chosen.experts = bind_scratch(b, n_routes * (int64_t)sizeof *s.chosen.experts);
    s.chosen.weights = bind_scratch(b, n_routes * (int64_t)sizeof *s.chosen.weights);
    if (c->latent) {
        s.latent = bind_rows(b, ROWS_PRODUCT, rows, c->latent);
        s.latent_input = bind_rows(b, ROWS_INPUT, rows, c->latent);
    }
    if (c->shared_inner) {
        s.shared_out =
            bind_rows(b, ROWS_PRODUCT, rows, b->place.n_ranks > 1 ? summed_width(c, hidden) : hidden);
        s.shared = ffn_bind_scratch(b, c->shared_inner);
    }
    return s;
}

unsigned moe_feeds(const moe_block *block) {
    return block->router->input | (block->to_latent ? block->to_latent->input : block->core.gate_up->input) |
           (block->shared.gate_up ? block->shared.gate_up->input : 0);
}

static void run_routed(device *d, activation *out, activation *in, const moe_block *block,
                       const moe_scratch *s, const batch *b) {
    if (d->ops->route_and_run) {
        d->ops->route_and_run(d, out, in, &s->chosen, s->logits, &block->core, b);
        return;
    }
    d->ops->route(d, &s->chosen, s->logits, &block->core, b);
    d->ops->run_experts(d, out, in, &s->chosen, &block->core, b->n_rows);
}

/* Returns where the experts' sum is. */
static column_run run_in_latent_space(device *d, activation *in, const moe_block *block, const moe_scratch *s,
                                      const batch *b) {
    const device_ops *op = d->ops;
    column_run latent = {s->latent, 0, s->latent->width};
    op->route(d, &s->chosen, s->logits, &block->core, b);
    op->linear(d, s->latent, in, block->to_latent, b->n_rows);
    op->take_columns(d, s->latent_input, block->core.gate_up->input, 0, &latent, NULL, b->n_rows);
    op->run_experts(d, s->latent, s->latent_input, &s->chosen, &block->core, b->n_rows);
    return latent;
}

static void leave_latent_space(device *d, activation *out, column_run latent, const moe_block *block,
                               const moe_scratch *s, int32_t n_rows) {
    const rms_norm *norm = block->latent_norm.weight ? &block->latent_norm : NULL;
    d->ops->take_columns(d, s->latent_input, block->from_latent->input, 0, &latent, norm, n_rows);
    d->ops->linear(d, out, s->latent_input, block->from_latent, n_rows);
}

/* Leaves the shared expert's result, if it has its own, in `out`. */
static void finish_shared(device *d, activation *out, activation *in, const moe_block *block,
                          const moe_scratch *s, bool branches, int32_t n_rows) {
    if (branches)
        d->ops->join_branch(d);
    else if (block->shared.gate_up)
        ffn_forward(d, out, in, &block->shared, &s->shared, n_rows);
}

static void add_shared(device *d, activation *out, const moe_block *block, const moe_scratch *s,
                       int32_t n_rows) {
    column_run gate = {s->logits, block->core.n_experts, block->router->rows - block->core.n_experts};
    if (block->shared.gate_up)
        d->ops->add_rows(d, out, s->shared_out, gate.count ? &gate : NULL, n_rows);
}

/* The norm needs all ranks' latent. It follows the shared expert's result in s->shared_out, so that one sum
 * serves both. Returns where it then is. */
static column_run sum_beside_shared(device *d, column_run latent, activation *shared, const moe_scratch *s,
                                    int32_t n_rows) {
    column_run summed = latent;
    if (s->shared_out) {
        summed = (column_run){s->shared_out, shared->width, latent.count};
        d->ops->take_columns(d, summed.rows, FEED_PLAIN, 0, &(column_run){shared, 0, shared->width}, NULL,
                             n_rows);
        d->ops->take_columns(d, summed.rows, FEED_PLAIN, summed.first, &latent, NULL, n_rows);
    }
    sum_over_ranks(d, summed.rows, n_rows);
    return summed;
}

void moe_forward(device *d, activation *out, activation *in, const moe_block *block, const moe_scratch *s,
                 const batch *b) {
    const device_ops *op = d->ops;
    int32_t n_rows = b->n_rows;
    bool branches = block->shared.gate_up && op->begin_branch && op->begin_branch(d, n_rows);
    /* A product fills its rows, and those that are summed beside a latent are wider. */
    activation *shared = block->to_latent && d->options.ranks ? out : s->shared_out;
    if (branches) {
        ffn_forward(d, shared, in, &block->shared, &s->shared, n_rows);
        op->end_branch(d);
    }
    op->linear(d, s->logits, in, block->router, n_rows);
    if (!block->to_latent) {
        run_routed(d, out, in, block, s, b);
        finish_shared(d, shared, in, block, s, branches, n_rows);
    } else if (!d->options.ranks) {
        leave_latent_space(d, out, run_in_latent_space(d, in, block, s, b), block, s, n_rows);
        finish_shared(d, shared, in, block, s, branches, n_rows);
    } else {
        column_run latent = run_in_latent_space(d, in, block, s, b);
        finish_shared(d, shared, in, block, s, branches, n_rows);
        leave_latent_space(d, out, sum_beside_shared(d, latent, shared, s, n_rows), block, s, n_rows);
    }
    add_shared(d, out, block, s, n_rows);
    if (!block->to_latent)
        sum_over_ranks(d, out, n_rows);
}
