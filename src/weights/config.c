/* config.json, and the user's overrides of it. */
#include "weights/checkpoint.h"

#include "base/file.h"
#include "base/log.h"
#include "base/memory.h"
#include "base/numbers.h"

#include <string.h>

/* Jansson's message quotes the token at which it stopped, and of -Infinity that is only the sign. */
static void explain_python_numbers(kaon_error *err) {
    if (strstr(err->message, "near 'Infinity'") || strstr(err->message, "near 'NaN'") ||
        strstr(err->message, "near '-'"))
        error_set(err, err->status, err->field,
                  "%s; Python writes Infinity and NaN, but JSON has neither: put a finite number there",
                  err->message);
}

static json_t *read_config_file(const char *folder, kaon_error *err) {
    char *path = xsprintf("%s/config.json", folder);
    json_t *config = NULL;
    if (!file_exists(path))
        error_set(err, KAON_INVALID, "", "%s has no config.json, so it is not a Hugging Face checkpoint",
                  folder);
    else if (!(config = json_read_object(path, err)))
        explain_python_numbers(err);
    free(path);
    return config;
}

static void merge_member(json_t *target, const char *key, json_t *value) {
    json_t *old = json_object_get(target, key);
    if (!old)
        log_warning("--hf-overrides adds \"%s\", which config.json lacks; if it is misspelt, it does nothing",
                    key);
    if (!json_is_object(old) || !json_is_object(value)) {
        json_object_set(target, key, value);
        return;
    }
    const char *inner_key;
    json_t *inner;
    json_object_foreach(value, inner_key, inner) {
        merge_member(old, inner_key, inner);
    }
}

/* Rotary settings have had three homes, each of which outranks the one before. An override must reach the
 * later ones that the config has, or it would do nothing. The top level's keys are looked for in every home,
 * so they need only replace what is there. */
static void carry_rope_overrides(json_t *config, const json_t *overrides) {
    static const char *const homes[] = {"rope_parameters", "rope_scaling"};
    json_t *top = json_pack("{sO* sO*}", "rope_theta", json_member(overrides, "rope_theta"),
                            "partial_rotary_factor", json_member(overrides, "partial_rotary_factor"));
    json_t *carried = json_object();
    for (int i = 0; i < COUNT_OF(homes); i++) {
        json_t *home = json_member(config, homes[i]), *given = json_member(overrides, homes[i]);
        /* The newer name outranks the older too. */
        if (json_member(given, "type"))
            json_object_set(carried, "rope_type", json_member(given, "type"));
        json_object_update(carried, given);
        json_object_update_existing(home, top);
        if (json_object_size(home))
            json_object_update(home, carried);
    }
    json_decref(carried);
    json_decref(top);
}

static bool apply_overrides(json_t *config, const char *text, kaon_error *err) {
    json_t *overrides = json_parse(text, strlen(text), "--hf-overrides", err);
    if (!overrides)
        return refuse_field(err, "hf_overrides", "%s", err->message);
    bool ok = json_is_object(overrides) ||
              refuse_field(err, "hf_overrides", "--hf-overrides must be a JSON object, not %s",
                           json_kind(overrides));
    const char *key;
    json_t *value;
    json_object_foreach(overrides, key, value) {
        json_t *text_config = json_object_get(config, "text_config");
        /* The text model reads text_config, so an override that stayed outside it would do nothing. */
        bool outside =
            json_object_get(config, key) || !json_is_object(text_config) || strcmp(key, "text_config") == 0;
        if (!outside || json_object_get(text_config, key))
            merge_member(text_config, key, value);
        if (outside)
            merge_member(config, key, value);
    }
    json_t *nested = json_member(config, "text_config");
    carry_rope_overrides(nested ? nested : config, overrides);
    carry_rope_overrides(nested, json_member(overrides, "text_config"));
    json_decref(overrides);
    return ok;
}

json_t *checkpoint_read_config(const char *folder, const char *overrides, kaon_error *err) {
    json_t *config = read_config_file(folder, err);
    if (config && overrides && !apply_overrides(config, overrides, err)) {
        json_decref(config);
        return NULL;
    }
    return config;
}
