#include "engine/option_json.h"

#include <string.h>

bool is_listed(const char *word, const char *const *words) {
    while (*words && strcmp(*words, word) != 0)
        words++;
    return *words != NULL;
}

bool check_option_keys(const json_t *object, const char *const *known, kaon_error *err) {
    if (!json_is_object(object))
        return refuse(err, "its value must be a JSON object, not %s", json_kind(object));
    const char *key;
    json_t *value;
    json_object_foreach((json_t *)object, key, value) {
        if (!json_is_null(value) && !is_listed(key, known))
            return refuse(err, "'%s' is not supported", key);
    }
    return true;
}
