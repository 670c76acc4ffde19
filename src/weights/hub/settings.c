#include "weights/hub/settings.h"

#include "base/file.h"
#include "base/memory.h"
#include "base/numbers.h"

#include <pwd.h>
#include <string.h>
#include <unistd.h>

enum { DEFAULT_TIMEOUT_S = 10, LONGEST_TIMEOUT_S = 24 * 3600 /* libcurl refuses huge ones */ };

const char *environment_value(const char *name) {
    const char *value = getenv(name);
    return value && *value ? value : NULL;
}

static bool is_switched_on(const char *name) {
    static const char *const words[] = {"1", "on", "yes", "true"};
    const char *value = environment_value(name);
    for (int i = 0; value && i < COUNT_OF(words); i++)
        if (strcasecmp(value, words[i]) == 0)
            return true;
    return false;
}

static const char *home_folder(void) {
    const char *home = environment_value("HOME");
    if (home)
        return home;
    const struct passwd *user = getpwuid(getuid());
    return user ? user->pw_dir : ".";
}

/* The path in the variable, or else parent/child. */
static char *read_path(const char *name, const char *parent, const char *child) {
    const char *value = environment_value(name);
    if (!value)
        return xsprintf("%s/%s", parent, child);
    bool in_home = value[0] == '~' && (value[1] == '/' || !value[1]);
    return in_home ? xsprintf("%s%s", home_folder(), value + 1) : xstrdup(value);
}

static bool read_timeout(const char *name, long *seconds, kaon_error *err) {
    const char *value = environment_value(name);
    char *end = NULL;
    long number = value ? strtol(value, &end, 10) : 0;
    if (value && (*end || number < 0))
        return refuse(err, "%s must be a whole number of seconds, not \"%s\"", name, value);
    *seconds = number ? min_i64(number, LONGEST_TIMEOUT_S) : DEFAULT_TIMEOUT_S;
    return true;
}

static bool read_endpoint(hub_settings *settings, kaon_error *err) {
    const char *value = environment_value("HF_ENDPOINT");
    char *url = settings->endpoint = xstrdup(value ? value : "https://huggingface.co");
    for (size_t len = strlen(url); len > 0 && url[len - 1] == '/'; len--)
        url[len - 1] = 0;
    if (strstr(url, "https://") != url && strstr(url, "http://") != url)
        return refuse(err, "HF_ENDPOINT must start with https:// or http://");
    return true;
}

/* The token goes into a header, so it must be one printable word. No message quotes it. */
static bool keep_token(hub_settings *settings, const char *text, const char *source, kaon_error *err) {
    static const char spaces[] = " \t\r\n";
    text += strspn(text, spaces);
    size_t len = 0;
    while (text[len] > ' ' && text[len] < 0x7f)
        len++;
    if (text[len + strspn(text + len, spaces)])
        return refuse(err, "the token in %s must be one word of ASCII characters", source);
    settings->token = len ? xsprintf("%.*s", (int)len, text) : NULL;
    return true;
}

static bool read_token(hub_settings *settings, const char *hf_home, kaon_error *err) {
    if (is_switched_on("HF_HUB_DISABLE_IMPLICIT_TOKEN"))
        return true;
    const char *name = environment_value("HF_TOKEN") ? "HF_TOKEN" : "HUGGING_FACE_HUB_TOKEN";
    const char *value = environment_value(name);
    if (value)
        return keep_token(settings, value, name, err);
    char *path = read_path("HF_TOKEN_PATH", hf_home, "token");
    buffer text = {0};
    /* In a shared HF_HOME the file may be another user's. */
    bool ok = access(path, R_OK) != 0 ||
              (file_read_text(&text, path, err) && keep_token(settings, text.data, path, err));
    buffer_free(&text);
    free(path);
    return ok;
}

char *user_cache_folder(void) {
    return read_path("XDG_CACHE_HOME", home_folder(), ".cache");
}

bool hub_settings_read(hub_settings *settings, kaon_error *err) {
    char *caches = user_cache_folder();
    char *hf_home = read_path("HF_HOME", caches, "huggingface");
    const char *cache_variable = environment_value("HF_HUB_CACHE") ? "HF_HUB_CACHE" : "HUGGINGFACE_HUB_CACHE";
    const char *offline_variable =
        environment_value("HF_HUB_OFFLINE") ? "HF_HUB_OFFLINE" : "TRANSFORMERS_OFFLINE";
    *settings = (hub_settings){
        .cache = read_path(cache_variable, hf_home, "hub"),
        .offline = is_switched_on(offline_variable),
        .progress_bar = isatty(STDERR_FILENO) && !is_switched_on("HF_HUB_DISABLE_PROGRESS_BARS"),
    };
    bool ok = read_endpoint(settings, err) && read_token(settings, hf_home, err) &&
              read_timeout("HF_HUB_ETAG_TIMEOUT", &settings->query_timeout_s, err) &&
              read_timeout("HF_HUB_DOWNLOAD_TIMEOUT", &settings->stall_timeout_s, err);
    free(hf_home);
    free(caches);
    return ok;
}

void hub_settings_free(hub_settings *settings) {
    free(settings->cache);
    free(settings->endpoint);
    free(settings->token);
}
