#include "window_reference.h"

#include "host_twin.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

enum { N_TEXT_ROWS = N_TEXTS * TEXT_LENGTH, GPU_HEADS_JUDGED = 8 };

static void draw_settled(float *input, double *made, const window_reference *r, uint64_t *seed,
                         int32_t position, bool is_key) {
    const window_layer *layer = &r->layer;
    exact_row row;
    do {
        float *drawn = random_floats(++*seed, layer->width, 0, 3);
        if (r->c->rounds_as_trained && !is_key)
            round_through(drawn, DT_BF16, layer->width);
        memcpy(input, drawn, (size_t)layer->width * sizeof *input);
        free(drawn);
        row = exact_row_of(input, layer->width, r->c->rounds_as_trained);
        if (is_key)
            exact_norm(&row, &layer->key_norm);
        exact_turn(&row, &layer->rotation, position);
        exact_pack(&row, is_key ? layer->packing : PACKED_F32);
    } while (row.is_unsettled);
    memcpy(made, row.values, (size_t)layer->width * sizeof *made);
}

static window_layer layer_for(device *d, const window_case *c) {
    float *sinks = random_floats(5, c->n_heads, 1, 3);
    /* One sink takes nothing, and one all. */
    sinks[c->n_heads / 2] = 200;
    sinks[0] = -200;
    /* It leaves results about the least scale of their FP8 form. */
    if (c->n_heads > 4)
        sinks[1] = 14;
    window_layer layer = {.n_heads = c->n_heads,
                          .width = c->width,
                          .window = c->window,
                          .key_norm = seeded_norm(d, 6, c->width),
                          .rotation = falling_rotation(d, c->rotary_dim),
                          .sinks = to_device(d, sinks, c->n_heads * (int64_t)sizeof *sinks),
                          .packing = c->packing,
                          .n_ring_rows = c->window + SCRIPT_DECODE_ROWS - 1,
                          .ring_offset = 48};
    free(sinks);
    return layer;
}

window_reference window_reference_for(const window_case *c) {
    int64_t width = c->width, n_keys = N_TEXT_ROWS, n_queries = n_keys * c->n_heads;
    window_reference r = {.c = c,
                          .owner = open_cpu((device_options){.threads = 1}),
                          .key_inputs = random_floats(0, n_keys * (KEY_COLUMN + width), NAN, 0),
                          .query_inputs = malloc((size_t)(n_queries * width) * sizeof(float)),
                          .keys = malloc((size_t)(n_keys * width) * sizeof(double)),
                          .queries = malloc((size_t)(n_queries * width) * sizeof(double)),
                          .pooled = random_floats(7, N_POOLED_ROWS * width, 0, 2)};
    r.layer = layer_for(r.owner, c);
    bool on_gpu = tests_a_gpu();
    r.weight_doubt = on_gpu ? 0x1p-12 : 0;
    r.head_step = on_gpu ? ceil_div(c->n_heads, GPU_HEADS_JUDGED) : 1;
    uint64_t seed = 100;
    for (int64_t i = 0; i < n_keys; i++)
        draw_settled(r.key_inputs + i * (KEY_COLUMN + width) + KEY_COLUMN, r.keys + i * width, &r, &seed,
                     i % TEXT_LENGTH, true);
    for (int64_t i = 0; i < n_queries; i++)
        draw_settled(r.query_inputs + i * width, r.queries + i * width, &r, &seed,
                     i / c->n_heads % TEXT_LENGTH, false);
    for (float *row = r.pooled; row < r.pooled + N_POOLED_ROWS * width; row += width) {
        exact_row packed = exact_row_of(row, c->width, false);
        exact_pack(&packed, c->pooled_packing);
        for (int32_t i = 0; i < width; i++)
            row[i] = (float)packed.values[i];
    }
    return r;
}

void window_reference_free(window_reference *r) {
    r->owner->ops->close(r->owner);
    free(r->key_inputs);
    free(r->query_inputs);
    free(r->keys);
    free(r->queries);
    free(r->pooled);
}

/* Returns how many there are. */
static int32_t gather_keys(double *keys, const window_reference *r, const window_view *view) {
    int64_t width = r->layer.width;
    for (int32_t p = view->first; p < view->end; p++)
        for (int64_t i = 0; i < width; i++)
            *keys++ = view->is_zero[p] ? 0 : r->keys[(view->text * TEXT_LENGTH + p) * width + i];
    for (int32_t k = 0; k < view->n_chosen; k++)
        for (int64_t i = 0; i < width; i++)
            *keys++ = r->pooled[view->chosen[k] * width + i];
    return view->end - view->first + view->n_chosen;
}

static exact_row attend(const window_reference *r, const double *query, double sink, const double *keys,
                        int32_t n_keys) {
    int32_t width = r->layer.width;
    exact_row row = {.width = width, .rounds_as_trained = r->c->rounds_as_trained};
    /* Keys are about 1 in size. A score of up to 8 sums `width` rounded terms, and a weight errs by as much
     * as its score. */
    double total = exp(sink), size = 0, share = 8 * sqrt(width) * 0x1p-24;
    for (int32_t k = 0; k < n_keys; k++, keys += width) {
        double score = 0;
        for (int32_t i = 0; i < width; i++)
            score += query[i] * keys[i];
        double weight = exp(score / sqrt(width));
        total += weight;
        size += weight;
        double doubt = r->weight_doubt * weight;
        if (row.rounds_as_trained) {
            double reach = doubt + share * weight;
            doubt += nearest_bf16(weight + reach) - nearest_bf16(weight - reach);
            weight = nearest_bf16(weight);
        }
        for (int32_t i = 0; i < width; i++) {
            row.values[i] += weight * keys[i];
            row.doubts[i] += doubt * fabs(keys[i]);
        }
    }
    /* FP32 flushes what is below 1e-38. */
    for (int32_t i = 0; i < width; i++) {
        row.values[i] /= total;
        row.doubts[i] = (share * size + row.doubts[i]) / total + 1e-37;
    }
    return row;
}

void judge_window_row(const window_reference *r, const window_view *view, const float *got) {
    const window_layer *layer = &r->layer;
    int64_t width = layer->width, first_head = (view->text * TEXT_LENGTH + view->position) * layer->n_heads;
    double *keys = calloc((size_t)((view->end - view->first + view->n_chosen) * width), sizeof *keys);
    int32_t n_keys = gather_keys(keys, r, view);
    for (int32_t h = view->position % r->head_step; h < layer->n_heads; h += r->head_step) {
        exact_row want = attend(r, r->queries + (first_head + h) * width, layer->sinks[h], keys, n_keys);
        exact_round(&want);
        exact_turn(&want, &layer->rotation, -view->position);
        judge_row(got + h * width, &want, "a head", view->position);
    }
    free(keys);
}
