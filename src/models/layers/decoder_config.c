#include "models/layers/decoder_config.h"

#include <string.h>

bool decoder_read_config(decoder_config *c, const json_t *config, const json_t *text, kaon_error *err) {
    if (text == config)
        c->nesting = NESTED_NOT;
    return config_size(text, "vocab_size", 400000, &c->vocab_size, err) &&
           config_size(text, "hidden_size", 20480, &c->hidden, err) &&
           json_get_int(text, "intermediate_size", 1, 1 << 18, &c->inner, err) &&
           config_size(text, "num_hidden_layers", MAX_LAYERS, &c->n_layers, err) &&
           config_size(text, "max_position_embeddings", 1 << 24, &c->max_positions, err) &&
           json_get_float(text, "rms_norm_eps", 1e-30, 1, &c->norm.eps, err) &&
           json_get_bool(text, "tie_word_embeddings", &c->tied, err) &&
           json_get_bool(config, "tie_word_embeddings", &c->tied, err) &&
           config_expect_flag(text, "mlp_bias", false, err) &&
           ffn_read_unit(&c->unit, text, c->allows_situ, err);
}

bool decoder_read_attention_config(decoder_config *c, const json_t *config, const json_t *text,
                                   kaon_error *err) {
    return decoder_read_config(c, config, text, err) &&
           attention_read_config(&c->mixer.attention, text, c->hidden, c->max_positions, err);
}

bool decoder_read_layer_list(bool *is_other, const decoder_config *c, const json_t *text, const char *key,
                             const char *one, const char *other, kaon_error *err) {
    const json_t *list = json_member(text, key);
    /* A longer list is fine, so that an override of num_hidden_layers alone cuts a model short. */
    if (list && json_array_size(list) < (size_t)c->n_layers)
        return refuse(err, "%s must list all %d layers", key, c->n_layers);
    for (int i = 0; list && i < c->n_layers; i++) {
        const char *name = json_string_value(json_array_get(list, (size_t)i));
        is_other[i] = name && strcmp(name, other) == 0;
        if (!is_other[i] && !(name && strcmp(name, one) == 0))
            return refuse(err, "%s[%d] must be %s or %s", key, i, one, other);
    }
    return true;
}

bool decoder_read_experts(decoder_config *c, const json_t *text, int32_t n_dense, kaon_error *err) {
    bool is_sparse[MAX_LAYERS];
    if (!moe_read_config(&c->moe, text, err) || !config_expect_size(text, "moe_layer_freq", 1, err) ||
        !json_get_int(text, "first_k_dense_replace", 0, MAX_LAYERS, &n_dense, err))
        return false;
    if (json_array_size(json_member(text, "mlp_only_layers")))
        return refuse(err, "mlp_only_layers is not supported");
    for (int i = 0; i < c->n_layers; i++)
        is_sparse[i] = i >= n_dense;
    if (!decoder_read_layer_list(is_sparse, c, text, "mlp_layer_types", "dense", "sparse", err))
        return false;
    for (int i = 0; i < c->n_layers; i++)
        c->layers[i].has_experts = is_sparse[i];
    c->mtp.kind.has_experts = true;
    return true;
}
