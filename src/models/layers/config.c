#include "models/layers/config.h"

#include <string.h>

bool config_size(const json_t *config, const char *key, int32_t max, int32_t *out, kaon_error *err) {
    return json_get_int(config, key, 1, max, out, err) && (*out > 0 || refuse(err, "%s is missing", key));
}

bool config_expect_flag(const json_t *config, const char *key, bool supported, kaon_error *err) {
    bool found = supported;
    return json_get_bool(config, key, &found, err) &&
           (found == supported ||
            refuse(err, "%s is %s, which is not supported", key, found ? "true" : "false"));
}

bool config_expect_size(const json_t *config, const char *key, int32_t supported, kaon_error *err) {
    int32_t found = supported;
    return json_get_int(config, key, INT32_MIN, INT32_MAX, &found, err) &&
           (found == supported || refuse(err, "%s is %d, and only %d is supported", key, found, supported));
}

bool config_expect_text(const json_t *config, const char *key, const char *supported, kaon_error *err) {
    const char *found = supported;
    return json_get_string(config, key, &found, err) &&
           (strcmp(found, supported) == 0 ||
            refuse(err, "%s is '%s', and only %s is supported", key, found, supported));
}
