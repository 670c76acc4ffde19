/* Many heads against keys that they all share. A head keeps to its own lane of a strip, so its results do not
 * depend on which others run with it. */
#pragma once
#include "ops/cpu/cpu.h"
#include "ops/cpu/strip_product.h"

enum { SOFTMAX_KEYS = 64, MAX_SOFTMAX_HEADS = 96 };

typedef struct {
    float *values; /* [n_heads / STRIP, rounded up][width][STRIP] */
    int32_t n_heads, width;
} head_strips;

/* Keys as floats, row_stride(width) apart. */
typedef struct {
    float *values;
    int32_t count;
} key_block;

static inline int64_t head_strip_floats(int32_t n_heads, int32_t width) {
    return (int64_t)round_up(n_heads, STRIP) * width;
}

/* Gives zeros to the lanes past the last head. */
void clear_spare_lanes(const head_strips *strips);
void set_head(const head_strips *strips, int32_t head, const float *values, float scale);
/* out[key * out_stride + head], for the spare lanes too. */
void multiply_heads(float *out, int64_t out_stride, const head_strips *strips, const key_block *keys);

/* A running softmax over keys whose first columns are their values. */
typedef struct {
    head_strips queries;
    int32_t value_width;
    bool rounds_weights; /* e^score to BF16, where it multiplies the values; the totals take it whole */
    float *sums;         /* [n_heads][row_stride(value_width)] of the values times e^(score - largest) */
    float largest[MAX_SOFTMAX_HEADS], totals[MAX_SOFTMAX_HEADS];
} running_softmax;

/* Unless `sinks` is NULL, each head starts with one logit that has no value. */
void begin_softmax(running_softmax *s, const float *sinks);
/* Up to SOFTMAX_KEYS at a time. */
void add_to_softmax(running_softmax *s, const key_block *keys);
/* Turns the head's sums into its result. */
float *finish_softmax(const running_softmax *s, int32_t head);
