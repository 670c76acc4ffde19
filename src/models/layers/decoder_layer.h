/* One pre-norm layer: a mixer, and then a feed-forward network or a mixture of experts. */
#pragma once
#include "models/layers/decoder_config.h"
#include "models/layers/residual.h"

typedef struct {
    residual_site mixer_site, ffn_site;
    mixer_block mixer;
    bool has_experts;
    ffn_block ffn;
    moe_block moe;
} decoder_layer;

/* All layers of a stack share it. */
typedef struct {
    activation *residual, *normed, *update;
    ffn_scratch ffn;
    moe_scratch moe;
    mixer_scratch mixer;
} layer_scratch;

decoder_layer decoder_layer_create(layer_kind kind);
void decoder_layer_bind(decoder_layer *layer, binder *b, const decoder_config *c);
/* All but the mixer's. */
layer_scratch decoder_layer_bind_scratch(binder *b, const decoder_config *c);
/* Adds `pending`, unless it is NULL, to the residual first. Leaves its own last sum pending in s->update. */
void decoder_layer_forward(device *d, const decoder_layer *layer, const layer_scratch *s, activation *pending,
                           const batch *b);
