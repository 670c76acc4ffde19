#include "ops/cpu/head_strips.h"

#include <assert.h>
#include <math.h>
#include <string.h>

static_assert(MAX_SOFTMAX_HEADS % STRIP == 0, "heads are padded to whole strips");

static float *strip_holding(const head_strips *strips, int64_t head) {
    return strips->values + head / STRIP * strips->width * STRIP;
}

void clear_spare_lanes(const head_strips *strips) {
    if (strips->n_heads % STRIP)
        memset(strip_holding(strips, strips->n_heads), 0, (size_t)strips->width * STRIP * sizeof(float));
}

void set_head(const head_strips *strips, int32_t head, const float *values, float scale) {
    float *lane = strip_holding(strips, head) + head % STRIP;
    for (int64_t i = 0; i < strips->width; i++)
        lane[i * STRIP] = values[i] * scale;
}

void multiply_heads(float *out, int64_t out_stride, const head_strips *strips, const key_block *keys) {
    for (int32_t head = 0; head < strips->n_heads; head += STRIP) {
        strip_product p = {.out = out + head,
                           .out_stride = out_stride,
                           .factors = keys->values,
                           .factor_stride = row_stride(strips->width),
                           .factor_step = 1,
                           .strip = (const char *)strip_holding(strips, head),
                           .strip_stride = STRIP,
                           .depth = strips->width,
                           .ahead = sizeof(float) * 8 * STRIP};
        multiply_strip(&p, keys->count, DT_F32);
    }
}

void begin_softmax(running_softmax *s, const float *sinks) {
    for (int32_t head = 0; head < MAX_SOFTMAX_HEADS; head++) {
        bool has_sink = sinks && head < s->queries.n_heads;
        s->largest[head] = has_sink ? sinks[head] : -INFINITY;
        s->totals[head] = has_sink ? 1 : 0;
    }
    memset(s->sums, 0, (size_t)(s->queries.n_heads * row_stride(s->value_width)) * sizeof *s->sums);
}

/* A weight times this is e^score but for a power of two, which changes no rounding. */
static vec mantissa_of_exp(vec largest) {
    vec exponent = largest * splat((float)M_LOG2E);
    return exp_lanes((exponent - _mm256_floor_ps(exponent)) * splat((float)M_LN2));
}

static void round_weights(float (*weights)[MAX_SOFTMAX_HEADS], int head, int n_keys, vec largest) {
    vec factor = mantissa_of_exp(largest);
    float scaled[SOFTMAX_KEYS * LANES];
    for (int64_t k = 0; k < n_keys; k++)
        store(scaled + k * LANES, load(weights[k] + head) * factor);
    round_to_bf16(scaled, n_keys * LANES);
    for (int64_t k = 0; k < n_keys; k++)
        store(weights[k] + head, load(scaled + k * LANES) / factor);
}

/* Turns the scores of LANES heads into weights, and returns how much of their earlier sums stays. */
static vec weigh_scores(running_softmax *s, float (*scores)[MAX_SOFTMAX_HEADS], int head, int n_keys) {
    vec earlier = load(s->largest + head), largest = earlier, total = splat(0);
    for (int k = 0; k < n_keys; k++)
        largest = _mm256_max_ps(largest, load(scores[k] + head));
    for (int k = 0; k < n_keys; k++) {
        vec weights = exp_lanes(load(scores[k] + head) - largest);
        store(scores[k] + head, weights);
        total += weights;
    }
    if (s->rounds_weights)
        round_weights(scores, head, n_keys, largest);
    vec kept = exp_lanes(earlier - largest);
    store(s->totals + head, multiply_add(load(s->totals + head), kept, total));
    store(s->largest + head, largest);
    return kept;
}

void add_to_softmax(running_softmax *s, const key_block *keys) {
    _Alignas(CACHE_LINE) float scores[SOFTMAX_KEYS][MAX_SOFTMAX_HEADS], kept[MAX_SOFTMAX_HEADS];
    multiply_heads(scores[0], MAX_SOFTMAX_HEADS, &s->queries, keys);
    for (int head = 0; head < s->queries.n_heads; head += LANES)
        store(kept + head, weigh_scores(s, scores, head, keys->count));
    for (int32_t i = 0; i < s->value_width; i += STRIP) {
        strip_product p = {.out = s->sums + i,
                           .out_stride = row_stride(s->value_width),
                           .kept = kept,
                           .factors = scores[0],
                           .factor_stride = 1,
                           .factor_step = MAX_SOFTMAX_HEADS,
                           .strip = (const char *)(keys->values + i),
                           .strip_stride = row_stride(s->queries.width),
                           .depth = keys->count,
                           .ahead = sizeof(float) * STRIP};
        multiply_strip(&p, s->queries.n_heads, DT_F32);
    }
}

float *finish_softmax(const running_softmax *s, int32_t head) {
    float *sums = s->sums + head * row_stride(s->value_width);
    for (int32_t i = 0; i < s->value_width; i += LANES)
        store(sums + i, load(sums + i) / splat(s->totals[head]));
    return sums;
}
