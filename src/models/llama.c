/* Llama, and the models that use its layout, such as SmolLM2: attention in every layer. */
#include "models/families.h"
#include "models/layers/decoder.h"

model *llama_create(const json_t *config, const json_t *text, kaon_error *err) {
    decoder_config c = {.norm.eps = 1e-6f, .max_positions = 2048, .mixer.attention.rope.theta = 10000};
    return decoder_read_attention_config(&c, config, text, err) ? decoder_create(&c, err) : NULL;
}
