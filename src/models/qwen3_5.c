/* Qwen3.5, 3.6 and 3.8: three Gated DeltaNet layers to each gated attention layer, and zero-centred norms.
 * The larger ones have experts in every layer. */
#include "models/families.h"
#include "models/layers/decoder.h"

static const decoder_config traits = {
    .norm = {.eps = 1e-6f, .zero_centred = true},
    .max_positions = 32768,
    .nesting = NESTED_IN_MODEL,
    .skipped = {"model.visual.*", "visual.*"},
    .mixer.attention = {.head_dim = 256,
                        .normed = true,
                        .gated = true,
                        .rope = {.theta = 10000, .share = 0.25}},
    .mtp = {.prefix = "mtp.",
            .layer = "layers.0.",
            .joiner = "fc",
            .embedding_norm = "pre_fc_norm_embedding.weight",
            .hidden_norm = "pre_fc_norm_hidden.weight",
            .last_norm = "norm.weight",
            .n_layers = 1},
};

static bool read_layer_types(decoder_config *c, const json_t *text, kaon_error *err) {
    bool is_full[MAX_LAYERS];
    int32_t interval = 4;
    if (!json_get_int(text, "full_attention_interval", 1, MAX_LAYERS, &interval, err))
        return false;
    for (int i = 0; i < c->n_layers; i++)
        is_full[i] = (i + 1) % interval == 0;
    if (!decoder_read_layer_list(is_full, c, text, "layer_types", "linear_attention", "full_attention", err))
        return false;
    for (int i = 0; i < c->n_layers; i++)
        c->layers[i].mixer = is_full[i] ? MIXER_ATTENTION : MIXER_DELTA;
    return true;
}

static bool read_config(decoder_config *c, const json_t *config, const json_t *text, kaon_error *err) {
    return decoder_read_attention_config(c, config, text, err) && read_layer_types(c, text, err) &&
           delta_read_config(&c->mixer.delta, text, err) &&
           config_expect_flag(text, "attn_output_gate", true, err) &&
           json_get_int(text, "mtp_num_hidden_layers", 0, MAX_LAYERS, &c->mtp.n_layers, err) &&
           config_expect_flag(text, "mtp_use_dedicated_embeddings", false, err);
}

model *qwen3_5_create(const json_t *config, const json_t *text, kaon_error *err) {
    decoder_config c = traits;
    return read_config(&c, config, text, err) ? decoder_create(&c, err) : NULL;
}

model *qwen3_5_moe_create(const json_t *config, const json_t *text, kaon_error *err) {
    decoder_config c = traits;
    c.moe = (moe_config){.names = {"mlp", "shared_expert", "gate_proj", "up_proj", "down_proj"},
                         .gates_shared = true,
                         .scale = 1};
    return read_config(&c, config, text, err) && decoder_read_experts(&c, text, 0, err)
               ? decoder_create(&c, err)
               : NULL;
}
