/* Qwen3: Llama's layout, with a norm on each head's queries and keys. */
#include "models/families.h"
#include "models/layers/decoder.h"

model *qwen3_create(const json_t *config, const json_t *text, kaon_error *err) {
    decoder_config c = {
        .norm.eps = 1e-6f,
        .max_positions = 32768,
        .mixer.attention = {.head_dim = 128, .normed = true, .rope.theta = 10000},
    };
    return decoder_read_attention_config(&c, config, text, err) ? decoder_create(&c, err) : NULL;
}
