/* The pre-norm decoder that the dense families share: each layer is a mixer and a SwiGLU network. */
#pragma once
#include "models/layers/attention.h"
#include "models/layers/config.h"
#include "models/layers/delta_net.h"

enum { MAX_LAYERS = 512 };

typedef struct {
    int32_t vocab_size, hidden, inner, n_layers, n_mtp_layers, max_positions;
    bool tied;   /* the embedding is also the output head */
    bool nested; /* the text model is one part of a larger one */
    norm_style norm;
    attention_config attention;
    delta_config delta;
    bool is_delta[MAX_LAYERS];
} decoder_config;

typedef struct {
    bool is_delta;
    rms_norm mixer_norm, ffn_norm;
    attention_block attention;
    delta_block delta;
    const matrix *gate_up, *down;
} decoder_layer;

typedef struct {
    activation *residual, *normed, *update;
    activation *gate_up, *inner;
    activation *picked, *head_input; /* the rows that get logits, before and after the last norm */
    attention_scratch attention;
    delta_scratch delta;
} decoder_scratch;

typedef struct {
    model base;
    decoder_config config;
    const matrix *embedding, *head;
    rms_norm final_norm;
    decoder_scratch scratch; /* after forward, `normed` holds every row's final hidden state */
    decoder_layer layers[];
} decoder;

/* *c holds the family's defaults and traits. */
bool decoder_read_config(decoder_config *c, const json_t *config, const json_t *text, kaon_error *err);
decoder *decoder_create(const decoder_config *c, const model_ops *ops);

extern const model_ops decoder_ops;
void decoder_declare_caches(model *base, cache_layout *layout);
void decoder_bind(model *base, binder *b);
void decoder_forward(model *base, device *d, const batch *b);
void decoder_fold_records(model *base, device *d, char *slot, int32_t n_records);
void decoder_free(model *base);

/* For drafters, which are built of the same layers. */
void decoder_layer_bind(decoder_layer *layer, binder *b, const decoder_config *c);
/* Adds `pending`, unless it is NULL, to the residual first. Leaves its own last sum pending in s->update. */
void decoder_layer_forward(device *d, const decoder_layer *layer, const decoder_scratch *s,
                           activation *pending, const batch *b);
/* Ends a stack of layers: all rows' norm goes to s->normed. Returns where that of the picked rows is, as the
 * head reads it, or NULL if there are none. */
activation *decoder_finish(device *d, const decoder *m, const decoder_scratch *s, const rms_norm *last_norm,
                           int32_t n_rows, const int32_t *picked_rows, int32_t n_picked);
