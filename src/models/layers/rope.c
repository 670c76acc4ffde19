#include "models/layers/rope.h"

#include "base/memory.h"

#include <math.h>
#include <string.h>

typedef struct {
    const json_t *settings;
    double factor;
    int32_t trained_positions;
} scaling;

static double clamp_unit(double x) {
    return fmin(fmax(x, 0), 1);
}

/* `kept` is 1 for a frequency that stays, and 0 for one that is slowed by the whole factor. */
static void slow_down(rope_config *rope, int i, double factor, double kept) {
    rope->inv_freq[i] = (float)(rope->inv_freq[i] * (kept + (1 - kept) / factor));
}

static bool scale_linear(rope_config *rope, const scaling *s, kaon_error *err) {
    (void)err;
    for (int i = 0; i < rope->dim / 2; i++)
        slow_down(rope, i, s->factor, 0);
    return true;
}

static bool scale_llama3(rope_config *rope, const scaling *s, kaon_error *err) {
    double low = 1, high = 4;
    if (!json_get_double(s->settings, "low_freq_factor", 0, 1e6, &low, err) ||
        !json_get_double(s->settings, "high_freq_factor", low, 1e6, &high, err))
        return false;
    for (int i = 0; i < rope->dim / 2; i++) {
        double turns = (double)s->trained_positions * rope->inv_freq[i] / (2 * M_PI);
        slow_down(rope, i, s->factor, clamp_unit((turns - low) / (high - low)));
    }
    return true;
}

static double yarn_magnitude(double factor, double weight) {
    return 0.1 * weight * log(factor) + 1;
}

/* The dimension that makes this many turns over the trained context. */
static double yarn_dimension(const rope_config *rope, const scaling *s, double turns) {
    return rope->dim * log(s->trained_positions / (turns * 2 * M_PI)) / (2 * log(rope->theta));
}

static bool scale_yarn(rope_config *rope, const scaling *s, kaon_error *err) {
    double fast = 32, slow = 1, weight = 0, weight_all = 0;
    bool truncate = true;
    if (!json_get_double(s->settings, "beta_fast", 1e-6, 1e6, &fast, err) ||
        !json_get_double(s->settings, "beta_slow", 1e-6, 1e6, &slow, err) ||
        !json_get_double(s->settings, "mscale", 0, 1e3, &weight, err) ||
        !json_get_double(s->settings, "mscale_all_dim", 0, 1e3, &weight_all, err) ||
        !json_get_bool(s->settings, "truncate", &truncate, err))
        return false;
    double low = yarn_dimension(rope, s, fast), high = yarn_dimension(rope, s, slow);
    low = fmax(truncate ? floor(low) : low, 0);
    high = fmin(truncate ? ceil(high) : high, rope->dim - 1);
    for (int i = 0; i < rope->dim / 2; i++)
        slow_down(rope, i, s->factor, 1 - clamp_unit((i - low) / (high == low ? 0.001 : high - low)));
    rope->scale = (float)(weight > 0 && weight_all > 0
                              ? yarn_magnitude(s->factor, weight) / yarn_magnitude(s->factor, weight_all)
                              : yarn_magnitude(s->factor, 1));
    rope->latent_sharpness = (float)pow(yarn_magnitude(s->factor, weight_all), 2);
    rope->max_positions = (int32_t)fmin(s->trained_positions * s->factor, 1 << 24);
    return json_get_float(s->settings, "attention_factor", 1e-3, 1e3, &rope->scale, err);
}

static bool apply_scaling(rope_config *rope, const json_t *settings, int32_t max_positions, kaon_error *err) {
    static const struct {
        const char *type;
        bool (*scale)(rope_config *rope, const scaling *s, kaon_error *err);
    } scalings[] = {{"linear", scale_linear}, {"llama3", scale_llama3}, {"yarn", scale_yarn}};
    const char *type = NULL;
    scaling s = {.settings = settings, .trained_positions = max_positions};
    if (!json_get_string(settings, "type", &type, err) || !json_get_string(settings, "rope_type", &type, err))
        return false;
    const json_t *factor = json_member(settings, "factor");
    if (!type)
        return !factor || json_number_value(factor) == 1 || refuse(err, "it has a factor, and no rope_type");
    if (strcmp(type, "default") == 0)
        return true;
    if (!json_get_double(settings, "factor", 1, 1e6, &s.factor, err) ||
        !json_get_int(settings, "original_max_position_embeddings", 1, INT32_MAX, &s.trained_positions, err))
        return false;
    for (int i = 0; i < COUNT_OF(scalings); i++)
        if (strcmp(type, scalings[i].type) == 0)
            return s.factor > 0 ? scalings[i].scale(rope, &s, err)
                                : refuse(err, "rope_type %s needs a factor", type);
    return refuse(err, "rope_type is '%s', and the supported ones are default, linear, llama3 and yarn",
                  type);
}

/* Leaves NULL for settings that are absent or empty. */
static bool find_settings(const json_t **settings, const json_t *text, const char *key, kaon_error *err) {
    const char *name;
    json_t *value, *found = json_member(text, key);
    if (found && !json_is_object(found))
        return refuse(err, "%s must be an object, not %s", key, json_kind(found));
    json_object_foreach(found, name, value) {
        if (json_is_object(value))
            return refuse(err, "%s has settings of its own for '%s', which is not supported", key, name);
    }
    *settings = json_object_size(found) ? found : NULL;
    return true;
}

bool rope_read_config(rope_config *rope, const json_t *text, int32_t head_dim, int32_t max_positions,
                      kaon_error *err) {
    /* The settings have had three homes, and overrides still use the older ones. */
    const json_t *parameters, *older;
    if (!find_settings(&parameters, text, "rope_parameters", err) ||
        !find_settings(&older, text, "rope_scaling", err))
        return false;
    const json_t *homes[] = {text, parameters, older};
    for (int i = 0; i < COUNT_OF(homes); i++)
        if (!json_get_double(homes[i], "rope_theta", 1.001, 1e15, &rope->theta, err) ||
            !json_get_double(homes[i], "partial_rotary_factor", 1e-3, 1, &rope->share, err))
            return false;
    rope->dim = rope->share > 0 ? (int32_t)(head_dim * rope->share) : head_dim;
    if (rope->dim < 2 || rope->dim % 2)
        return refuse(err, "head_dim and partial_rotary_factor give %d rotary dimensions, not an even number",
                      rope->dim);
    rope->scale = rope->latent_sharpness = 1;
    /* In single precision, as the reference has them: at long contexts the last bit shows. */
    for (int i = 0; i < rope->dim / 2; i++)
        rope->inv_freq[i] = 1 / powf((float)rope->theta, (float)(2 * i) / (float)rope->dim);
    return apply_scaling(rope, older ? older : parameters, max_positions, err) ||
           refuse_within(err, older ? "rope_scaling" : "rope_parameters");
}

const float *rope_bind(binder *b, const rope_config *rope) {
    return bind_upload(b, xmemdup(rope->inv_freq, sizeof rope->inv_freq), rope->dim / 2);
}
