#include "base/buffer.h"
#include "models/families.h"
#include "models/quantisation_config.h"

#include <string.h>

static const struct {
    const char *model_type;
    model *(*create)(const json_t *config, const json_t *text, kaon_error *err);
} families[] = {
    {"llama", llama_create},
    {"qwen3", qwen3_create},
    {"qwen3_5", qwen3_5_create},
    {"qwen3_5_text", qwen3_5_create},
    {"qwen3_5_moe", qwen3_5_moe_create},
    {"qwen3_5_moe_text", qwen3_5_moe_create},
    {"kimi_linear", kimi_create},
    {"kimi_k3", kimi_create},
    {"glm_moe_dsa", glm_create},
    {"deepseek_v41", deepseek_v41_create},
    {"deepseek_v41_text", deepseek_v41_create},
};

const json_t *model_quantisation(const json_t *config) {
    const json_t *top = json_member(config, "quantization_config");
    return top ? top : json_member(json_member(config, "text_config"), "quantization_config");
}

static void refuse_type(const char *type, kaon_error *err) {
    buffer known = {0};
    for (int i = 0; i < COUNT_OF(families); i++)
        buffer_printf(&known, "%s%s", i ? ", " : "", families[i].model_type);
    error_set(err, KAON_INVALID, "", "model_type is '%s', and the supported ones are %s", type, known.data);
    buffer_free(&known);
}

static model *create_family(const json_t *config, kaon_error *err) {
    const char *type = "";
    const json_t *quantisation = model_quantisation(config), *text = json_member(config, "text_config");
    if (!json_get_string(config, "model_type", &type, err) ||
        (quantisation && !quantisation_check(quantisation, err)))
        return NULL;
    for (int i = 0; i < COUNT_OF(families); i++) {
        if (strcmp(type, families[i].model_type) != 0)
            continue;
        model *m = families[i].create(config, text ? text : config, err);
        if (m)
            m->family = families[i].model_type;
        return m;
    }
    refuse_type(type, err);
    return NULL;
}

model *model_create(const json_t *config, kaon_error *err) {
    model *m = create_family(config, err);
    if (!m)
        error_prefix(err, "config.json");
    return m;
}
