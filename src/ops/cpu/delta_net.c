/* Gated DeltaNet and Kimi Delta Attention, token by token. Prefill, decode and the replay of records all
 * change the state through pass_strip, so they agree bit for bit.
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

/* Where the parts of a record start. The decay comes last, as it is one value or one for each key channel. */
enum { KEY = 0, CORRECTED = DELTA_HEAD, DECAY = 2 * DELTA_HEAD, LONGEST_RECORD = 3 * DELTA_HEAD };

typedef struct {
    activation *out, *qkv;
    column_run z, beta, decay; /* before their functions */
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
    float records[BLOCK_TOKENS][LONGEST_RECORD];
    float decayed_keys[BLOCK_TOKENS][DELTA_HEAD]; /* by channel only, where the queries are decayed too */
} token_block;

bool cpu_prepare_delta(device *d, const delta_layer *layer, kaon_error *err) {
    (void)d;
    if (layer->by_channel && layer->n_value_heads != layer->n_key_heads)
        return refuse(err, "Kimi Delta Attention needs as many value heads as key heads, and has %d and %d",
                      layer->n_value_heads, layer->n_key_heads);
    if (!(layer->decay_floor <= 0))
        return refuse(err, "the floor of a log decay must be negative, not %g", (double)layer->decay_floor);
    if (layer->n_value_heads % layer->n_key_heads != 0)
        return refuse(err, "Gated DeltaNet has %d value heads, which is no multiple of its %d key heads",
                      layer->n_value_heads, layer->n_key_heads);
    return true;
}

static float *state_of(const delta_layer *layer, char *slot, int64_t head) {
    return (float *)(slot + layer->state_offset) + head * DELTA_HEAD * DELTA_HEAD;
}

static float *held_record(const delta_layer *layer, char *slot, int64_t head, int index) {
    return (float *)(slot + layer->records_offset) +
           (head * layer->max_records + index) * delta_record_floats(layer->by_channel);
}

static const float *run_at(const column_run *run, int32_t row, int64_t column) {
    return row_of(run->rows, row) + run->first + column;
}

static float *ring_row(const delta_job *job, char *slot, int32_t position) {
    return (float *)(slot + job->layer->conv_offset) +
           (int64_t)(position % job->layer->n_conv_rows) * job->n_channels;
}

/* One head's input at the sequence's row `token`, which is negative for those of earlier steps. */
static const float *input_at(const delta_job *job, const token_block *block, int32_t token, int32_t channel) {
    static const float before_start[DELTA_HEAD];
    const step_seq *seq = block->seq;
    return token >= 0                   ? row_of(job->qkv, seq->first_row + token) + channel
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
SPECIALISED readings pass_strip(float *to, const float *from, const float *record, int column,
                                const token_block *block, int t, bool updates, bool reads, bool by_channel) {
    vec decay = splat(updates ? record[DECAY] : 1);
    readings sums = {0};
    for (int64_t k = 0; k < DELTA_HEAD; k++) {
        if (updates && by_channel)
            decay = splat(record[DECAY + k]);
        vec written = splat(updates ? record[KEY + k] : 0), key = splat(0), query = splat(0);
        if (reads) {
            key = splat(by_channel ? block->decayed_keys[t][k] : block->records[t][KEY + k]);
            query = splat(block->queries[t][k]);
        }
        UNROLLED for (int64_t v = 0; v < STRIP_VECS; v++) {
            int64_t at = k * STRIP + v * LANES;
            if (v % 2 == 0)
                prefetch((uintptr_t)(from + at) + STATE_LEAD);
            vec values = load(from + at);
            if (updates) {
                values = multiply_add(written, load(record + CORRECTED + column + v * LANES), decay * values);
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

static void apply_record(float *to, const float *from, const float *record, int column, bool by_channel) {
    if (by_channel)
        pass_strip(to, from, record, column, NULL, 0, true, false, true);
    else
        pass_strip(to, from, record, column, NULL, 0, true, false, false);
}

/* Applies the record before token `t`, if there is one, and works out the token's own from the state S that
 * this leaves. The token's output needs no second pass:
 *     corrected = beta * (value - S^T (decay * key))
 *     output    = S^T (decay * query) + (key . query) * corrected */
SPECIALISED void read_state(float *to, const float *from, const float *earlier, int column,
                            token_block *block, int t, bool by_channel) {
    readings sums = earlier ? pass_strip(to, from, earlier, column, block, t, true, true, by_channel)
                            : pass_strip(to, from, earlier, column, block, t, false, true, by_channel);
    vec decay = splat(by_channel ? 1 : block->records[t][DECAY]);
    UNROLLED for (int64_t v = 0; v < STRIP_VECS; v++) {
        int64_t at = column + v * LANES;
        vec corrected = splat(block->betas[t]) * (load(block->values[t] + at) - decay * sums.by_key[v]);
        store(block->records[t] + CORRECTED + at, corrected);
        store(block->outputs[t] + at,
              multiply_add(splat(block->overlaps[t]), corrected, decay * sums.by_query[v]));
    }
}

static void take_token(float *to, const float *from, const float *earlier, int column, token_block *block,
                       int t, bool by_channel) {
    if (by_channel)
        read_state(to, from, earlier, column, block, t, true);
    else
        read_state(to, from, earlier, column, block, t, false);
}

static void run_recurrence(const delta_layer *layer, token_block *block, int64_t head) {
    const step_seq *seq = block->seq;
    float *state = state_of(layer, block->slot, head);
    bool decode = is_decode(seq), by_channel = layer->by_channel;
    int n_held = decode ? seq->n_records : 0;
    int first_record = delta_first_record(n_held, seq->n_rows, layer->max_records);
    const float *last_held = n_held ? held_record(layer, block->slot, head, n_held - 1) : NULL;
    if (seq->position + block->first == 0 && !decode)
        memset(state, 0, sizeof(float) * DELTA_HEAD * DELTA_HEAD);

    for (int column = 0; column < DELTA_HEAD; column += STRIP) {
        _Alignas(64) float tentative[DELTA_HEAD * STRIP];
        float *stored = state + (int64_t)column * DELTA_HEAD, *current = stored;
        float *replayed = first_record == 0 ? stored : tentative;
        for (int i = 0; i < n_held - 1; i++, current = replayed)
            apply_record(replayed, current, held_record(layer, block->slot, head, i), column, by_channel);
        take_token(replayed, current, last_held, column, block, 0, by_channel);
        current = n_held ? replayed : stored;
        float *next = decode ? tentative : stored;
        for (int t = 1; t < block->n_tokens; t++, current = next)
            take_token(next, current, block->records[t - 1], column, block, t, by_channel);
        if (!decode)
            apply_record(stored, stored, block->records[block->n_tokens - 1], column, by_channel);
    }
    for (int t = 0; decode && t < block->n_tokens; t++)
        memcpy(held_record(layer, block->slot, head, first_record + t), block->records[t],
               (size_t)delta_record_floats(by_channel) * sizeof(float));
}

static int32_t value_channel(const delta_layer *layer, int32_t head) {
    return (2 * layer->n_key_heads + head) * DELTA_HEAD;
}

/* max(x, 0) + log(1 + u) with u = e^-|x|. The logarithm is 2 atanh(s) with s = u / (2 + u), by its series. */
static vec softplus(vec x) {
    vec u = exp_lanes(_mm256_min_ps(x, -x)), s = u / (splat(2) + u), series = splat(0);
    UNROLLED for (int power = 15; power > 0; power -= 2) {
        series = multiply_add(series, s * s, splat(2.0f / (float)power));
    }
    return multiply_add(series, s, _mm256_max_ps(x, splat(0)));
}

static vec log_decay_of(vec x, vec rate, float floor) {
    if (floor < 0)
        return gated_by(splat(floor), -rate * x);
    return rate * softplus(x);
}

static void decay_by_channel(const delta_job *job, token_block *block, int t, int32_t row, int64_t head) {
    const delta_layer *layer = job->layer;
    const float *in = run_at(&job->decay, row, head * DELTA_HEAD), *bias = layer->dt_bias + head * DELTA_HEAD;
    vec rate = splat(layer->decay_rate[head]);
    for (int i = 0; i < DELTA_HEAD; i += LANES) {
        vec x = load(in + i) + load(bias + i);
        vec decay = exp_lanes(log_decay_of(x, rate, layer->decay_floor));
        store(block->records[t] + DECAY + i, decay);
        store(block->decayed_keys[t] + i, decay * load(block->records[t] + KEY + i));
        store(block->queries[t] + i, decay * load(block->queries[t] + i));
    }
}

static void decay_by_head(const delta_job *job, token_block *block, int t, int32_t row, int64_t head) {
    const delta_layer *layer = job->layer;
    float x = *run_at(&job->decay, row, head) + layer->dt_bias[head], rate = layer->decay_rate[head];
    float log_decay = rate * (x > 20 ? x : log1pf(expf(x)));
    store(block->records[t] + DECAY, splat(expf(log_decay)));
}

static void run_value_head(const delta_job *job, token_block *block, int32_t head) {
    const delta_layer *layer = job->layer;
    int32_t first_row = block->seq->first_row + block->first;
    for (int t = 0; t < block->n_tokens; t++) {
        block->betas[t] = 1 / (1 + expf(-*run_at(&job->beta, first_row + t, head)));
        if (layer->by_channel)
            decay_by_channel(job, block, t, first_row + t, head);
        else
            decay_by_head(job, block, t, first_row + t, head);
        convolve(block->values[t], job, block, block->first + t, value_channel(layer, head));
    }
    run_recurrence(layer, block, head);
    for (int t = 0; t < block->n_tokens; t++) {
        const float *z = run_at(&job->z, first_row + t, (int64_t)head * DELTA_HEAD);
        float *out = row_of(job->out, first_row + t) + (int64_t)head * DELTA_HEAD;
        normalise(out, block->outputs[t], &layer->out_norm, DELTA_HEAD);
        for (int i = 0; i < DELTA_HEAD; i += LANES) {
            if (layer->by_channel)
                store(out + i, gated_by(load(out + i), load(z + i)));
            else
                store(out + i, load(out + i) * silu(load(z + i)));
        }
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
            convolve(block.records[t] + KEY, job, &block, block.first + t, key_channel);
            scale_to_length(block.queries[t], 1 / sqrtf(DELTA_HEAD));
            scale_to_length(block.records[t] + KEY, 1);
            block.overlaps[t] = dot_product(block.records[t] + KEY, block.queries[t], DELTA_HEAD);
        }
        for (int32_t head = first_head; head < first_head + group; head++)
            run_value_head(job, &block, head);
        leave_checkpoints(job, &block, key_head);
    }
    remember_inputs(job, &block, key_head, block.slot, max_int(0, seq->n_rows - layer->n_conv_rows),
                    seq->n_rows);
}

static void run_layer(device *d, delta_job job, unsigned feeds) {
    job.n_channels = value_channel(job.layer, job.layer->n_value_heads);
    parallel_for(d, job.b->n_seqs * job.layer->n_key_heads, run_key_head, &job);
    cpu_feed_rows(d, job.out, feeds, job.b->n_rows);
}

void cpu_delta_net(device *d, activation *out, unsigned feeds, activation *qkvz, activation *gates,
                   const delta_layer *layer, const batch *b) {
    assert(!layer->by_channel && layer->decay_floor == 0);
    int32_t n_heads = layer->n_value_heads;
    column_run z = {qkvz, value_channel(layer, n_heads), n_heads * DELTA_HEAD};
    column_run beta = {gates, 0, n_heads}, decay = {gates, n_heads, n_heads};
    run_layer(d, (delta_job){out, qkvz, z, beta, decay, .layer = layer, .b = b}, feeds);
    cpu_op_done(d, "delta_net");
}

void cpu_channel_delta(device *d, activation *out, unsigned feeds, const channel_delta_inputs *in,
                       const delta_layer *layer, const batch *b) {
    assert(layer->by_channel);
    run_layer(d, (delta_job){out, in->qkv, in->z, in->b, in->a, .layer = layer, .b = b}, feeds);
    cpu_op_done(d, "channel_delta");
}

typedef struct {
    char *slot;
    const delta_layer *layer;
    int32_t n_records;
} fold_job;

static void fold_head(const void *context, int head, int thread) {
    (void)thread;
    const fold_job *job = context;
    for (int column = 0; column < DELTA_HEAD; column += STRIP) {
        float *strip = state_of(job->layer, job->slot, head) + (int64_t)column * DELTA_HEAD;
        for (int32_t i = 0; i < job->n_records; i++)
            apply_record(strip, strip, held_record(job->layer, job->slot, head, i), column,
                         job->layer->by_channel);
    }
}

void cpu_delta_fold(device *d, char *slot, const delta_layer *layer, int32_t n_records) {
    parallel_for(d, layer->n_value_heads, fold_head, &(fold_job){slot, layer, n_records});
    cpu_op_done(d, "delta_fold");
}
