/* Qwen3.5, 3.6 and 3.8: three Gated DeltaNet layers to each gated attention layer, and zero-centred norms. */
#include "models/families.h"
#include "models/layers/mtp.h"

#include <string.h>

static bool read_layer_types(decoder_config *c, const json_t *text, kaon_error *err) {
    const json_t *types = json_member(text, "layer_types");
    int32_t interval = 4;
    if (!json_get_int(text, "full_attention_interval", 1, MAX_LAYERS, &interval, err))
        return false;
    /* A longer list is fine, so that an override of num_hidden_layers alone cuts a model short. */
    if (types && json_array_size(types) < (size_t)c->n_layers)
        return refuse(err, "layer_types must list all %d layers", c->n_layers);
    for (int i = 0; i < c->n_layers; i++) {
        const char *type = json_string_value(json_array_get(types, (size_t)i));
        c->is_delta[i] = types ? type && strcmp(type, "linear_attention") == 0 : (i + 1) % interval != 0;
        if (types && !c->is_delta[i] && !(type && strcmp(type, "full_attention") == 0))
            return refuse(err, "layer_types[%d] must be linear_attention or full_attention", i);
    }
    return true;
}

static void bind(model *m, binder *b) {
    decoder_bind(m, b);
    bind_skip(b, "model.visual.*");
    bind_skip(b, "visual.*");
}

static const model_ops ops = {decoder_declare_caches, bind,         decoder_forward,
                              decoder_fold_records,   decoder_free, mtp_create};

model *qwen3_5_create(const json_t *config, const json_t *text, kaon_error *err) {
    decoder_config c = {
        .norm = {.eps = 1e-6f, .zero_centred = true},
        .max_positions = 32768,
        .n_mtp_layers = 1,
        .attention = {.head_dim = 256,
                      .normed = true,
                      .gated = true,
                      .rope = {.theta = 10000, .share = 0.25}},
    };
    if (!decoder_read_config(&c, config, text, err) || !read_layer_types(&c, text, err) ||
        !delta_read_config(&c.delta, text, err) || !config_expect_flag(text, "attn_output_gate", true, err) ||
        !json_get_int(text, "mtp_num_hidden_layers", 0, MAX_LAYERS, &c.n_mtp_layers, err) ||
        !config_expect_flag(text, "mtp_use_dedicated_embeddings", false, err))
        return NULL;
    decoder *m = decoder_create(&c, &ops);
    m->base.draft_prefix = MTP_PREFIX;
    return &m->base;
}
