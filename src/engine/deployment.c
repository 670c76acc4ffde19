#include "engine/deployment.h"

#include "base/log.h"
#include "base/memory.h"
#include "engine/placement.h"
#include "engine/runner.h"
#include "models/quantisation_config.h"
#include "ranks/world.h"
#include "sched/slack.h"
#include "weights/hub.h"

#include <inttypes.h>
#include <string.h>

enum { MOST_SEQS = 4096, MOST_ROWS = 1 << 18, SMALLEST_PAGE_BYTES = 16 << 10 };

static const struct {
    int32_t max_seqs, max_rows, scored_rows;
} defaults[] = {
    /* A long step on the CPU would stall every running stream. */
    [DEVICE_CPU] = {64, 512, 128},
    [DEVICE_CUDA] = {256, 8192, 512},
};

static bool is(const char *value, const char *wanted) {
    return value && strcmp(value, wanted) == 0;
}

static bool is_auto(const char *value) {
    return !value || is(value, "auto");
}

bool uses_dummy_weights(const kaon_options *options) {
    return is(options->load_format, "dummy");
}

typedef struct {
    const char *field, *flag;
    dtype automatic;
} cache_type_option;

static const cache_type_option kv_option = {"kv_cache_dtype", "--kv-cache-dtype", DT_BF16},
                               index_option = {"index_cache_dtype", "--index-cache-dtype", DT_FP8};

static bool read_cache_type(dtype *type, const char *name, const cache_type_option *option, bool wide,
                            kaon_error *err) {
    if (is_auto(name))
        *type = wide ? DT_F32 : option->automatic;
    else if (is(name, "bf16") || is(name, "bfloat16"))
        *type = DT_BF16;
    else if (is(name, "fp8") || is(name, "fp8_e4m3"))
        *type = DT_FP8;
    else
        return refuse_field(err, option->field, "%s must be auto, bf16 or fp8, not '%s'", option->flag, name);
    return !wide || *type == DT_F32 ||
           refuse_field(err, option->field, "--dtype float32 keeps every cache in FP32, not in %s", name);
}

static bool declare_caches(deployment *p, const kaon_options *o, kaon_error *err) {
    bool wide = is(o->dtype, "float32");
    if (!wide && !is_auto(o->dtype) && !is(o->dtype, "bfloat16"))
        return refuse_field(err, "dtype", "--dtype must be auto, bfloat16 or float32, not '%s'", o->dtype);
    if (wide && p->kind != DEVICE_CPU)
        return refuse_field(err, "dtype", "--dtype float32 runs only on the CPU: add --device cpu");
    cache_layout *layout = &p->layout;
    layout->place = p->place;
    layout->decode_rows = 1 + p->speculation.n_drafts;
    layout->max_records = delta_max_records(p->kind, layout->decode_rows);
    /* Such a model's index keys are in FP4 anyway. */
    bool is_own_type = is(o->index_cache_dtype, "fp4") && p->model->has_trained_roundings && !wide;
    if (!read_cache_type(&layout->kv_type, o->kv_cache_dtype, &kv_option, wide, err) ||
        !read_cache_type(&layout->index_type, is_own_type ? NULL : o->index_cache_dtype, &index_option, wide,
                         err))
        return false;
    p->rounds_as_trained = p->model->has_trained_roundings && !wide;
    p->ignores_cache_types =
        p->rounds_as_trained && !(is_auto(o->kv_cache_dtype) && is_auto(o->index_cache_dtype) &&
                                  is_auto(p->speculation.kv_cache_dtype));
    p->model->ops->declare_caches(p->model, layout);
    if (p->place.n_context_ranks > 1 && !layout->has_latents)
        return refuse_field(err, "decode_context_parallel_size",
                            "--decode-context-parallel-size %d needs multi-head latent attention, which this "
                            "%s model does not have. The only size that fits is 1",
                            p->place.n_context_ranks, p->model->family);
    p->ignores_index_type = !layout->costs.top_k && !is_auto(o->index_cache_dtype);
    p->target_layout = *layout;
    layout->costs = (cache_costs){0};
    const char *draft_type = p->speculation.kv_cache_dtype;
    if (draft_type && !read_cache_type(&layout->kv_type, draft_type, &kv_option, wide, err))
        return refuse_within(err, "--speculative-config");
    if (p->drafter)
        p->drafter->declare_caches(p->drafter, layout);
    p->used_page_bytes = layout->page_bytes;
    /* Slots are counted in pages, so even a model without attention needs pages of some size. */
    layout->page_bytes = max_i64(round_up_i64(layout->page_bytes, CACHE_ALIGNMENT), SMALLEST_PAGE_BYTES);
    return true;
}

static bool in_range(const char *flag, int64_t value, int64_t max, kaon_error *err) {
    return (value >= 0 && value <= max) ||
           refuse(err, "%s must be from 1 to %" PRId64 ", not %" PRId64, flag, max, value);
}

static bool read_limits(deployment *p, const kaon_options *o, kaon_error *err) {
    int32_t decode_rows = p->layout.decode_rows;
    if (!in_range("--max-num-seqs", o->max_num_seqs, MOST_SEQS, err) ||
        !in_range("--max-num-batched-tokens", o->max_num_batched_tokens, MOST_ROWS, err) ||
        !in_range("--threads", o->threads, 1024, err) ||
        !in_range("--kv-cache-tokens", o->kv_cache_tokens, INT32_MAX, err))
        return false;
    if (o->max_model_len < 0 || o->max_model_len > p->model->max_positions)
        return refuse_field(err, "max_model_len",
                            "--max-model-len must be from 1 to the model's %d positions, not %d",
                            p->model->max_positions, o->max_model_len);
    if (!(o->gpu_memory_utilization >= 0 && o->gpu_memory_utilization <= 1))
        return refuse(err, "--gpu-memory-utilization must be above 0 and at most 1, not %g",
                      o->gpu_memory_utilization);
    step_limits *l = &p->limits;
    l->vocab_size = p->model->vocab_size;
    l->n_drafts = p->speculation.n_drafts;
    l->schedules_drafts = p->speculation.is_scheduled;
    l->short_tail_rows = p->model->tail == TAIL_SHORT ? p->model->short_tail_rows : 0;
    l->forced_length = p->speculation.forced_length;
    l->max_model_len = o->max_model_len ? o->max_model_len : p->model->max_positions;
    l->max_seqs = o->max_num_seqs ? o->max_num_seqs : defaults[p->kind].max_seqs;
    l->max_rows = o->max_num_batched_tokens ? o->max_num_batched_tokens
                                            : max_int(defaults[p->kind].max_rows, l->max_seqs * decode_rows);
    if (l->max_rows < decode_rows)
        return refuse(err, "--max-num-batched-tokens is %d, but one sequence verifies %d rows", l->max_rows,
                      decode_rows);
    l->max_seqs = min_int(l->max_seqs, l->max_rows / decode_rows);
    l->max_outputs = min_int(max_int(l->max_seqs * decode_rows, defaults[p->kind].scored_rows), l->max_rows);
    l->max_records = p->layout.max_records;
    p->threads = o->threads;
    p->kv_cache_tokens = o->kv_cache_tokens;
    p->memory_share = o->gpu_memory_utilization > 0 ? o->gpu_memory_utilization : 0.9;
    p->length_is_chosen = o->max_model_len > 0;
    return true;
}

static bool read_cache_limits(deployment *p, const kaon_options *o, kaon_error *err) {
    bool has_state = p->layout.slot_bytes > 0;
    if (!cache_options_read(&p->cache, o, has_state, p->place.n_ranks, err))
        return false;
    step_limits *l = &p->limits;
    int64_t page_bytes = p->layout.page_bytes;
    l->prefix_caching = p->cache.enabled;
    l->checkpoint_interval = p->cache.checkpoint_interval;
    l->slot_pages =
        (int32_t)ceil_div_i64(p->layout.slot_bytes, page_bytes) + (has_state && l->prefix_caching);
    l->n_host_pages = (int32_t)min_i64(p->cache.host_bytes / page_bytes, MOST_PAGES);
    return !p->cache.host_bytes || l->n_host_pages > l->slot_pages ||
           refuse(err, "%s gives the host tier %.3g GiB, and %sone page need%s %.3g GiB",
                  p->cache.host_source, to_gib(p->cache.host_bytes), has_state ? "one state and " : "",
                  has_state ? "" : "s", to_gib((l->slot_pages + 1) * page_bytes));
}

static char *resolve_draft(const deployment *p, unsigned files, const char *prefix, kaon_error *err) {
    hub_request request = {.model = p->speculation.model,
                           .revision = p->speculation.revision,
                           .files = files,
                           .only_prefix = prefix,
                           .beside = p->draft_folder};
    return hub_resolve(&request, err);
}

static bool read_draft_config(deployment *p, kaon_error *err) {
    return ((p->draft_folder = resolve_draft(p, HUB_CONFIG, NULL, err)) &&
            (p->draft_config = checkpoint_read_config(p->draft_folder, NULL, err))) ||
           refuse_within(err, "--draft-model");
}

static bool open_draft_weights(deployment *p, kaon_error *err) {
    const char *prefix = p->speculation.method == METHOD_MTP ? p->model->draft_prefix : NULL;
    char *folder = resolve_draft(p, HUB_WEIGHTS, prefix, err);
    p->draft_checkpoint = folder ? checkpoint_open(folder, prefix, err) : NULL;
    free(folder);
    return p->draft_checkpoint || refuse_within(err, "--draft-model");
}

static bool create_drafter(deployment *p, kaon_error *err) {
    const speculation *s = &p->speculation;
    if (s->method == METHOD_NONE)
        return true;
    if (s->method == METHOD_MTP)
        return (p->drafter = p->model->ops->create_mtp(p->model, s->model != NULL, err)) &&
               (!s->model || read_draft_config(p, err));
    if (!speculation_check_block(s, p->model->own_block_drafts, err) ||
        (s->model && !read_draft_config(p, err)))
        return false;
    p->drafter = p->model->ops->create_dspark(p->model, p->draft_config, err);
    if (!p->drafter)
        return refuse_within(err, s->model ? "--draft-model" : "--method dspark");
    return !s->is_scheduled || p->drafter->has_confidence ||
           refuse_field(err, "dspark_config", "confidence_schedule needs a draft with a confidence head");
}

device_options deployment_device_options(const deployment *p) {
    const step_limits *l = &p->limits;
    return (device_options){.threads = placement_threads(p->threads),
                            .max_rows = l->max_rows,
                            .max_seqs = l->max_seqs,
                            .max_outputs = l->max_outputs,
                            .max_context = l->max_model_len + slack_tokens(l),
                            .quantises_inputs = p->quantises_inputs,
                            .fused_norms = p->tunings.fused_norms,
                            .expert_streams = p->tunings.expert_streams,
                            .one_launch_layers = p->tunings.one_launch_layers,
                            .one_launch_indexer = p->tunings.one_launch_indexer,
                            .rounds_as_trained = p->rounds_as_trained,
                            .place_on_host = world_get_place().place_on_host,
                            .has_no_peers = world_is_played(),
                            .one_launch_collectives = p->tunings.one_launch_collectives == TUNING_ON,
                            .ranks = world_group(),
                            .context_ranks = world_subgroup(p->place.n_context_ranks)};
}

/* With no device this only checks and counts. */
static bool bind_all(deployment *p, device *d, kaon_error *err) {
    binder b = {.device = d,
                .kind = p->kind,
                .sizes = deployment_device_options(p),
                .checkpoint = p->checkpoint,
                .quantisation = model_quantisation(p->config),
                .online = p->online,
                .place = p->place,
                .token_classes = p->token_classes,
                .err = err};
    if (p->online)
        online_quant_clear_record(p->online);
    p->model->ops->bind(p->model, &b);
    p->weights = b.counts;
    p->rank_sizes = b.rank_sizes;
    if (p->model->draft_prefix && (!p->drafter || p->draft_config)) {
        char *pattern = xsprintf("%s*", p->model->draft_prefix);
        bind_skip(&b, pattern);
        free(pattern);
    }
    if (b.failed || !p->drafter)
        return !b.failed && rank_sizes_check(&b.rank_sizes, p->place, err);
    b.counts = (weight_counts){0};
    b.in_drafter = true;
    if (p->draft_config) {
        b.checkpoint = p->draft_checkpoint;
        b.quantisation = model_quantisation(p->draft_config);
    }
    p->drafter->bind(p->drafter, &b);
    p->draft_weights = b.counts;
    if (b.failed)
        return refuse_within(err, p->speculation.method == METHOD_MTP ? "the MTP head" : "the draft model");
    return rank_sizes_check(&b.rank_sizes, p->place, err);
}

static bool read_prefill_tail(deployment *p, const char *name, kaon_error *err) {
    if (!is_auto(name) && !is(name, "exact") && !is(name, "short") && !is(name, "off"))
        return refuse_field(err, "prefill_tail", "--prefill-tail must be exact, short or off, not '%s'",
                            name);
    p->ignores_tail = name && !p->model->may_cut_prefills;
    p->model->tail = !p->model->may_cut_prefills || is(name, "off") ? TAIL_OFF
                     : is(name, "short")                            ? TAIL_SHORT
                                                                    : TAIL_EXACT;
    return true;
}

static bool read_online_quant(deployment *p, const kaon_options *o, kaon_error *err) {
    p->quantises_inputs = o->online_quant_config && !is(o->dtype, "float32");
    return !o->online_quant_config || (p->online = online_quant_read(o->online_quant_config, err));
}

const char *deployment_cpu_only(const kaon_options *options, const json_t *config) {
    kaon_error later; /* deployment_read will say what is wrong */
    model *m = model_create(config, &later);
    bool quantises_twice = m && m->has_trained_roundings && options->online_quant_config;
    const char *lacking = quantises_twice ? "online quantisation of a model with trained roundings" : NULL;
    if (m)
        m->ops->free(m);
    return lacking;
}

bool deployment_read(deployment *p, const kaon_options *o, device_kind kind, const char *folder,
                     const json_t *config, kaon_error *err) {
    *p = (deployment){.kind = kind, .place = ONLY_RANK, .config = json_incref((json_t *)config)};
    if (!is_auto(o->load_format) && !is(o->load_format, "safetensors") && !uses_dummy_weights(o))
        return refuse_field(err, "load_format", "--load-format must be auto, safetensors or dummy, not '%s'",
                            o->load_format);
    bool with_weights = folder && !uses_dummy_weights(o);
    return placement_read(&p->place, o, err) && tunings_read(&p->tunings, o, err) &&
           speculation_read(&p->speculation, o, err) && (p->model = model_create(config, err)) &&
           read_prefill_tail(p, o->prefill_tail, err) && create_drafter(p, err) &&
           declare_caches(p, o, err) && read_limits(p, o, err) && read_cache_limits(p, o, err) &&
           read_online_quant(p, o, err) &&
           (!with_weights || (p->checkpoint = checkpoint_open(folder, NULL, err))) &&
           (!p->speculation.model || !with_weights || open_draft_weights(p, err)) && bind_all(p, NULL, err) &&
           (!p->checkpoint || checkpoint_check_all_used(p->checkpoint, err)) &&
           (!p->draft_checkpoint || checkpoint_check_all_used(p->draft_checkpoint, err));
}

bool deployment_report_quantisation(const deployment *p, kaon_error *err) {
    return !p->online || online_quant_report(p->online, err);
}

bool deployment_check_host_tier(const deployment *p, kaon_error *err) {
    int64_t left = placement_memory_share(&p->place, memory_available_bytes()) -
                   (p->kind == DEVICE_CPU ? deployment_fixed_bytes(p) : 0);
    return !p->cache.host_bytes || p->cache.host_bytes <= left ||
           refuse_as(
               err, KAON_FAILED, "",
               "too little memory: %s asks for a host tier of %.2f GiB, and this machine has %.2f GiB for it",
               p->cache.host_source, to_gib(p->cache.host_bytes), to_gib(max_i64(left, 0)));
}

bool deployment_load(deployment *p, device *d, kaon_error *err) {
    if (!deployment_check_host_tier(p, err) || !deployment_report_quantisation(p, err))
        return false;
    if (p->ignores_cache_types)
        log_info("--kv-cache-dtype and --index-cache-dtype have no effect: %s models round their cache rows "
                 "themselves, and the packed caches hold those exactly",
                 p->model->family);
    else if (p->target_layout.kv_type == DT_FP8 && !p->weights.n_cache_scales)
        log_info(
            "the checkpoint has no scales for an FP8 cache: using 1, so keys and values saturate at 448");
    if (p->ignores_index_type)
        log_info("--index-cache-dtype has no effect: %s models have no sparse indexer", p->model->family);
    if (p->place.splits_experts && !p->weights.expert_bytes)
        log_info("--enable-expert-parallel has no effect: this model has no experts");
    if (p->ignores_tail)
        log_info("--prefill-tail has no effect: every layer of this model must see every token");
    else if (p->model->tail == TAIL_SHORT)
        log_warning("--prefill-tail short is approximate: results depend on how prompts are cut into chunks");
    tunings_log_idle(&p->tunings, p->model, &p->target_layout, &p->weights, p->kind);
    return bind_all(p, d, err) && d->ops->finish_loading(d, err);
}

void deployment_free(deployment *p) {
    if (p->drafter)
        p->drafter->free(p->drafter);
    if (p->model)
        p->model->ops->free(p->model);
    if (p->checkpoint)
        checkpoint_close(p->checkpoint);
    if (p->draft_checkpoint)
        checkpoint_close(p->draft_checkpoint);
    json_decref(p->config);
    json_decref(p->draft_config);
    free(p->draft_folder);
    free(p->token_classes);
    online_quant_free(p->online);
    speculation_free(&p->speculation);
}

int64_t deployment_fixed_bytes(const deployment *p) {
    int64_t seen_bytes = (int64_t)p->limits.max_seqs * p->limits.vocab_size * (int64_t)sizeof(uint32_t);
    return p->weights.bytes + p->weights.activation_bytes + p->draft_weights.bytes +
           p->draft_weights.activation_bytes + seen_bytes;
}
