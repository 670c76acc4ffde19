/* A model with its options resolved: what it weighs, what its caches cost and how much of them fits.
 * The runner loads a deployment; `kaon plan` only prints one. */
#pragma once
#include "engine/cache_options.h"
#include "engine/speculation.h"
#include "engine/tunings.h"
#include "models/model.h"

enum { MOST_PAGES = INT32_MAX / PAGE_TOKENS }; /* a selection names any token of the pool in 32 bits */

typedef struct {
    device_kind kind;
    rank_place place;
    model *model;
    drafter *drafter; /* or NULL */
    speculation speculation;
    cache_options cache;
    cache_layout target_layout, layout; /* without and with the drafter's share; the costs are its own */
    int64_t used_page_bytes;            /* without a page's padding */
    weight_counts weights, draft_weights;
    rank_sizes rank_sizes; /* what the target allows */
    step_limits limits;    /* the pool's fields and max_words are set by deployment_fit */
    online_quant *online;  /* or NULL */
    bool quantises_inputs, rounds_as_trained;
    int32_t *token_classes; /* or NULL; set before deployment_load, and freed with the rest */
    tunings tunings;
    int32_t threads;
    int64_t kv_cache_tokens;
    double memory_share;
    bool length_is_chosen;                     /* by the user, so it may not shrink to fit */
    checkpoint *checkpoint, *draft_checkpoint; /* NULL for dummies, and for a head in the same checkpoint */
    json_t *config, *draft_config;
    char *draft_folder;
    bool ignores_index_type, ignores_cache_types, ignores_tail;
} deployment;

/* NULL, or what the model or the options need that the CUDA back end lacks. */
const char *deployment_cpu_only(const kaon_options *options, const json_t *config);

/* Checks the options and, unless `folder` is NULL or the weights are dummies, every tensor's name and shape.
 * Call deployment_free whatever the result. */
bool deployment_read(deployment *p, const kaon_options *options, device_kind kind, const char *folder,
                     const json_t *config, kaon_error *err);
void deployment_free(deployment *p);

device_options deployment_device_options(const deployment *p);
/* Logs what --online_quant_config quantises, and fails if that is nothing. deployment_load does too. */
bool deployment_report_quantisation(const deployment *p, kaon_error *err);
/* Whether this machine has the memory. deployment_load asks too. */
bool deployment_check_host_tier(const deployment *p, kaon_error *err);
/* Puts weights and activations on the device. */
bool deployment_load(deployment *p, device *d, kaon_error *err);

/* Weights, activations and the sampler's tables. */
int64_t deployment_fixed_bytes(const deployment *p);

/* deployment_pool.c */

/* Sizes the pool, given the bytes that are left for it. */
bool deployment_fit(deployment *p, int64_t pool_bytes, kaon_error *err);
/* How many tokens fit beside the slots of this many sequences. */
int64_t deployment_tokens(const deployment *p, int32_t n_seqs);
/* The fitted prefix cache in one line, which the caller frees. */
char *deployment_describe_cache(const deployment *p);
