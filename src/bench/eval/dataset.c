#include "bench/eval/dataset.h"

#include "base/file.h"
#include "base/log.h"
#include "base/memory.h"
#include "weights/hub/fetch.h"

#include <sodium.h>
#include <string.h>

enum { MAX_TRIES = 4 };

#define COMMIT "3101c7d5072418e28b9008a6636bde82a006892c"
#define PUBLISHER                                                                                            \
    "https://raw.githubusercontent.com/openai/grade-school-math/" COMMIT "/grade_school_math/data"

typedef struct {
    const char *name, *sha256;
    size_t bytes;
} pinned_file;

static const pinned_file files[] = {
    [SPLIT_TEST] = {"test.jsonl", "3730d312f6e3440559ace48831e51066acaca737f6eabec99bccb9e4b3c39d14", 749738},
    [SPLIT_TRAIN] = {"train.jsonl", "17f347dc51477c50d4efb83959dbb7c56297aba886e5544ee2aaed3024813465",
                     4166206},
};

typedef struct {
    const pinned_file *file;
    buffer content;
} copy;

static bool is_right(const copy *c) {
    unsigned char hash[crypto_hash_sha256_BYTES];
    char digits[2 * sizeof hash + 1];
    if (c->content.len != c->file->bytes)
        return false;
    crypto_hash_sha256(hash, (const unsigned char *)c->content.data, c->content.len);
    return strcmp(sodium_bin2hex(digits, sizeof digits, hash, sizeof hash), c->file->sha256) == 0;
}

static bool receive(void *context, int64_t offset, const char *bytes, size_t len) {
    (void)offset;
    copy *c = context;
    buffer_append(&c->content, bytes, len);
    return c->content.len <= c->file->bytes;
}

static bool fetch_with_retries(copy *c, fetcher *f, const char *url, kaon_error *err) {
    for (int n_tries = 1;; n_tries++) {
        fetch_reply reply;
        buffer_free(&c->content);
        bool whole =
            fetcher_get(f, &(fetch_request){.url = url, .receive = receive, .context = c}, &reply, err);
        if (whole || c->content.len > c->file->bytes)
            return is_right(c) || refuse_as(err, KAON_FAILED, "", "its SHA-256 is not %s", c->file->sha256);
        if (!reply.may_pass || n_tries == MAX_TRIES)
            return false;
        log_warning("%s: %s; trying again", c->file->name, err->message);
        fetch_back_off(&reply, n_tries);
    }
}

static bool download(copy *c, const char *source, const hub_settings *hub, kaon_error *err) {
    if (strstr(source, "https://") != source && strstr(source, "http://") != source)
        return refuse(err, "--data-url must start with https:// or http://");
    if (hub->offline)
        return refuse_as(err, KAON_UNAVAILABLE, "", "it is not in the cache, and HF_HUB_OFFLINE is set");
    char *url = xsprintf("%s%s%s", source, source[strlen(source) - 1] == '/' ? "" : "/", c->file->name);
    log_info("downloading GSM8K (Cobbe et al., 2021; MIT licence) from %s", url);
    /* The hub's token is not for this host. */
    hub_settings settings = {.endpoint = url, .stall_timeout_s = hub->stall_timeout_s};
    fetcher *f = fetcher_open(&settings, err);
    bool ok = f && fetch_with_retries(c, f, url, err);
    fetcher_close(f);
    free(url);
    return ok;
}

static bool fill_cache(copy *c, const char *source, const char *folder, const char *path, kaon_error *err) {
    hub_settings hub;
    bool ok = hub_settings_read(&hub, err) && download(c, source, &hub, err) && folder_create(folder, err) &&
              file_write(path, c->content.data, c->content.len, err);
    hub_settings_free(&hub);
    return ok ||
           refuse_within(err, "cannot get GSM8K's %s (--data and --shots-data take files)", c->file->name);
}

char *dataset_resolve(dataset_split split, const char *mirror, kaon_error *err) {
    copy c = {.file = &files[split]};
    char *caches = user_cache_folder();
    char *folder = xsprintf("%s/kaon/gsm8k", caches), *path = xsprintf("%s/%s", folder, c.file->name);
    bool cached = file_read(&c.content, path, err) && is_right(&c);
    if (!cached && !fill_cache(&c, mirror ? mirror : PUBLISHER, folder, path, err)) {
        free(path);
        path = NULL;
    }
    buffer_free(&c.content);
    free(folder);
    free(caches);
    return path;
}
