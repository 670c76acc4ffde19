#include "engine/cache_options.h"

#include "base/numbers.h"
#include "engine/option_json.h"
#include "ops/plan.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

enum { GIB = 1 << 30, MOST_GIB = 1 << 20 };

/* A size for all ranks together, and who gave it. */
typedef struct {
    double bytes;
    const char *source;
    int32_t n_ranks;
} tier_size;

static bool give_size(tier_size *size, double bytes, const char *source, kaon_error *err) {
    if (!(bytes > 0 && bytes <= (double)MOST_GIB * GIB))
        return refuse(err, "%s must be above 0 and at most %d GiB, not %g GiB", source, MOST_GIB,
                      bytes / GIB);
    if (size->source && fabs(size->bytes - bytes) >= 1)
        return refuse(err, "%s asks for %g GiB, and %s for %g GiB; give one size", source, bytes / GIB,
                      size->source, size->bytes / GIB);
    if (!size->source)
        *size = (tier_size){bytes, source, size->n_ranks};
    return true;
}

static bool give_size_as_text(tier_size *size, const char *text, double unit, const char *source,
                              kaon_error *err) {
    char *end;
    double number = strtod(text, &end);
    return end != text && !*end ? give_size(size, number * unit, source, err)
                                : refuse(err, "%s must be a number, not '%s'", source, text);
}

/* Launch scripts quote some of their numbers. */
static bool read_size(tier_size *size, const json_t *extra, const char *key, double unit, kaon_error *err) {
    const json_t *value = json_member(extra, key);
    if (json_is_string(value))
        return give_size_as_text(size, json_string_value(value), unit, key, err);
    if (json_is_number(value))
        return give_size(size, json_number_value(value) * unit, key, err);
    return !value || refuse(err, "%s must be a number, not %s", key, json_kind(value));
}

static const char *variable(const char *name) {
    const char *value = getenv(name);
    return value && *value ? value : NULL;
}

static bool read_lmcache(tier_size *size, const json_t *extra, kaon_error *err) {
    static const char *const keys[] = {"lmcache.local_cpu", "lmcache.max_local_cpu_size",
                                       "lmcache.chunk_size", NULL};
    static const char *const elsewhere[] = {"LMCACHE_CONFIG_FILE", "LMCACHE_LOCAL_DISK",
                                            "LMCACHE_REMOTE_URL"};
    for (int i = 0; i < COUNT_OF(elsewhere); i++)
        if (variable(elsewhere[i]))
            return refuse(err,
                          "%s is not supported: the one tier is host memory, and its size is "
                          "LMCACHE_MAX_LOCAL_CPU_SIZE",
                          elsewhere[i]);
    const char *on = variable("LMCACHE_LOCAL_CPU"), *gib = variable("LMCACHE_MAX_LOCAL_CPU_SIZE");
    if (on && strcasecmp(on, "true") != 0 && strcmp(on, "1") != 0)
        return refuse(err, "LMCACHE_LOCAL_CPU is '%s', and host memory is the only tier", on);
    bool local = true;
    double unit = (double)GIB * size->n_ranks; /* each rank has an LMCache of its own */
    return (!extra || check_option_keys(extra, keys, err)) &&
           json_get_bool(extra, "lmcache.local_cpu", &local, err) &&
           (local || refuse(err, "lmcache.local_cpu is false, and host memory is the only tier")) &&
           read_size(size, extra, "lmcache.max_local_cpu_size", unit, err) &&
           (!gib || give_size_as_text(size, gib, unit, "LMCACHE_MAX_LOCAL_CPU_SIZE", err));
}

/* The keys beside the sizes tune vLLM's copies and change no result. */
static bool read_vllm(tier_size *size, const json_t *extra, kaon_error *err) {
    static const char *const keys[] = {"cpu_bytes_to_use", "cpu_bytes_to_use_per_rank", "lazy_offload",
                                       "block_size",       "eviction_policy",           NULL};
    return (!extra || check_option_keys(extra, keys, err)) &&
           read_size(size, extra, "cpu_bytes_to_use", 1, err) &&
           read_size(size, extra, "cpu_bytes_to_use_per_rank", size->n_ranks, err);
}

static const struct {
    const char *name;
    bool (*read)(tier_size *size, const json_t *extra, kaon_error *err);
    const char *size_name;
} connectors[] = {
    {"lmcache_offload", read_lmcache, "the variable LMCACHE_MAX_LOCAL_CPU_SIZE"},
    {"LMCacheConnectorV1", read_lmcache, "the variable LMCACHE_MAX_LOCAL_CPU_SIZE"},
    {"SimpleCPUOffloadConnector", read_vllm, "cpu_bytes_to_use in kv_connector_extra_config"},
    {"OffloadingConnector", read_vllm, "cpu_bytes_to_use in kv_connector_extra_config"},
};

static bool read_connector(tier_size *size, const json_t *config, kaon_error *err) {
    static const char *const keys[] = {"kv_connector", "kv_role", "kv_connector_extra_config",
                                       "kv_load_failure_policy", NULL};
    static const char *const roles[] = {"offload", "kv_both", NULL};
    if (!json_is_object(config))
        return refuse(err, "its value must be a JSON object, not %s", json_kind(config));
    const char *name = NULL, *role = "kv_both", *on_failure = "recompute";
    if (!json_get_string(config, "kv_connector", &name, err) ||
        !json_get_string(config, "kv_role", &role, err) ||
        !json_get_string(config, "kv_load_failure_policy", &on_failure, err))
        return false;
    if (!name)
        return refuse(err, "it names no kv_connector");
    int i = 0;
    while (i < COUNT_OF(connectors) && strcmp(connectors[i].name, name) != 0)
        i++;
    if (i == COUNT_OF(connectors))
        return refuse(err,
                      "kv_connector is '%s', and only lmcache_offload, LMCacheConnectorV1, "
                      "SimpleCPUOffloadConnector and OffloadingConnector are supported",
                      name);
    if (!is_listed(role, roles))
        return refuse(err, "kv_role is '%s', and only offload and kv_both are supported", role);
    if (strcmp(on_failure, "recompute") != 0)
        return refuse(err, "kv_load_failure_policy is '%s', and only recompute is supported", on_failure);
    const json_t *extra = json_member(config, "kv_connector_extra_config");
    if (extra && !json_is_object(extra))
        return refuse(err, "kv_connector_extra_config must be an object, not %s", json_kind(extra));
    return check_option_keys(config, keys, err) && connectors[i].read(size, extra, err) &&
           (size->source ||
            refuse(err, "%s needs a size: set %s, or --kv-offloading-size", name, connectors[i].size_name));
}

static bool read_host_tier(cache_options *c, const kaon_options *o, int32_t n_ranks, kaon_error *err) {
    tier_size size = {.n_ranks = n_ranks};
    if (o->kv_offloading_size != 0 &&
        !give_size(&size, o->kv_offloading_size * GIB, "--kv-offloading-size", err))
        return false;
    if (o->kv_transfer_config) {
        json_t *config = json_parse(o->kv_transfer_config, strlen(o->kv_transfer_config), "its value", err);
        bool ok = config && read_connector(&size, config, err);
        json_decref(config);
        if (!ok)
            return refuse_within(err, "--kv-transfer-config");
    }
    c->host_bytes = (int64_t)ceil(size.bytes / n_ranks);
    c->host_source = size.source;
    return true;
}

bool cache_options_read(cache_options *c, const kaon_options *o, bool has_state, int32_t n_ranks,
                        kaon_error *err) {
    int32_t interval = o->state_checkpoint_interval_tokens;
    if (interval < -1 || (interval > 0 && interval < PAGE_TOKENS))
        return refuse_field(err, "state_checkpoint_interval_tokens",
                            "--state-checkpoint-interval-tokens must be -1, 0 or at least %d, not %d",
                            PAGE_TOKENS, interval);
    *c = (cache_options){.enabled = o->enable_prefix_caching && (interval || !has_state),
                         .checkpoint_interval = interval};
    if (!read_host_tier(c, o, n_ranks, err))
        return false;
    return c->enabled || !c->host_bytes ||
           refuse(err, "%s asks for a host tier of the prefix cache, which %s turns off", c->host_source,
                  o->enable_prefix_caching ? "--state-checkpoint-interval-tokens 0"
                                           : "--no-enable-prefix-caching");
}
