/* Opens a model on a device. */
#include "engine/model_runner.h"

#include "base/clock.h"
#include "base/file.h"
#include "base/log.h"
#include "base/memory.h"
#include "engine/placement.h"
#include "engine/token_classes.h"
#include "ranks/world.h"

#include <inttypes.h>
#include <string.h>

static void close_runner(runner *base) {
    model_runner *r = (model_runner *)base;
    host_tier_close(r->host_tier);
    /* The device first: the CPU's matrices point into the checkpoint's mapping. */
    if (r->device)
        r->device->ops->close(r->device);
    deployment_free(&r->deployment);
    free(r);
}

static void start_transfer(runner *base, const host_transfer *transfer) {
    host_tier_start(((model_runner *)base)->host_tier, transfer);
}

static transfer_state poll_transfer(runner *base, transfer_direction direction) {
    return host_tier_poll(((model_runner *)base)->host_tier, direction);
}

static bool open_host_tier(model_runner *r, kaon_error *err) {
    const batch *b = &r->tables.step;
    int32_t n_pages = r->base.limits.n_host_pages;
    if (n_pages == 0)
        return true;
    double started = clock_seconds();
    r->host_tier = host_tier_open(r->device, b->pool, b->page_bytes, n_pages, err);
    if (r->host_tier)
        log_info("host tier: %.2f GiB in %.1f s", to_gib(n_pages * b->page_bytes), clock_seconds() - started);
    return r->host_tier != NULL;
}

static bool check_weights_fit(const model_runner *r, int64_t free_bytes, kaon_error *err) {
    const deployment *p = &r->deployment;
    int64_t weights = p->weights.bytes + p->draft_weights.bytes, needed = deployment_fixed_bytes(p);
    free_bytes =
        p->kind == DEVICE_CPU ? placement_memory_share(&p->place, free_bytes) : free_bytes / r->n_on_card;
    return needed <= free_bytes ||
           refuse_as(err, KAON_FAILED, "",
                     "too little memory: the weights take %.2f GiB and activations %.2f GiB, but %s has %.2f "
                     "GiB free%s",
                     to_gib(weights), to_gib(needed - weights), r->device->name, to_gib(free_bytes),
                     p->place.n_ranks > 1 ? " for each rank" : "");
}

static bool check_same_config(const json_t *config, const char *what, kaon_error *err) {
    char *text = json_dumps(config, JSON_COMPACT | JSON_SORT_KEYS);
    bool ok = world_check_same(text ? text : "", what, err);
    free(text);
    return ok;
}

/* The hub's cache names a model's folder after its commit. */
static bool check_same_commit(const char *name, const char *folder, const char *what, kaon_error *err) {
    return world_check_same(name && !folder_exists(name) ? basename(folder) : "", what, err);
}

/* Equal options may still name other files on another host, and meet other variables there. */
static bool check_ranks(const deployment *p, const char *model_name, const char *folder, kaon_error *err) {
    if (!world_group())
        return true;
    char host_pages[16];
    snprintf(host_pages, sizeof host_pages, "%d", p->limits.n_host_pages);
    return check_same_commit(model_name, folder, "the model's commit", err) &&
           check_same_commit(p->speculation.model, p->draft_folder, "the draft model's commit", err) &&
           check_same_config(p->config, "the model's config.json", err) &&
           check_same_config(p->draft_config, "the draft model's config.json", err) &&
           world_check_same(host_pages, "the size of the host tier", err);
}

static void log_ready(const model_runner *r, double load_seconds, double prepare_seconds) {
    const deployment *p = &r->deployment;
    log_info("%s on %s: %.2f GiB of %sweights in %.1f s", p->model->family, r->device->name,
             to_gib(p->weights.bytes + p->draft_weights.bytes), p->checkpoint ? "" : "random ", load_seconds);
    if (p->place.n_ranks > 1)
        log_info("%d ranks, %d of them on this host; the sizes here are rank 0's", p->place.n_ranks,
                 world_get_place().n_on_host);
    log_info("cache: %.2f GiB, or %" PRId64
             " tokens; %.1f MiB of state for each of up to %d sequences; context %d",
             to_gib(p->limits.n_pages * p->layout.page_bytes), deployment_tokens(p, 1),
             (double)p->layout.slot_bytes / (1 << 20), p->limits.max_seqs, p->limits.max_model_len);
    char *prefix_cache = deployment_describe_cache(p);
    log_info("prefix cache: %s", prefix_cache);
    free(prefix_cache);
    if (r->n_graphs)
        log_info("%d decode graphs in %.1f s", r->n_graphs, prepare_seconds);
    speculation_log(&p->speculation);
}

/* The others may be waiting inside the call for a rank that fails in it, so that counts as a loss. */
static bool connect_ranks(device *d, kaon_error *err) {
    if (!d->ops->connect_ranks || d->ops->connect_ranks(d, err))
        return true;
    world_fail(err);
    return false;
}

/* The ranks connect before the load, which is long, and again for what its layers have reserved. */
static bool load(model_runner *r, int64_t *free_at_start, kaon_error *err) {
    device *d = r->device;
    if (!world_count_same(d->card, &r->n_on_card, err))
        return false;
    *free_at_start = d->ops->free_bytes(d);
    /* No rank loads before its neighbours have seen how much is free. */
    return world_agree(check_weights_fit(r, *free_at_start, err), err) && connect_ranks(d, err) &&
           world_agree(deployment_load(&r->deployment, d, err), err) && connect_ranks(d, err);
}

static bool start(model_runner *r, const kaon_options *options, const char *folder, const json_t *config,
                  const tokenizer *loaded_tokenizer, kaon_error *err) {
    double started = clock_seconds();
    deployment *p = &r->deployment;
    device_kind kind;
    if (!device_choose(&kind, options->device, deployment_cpu_only(options, config), err) ||
        !deployment_read(p, options, kind, folder, config, err) ||
        (p->checkpoint &&
         !token_classes_read(&p->token_classes, p->model, loaded_tokenizer, options, folder, err)) ||
        !world_end_downloads(err) || !check_ranks(p, options->model, folder, err))
        return false;
    device_options sizes = deployment_device_options(p);
    r->device = device_open(kind, &sizes, err);
    if (!r->device)
        return false;
    r->base.runs_ahead = kind != DEVICE_CPU;
    r->base.device_name = r->device->name;
    int64_t free_at_start;
    if (!load(r, &free_at_start, err))
        return false;
    double loaded = clock_seconds();
    if (!world_agree(model_runner_allocate(r, free_at_start, err), err) || !model_runner_prepare(r, err))
        return false;
    log_ready(r, loaded - started, clock_seconds() - loaded);
    return world_agree(open_host_tier(r, err), err);
}

runner *model_runner_open_with(const kaon_options *options, const char *folder, const json_t *config,
                               const tokenizer *loaded, kaon_error *err) {
    model_runner *r = xcalloc(1, sizeof *r);
    r->base = (runner){.launch = model_runner_launch,
                       .collect = model_runner_collect,
                       .close = close_runner,
                       .copy = model_runner_copy,
                       .start_transfer = start_transfer,
                       .poll_transfer = poll_transfer};
    if (start(r, options, folder, config, loaded, err))
        return &r->base;
    close_runner(&r->base);
    return NULL;
}

runner *model_runner_open(const kaon_options *options, const char *folder, const json_t *config,
                          kaon_error *err) {
    return model_runner_open_with(options, folder, config, NULL, err);
}
