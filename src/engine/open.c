/* From a model's name to a running engine. */
#include "base/file.h"
#include "base/memory.h"
#include "engine/deployment.h"
#include "engine/lockstep.h"
#include "engine/model_text.h"
#include "ranks/world.h"
#include "weights/checkpoint.h"
#include "weights/hub.h"

#include <pthread.h>
#include <sodium.h>
#include <string.h>

typedef struct {
    const kaon_options *options;
    bool dummy;
    char *model_folder, *tokenizer_folder;
    json_t *config;

    /* Written by the thread that loads the text side. */
    engine_text text;
    bool has_text;
    kaon_error text_error;
} opening;

void kaon_options_init(kaon_options *options) {
    *options = (kaon_options){.spec_decode_acceptance_rate = -1,
                              .enable_prefix_caching = true,
                              .state_checkpoint_interval_tokens = 8192};
}

static bool check_options(const kaon_options *options, kaon_error *err) {
    if (!options->model || !*options->model)
        return refuse_field(err, "model", "name a model: a folder or a Hugging Face id");
    if (options->max_queued_requests < 0)
        return refuse_field(err, "max_queued_requests", "--max-queued-requests must not be negative");
    if (options->long_prefill_token_threshold < 0)
        return refuse_field(err, "long_prefill_token_threshold",
                            "--long-prefill-token-threshold must not be negative");
    return options->tensor_parallel_size <= 1 || world_group() ||
           refuse_field(err, "tensor_parallel_size",
                        "--tensor-parallel-size %d is not supported here: only kaon serve, kaon run and kaon "
                        "bench step run on several ranks",
                        options->tensor_parallel_size);
}

static char *resolve_model(const opening *o, unsigned files, kaon_error *err) {
    hub_request request = {.model = o->options->model,
                           .revision = o->options->revision,
                           .files = files,
                           .beside = o->model_folder};
    return hub_resolve(&request, err);
}

static bool find_config(opening *o, kaon_error *err) {
    o->model_folder = resolve_model(o, HUB_CONFIG, err);
    if (o->model_folder)
        o->config = checkpoint_read_config(o->model_folder, o->options->hf_overrides, err);
    return o->config != NULL;
}

/* A wrong option or an unknown architecture should not cost a download. The CPU allows all that a GPU does.
 */
static bool check_before_download(const opening *o, kaon_error *err) {
    if (o->dummy || folder_exists(o->options->model))
        return true;
    const char *name = o->options->device;
    device_kind kind;
    if (name && strcmp(name, "cuda") == 0 &&
        !device_choose(&kind, name, deployment_cpu_only(o->options, o->config), err))
        return false;
    deployment trial;
    bool ok = deployment_read(&trial, o->options, DEVICE_CPU, NULL, o->config, err);
    deployment_free(&trial);
    return ok;
}

static bool is_tokenizer_apart(const kaon_options *options) {
    return options->tokenizer && strcmp(options->tokenizer, options->model) != 0;
}

static bool find_tokenizer(opening *o, kaon_error *err) {
    const char *own = o->options->model, *name = o->options->tokenizer;
    bool apart = is_tokenizer_apart(o->options);
    o->tokenizer_folder = apart ? hub_resolve(&(hub_request){.model = name, .files = HUB_TEXT}, err)
                                : resolve_model(o, HUB_TEXT, err);
    if (o->tokenizer_folder && tokenizer_exists(o->tokenizer_folder))
        return true;
    if (o->tokenizer_folder)
        error_set(err, KAON_INVALID, "tokenizer", "%s has no tokenizer.json or tiktoken.model",
                  apart ? name : own);
    if (apart)
        return refuse_within(err, "--tokenizer");
    if (o->tokenizer_folder || o->dummy)
        error_set(err, err->status, "tokenizer",
                  "%s. %s needed: name a folder or a hub id that has one with --tokenizer", err->message,
                  o->dummy ? "Even with dummy weights a tokenizer is" : "A tokenizer is");
    return false;
}

static void *load_text(void *context) {
    opening *o = context;
    model_text_source source = {o->options, o->config, o->model_folder, o->tokenizer_folder};
    o->has_text = model_text_load(&o->text, &source, &o->text_error);
    return NULL;
}

static bool needs_token_classes(const opening *o) {
    kaon_error later; /* deployment_read will say what is wrong */
    model *m = o->dummy ? NULL : model_create(o->config, &later);
    bool needs = m && m->n_token_classes;
    if (m)
        m->ops->free(m);
    return needs;
}

/* `loaded` may be NULL. A follower has not even fetched the tokenizer. */
static runner *open_runner(const opening *o, const tokenizer *loaded, kaon_error *err) {
    bool fetches_text = !loaded && !is_tokenizer_apart(o->options) && needs_token_classes(o);
    char *folder = o->dummy ? xstrdup(o->model_folder)
                            : resolve_model(o, HUB_WEIGHTS | (fetches_text ? HUB_TEXT : 0), err);
    runner *r = folder ? model_runner_open_with(o->options, folder, o->config, loaded, err) : NULL;
    free(folder);
    return r;
}

static bool check_text(const opening *o, const step_limits *limits, kaon_error *err) {
    if (!o->has_text) {
        *err = o->text_error;
        return false;
    }
    int32_t size = tokenizer_size(o->text.tokenizer);
    return size <= limits->vocab_size ||
           refuse_field(err, "tokenizer", "the tokenizer has %d tokens, and the model's vocabulary only %d",
                        size, limits->vocab_size);
}

/* A large tokenizer takes a good part of a second to load, which the weights hide unless they need it. */
static kaon_engine *load_and_start(opening *o, kaon_error *err) {
    pthread_t thread;
    bool threaded = !needs_token_classes(o) && pthread_create(&thread, NULL, load_text, o) == 0;
    if (!threaded)
        load_text(o);
    runner *r = open_runner(o, threaded ? NULL : o->text.tokenizer, err);
    if (r && world_group())
        r = lockstep_lead(r, err);
    if (threaded)
        pthread_join(thread, NULL);
    if (r && check_text(o, &r->limits, err))
        return engine_start(r, &o->text, o->options);
    if (r)
        r->close(r);
    model_text_free(&o->text);
    return NULL;
}

static bool begin_opening(opening *o, const kaon_options *options, kaon_error *err) {
    *o = (opening){.options = options, .dummy = uses_dummy_weights(options)};
    if (sodium_init() < 0)
        return refuse_as(err, KAON_FAILED, "", "cannot start libsodium, which seeds the sampler");
    return check_options(options, err) && find_config(o, err) && check_before_download(o, err);
}

static void end_opening(opening *o) {
    json_decref(o->config);
    free(o->model_folder);
    free(o->tokenizer_folder);
}

kaon_engine *kaon_open(const kaon_options *options, kaon_error *err) {
    opening o;
    kaon_engine *e =
        begin_opening(&o, options, err) && find_tokenizer(&o, err) ? load_and_start(&o, err) : NULL;
    end_opening(&o);
    return e;
}

bool engine_follow(const kaon_options *options, kaon_error *err) {
    opening o;
    runner *r = begin_opening(&o, options, err) ? open_runner(&o, NULL, err) : NULL;
    end_opening(&o);
    if (r)
        lockstep_follow(r);
    return r != NULL;
}
