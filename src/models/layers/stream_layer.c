#include "models/layers/stream_layer.h"

#include <math.h>
#include <stdio.h>

static const float *bind_site_floats(binder *b, const char *block, const char *name, int32_t rows,
                                     int32_t cols, float mean, float spread) {
    char tensor[32];
    snprintf(tensor, sizeof tensor, "hc_%s_%s", block, name);
    return bind_upload(b, bind_floats(b, tensor, rows, cols, mean, spread), (int64_t)rows * cols);
}

static stream_site bind_site(binder *b, const stream_layer_config *c, const char *block, const char *norm) {
    int32_t width = N_STREAMS * c->hidden;
    stream_site site = {.rms_eps = c->norm.eps, .eps = c->stream_eps, .n_rounds = c->n_rounds};
    site.projection = bind_site_floats(b, block, "fn", N_STREAM_LOGITS, width, 0, sqrtf(3.0f / (float)width));
    site.bias = bind_site_floats(b, block, "base", N_STREAM_LOGITS, 1, 0, 0.5f);
    site.scales = bind_site_floats(b, block, "scale", 3, 1, 0.5f, 0.1f);
    site.norm = bind_norm(b, norm, c->hidden, c->norm);
    /* Every step reads the projection, as it does a matrix. */
    b->counts.body_bytes += (int64_t)N_STREAM_LOGITS * width * (int64_t)sizeof(float);
    b->counts.body_wide_values += (int64_t)N_STREAM_LOGITS * width;
    return site;
}

void stream_layer_bind(stream_layer *layer, binder *b, const stream_layer_config *c) {
    layer->attention_site = bind_site(b, c, "attn", "attn_norm.weight");
    window_bind(&layer->attention, b, &c->window, c->hidden, c->norm);
    layer->moe_site = bind_site(b, c, "ffn", "ffn_norm.weight");
    moe_bind(&layer->moe, b, &c->moe, c->hidden, c->unit, c->norm);
}

residual_streams stream_layer_bind_streams(binder *b, int32_t hidden) {
    residual_streams s;
    s.values = bind_rows(b, ROWS_PLAIN, b->sizes.max_rows, N_STREAMS * hidden);
    s.weights = bind_rows(b, ROWS_SCORES, b->sizes.max_rows, N_STREAM_WEIGHTS);
    return s;
}

stream_scratch stream_layer_bind_scratch(binder *b, const stream_layer_config *c) {
    stream_scratch s = {.streams = stream_layer_bind_streams(b, c->hidden)};
    if (b->device && !b->failed && b->device->ops->prepare_streams)
        b->failed = !b->device->ops->prepare_streams(b->device, c->hidden, b->err);
    s.normed = bind_rows(b, ROWS_INPUT, b->sizes.max_rows, c->hidden);
    s.update = bind_rows(b, ROWS_PRODUCT, b->sizes.max_rows, c->hidden);
    s.attention = window_bind_scratch(b, &c->window);
    s.moe = moe_bind_scratch(b, &c->moe, c->hidden);
    return s;
}

void stream_layer_forward(device *d, const stream_layer *layer, stream_scratch *s, activation *pending,
                          row_set set) {
    int32_t n_rows = set.rows->n_rows;
    d->ops->read_streams(d, s->normed, window_feeds(&layer->attention), &s->streams, pending,
                         &layer->attention_site, n_rows);
    window_forward(d, s->update, s->normed, &layer->attention, &s->attention, set);
    d->ops->read_streams(d, s->normed, moe_feeds(&layer->moe), &s->streams, s->update, &layer->moe_site,
                         n_rows);
    moe_forward(d, s->update, s->normed, &layer->moe, &s->moe, set.rows);
}
