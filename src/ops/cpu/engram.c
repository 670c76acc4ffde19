/* Engram: a token's n-grams are hashed to rows of a table, which each stream takes in through a gate. */
#include "ops/cpu/simd.h"
#include "ops/cpu/window.h"
#include "ops/host_table.h"

#include <assert.h>
#include <math.h>

host_table *cpu_load_host_table(device *d, const stored_tensor *values, const stored_tensor *scales,
                                int64_t n_rows, int32_t width, kaon_error *err) {
    return table_open(d, cpu_alloc_zeroed, values, scales, n_rows, width, err);
}

typedef struct {
    const ngram_history *history;
    const batch *b;
    slot_ring ring;
} class_job;

static void class_of_row(void *to, const void *context, int32_t row) {
    const class_job *job = context;
    *(int32_t *)to = job->history->classes[job->b->tokens[row]];
}

static void recall_class(int32_t *to, const class_job *job, int32_t row, int32_t back) {
    const step_seq *seq = seq_of_row(job->b, row);
    int32_t position = position_of_row(job->b, row) - back;
    if (seq->seat < 0 || position < 0)
        *to = job->history->pad_class;
    else if (position >= seq->position)
        class_of_row(to, job, row - back);
    else
        *to = *(const int32_t *)ring_row_at(job->b, &job->ring, seq->slot, position);
}

void cpu_recall_classes(device *d, int32_t *ngrams, const ngram_history *history, const batch *b) {
    class_job job = {
        history, b, {history->ring_offset, sizeof(int32_t), history->n_ring_rows, history->longest - 1}};
    for (int32_t row = 0; row < b->n_rows; row++)
        for (int32_t back = 0; back < history->longest; back++)
            recall_class(ngrams++, &job, row, back);
    write_rings(d, &job.ring, NULL, b, class_of_row, &job);
    cpu_op_done(d, "recall_classes");
}

typedef struct {
    const device *d;
    const engram_layer *layer;
    const int32_t *table_rows;
    activation *rows;
    unsigned feeds;
    const residual_streams *s;
} engram_job;

static void hash_ngrams(int32_t *table_rows, const int32_t *classes, const engram_layer *layer) {
    uint64_t hash = (uint64_t)classes[0] * (uint64_t)layer->multipliers[0];
    int64_t first = 0;
    for (int32_t column = 0; column < layer->n_columns; column++) {
        int32_t back = 1 + column / layer->n_heads;
        if (column % layer->n_heads == 0)
            hash ^= (uint64_t)classes[back] * (uint64_t)layer->multipliers[back];
        table_rows[column] = (int32_t)(first + (int64_t)(hash % (uint64_t)layer->primes[column]));
        first += layer->primes[column];
    }
}

static void ask_for_rows(const void *context, int32_t row) {
    const engram_job *job = context;
    for (int64_t column = 0, n_columns = job->layer->n_columns; column < n_columns; column++)
        table_ask_for_row(job->layer->table, job->table_rows[row * n_columns + column]);
}

void cpu_fetch_engrams(device *d, int32_t *table_rows, const int32_t *ngrams, const engram_layer *layer,
                       int32_t n_rows) {
    int32_t longest = 1 + layer->n_columns / layer->n_heads;
    for (int64_t row = 0; row < n_rows; row++)
        hash_ngrams(table_rows + row * layer->n_columns, ngrams + row * longest, layer);
    table_age_requests(layer->table);
    for_each_row(d, n_rows, layer->n_columns * layer->table->width, ask_for_rows,
                 &(engram_job){.layer = layer, .table_rows = table_rows});
    cpu_op_done(d, "fetch_engrams");
}

static void read_table_row(float *out, const host_table *table, int64_t row) {
    int64_t n_groups = table->width / MX_GROUP;
    for (int64_t group = row * n_groups; group < (row + 1) * n_groups; group++, out += MX_GROUP) {
        uint8_t codes[MX_GROUP], scale;
        table_copy_groups(codes, &scale, table, group, 1);
        for (int i = 0; i < MX_GROUP; i += LANES)
            store(out + i, whole_fp8(load_stored((const char *)codes, i, DT_FP8)) * splat(mx_scale(scale)));
    }
}

static void take_rows(const void *context, int32_t row) {
    const engram_job *job = context;
    const host_table *table = job->layer->table;
    for (int64_t column = 0, n_columns = job->layer->n_columns; column < n_columns; column++)
        read_table_row(row_of(job->rows, row) + column * table->width, table,
                       job->table_rows[row * n_columns + column]);
    cpu_feed_row(job->rows, job->feeds, row);
}

void cpu_take_engrams(device *d, activation *out, unsigned feeds, const int32_t *table_rows,
                      const engram_layer *layer, int32_t n_rows) {
    assert(out->width == layer->n_columns * layer->table->width);
    engram_job job = {.layer = layer, .table_rows = table_rows, .rows = out, .feeds = feeds};
    for_each_row(d, n_rows, out->width, take_rows, &job);
    cpu_op_done(d, "take_engrams");
}

static float gate_of(const float *stream, const float *key, const float *weights, int32_t width, float eps) {
    vec sums = splat(0);
    for (int32_t i = 0; i < width; i += LANES) {
        int left = width - i;
        sums = multiply_add(load_up_to(stream + i, left, 0) * load_up_to(weights + i, left, 0),
                            load_up_to(key + i, left, 0), sums);
    }
    float match = sum_lanes(sums) * inverse_rms(stream, width, eps) * inverse_rms(key, width, eps) /
                  sqrtf((float)width);
    /* Unlike fmaxf, this keeps a NaN. */
    float size = fabsf(match) < 1e-6f ? 1e-6f : fabsf(match);
    return sigmoid_of(copysignf(sqrtf(size), match));
}

static void add_to_row(const void *context, int32_t row) {
    const engram_job *job = context;
    int32_t all = job->s->values->width, width = all / N_STREAMS;
    float *streams = row_of(job->s->values, row);
    const float *keys = row_of(job->rows, row), *value = keys + all;
    for (int32_t at = 0; at < all; at += width) {
        float gate =
            gate_of(streams + at, keys + at, job->layer->gate_weights + at, width, job->layer->rms_eps);
        add_scaled(streams + at, value, gate, width);
    }
    round_as_trained(job->d, streams, all);
}

void cpu_add_engrams(device *d, const residual_streams *s, activation *in, const engram_layer *layer,
                     int32_t n_rows) {
    assert(in->width == s->values->width / N_STREAMS * (N_STREAMS + 1));
    for_each_row(d, n_rows, in->width, add_to_row, &(engram_job){.d = d, .layer = layer, .rows = in, .s = s});
    cpu_op_done(d, "add_engrams");
}
