#include "weights/hub/snapshot.h"

#include "base/log.h"
#include "base/memory.h"
#include "base/numbers.h"
#include "weights/hub/download.h"
#include "weights/shard_index.h"

#include <string.h>

static const struct {
    const char *name;
    hub_files group;
    enum { ALWAYS, OFTEN, RARELY } present; /* in models that can be served */
} small_files[] = {
    {"config.json", HUB_CONFIG, ALWAYS},
    {"generation_config.json", HUB_CONFIG, OFTEN},
    {"tokenizer.json", HUB_TEXT, ALWAYS},
    {"tokenizer_config.json", HUB_TEXT, OFTEN},
    {"chat_template.jinja", HUB_TEXT, OFTEN},
    {"chat_template.json", HUB_TEXT, RARELY},
    {"special_tokens_map.json", HUB_TEXT, RARELY},
    {"additional_chat_templates/tool_use.jinja", HUB_TEXT, RARELY},
};

typedef struct {
    const hub_repo *repo;
    const hub_snapshot *snapshot;
    const hub_request *request;
    snapshot_action action;
} survey;

static int64_t cached_size(const hub_repo *repo, const hub_snapshot *snapshot, const char *name) {
    char *path = cache_snapshot_path(repo, snapshot, name);
    int64_t bytes = file_size(path);
    free(path);
    return bytes;
}

static bool model_has(const survey *s, const char *name) {
    if (s->snapshot->listing)
        return json_object_get(s->snapshot->listing, name) != NULL;
    return cached_size(s->repo, s->snapshot, name) >= 0;
}

/* The files are the keys of `names`. */
static bool require_files(const survey *s, json_t *names, kaon_error *err) {
    hub_file *missing = xcalloc(json_object_size(names) + 1, sizeof *missing);
    int n_missing = 0;
    bool ok = true;
    json_t *listing = s->snapshot->listing;
    for (void *at = json_object_iter(names); ok && at; at = json_object_iter_next(names, at)) {
        hub_file file = {.name = json_object_iter_key(at)};
        int64_t bytes = cached_size(s->repo, s->snapshot, file.name);
        ok = !listing || listing_find(listing, file.name, &file, err);
        if (listing ? bytes != file.bytes : bytes < 0)
            missing[n_missing++] = file;
    }
    if (ok && n_missing > 0)
        ok = s->action == SNAPSHOT_FILL
                 ? hub_download(s->repo, s->snapshot, missing, n_missing, err)
                 : refuse_as(err, KAON_UNAVAILABLE, "", "the cached copy has no whole %s", missing[0].name);
    free(missing);
    return ok;
}

static const char *name_in_model(const survey *s, const char *name) {
    bool is_replaced =
        strcmp(name, "tokenizer.json") == 0 && !model_has(s, name) && model_has(s, "tiktoken.model");
    return is_replaced ? "tiktoken.model" : name;
}

static bool require_small_files(const survey *s, bool indexed, kaon_error *err) {
    json_t *names = json_object();
    for (int i = 0; i < COUNT_OF(small_files); i++) {
        const char *name = name_in_model(s, small_files[i].name);
        bool expected = model_has(s, name) || (small_files[i].present == ALWAYS && !s->snapshot->listing);
        if (expected && (s->request->files & small_files[i].group))
            json_object_set_new(names, name, json_true());
    }
    if (indexed)
        json_object_set_new(names, SHARD_INDEX_NAME, json_true());
    bool ok = require_files(s, names, err);
    json_decref(names);
    return ok;
}

static bool require_indexed_shards(const survey *s, kaon_error *err) {
    char *path = cache_snapshot_path(s->repo, s->snapshot, SHARD_INDEX_NAME);
    shard_index index;
    bool ok =
        shard_index_read(&index, path, s->request->only_prefix, err) && require_files(s, index.files, err);
    shard_index_free(&index);
    free(path);
    return ok;
}

static bool require_single_shard(const survey *s, kaon_error *err) {
    json_t *names = json_pack("{sb}", SINGLE_SHARD_NAME, true);
    bool ok = require_files(s, names, err);
    json_decref(names);
    return ok;
}

static bool refuse_weightless(json_t *listing, kaon_error *err) {
    error_set(err, KAON_INVALID, "", "the model has " NO_SHARDS);
    const char *name;
    json_t *entry;
    json_object_foreach(listing, name, entry) {
        if (explain_foreign_weights(name, err))
            break;
    }
    return false;
}

bool snapshot_complete(const hub_repo *repo, const hub_snapshot *snapshot, const hub_request *request,
                       snapshot_action action, kaon_error *err) {
    survey s = {repo, snapshot, request, action};
    bool indexed = model_has(&s, SHARD_INDEX_NAME), wants_weights = request->files & HUB_WEIGHTS;
    if (snapshot->listing) {
        bool lacks_config = (request->files & HUB_CONFIG) && !model_has(&s, "config.json");
        if ((wants_weights || lacks_config) && !indexed && !model_has(&s, SINGLE_SHARD_NAME))
            return refuse_weightless(snapshot->listing, err);
        if (lacks_config)
            return refuse(err, "the model has no config.json");
    }
    if (!require_small_files(&s, wants_weights && indexed, err))
        return false;
    return !wants_weights || (indexed ? require_indexed_shards(&s, err) : require_single_shard(&s, err));
}

void snapshot_warn_of_gaps(const hub_repo *repo, const hub_snapshot *snapshot, const hub_request *request) {
    for (int i = 0; !snapshot->listing && i < COUNT_OF(small_files); i++) {
        const char *name = small_files[i].name;
        if ((request->files & small_files[i].group) && small_files[i].present == OFTEN &&
            cached_size(repo, snapshot, name) < 0 && !cache_knows_absent(repo, snapshot, name))
            log_warning("the cached copy of %s has no %s; assuming that the model has none", repo->id, name);
    }
}
