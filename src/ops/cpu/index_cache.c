/* The indexer's paged keys. */
#include "ops/cpu/indexer.h"
#include "ops/cpu/rotation.h"
#include "ops/cpu/simd.h"

#include <math.h>
#include <string.h>

#define KEY_FLOOR 1e-4f

float index_scale(const float *values, int32_t count, float least) {
    float largest = largest_size(values, count, least);
    if (isnan(largest))
        return NAN;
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

static int64_t key_offset(const index_layer *layer, int64_t place) {
    return place * layer->head_dim * stored_bytes(layer->cache_type);
}

static int64_t scale_offset(const device *d, const index_layer *layer, int64_t place) {
    return key_offset(layer, page_places(context_size(d))) + place * (int64_t)sizeof(float);
}

typedef struct {
    const device *d;
    activation *keys;
    const index_layer *layer;
    const batch *b;
} write_job;

static void write_key(const void *context, int32_t row) {
    const write_job *job = context;
    const step_seq *seq = seq_of_row(job->b, row);
    int32_t position = keys_seen(seq, row) - 1;
    if (seq->seat < 0 || !stores_position(job->d, position))
        return;
    const index_layer *layer = job->layer;
    int32_t place = place_in_page(position, context_size(job->d));
    float key[MAX_INDEX_DIM] = {0};
    rotation turn;
    find_rotation(&turn, position, layer->inv_freq, turned_dims(layer), layer->rotary_scale);
    layer_norm(key, row_of(job->keys, row), layer);
    rotate_pairs(key, &turn, turned_dims(layer));
    char *page = page_holding(job->b, seq, layer, position);
    if (layer->cache_type == DT_FP8) {
        float scale = index_scale(key, layer->head_dim, KEY_FLOOR);
        fp8_quantise((uint8_t *)page + key_offset(layer, place), key, scale, layer->head_dim);
        memcpy(page + scale_offset(job->d, layer, place), &scale, sizeof scale);
    } else {
        dtype_from_float(page + key_offset(layer, place), key, layer->cache_type, layer->head_dim);
    }
}

void write_index_keys(device *d, activation *keys, const index_layer *layer, const batch *b) {
    for_each_row(d, b->n_rows, CACHED_ROW_COST, write_key, &(write_job){d, keys, layer, b});
}

static void widen_places(float *keys, const device *d, const char *page, const index_layer *layer,
                         int32_t first, int32_t count) {
    int32_t dim = layer->head_dim;
    if (layer->cache_type == DT_F32)
        widen(keys, page + key_offset(layer, first), count * dim, DT_F32, 1);
    else if (layer->cache_type == DT_BF16)
        widen(keys, page + key_offset(layer, first), count * dim, DT_BF16, 1);
    const char *scales = page + scale_offset(d, layer, first);
    for (int64_t i = 0; layer->cache_type == DT_FP8 && i < count; i++) {
        float scale;
        memcpy(&scale, scales + i * (int64_t)sizeof scale, sizeof scale);
        widen(keys + i * dim, page + key_offset(layer, first + i), dim, DT_FP8, scale);
    }
}

/* A rank scores all that it stores of a page, or none of it. */
void widen_index_keys(float *keys, const device *d, const batch *b, const wave_row *row,
                      const index_layer *layer, int32_t first, int32_t end) {
    for (int32_t at = first, count; at < end; at += count) {
        int32_t position = part_position(&row->keys, at);
        count = min_int(ceil_div(PAGE_TOKENS - position % PAGE_TOKENS, context_size(d)), end - at);
        widen_places(keys + (int64_t)(at - first) * layer->head_dim, d,
                     page_holding(b, row->seq, layer, position), layer,
                     place_in_page(position, context_size(d)), count);
    }
}
