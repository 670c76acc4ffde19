/* Gated DeltaNet, token by token. Prefill, decode and the replay of records all change the state through
 * pass_strip, so they agree bit for bit.
 *
 * A state's value columns never mix, so it is kept as [DELTA_HEAD / STRIP][DELTA_HEAD keys][STRIP], and one
 * strip stays in the first-level cache while a block of tokens passes. */
#include "ops/cpu/cpu.h"
#include "ops/cpu/simd.h"
#include "ops/step_rules.h"

#include <assert.h>
#include <math.h>
#include <string.h>

enum { STRIP_VECS = 4, STRIP = STRIP_VECS * LANES, BLOCK_TOKENS = 16 };
enum { STATE_LEAD = 2048 }; /* bytes between a prefetch and its use */

static_assert((int)BLOCK_TOKENS >= (int)MAX_DECODE_ROWS, "a decode must fit one block");

typedef struct {
    float key[DELTA_HEAD], corrected[DELTA_HEAD], decay, unused[3];
} record;

static_assert(sizeof(record) == DELTA_RECORD_FLOATS * sizeof(float), "records have the seam's size");

typedef struct {
    activation *out, *qkvz, *gates;
    const delta_layer *layer;
    const batch *b;
    int32_t n_channels;
} delta_job;

/* Up to BLOCK_TOKENS rows of one sequence, for one head. */
typedef struct {
    const step_seq *seq;
    char *slot;
    int32_t first, n_tokens;
    float queries[BLOCK_TOKENS][DELTA_HEAD], values[BLOCK_TOKENS][DELTA_HEAD],
        outputs[BLOCK_TOKENS][DELTA_HEAD];
    float betas[BLOCK_TOKENS], overlaps[BLOCK_TOKENS]; /* an overlap is key . query */
    record records[BLOCK_TOKENS];
} token_block;

bool cpu_prepare_delta(device *d, const delta_layer *layer, kaon_error *err) {
    (void)d;
    if (layer->n_value_heads % layer->n_key_heads != 0)
        return refuse(err, "Gated DeltaNet has %d value heads, which is no multiple of its %d key heads",
                      layer->n_value_heads, layer->n_key_heads);
    return true;
}

static float *state_of(const delta_layer *layer, char *slot, int64_t head) {
    return (float *)(slot + layer->state_offset) + head * DELTA_HEAD * DELTA_HEAD;
}

static record *records_of(const delta_layer *layer, char *slot, int64_t head) {
    return (record *)(slot + layer->records_offset) + head * layer->max_records;
}

static float *ring_row(const delta_job *job, char *slot, int32_t position) {
    return (float *)(slot + job->layer->conv_offset) +
           (int64_t)(position % job->layer->n_conv_rows) * job->n_channels;
}

/* One head's input at the sequence's row `token`, which is negative for those of earlier steps. */
static const float *input_at(const delta_job *job, const token_block *block, int32_t token, int32_t channel) {
    static const float before_start[DELTA_HEAD];
    const step_seq *seq = block->seq;
    return token >= 0                   ? row_of(job->qkvz, seq->first_row + token) + channel
           : seq->position + token >= 0 ? ring_row(job, block->slot, seq->position + token) + channel
                                        : before_start;
}

/* One head's channels at the sequence's row `token`. */
static void convolve(float *out, const delta_job *job, const token_block *block, int32_t token,
                     int32_t channel) {
    const float *inputs[DELTA_CONV];
    for (int tap = 0; tap < DELTA_CONV; tap++)
        inputs[tap] = input_at(job, block, token - (DELTA_CONV - 1) + tap, channel);
    for (int i = 0; i < DELTA_HEAD; i += LANES) {
        vec sum = splat(0);
        UNROLLED for (int64_t tap = 0; tap < DELTA_CONV; tap++) {
            sum = multiply_add(load(job->layer->conv + tap * job->n_channels + channel + i),
                               load(inputs[tap] + i), sum);
        }
        store(out + i, silu(sum));
    }
}

static void scale_to_length(float *head, float length) {
    vec scale = splat(length / sqrtf(dot_product(head, head, DELTA_HEAD) + 1e-6f));
    for (int i = 0; i < DELTA_HEAD; i += LANES)
        store(head + i, load(head + i) * scale);
}

/* strip^T key and strip^T query */
typedef struct {
    vec by_key[STRIP_VECS], by_query[STRIP_VECS];
} readings;

/* One pass over a strip. If it `updates`, to = decay * from + key corrected^T, by the record. If it `reads`,
 * it multiplies the result by the key and the query of the block's token `t`. */
SPECIALISED readings pass_strip(float *to, const float *from, const record *r, int column,
                                const token_block *block, int t, bool updates, bool reads) {
    vec decay = splat(updates ? r->decay : 1);
    readings sums = {0};
    for (int64_t k = 0; k < DELTA_HEAD; k++) {
        vec written = splat(updates ? r->key[k] : 0);
        vec key = splat(reads ? block->records[t].key[k] : 0),
            query = splat(reads ? block->queries[t][k] : 0);
        UNROLLED for (int64_t v = 0; v < STRIP_VECS; v++) {
            int64_t at = k * STRIP + v * LANES;
            if (v % 2 == 0)
                prefetch((uintptr_t)(from + at) + STATE_LEAD);
            vec values = load(from + at);
            if (updates) {
                values = multiply_add(written, load(r->corrected + column + v * LANES), decay * values);
                store(to + at, values);
            }
            if (reads) {
                sums.by_key[v] = accumulate(key, values, sums.by_key[v]);
                sums.by_query[v] = accumulate(query, values, sums.by_query[v]);
            }
        }
    }
    return sums;
}

static void apply_record(float *to, const float *from, const record *r, int column) {
    pass_strip(to, from, r, column, NULL, 0, true, false);
}

/* Applies the record before token `t`, if there is one, and works out the token's own from the state S that
 * this leaves. The token's output needs no second pass:
 *     corrected = beta * (value - decay * S^T key)
 *     output    = decay * S^T query + (key . query) * corrected */
static void take_token(float *to, const float *from, const record *earlier, int column, token_block *block,
                       int t) {
    readings sums = earlier ? pass_strip(to, from, earlier, column, block, t, true, true)
                            : pass_strip(to, from, earlier, column, block, t, false, true);
    vec decay = splat(block->records[t].decay);
    UNROLLED for (int64_t v = 0; v < STRIP_VECS; v++) {
        int64_t at = column + v * LANES;
        vec corrected = splat(block->betas[t]) * (load(block->values[t] + at) - decay * sums.by_key[v]);
        store(block->records[t].corrected + at, corrected);
        store(block->outputs[t] + at,
              multiply_add(splat(block->overlaps[t]), corrected, decay * sums.by_query[v]));
    }
}

static void run_recurrence(const delta_layer *layer, token_block *block, int64_t head) {
    const step_seq *seq = block->seq;
    float *state = state_of(layer, block->slot, head);
    record *held = records_of(layer, block->slot, head);
    bool decode = is_decode(seq);
    int n_held = decode ? seq->n_records : 0;
    int first_record = delta_first_record(n_held, seq->n_rows, layer->max_records);
    if (seq->position + block->first == 0 && !decode)
        memset(state, 0, sizeof(float) * DELTA_HEAD * DELTA_HEAD);

    for (int column = 0; column < DELTA_HEAD; column += STRIP) {
        _Alignas(64) float tentative[DELTA_HEAD * STRIP];
        float *stored = state + (int64_t)column * DELTA_HEAD, *current = stored;
        float *replayed = first_record == 0 ? stored : tentative;
        for (int i = 0; i < n_held - 1; i++, current = replayed)
            apply_record(replayed, current, &held[i], column);
        take_token(replayed, current, n_held ? &held[n_held - 1] : NULL, column, block, 0);
        current = n_held ? replayed : stored;
        float *next = decode ? tentative : stored;
        for (int t = 1; t < block->n_tokens; t++, current = next)
            take_token(next, current, &block->records[t - 1], column, block, t);
        if (!decode)
            apply_record(stored, stored, &block->records[block->n_tokens - 1], column);
    }
    if (decode)
        memcpy(held + first_record, block->records, (size_t)block->n_tokens * sizeof *held);
}

static int32_t value_channel(const delta_layer *layer, int32_t head) {
    return (2 * layer->n_key_heads + head) * DELTA_HEAD;
}

static void run_value_head(const delta_job *job, token_block *block, int32_t head) {
    const delta_layer *layer = job->layer;
    int32_t first_row = block->seq->first_row + block->first;
    for (int t = 0; t < block->n_tokens; t++) {
        const float *gates = row_of(job->gates, first_row + t);
        float rate = gates[layer->n_value_heads + head] + layer->dt_bias[head];
        block->betas[t] = 1 / (1 + expf(-gates[head]));
        block->records[t].decay = expf(layer->decay_rate[head] * (rate > 20 ? rate : log1pf(expf(rate))));
        convolve(block->values[t], job, block, block->first + t, value_channel(layer, head));
    }
    run_recurrence(layer, block, head);
    for (int t = 0; t < block->n_tokens; t++) {
        const float *z = row_of(job->qkvz, first_row + t) + job->n_channels + (int64_t)head * DELTA_HEAD;
        float *out = row_of(job->out, first_row + t) + (int64_t)head * DELTA_HEAD;
        normalise(out, block->outputs[t], &layer->out_norm, DELTA_HEAD);
        for (int i = 0; i < DELTA_HEAD; i += LANES)
            store(out + i, load(out + i) * silu(load(z + i)));
    }
}

/* Writes a key head's share of the sequence's rows from `first` to before `end` into the ring of `slot`. */
static void remember_inputs(const delta_job *job, const token_block *block, int32_t key_head, char *slot,
                            int32_t first, int32_t end) {
    const delta_layer *layer = job->layer;
    int32_t group = layer->n_value_heads / layer->n_key_heads;
    for (int32_t i = -2; i < group; i++) {
        int32_t channel = i < 0 ? ((i + 2) * layer->n_key_heads + key_head) * DELTA_HEAD
                                : value_channel(layer, key_head * group + i);
        for (int32_t token = first; token < end; token++)
            memcpy(ring_row(job, slot, block->seq->position + token) + channel,
                   input_at(job, block, token, channel), DELTA_HEAD * sizeof(float));
    }
}

/* A block ends at the next checkpoint, at the latest. */
static int32_t block_length(const batch *b, const token_block *block) {
    const step_seq *seq = block->seq;
    int32_t end = min_int(block->first + BLOCK_TOKENS, seq->n_rows);
    for (int32_t i = 0; i < b->n_checkpoints; i++) {
        const step_checkpoint *c = &b->host_checkpoints[i];
        if (&b->seqs[c->seq] == seq && c->position - seq->position > block->first)
            end = min_int(end, c->position - seq->position);
    }
    return end - block->first;
}

static void leave_checkpoints(const delta_job *job, const token_block *block, int32_t key_head) {
    const batch *b = job->b;
    const delta_layer *layer = job->layer;
    int64_t group = layer->n_value_heads / layer->n_key_heads;
    int32_t end = block->first + block->n_tokens;
    for (int32_t i = 0; i < b->n_checkpoints; i++) {
        const step_checkpoint *c = &b->host_checkpoints[i];
        if (&b->seqs[c->seq] != block->seq || c->position != block->seq->position + end)
            continue;
        char *slot = b->pool + c->slot * b->page_bytes;
        memcpy(state_of(layer, slot, key_head * group), state_of(layer, block->slot, key_head * group),
               (size_t)group * DELTA_HEAD * DELTA_HEAD * sizeof(float));
        remember_inputs(job, block, key_head, slot, end - min_int(DELTA_CONV - 1, c->position), end);
    }
}

/* A key head and its value heads own their channels of the ring, so tasks need no barrier between them. */
static void run_key_head(const void *context, int task, int thread) {
    (void)thread;
    const delta_job *job = context;
    const delta_layer *layer = job->layer;
    /* Prefills come last in a batch and take longest. */
    const step_seq *seq = &job->b->seqs[job->b->n_seqs - 1 - task / layer->n_key_heads];
    int32_t key_head = task % layer->n_key_heads, group = layer->n_value_heads / layer->n_key_heads;
    int32_t first_head = key_head * group;
    int32_t query_channel = key_head * DELTA_HEAD, key_channel = (layer->n_key_heads + key_head) * DELTA_HEAD;
    if (seq->seat < 0) {
        for (int32_t i = 0; i < seq->n_rows; i++)
            memset(row_of(job->out, seq->first_row + i) + (int64_t)first_head * DELTA_HEAD, 0,
                   (size_t)group * DELTA_HEAD * sizeof(float));
        return;
    }
    token_block block; /* too large to clear for each token of a decode */
    block.seq = seq;
    block.slot = job->b->pool + seq->slot * job->b->page_bytes;
    for (block.first = 0; block.first < seq->n_rows; block.first += block.n_tokens) {
        block.n_tokens = block_length(job->b, &block);
        for (int t = 0; t < block.n_tokens; t++) {
            convolve(block.queries[t], job, &block, block.first + t, query_channel);
            convolve(block.records[t].key, job, &block, block.first + t, key_channel);
            scale_to_length(block.queries[t], 1 / sqrtf(DELTA_HEAD));
            scale_to_length(block.records[t].key, 1);
            block.overlaps[t] = dot_product(block.records[t].key, block.queries[t], DELTA_HEAD);
        }
        for (int32_t head = first_head; head < first_head + group; head++)
            run_value_head(job, &block, head);
        leave_checkpoints(job, &block, key_head);
    }
    remember_inputs(job, &block, key_head, block.slot, max_int(0, seq->n_rows - layer->n_conv_rows),
                    seq->n_rows);
}

void cpu_delta_net(device *d, activation *out, unsigned feeds, activation *qkvz, activation *gates,
                   const delta_layer *layer, const batch *b) {
    (void)feeds;
    delta_job job = {out, qkvz, gates, layer, b, value_channel(layer, layer->n_value_heads)};
    parallel_for(d, b->n_seqs * layer->n_key_heads, run_key_head, &job);
    cpu_op_done(d, "delta_net");
}

typedef struct {
    char *slot;
    const delta_layer *layer;
    int32_t n_records;
} fold_job;

static void fold_head(const void *context, int head, int thread) {
    (void)thread;
    const fold_job *job = context;
    const record *held = records_of(job->layer, job->slot, head);
    for (int column = 0; column < DELTA_HEAD; column += STRIP) {
        float *strip = state_of(job->layer, job->slot, head) + (int64_t)column * DELTA_HEAD;
        for (int32_t i = 0; i < job->n_records; i++)
            apply_record(strip, strip, &held[i], column);
    }
}

void cpu_delta_fold(device *d, char *slot, const delta_layer *layer, int32_t n_records) {
    parallel_for(d, layer->n_value_heads, fold_head, &(fold_job){slot, layer, n_records});
    cpu_op_done(d, "delta_fold");
}
