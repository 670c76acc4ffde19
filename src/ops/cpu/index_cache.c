/* The indexer's paged keys. */
#include "ops/cpu/indexer.h"
#include "ops/cpu/rotation.h"
#include "ops/cpu/simd.h"

#include <math.h>
#include <string.h>

#define KEY_FLOOR 1e-4f

float index_scale(const float *values, int32_t count, float least) {
    float largest = least;
    for (int32_t i = 0; i < count; i++) {
        if (!isfinite(values[i]))
            return NAN;
        largest = fmaxf(largest, fabsf(values[i]));
    }
    int exponent;
    float fraction = frexpf(largest, &exponent);
    return ldexpf(1, fraction <= 448.0f / 512 ? exponent - 9 : exponent - 8);
}

SPECIALISED void widen(float *out, const char *stored, int32_t count, dtype type, float scale) {
    for (int32_t i = 0; i < count; i += LANES) {
        vec values = load_stored(stored, i, type);
        if (type == DT_FP8)
            values *= splat(scale * FP8_SHORTFALL);
        store(out + i, values);
    }
}

static void layer_norm(float *out, const float *in, const index_layer *layer) {
    float sum = 0;
    for (int32_t i = 0; i < layer->head_dim; i++)
        sum += in[i];
    for (int32_t i = 0; i < layer->head_dim; i++)
        out[i] = in[i] - sum / (float)layer->head_dim;
    normalise(out, out, &(rms_norm){layer->key_weight, layer->eps}, layer->head_dim);
    for (int32_t i = 0; i < layer->head_dim; i++)
        out[i] += layer->key_bias[i];
}

static char *page_holding(const batch *b, const step_seq *seq, const index_layer *layer, int32_t position) {
    return b->pool + b->words[seq->pages_at + position / PAGE_TOKENS] * b->page_bytes + layer->page_offset;
}

static int64_t key_offset(const index_layer *layer, int64_t token) {
    return token * layer->head_dim * stored_bytes(layer->cache_type);
}

static int64_t scale_offset(const index_layer *layer, int64_t token) {
    return key_offset(layer, PAGE_TOKENS) + token * (int64_t)sizeof(float);
}

typedef struct {
    activation *keys;
    const index_layer *layer;
    const batch *b;
} write_job;

static void write_key(const void *context, int32_t row) {
    const write_job *job = context;
    const step_seq *seq = &job->b->seqs[job->b->row_seqs[row]];
    if (seq->seat < 0)
        return;
    const index_layer *layer = job->layer;
    int32_t position = keys_seen(seq, row) - 1, token = position % PAGE_TOKENS;
    float key[MAX_INDEX_DIM] = {0};
    rotation turn;
    find_rotation(&turn, position, layer->inv_freq, turned_dims(layer), layer->rotary_scale);
    layer_norm(key, row_of(job->keys, row), layer);
    rotate_pairs(key, &turn, turned_dims(layer));
    char *page = page_holding(job->b, seq, layer, position);
    if (layer->cache_type == DT_FP8) {
        float scale = index_scale(key, layer->head_dim, KEY_FLOOR);
        fp8_quantise((uint8_t *)page + key_offset(layer, token), key, scale, layer->head_dim);
        memcpy(page + scale_offset(layer, token), &scale, sizeof scale);
    } else {
        dtype_from_float(page + key_offset(layer, token), key, layer->cache_type, layer->head_dim);
    }
}

void write_index_keys(device *d, activation *keys, const index_layer *layer, const batch *b) {
    for_each_row(d, b->n_rows, CACHED_ROW_COST, write_key, &(write_job){keys, layer, b});
}

void widen_index_keys(float *keys, const batch *b, const step_seq *seq, const index_layer *layer,
                      int32_t position, int32_t n_keys) {
    const char *page = page_holding(b, seq, layer, position);
    int32_t dim = layer->head_dim;
    if (layer->cache_type == DT_F32)
        widen(keys, page, n_keys * dim, DT_F32, 1);
    else if (layer->cache_type == DT_BF16)
        widen(keys, page, n_keys * dim, DT_BF16, 1);
    for (int64_t token = 0; layer->cache_type == DT_FP8 && token < n_keys; token++) {
        float scale;
        memcpy(&scale, page + scale_offset(layer, token), sizeof scale);
        widen(keys + token * dim, page + key_offset(layer, token), dim, DT_FP8, scale);
    }
}
