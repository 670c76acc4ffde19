/* Gated DeltaNet and Kimi Delta Attention against their definitions, through scripts of steps. */
#include "base/memory.h"
#include "delta_reference.h"
#include "harness.h"

#include <math.h>
#include <string.h>

enum { N = DELTA_HEAD, HISTORY = DELTA_CONV - 1, MAX_SEQS = 20, MAX_STEPS = 5, GUARD = CACHE_ALIGNMENT };

/* What a sequence does in a step: nothing (0), a prefill of that many rows, or one of these. */
enum { DECODE = -1, PADDING = -2, PADDING_PREFILL = -3, RESTART = -4 };
enum { PADDING_PREFILL_ROWS = 67, RESTART_ROWS = 2, UNUSED_COLUMNS = 8, MAX_TEXT = 256 };

/* FP32 sums of 128 terms, over some hundreds of steps. */
#define FP32_TOLERANCE 2e-5
/* For CUDA's prefill: twice what one rounding to BF16 costs. A reference in BF16 rounds three times. */
#define CHUNKED_TOLERANCE 3.4e-3
/* Three bits of mantissa round by 2.7e-2. */
#define FP8_TOLERANCE 4e-2

/* In a step, a sequence's first n_rows leave a checkpoint. It becomes the state of another, its heir. */
typedef struct {
    int step, seq, n_rows, heir;
} bequest;

typedef struct {
    const char *name;
    int key_heads, value_heads; /* 2 and 6 unless given */
    int decode_rows;            /* 1 unless given */
    int steps[MAX_STEPS][MAX_SEQS];
    bequest checkpoints[MAX_SEQS]; /* in the order of a plan's */
    int n_rounds;    /* then so many times: the last step, which only decodes, with other rows kept */
    int n_reruns;    /* of the first step, which only prefills; each must give the same bits */
    float log_rate;  /* the middle of A_log */
    int value_shift; /* the inputs of v are multiplied by 2 to this power */
    bool alike_keys; /* all keys point nearly one way, and beta is near 1 */
    bool first_is_nan;
    bool only_fp8;
    bool replays;
    bool ragged;     /* each decode has a seeded number of rows, up to decode_rows */
    bool by_channel; /* with 2 heads unless given */
    float decay_floor;
    float bias_spread; /* of dt_bias, beyond 1 */
    int max_records;   /* the back end's unless given */
    bool one_text;     /* inputs depend on the position alone, and on the CPU so must every bit of a result */
} delta_case;

#define THREE_DECODE(rows)                                                                                   \
    .decode_rows = (rows), .steps = {{DECODE, PADDING, DECODE, DECODE}}, .n_rounds = 24, .log_rate = -3

#define ONE_TEXT_BY_EVERY_ROAD                                                                               \
    .one_text = true, .decode_rows = 4, .log_rate = -3, .n_rounds = 5,                                       \
    .checkpoints = {{0, 0, 2, 4}, {0, 0, 19, 5}},                                                            \
    .steps = {{70, DECODE, 1, 17},                                                                           \
              {0, DECODE, DECODE, 2, DECODE, 3},                                                             \
              {PADDING, DECODE, 5, DECODE, DECODE, DECODE},                                                  \
              {0, 18, DECODE, DECODE, 1, DECODE},                                                            \
              {0, DECODE, DECODE, DECODE, DECODE, DECODE}}
#define KDA .by_channel = true
#define K3_KDA KDA, .decay_floor = -5

static const delta_case cases[] = {
    {"decodes of 1 row", THREE_DECODE(1)},
    {"decodes of 2 rows", THREE_DECODE(2)},
    {"decodes of 3 rows", THREE_DECODE(3)},
    {"decodes of 4 rows", THREE_DECODE(4)},
    {"decodes of 5 rows", THREE_DECODE(5)},
    {"decodes of 6 rows", THREE_DECODE(6)},
    {"decodes of 7 rows", THREE_DECODE(7)},
    {"decodes of 8 rows", THREE_DECODE(8)},
    {"ragged decodes of up to 2 rows", THREE_DECODE(2), .ragged = true},
    {"ragged decodes of up to 4 rows", THREE_DECODE(4), .ragged = true},
    {"ragged decodes of up to 8 rows", THREE_DECODE(8), .ragged = true},
    {"replayed decodes of 1 row", THREE_DECODE(1), .replays = true},
    {"replayed decodes of 4 rows", THREE_DECODE(4), .replays = true},
    {"decodes of more rows than a skinny product has", .decode_rows = 8, .n_rounds = 4, .log_rate = -3,
     .steps = {{DECODE, DECODE, DECODE, DECODE, DECODE, DECODE, DECODE, DECODE, PADDING, DECODE}}},
    {"decodes of more heads than a GPU runs at once", .key_heads = 16, .value_heads = 48, .decode_rows = 2,
     .steps = {{DECODE, DECODE, DECODE, PADDING, DECODE, DECODE, DECODE},
               {DECODE, PADDING, DECODE, DECODE, DECODE, DECODE, PADDING, DECODE, DECODE, DECODE, DECODE,
                DECODE}},
     .log_rate = -3},
    {"one chunk", .steps = {{64}, {DECODE}}, .n_rounds = 2, .log_rate = -3},
    {"prefills shorter than the window", .log_rate = -3, .n_rounds = 3,
     .steps = {{1, 2, 3, 1}, {1, 1, 2}, {2, 1, 1}, {DECODE, DECODE, DECODE, DECODE}}},
    {"prefills of awkward sizes", .decode_rows = 4, .log_rate = -3, .n_rounds = 8,
     .steps = {{63, 65, 17, 257}, {130, 2, 128, 15}, {DECODE, DECODE, DECODE, DECODE}}},
    {"a long prefill", .key_heads = 1, .value_heads = 2, .log_rate = -5,
     .steps = {{5}, {4097, 70}, {DECODE, DECODE}}},
    {"many prefills", .key_heads = 2, .value_heads = 2, .log_rate = -3,
     .steps = {{1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, 16, 33, 48, 49, 66},
               {[0] = DECODE, [15] = DECODE, [16] = DECODE, [19] = DECODE}}},
    {"mixed steps", .decode_rows = 3, .log_rate = -3,
     .steps = {{20, 9},
               {DECODE, 30, 7, PADDING},
               {DECODE, DECODE, 100, PADDING_PREFILL, 3},
               {RESTART, DECODE, DECODE, PADDING, 1},
               {DECODE, DECODE, DECODE, 0, DECODE}}},
    {"checkpoints at awkward rows", .decode_rows = 2, .log_rate = -4,
     .steps = {{200}, {3, 1, 2, 70, 3, 1, DECODE, DECODE, 2, 5}},
     .checkpoints = {{0, 0, 1, 1},
                     {0, 0, 2, 2},
                     {0, 0, 3, 3},
                     {0, 0, 67, 4},
                     {0, 0, 128, 5},
                     {0, 0, 129, 6},
                     {0, 0, 199, 7},
                     {0, 0, 200, 8},
                     {0, 0, 200, 9}}},
    {"checkpoints that need the old window", .decode_rows = 4, .log_rate = -4,
     .steps = {{9, 1, 5}, {DECODE, 2, 40, [9] = PADDING_PREFILL}, {[3] = 4, DECODE, 4, DECODE, 1, 3}},
     .checkpoints = {{1, 1, 1, 3}, {1, 1, 2, 4}, {1, 2, 1, 5}, {1, 2, 2, 6}, {1, 2, 16, 7}, {1, 2, 17, 8}}},
    {"checkpoints in a long prefill", .key_heads = 1, .value_heads = 2, .log_rate = -5,
     .steps = {{2200, 70}, {DECODE, DECODE, 3, 3, DECODE, 3, 3, 3}},
     .checkpoints =
         {{0, 0, 1984, 2}, {0, 0, 1985, 3}, {0, 0, 1986, 4}, {0, 0, 2195, 5}, {0, 1, 64, 6}, {0, 1, 65, 7}}},
    /* A checkpoint's stores hold up the loads from shared memory, which the next chunk must not overtake. */
    {"cuda_prefills crowded by checkpoints repeat", .key_heads = 16, .value_heads = 16, .log_rate = -3,
     .n_reruns = 1000, .steps = {{214, 192, 214, 192, 400}, {[5] = 1, 1, 1, 1, 1, 1, 1}},
     .checkpoints = {{0, 0, 194, 5},
                     {0, 1, 164, 6},
                     {0, 2, 202, 7},
                     {0, 3, 133, 8},
                     {0, 4, 130, 9},
                     {0, 4, 200, 10},
                     {0, 4, 330, 11}}},
    {"prefills after folding", .decode_rows = 4, .log_rate = -4,
     .steps = {{DECODE, 30, DECODE},
               {DECODE, DECODE, 1},
               {DECODE, DECODE, DECODE},
               {2, 70, DECODE},
               {DECODE, DECODE, 5}}},
    {"nothing but padding", .steps = {{PADDING, PADDING}, {PADDING_PREFILL}}},
    {"slow decay", .decode_rows = 2, .steps = {{500}, {DECODE}}, .n_rounds = 20, .log_rate = -12},
    {"fast decay", .decode_rows = 4, .steps = {{150}, {DECODE}}, .n_rounds = 8, .log_rate = 4},
    {"decays that leave nothing", .bias_spread = 20, .log_rate = 12, .decode_rows = 4,
     .steps = {{150, DECODE}, {DECODE, DECODE}}, .n_rounds = 6},
    {"alike keys", .decode_rows = 4, .steps = {{200}, {DECODE}}, .n_rounds = 8, .log_rate = -8,
     .alike_keys = true},
    {"huge values", .steps = {{150}, {DECODE}}, .log_rate = -5, .value_shift = 11},
    {"tiny values", .steps = {{150}, {DECODE}}, .log_rate = -5, .value_shift = -9},
    {"a NaN stays in its sequence", .decode_rows = 2, .log_rate = -3, .first_is_nan = true,
     .steps = {{5, 70, 3}, {DECODE, DECODE, 9}, {DECODE, DECODE, DECODE}}},
    {"FP8 alone", .decode_rows = 4, .log_rate = -3, .only_fp8 = true,
     .steps = {{70}, {DECODE, 9, PADDING}, {DECODE, DECODE}}},
    {"six value heads for a key head", .key_heads = 1, .value_heads = 6, .log_rate = -3,
     .steps = {{70}, {DECODE}}},
    {"the heads of the 0.8B", .key_heads = 16, .value_heads = 16, .log_rate = -3, .steps = {{66}, {DECODE}}},
    {"the heads of the 27B", .key_heads = 16, .value_heads = 48, .decode_rows = 4, .log_rate = -3,
     .steps = {{66, 1, 2, 3}, {DECODE, DECODE, DECODE, DECODE, PADDING, 5}}},
    {"one text by every road", .key_heads = 1, .value_heads = 2, ONE_TEXT_BY_EVERY_ROAD},
    {"KDA: one text by every road", K3_KDA, .bias_spread = 60, ONE_TEXT_BY_EVERY_ROAD},
    {"KDA: one text with records held for long", KDA, .max_records = 16, ONE_TEXT_BY_EVERY_ROAD},
    {"KDA: decodes of 1 row", KDA, THREE_DECODE(1)},
    {"KDA: replayed decodes of 3 rows", KDA, THREE_DECODE(3), .replays = true},
    {"KDA: decodes of 8 rows", K3_KDA, .bias_spread = 60, THREE_DECODE(8)},
    {"KDA: prefills of awkward sizes", KDA, .decode_rows = 4, .log_rate = -3, .n_rounds = 3,
     .steps = {{63, 1, 17, 2}, {66, 2, 1, 15}, {DECODE, DECODE, DECODE, DECODE}}},
    {"KDA: mixed steps", KDA, .key_heads = 3, .decode_rows = 3, .log_rate = -3,
     .steps = {{20, 9},
               {DECODE, 30, 7, PADDING},
               {DECODE, DECODE, 40, PADDING_PREFILL, 3},
               {RESTART, DECODE, DECODE, PADDING, 1},
               {DECODE, DECODE, DECODE, 0, DECODE}}},
    {"KDA: checkpoints", KDA, .decode_rows = 4, .log_rate = -4,
     .steps = {{9, 1, 5}, {DECODE, 2, 40}, {[3] = 4, DECODE, 4, DECODE}},
     .checkpoints = {{1, 1, 1, 3}, {1, 2, 1, 4}, {1, 2, 17, 5}, {1, 2, 40, 6}}},
    {"KDA: softplus near 0", KDA, .log_rate = 0.5F, .steps = {{40}, {DECODE}}},
    {"KDA: softplus far from 0", KDA, .bias_spread = 120, .log_rate = -4, .steps = {{70}, {DECODE}}},
    {"KDA: channels at the floor and at 1", K3_KDA, .bias_spread = 30, .log_rate = 2,
     .steps = {{150}, {DECODE}}},
    {"KDA: alike keys", KDA, .decode_rows = 4, .steps = {{100}, {DECODE}}, .n_rounds = 4, .log_rate = -8,
     .alike_keys = true},
    {"KDA: a NaN stays in its sequence", K3_KDA, .decode_rows = 2, .first_is_nan = true,
     .steps = {{5, 20, 3}, {DECODE, DECODE, 9}}},
    {"KDA: FP8 alone", K3_KDA, .only_fp8 = true, .steps = {{20}, {DECODE, 9, PADDING}}},
    {"KDA: ragged decodes", K3_KDA, .bias_spread = 60, THREE_DECODE(8), .ragged = true},
    {"KDA: ragged decodes beside prefills", KDA, .decode_rows = 7, .log_rate = -3, .ragged = true,
     .steps = {{DECODE, 9, DECODE}, {DECODE, DECODE, 70, PADDING, DECODE}, {DECODE, 2, DECODE, DECODE}}},
    {"KDA: the lowest floor", KDA, .decay_floor = -80, .bias_spread = 8, .decode_rows = 4,
     .steps = {{150}, {DECODE}}, .n_rounds = 6},
    {"KDA: decays that leave nothing", KDA, .bias_spread = 20, .log_rate = 6, .decode_rows = 4,
     .steps = {{150, DECODE}, {DECODE, DECODE}}, .n_rounds = 6},
    {"KDA: log decays from 0 to -1e19", KDA, .bias_spread = 100, .log_rate = 40, .decode_rows = 5,
     .ragged = true, .steps = {{130, DECODE}, {DECODE, DECODE}}, .n_rounds = 6},
    {"KDA: slow decay", KDA, .decode_rows = 2, .steps = {{500}, {DECODE}}, .n_rounds = 8, .log_rate = -12},
    {"KDA: huge values", K3_KDA, .bias_spread = 20, .steps = {{150}, {DECODE}}, .value_shift = 11},
    {"KDA: tiny values", K3_KDA, .bias_spread = 20, .steps = {{150}, {DECODE}}, .value_shift = -9},
    {"cuda_KDA: checkpoints in a long prefill", KDA, .key_heads = 1, .log_rate = -5,
     .steps = {{5}, {2200, 70}, {DECODE, DECODE, 3, 3, DECODE, 3, 3, 3}},
     .checkpoints =
         {{1, 0, 1024, 2}, {1, 0, 1025, 3}, {1, 0, 1026, 4}, {1, 0, 2195, 5}, {1, 1, 64, 6}, {1, 1, 65, 7}}},
    {"cuda_KDA: many prefills", KDA, .log_rate = -3,
     .steps = {{1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, 16, 33, 48, 49, 66},
               {[0] = DECODE, [15] = DECODE, [16] = DECODE, [19] = DECODE}}},
    {"cuda_KDA: decodes of more rows than a skinny product has", KDA, .decode_rows = 8, .n_rounds = 4,
     .log_rate = -3,
     .steps = {{DECODE, DECODE, DECODE, DECODE, DECODE, DECODE, DECODE, DECODE, PADDING, DECODE}}},
    {"cuda_KDA: decodes of more heads than a GPU runs at once", KDA, .key_heads = 96, .decode_rows = 3,
     .log_rate = -3, .max_records = 4, .ragged = true, .n_rounds = 2,
     .steps = {{PADDING, DECODE, DECODE, PADDING, DECODE, DECODE, DECODE, DECODE}}},
    {"KDA: the heads of Kimi-Linear", KDA, .key_heads = 32, .steps = {{17}, {DECODE}}},
    {"KDA: the heads of K3", K3_KDA, .key_heads = 96, .decode_rows = 2, .steps = {{3}, {DECODE}}},
};

typedef struct {
    delta_memory memory;
    int length, n_records;
    bool was_prefilled;
} sequence;

typedef struct {
    delta_case c;
    device *d;
    int channels, in_width, out_width;
    delta_layer host, layer; /* with weights on the host and on the device */
    activation *qkvz, *gates, *out;
    activation *z; /* by channel: the gates' first columns, since only b may lie in rows of any width */
    char *pool;
    int64_t slot_bytes, region_bytes[3];
    int n_seqs, n_steps;
    sequence seqs[MAX_SEQS];
    void *graph;
    batch captured;
    uint64_t seed, digest;
    float *text_rows[MAX_TEXT]; /* with one_text, the first result at each position */
} rig;

/* By channel, an input row is [q | k | v | a] and a gates row [unused | z | one unused | b]. */
static channel_delta_inputs inputs_of(const rig *r) {
    int n_heads = r->c.value_heads;
    column_run last = {r->qkvz, r->channels, r->out_width};
    if (!r->c.by_channel)
        return (channel_delta_inputs){r->qkvz, last, {r->gates, 0, n_heads}, {r->gates, n_heads, n_heads}};
    column_run z = {r->gates, UNUSED_COLUMNS, r->out_width};
    return (channel_delta_inputs){r->qkvz, z, {r->gates, z.first + z.count + 1, n_heads}, last};
}

static const float *upload(rig *r, const float *values, int count) {
    return to_device(r->d, values, count * (int64_t)sizeof *values);
}

static void make_layer(rig *r) {
    const delta_case *c = &r->c;
    float *rates = random_floats(1, c->value_heads, c->log_rate, 1.5F);
    for (int head = 0; head < c->value_heads; head++)
        rates[head] = -expf(rates[head]);
    delta_layer *l = &r->host;
    int n_biases = c->by_channel ? r->out_width : c->value_heads;
    *l = (delta_layer){
        .n_key_heads = c->key_heads,
        .n_value_heads = c->value_heads,
        .by_channel = c->by_channel,
        .decay_floor = c->decay_floor,
        .conv = random_floats(2, (int64_t)DELTA_CONV * r->channels, 0, 0.8F),
        .decay_rate = rates,
        .dt_bias = random_floats(3, n_biases, 0, 1 + c->bias_spread),
        .out_norm = {random_floats(4, N, 1, 0.5F), 1e-6F},
        .max_records = c->max_records ? c->max_records : delta_max_records(r->d->kind, c->decode_rows),
        .n_conv_rows = c->decode_rows + HISTORY,
    };
    int64_t floats[] = {(int64_t)r->out_width * N,
                        (int64_t)c->value_heads * l->max_records * delta_record_floats(c->by_channel),
                        (int64_t)l->n_conv_rows * r->channels};
    int64_t *offsets[] = {&l->state_offset, &l->records_offset, &l->conv_offset};
    r->slot_bytes = GUARD;
    for (int i = 0; i < COUNT_OF(floats); i++) {
        *offsets[i] = r->slot_bytes;
        r->region_bytes[i] = floats[i] * (int64_t)sizeof(float);
        r->slot_bytes += round_up_i64(r->region_bytes[i], CACHE_ALIGNMENT) + GUARD;
    }
    r->layer = *l;
    r->layer.conv = upload(r, l->conv, DELTA_CONV * r->channels);
    r->layer.decay_rate = upload(r, l->decay_rate, c->value_heads);
    r->layer.dt_bias = upload(r, l->dt_bias, n_biases);
    r->layer.out_norm.weight = upload(r, l->out_norm.weight, N);
}

static int rows_of(const delta_case *c, int action) {
    if (action == DECODE || action == PADDING)
        return c->decode_rows;
    return action == PADDING_PREFILL ? PADDING_PREFILL_ROWS : action == RESTART ? RESTART_ROWS : action;
}

static void open_rig(rig *r, const delta_case *given) {
    *r = (rig){.c = *given};
    delta_case *c = &r->c;
    c->key_heads = c->key_heads ? c->key_heads : 2;
    c->value_heads = c->by_channel ? c->key_heads : c->value_heads ? c->value_heads : 6;
    c->decode_rows = max_int(c->decode_rows, 1);
    int max_rows = 0;
    for (int step = 0; step < MAX_STEPS; step++) {
        int n_rows = 1; /* a guard */
        for (int i = 0; i < MAX_SEQS; i++) {
            n_rows += rows_of(c, c->steps[step][i]);
            r->n_seqs = max_int(r->n_seqs, c->steps[step][i] ? i + 1 : 0);
        }
        max_rows = max_int(max_rows, n_rows);
    }
    r->out_width = c->value_heads * N;
    r->channels = 2 * c->key_heads * N + r->out_width;
    r->in_width = r->channels + r->out_width;
    r->d = harness_open_with((device_options){
        .max_rows = max_rows, .max_seqs = r->n_seqs, .max_outputs = max_rows, .quantises_inputs = true});
    make_layer(r);
    kaon_error err;
    if (!r->d->ops->prepare_delta(r->d, &r->layer, &err) || !r->d->ops->finish_loading(r->d, &err))
        fail_msg("%s", err.message);
    r->qkvz = new_rows(r->d, ROWS_PRODUCT, max_rows, r->in_width, NULL);
    int gate_width = c->value_heads + (c->by_channel ? UNUSED_COLUMNS + r->out_width + 1 : c->value_heads);
    r->z = new_rows(r->d, ROWS_PRODUCT, max_rows, UNUSED_COLUMNS + r->out_width, NULL);
    r->gates = new_rows(r->d, ROWS_PRODUCT, max_rows, gate_width, NULL);
    r->out = new_rows(r->d, ROWS_INPUT, max_rows, r->out_width, NULL);
    r->pool = poisoned_pool(r->d, r->n_seqs * r->slot_bytes);
    for (int i = 0; i < r->n_seqs; i++)
        r->seqs[i].memory = delta_new_memory(&r->host, NULL);
}

static void close_rig(rig *r) {
    for (int i = 0; i < r->n_seqs; i++)
        free(r->seqs[i].memory.state);
    for (int i = 0; i < MAX_TEXT; i++)
        free(r->text_rows[i]);
    free((void *)r->host.conv);
    free((void *)r->host.decay_rate);
    free((void *)r->host.dt_bias);
    free((void *)r->host.out_norm.weight);
    r->d->ops->close(r->d);
}

/* Slots are numbered as if over 4 GiB of pool came before ours. */
static int first_slot(const rig *r) {
    return (int)((5LL << 30) / r->slot_bytes);
}

static step_seq plan_sequence(rig *r, int index, int action) {
    sequence *s = &r->seqs[index];
    bool pads = action == PADDING || action == PADDING_PREFILL,
         decodes = action == DECODE || action == PADDING;
    if (action == RESTART) {
        free(s->memory.state);
        *s = (sequence){.memory = delta_new_memory(&r->host, NULL)};
    }
    /* Decodes from a zeroed state are free of a prefill's rounding, so they can be held to FP32. */
    if (action == DECODE && s->length == 0) {
        void *zeros = xcalloc(1, (size_t)r->region_bytes[0]);
        r->d->ops->copy(r->d, r->pool + index * r->slot_bytes + r->layer.state_offset, zeros,
                        r->region_bytes[0]);
        harness_wait(r->d);
        free(zeros);
    }
    if (action > 0 && s->n_records) {
        r->d->ops->delta_fold(r->d, r->pool + index * r->slot_bytes, &r->layer, s->n_records);
        s->n_records = 0;
    }
    s->was_prefilled |= !pads && !decodes;
    int n_rows = rows_of(&r->c, action);
    if (decodes && r->c.ragged)
        n_rows -= (int)(mix64(++r->seed) % (uint64_t)n_rows);
    return (step_seq){.seat = pads ? -1 : index,
                      .slot = first_slot(r) + index,
                      .n_rows = n_rows,
                      .position = s->length,
                      .n_records = s->n_records,
                      .tokens_at = decodes ? -1 : 0};
}

/* One step's inputs and results on the host. */
typedef struct {
    step_seq seqs[MAX_SEQS];
    step_checkpoint checkpoints[MAX_SEQS];
    batch b;
    float *qkvz, *gates, *want, *got;
} step;

static bool is_nan_sequence(const rig *r, const step_seq *seq) {
    return r->c.first_is_nan && seq->seat == 0;
}

static void copy_text(float *rows, const step *s, int64_t width) {
    for (const step_seq *seq = s->seqs; seq < s->seqs + s->b.n_seqs; seq++)
        for (int i = 0; i < seq->n_rows; i++) {
            float *row = random_floats((uint64_t)(width * MAX_TEXT + seq->position + i), width, 0, 2);
            memcpy(rows + (seq->first_row + i) * width, row, (size_t)width * sizeof *row);
            free(row);
        }
}

static void make_inputs(rig *r, step *s) {
    int64_t n_rows = s->b.n_rows, gate_width = r->gates->width;
    s->qkvz = random_floats(mix64(++r->seed), n_rows * r->in_width, 0, 2);
    s->gates = random_floats(mix64(++r->seed), n_rows * gate_width, 0, 3);
    if (r->c.one_text) {
        copy_text(s->qkvz, s, r->in_width);
        copy_text(s->gates, s, gate_width);
    }
    for (int64_t row = 0; row < n_rows; row++)
        for (int c = r->channels - r->out_width; c < r->channels; c++)
            s->qkvz[row * r->in_width + c] = ldexpf(s->qkvz[row * r->in_width + c], r->c.value_shift);
    for (int64_t row = 0; r->c.alike_keys && row < n_rows; row++) {
        for (int c = r->c.key_heads * N; c < 2 * r->c.key_heads * N; c++)
            s->qkvz[row * r->in_width + c] = 2 + s->qkvz[row * r->in_width + c] / 8;
        for (int head = 0; head < r->c.value_heads; head++)
            s->gates[row * gate_width + inputs_of(r).b.first + head] += 8;
    }
    round_through(s->qkvz, DT_BF16, n_rows * r->in_width);
    round_through(s->gates, DT_BF16, n_rows * gate_width);
    for (const step_seq *seq = s->seqs; seq < s->seqs + s->b.n_seqs; seq++) {
        if (seq->seat >= 0 && !is_nan_sequence(r, seq))
            continue;
        for (int64_t i = 0; i < (int64_t)seq->n_rows * r->in_width; i++)
            s->qkvz[(int64_t)seq->first_row * r->in_width + i] = NAN;
        for (int64_t i = 0; i < seq->n_rows * gate_width; i++)
            s->gates[seq->first_row * gate_width + i] = NAN;
    }
}

static void plan_checkpoints(const rig *r, step *s) {
    s->b.host_checkpoints = s->checkpoints;
    for (const bequest *c = r->c.checkpoints; c->n_rows; c++)
        for (int i = 0; c->step == r->n_steps && i < s->b.n_seqs; i++)
            if (s->seqs[i].seat == c->seq)
                s->checkpoints[s->b.n_checkpoints++] = (step_checkpoint){
                    .seq = i, .position = s->seqs[i].position + c->n_rows, .slot = first_slot(r) + c->heir};
}

static void bequeath(rig *r, const step *s, const step_seq *seq, int position) {
    for (const step_checkpoint *c = s->checkpoints; c < s->checkpoints + s->b.n_checkpoints; c++) {
        if (&s->seqs[c->seq] != seq || c->position != position)
            continue;
        sequence *heir = &r->seqs[c->slot - first_slot(r)];
        free(heir->memory.state);
        *heir = (sequence){delta_new_memory(&r->host, &r->seqs[seq->seat].memory), .length = position,
                           .was_prefilled = true};
    }
}

static const float *on_host(const rig *r, const step *s, column_run run, int64_t row) {
    return (run.rows == r->qkvz ? s->qkvz : s->gates) + row * run.rows->width + run.first;
}

/* Runs all rows of a sequence, and remembers a seeded number of a decode's. */
static void run_reference(rig *r, step *s, const step_seq *seq) {
    sequence *kept = &r->seqs[seq->seat];
    int n_kept = is_decode(seq) ? 1 + (int)(mix64(++r->seed) % (uint64_t)seq->n_rows) : seq->n_rows;
    delta_memory m = kept->memory;
    channel_delta_inputs in = inputs_of(r);
    for (int i = 0; i < seq->n_rows; i++) {
        int64_t row = seq->first_row + i;
        if (i == n_kept)
            m = delta_new_memory(&r->host, &m);
        delta_token token = {s->qkvz + row * r->in_width, on_host(r, s, in.z, row), on_host(r, s, in.b, row),
                             on_host(r, s, in.a, row)};
        delta_reference(s->want + row * r->out_width, &r->host, m, &token);
        bequeath(r, s, seq, seq->position + i + 1);
    }
    if (m.state != kept->memory.state)
        free(m.state);
    kept->length += n_kept;
    if (is_decode(seq))
        kept->n_records = delta_first_record(seq->n_records, seq->n_rows, r->layer.max_records) + n_kept;
}

static void queue_op(rig *r, const batch *b) {
    unsigned feeds = r->c.only_fp8 ? FEED_FP8 : FEED_PLAIN | FEED_FP8;
    channel_delta_inputs in = inputs_of(r);
    in.z.rows = r->z;
    if (r->c.by_channel)
        r->d->ops->channel_delta(r->d, r->out, feeds, &in, &r->layer, b);
    else
        r->d->ops->delta_net(r->d, r->out, feeds, r->qkvz, r->gates, &r->layer, b);
}

static void write_z(rig *r, const step *s) {
    int64_t width = r->z->width;
    float *values = xcalloc((size_t)(s->b.n_rows * width), sizeof *values);
    for (int64_t row = 0; row < s->b.n_rows; row++)
        memcpy(values + row * width, s->gates + row * r->gates->width, (size_t)width * sizeof *values);
    r->d->ops->write_rows(r->d, r->z, values, s->b.n_rows);
    free(values);
}

static void run_op(rig *r, step *s) {
    device *d = r->d;
    d->ops->write_rows(d, r->qkvz, s->qkvz, s->b.n_rows);
    d->ops->write_rows(d, r->gates, s->gates, s->b.n_rows);
    if (r->c.by_channel)
        write_z(r, s);
    d->ops->write_rows(d, r->out, s->got, s->b.n_rows + 1);
    if (!r->c.replays || !d->ops->begin_capture) {
        queue_op(r, &s->b);
        return;
    }
    if (!r->graph) {
        r->captured = s->b;
        d->ops->begin_capture(d);
        queue_op(r, &r->captured);
        r->graph = d->ops->end_capture(d);
    }
    d->ops->copy(d, r->captured.seqs, s->seqs, s->b.n_seqs * (int64_t)sizeof(step_seq));
    harness_wait(d);
    d->ops->replay(d, r->graph);
}

static void add_to_digest(rig *r, const void *bytes, int64_t count) {
    for (int64_t i = 0; i < count; i += sizeof(uint32_t)) {
        uint32_t word;
        memcpy(&word, (const char *)bytes + i, sizeof word);
        r->digest = r->digest * 1000003 + word;
    }
}

/* Takes from each value's error what storing it in BF16 could explain. */
static void forgive_rounding(float *got, const float *want, int64_t count) {
    for (int64_t i = 0; i < count; i++) {
        float difference = got[i] - want[i], allowed = fabsf(want[i]) / 256;
        got[i] = fabsf(difference) <= allowed ? want[i] : got[i] - copysignf(allowed, difference);
    }
}

static void check_text(rig *r, const step *s, const step_seq *seq) {
    size_t bytes = (size_t)r->out_width * sizeof(float);
    assert_true(seq->position + seq->n_rows <= MAX_TEXT);
    for (int i = 0; i < seq->n_rows; i++) {
        const float *row = s->got + (int64_t)(seq->first_row + i) * r->out_width;
        float **first = &r->text_rows[seq->position + i];
        if (!*first)
            *first = xmemdup(row, bytes);
        else if (memcmp((const char *)*first, (const char *)row, bytes) != 0)
            fail_msg("seat %d has other bits at position %d", seq->seat, seq->position + i);
    }
}

static void check_rows(rig *r, step *s, feed form) {
    bool on_cuda = r->d->kind == DEVICE_CUDA;
    r->d->ops->read_rows(r->d, s->got, r->out, form, s->b.n_rows + (form == FEED_PLAIN));
    for (const step_seq *seq = s->seqs; seq < s->seqs + s->b.n_seqs; seq++) {
        if (is_nan_sequence(r, seq))
            continue;
        int64_t at = (int64_t)seq->first_row * r->out_width, count = (int64_t)seq->n_rows * r->out_width;
        add_to_digest(r, s->got + at, count * (int64_t)sizeof(float));
        if (r->c.one_text && !on_cuda && form == FEED_PLAIN && seq->seat >= 0)
            check_text(r, s, seq);
        bool chunked = on_cuda && seq->seat >= 0 && r->seqs[seq->seat].was_prefilled;
        double tolerance = form == FEED_FP8 ? FP8_TOLERANCE : chunked ? CHUNKED_TOLERANCE : FP32_TOLERANCE;
        if (on_cuda && form == FEED_PLAIN)
            forgive_rounding(s->got + at, s->want + at, count);
        double error = relative_error(s->got + at, s->want + at, count);
        if (error > tolerance)
            fail_msg("seat %d, %d rows from position %d, form %d: error %.2e is over %.0e", seq->seat,
                     seq->n_rows, seq->position, form, error, tolerance);
    }
    for (int i = 0; form == FEED_PLAIN && i < r->out_width; i++)
        assert_true(isnan(s->got[(int64_t)s->b.n_rows * r->out_width + i]));
}

static void check_reruns(rig *r, step *s) {
    size_t bytes = (size_t)s->b.n_rows * r->out_width * sizeof(float);
    float *first = read_back(r->d, r->out, FEED_PLAIN, s->b.n_rows);
    int n_other = 0;
    for (int i = 0; i < r->c.n_reruns; i++) {
        queue_op(r, &s->b);
        r->d->ops->read_rows(r->d, s->got, r->out, FEED_PLAIN, s->b.n_rows);
        n_other += memcmp((const char *)first, (const char *)s->got, bytes) != 0;
    }
    free(first);
    if (n_other)
        fail_msg("%d of %d reruns gave other bits", n_other, r->c.n_reruns);
}

static char *read_pool(rig *r) {
    char *bytes = xmalloc((size_t)(r->n_seqs * r->slot_bytes));
    from_device(r->d, bytes, r->pool, r->n_seqs * r->slot_bytes);
    return bytes;
}

static void excuse_slot(rig *r, int slot, char *after, const char *before) {
    int64_t offsets[] = {r->layer.state_offset, r->layer.records_offset, r->layer.conv_offset};
    for (int i = 0; i < COUNT_OF(offsets); i++) {
        int64_t at = (slot - first_slot(r)) * r->slot_bytes + offsets[i];
        add_to_digest(r, after + at, r->region_bytes[i]);
        memcpy(after + at, before + at, (size_t)r->region_bytes[i]);
    }
}

/* Only the regions of the step's real sequences and checkpoints may differ from `before`. */
static void check_pool(rig *r, const step *s, const char *before) {
    char *after = read_pool(r);
    for (const step_seq *seq = s->seqs; seq < s->seqs + s->b.n_seqs; seq++)
        if (seq->seat >= 0)
            excuse_slot(r, seq->slot, after, before);
    for (int i = 0; i < s->b.n_checkpoints; i++)
        excuse_slot(r, s->checkpoints[i].slot, after, before);
    assert_int_equal(memcmp(after, before, (size_t)(r->n_seqs * r->slot_bytes)), 0);
    free(after);
}

static void run_step(rig *r, const int *actions) {
    step s = {0};
    int n_seqs = 0;
    for (int decodes = 1; decodes >= 0; decodes--)
        for (int i = 0; i < r->n_seqs; i++)
            if (actions[i] && (actions[i] == DECODE || actions[i] == PADDING) == decodes)
                s.seqs[n_seqs++] = plan_sequence(r, i, actions[i]);
    s.b = harness_batch(r->d, s.seqs, n_seqs, NULL, 0);
    s.b.decode_rows = r->c.decode_rows;
    s.b.page_bytes = r->slot_bytes;
    s.b.n_pages = first_slot(r) + r->n_seqs;
    s.b.pool = r->pool - first_slot(r) * r->slot_bytes;
    plan_checkpoints(r, &s);
    make_inputs(r, &s);
    s.want = xcalloc((size_t)s.b.n_rows * r->out_width, sizeof(float));
    s.got = random_floats(0, (s.b.n_rows + 1LL) * r->out_width, NAN, 0);
    for (int i = 0; i < n_seqs; i++)
        if (s.seqs[i].seat >= 0)
            run_reference(r, &s, &s.seqs[i]);
    char *before = read_pool(r);
    run_op(r, &s);
    if (!r->c.only_fp8)
        check_rows(r, &s, FEED_PLAIN);
    check_rows(r, &s, FEED_FP8);
    if (r->c.n_reruns && r->n_steps == 0)
        check_reruns(r, &s);
    check_pool(r, &s, before);
    free(before);
    free(s.qkvz);
    free(s.gates);
    free(s.want);
    free(s.got);
    r->n_steps++;
}

/* Returns a digest of every result and of every byte written to the pool. */
static uint64_t run_case(const delta_case *c) {
    static const int nothing[MAX_SEQS];
    rig r;
    open_rig(&r, c);
    while (r.n_steps < MAX_STEPS && memcmp(c->steps[r.n_steps], nothing, sizeof nothing) != 0)
        run_step(&r, c->steps[r.n_steps]);
    const int *last = c->steps[r.n_steps - 1];
    for (int round = 0; round < c->n_rounds; round++)
        run_step(&r, last);
    close_rig(&r);
    return r.digest;
}

static void matches_the_definition(void **state) {
    run_case(*state);
}

static void repeats_bit_for_bit(void **state) {
    (void)state;
    delta_case mixed = {.decode_rows = 4,
                        .log_rate = -3,
                        .n_rounds = 6,
                        .steps = {{300, 40}, {DECODE, 200, 7}, {DECODE, DECODE, DECODE}}};
    for (int by_channel = 0; by_channel < 2; by_channel++) {
        mixed.by_channel = by_channel;
        uint64_t first = run_case(&mixed);
        assert_int_equal(run_case(&mixed), first);
    }
}

static void refuses_heads_that_do_not_divide(void **state) {
    (void)state;
    device *d = harness_open(8, 1);
    delta_layer layer = {.n_key_heads = 4, .n_value_heads = 6, .max_records = 1, .n_conv_rows = DELTA_CONV};
    kaon_error err;
    assert_false(d->ops->prepare_delta(d, &layer, &err));
    assert_non_null(strstr(err.message, "heads"));
    d->ops->close(d);
}

static void refuses_odd_layers_by_channel(void **state) {
    (void)state;
    device *d = harness_open(8, 1);
    delta_layer layer = {2, 4, .by_channel = true, .max_records = 1, .n_conv_rows = DELTA_CONV};
    kaon_error err;
    assert_false(d->ops->prepare_delta(d, &layer, &err));
    assert_non_null(strstr(err.message, "as many value heads"));
    layer.n_key_heads = 4;
    layer.decay_floor = 5;
    assert_false(d->ops->prepare_delta(d, &layer, &err));
    assert_non_null(strstr(err.message, "floor"));
    d->ops->close(d);
}

/* A second argument picks tests by a pattern of their names. */
int main(int argc, char **argv) {
    harness_init(argc, argv);
    struct CMUnitTest tests[COUNT_OF(cases) + 3] = {cmocka_unit_test(repeats_bit_for_bit),
                                                    cmocka_unit_test(refuses_heads_that_do_not_divide),
                                                    cmocka_unit_test(refuses_odd_layers_by_channel)};
    int n_tests = 3;
    for (const delta_case *c = cases; c < cases + COUNT_OF(cases); c++)
        tests[n_tests++] = (struct CMUnitTest){
            .name = c->name, .test_func = matches_the_definition, .initial_state = (void *)c};
    if (argc > 2)
        cmocka_set_test_filter(argv[2]);
    return _cmocka_run_group_tests("tests", tests, (size_t)n_tests, NULL, NULL);
}
