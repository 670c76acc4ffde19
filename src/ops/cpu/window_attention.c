/* Attention over a window of recent keys and over chosen pooled rows.
 *
 * The batch's keys are packed into scratch as the ring would hold them, so a key has the same bits in both. A
 * row takes its window by rising position and then its pooled rows, in blocks that start with its first key.
 */
#include "base/memory.h"
#include "ops/cpu/head_strips.h"
#include "ops/cpu/window.h"

#include <assert.h>
#include <string.h>

typedef struct {
    device *d;
    const column_run *keys;
    const row_stretch *stretches;
    const window_layer *layer;
    const batch *b;
    slot_ring ring;

    activation *out, *queries;
    const selection *chosen;
    int32_t task_heads;
} window_job;

/* The keys that one row reads. */
typedef struct {
    const step_seq *seq;
    int32_t first_position, n_positions;
    row_list pooled;
} row_keys;

static slot_ring ring_of(const window_layer *layer) {
    return (slot_ring){.offset = layer->ring_offset,
                       .row_bytes = packed_row_bytes(layer->packing, layer->width),
                       .n_rows = layer->n_ring_rows,
                       .n_read = layer->window};
}

/* A thread's scratch holds a block of keys, the sums and then the queries. */
static int64_t queries_offset(const window_layer *layer) {
    return (SOFTMAX_KEYS + MAX_SOFTMAX_HEADS) * row_stride(layer->width);
}

bool cpu_prepare_window(device *d, const window_layer *layer, kaon_error *err) {
    if (!check_turned_rows("attention's heads", layer->width, &layer->rotation, err))
        return false;
    if (layer->n_heads < 1)
        return refuse(err, "attention needs at least one head, and has %d", layer->n_heads);
    if (layer->window < 1 || layer->window > layer->n_ring_rows)
        return refuse(err, "attention's window must be from 1 to its ring's %d rows, not %d",
                      layer->n_ring_rows, layer->window);
    if (layer->pooled && layer->pooled->width != layer->width)
        return refuse(err, "attention's heads have %d dimensions, but its pooled rows have %d", layer->width,
                      layer->pooled->width);
    int64_t bytes = d->options.max_rows * ring_of(layer).row_bytes;
    int64_t thread_floats = queries_offset(layer) + head_strip_floats(MAX_SOFTMAX_HEADS, layer->width);
    if (!cpu_reserve_scratch(d, bytes, thread_floats * (int64_t)sizeof(float)))
        return refuse(err, "window attention needs %.2f GiB of memory for %d rows, and %.2f GiB is free",
                      to_gib(bytes), d->options.max_rows, to_gib(memory_available_bytes()));
    return true;
}

static void make_key(void *to, const void *context, int32_t row) {
    const window_job *job = context;
    const window_layer *layer = job->layer;
    float normed[MAX_TURNED_WIDTH];
    normalise_as_trained(job->d, normed, row_of(job->keys->rows, row) + job->keys->first, &layer->key_norm,
                         layer->width);
    pack_turned(job->d, to, normed, &layer->rotation, position_of_row(job->b, row), layer->packing,
                layer->width);
}

static char *batch_key(const window_job *job, int32_t row) {
    return as_cpu(job->d)->shared.data + row * job->ring.row_bytes;
}

static void make_batch_key(const void *context, int32_t row) {
    make_key(batch_key(context, row), context, row);
}

static row_keys keys_of_row(const window_job *job, int32_t row) {
    const step_seq *seq = seq_of_row(job->b, row);
    bool sees_block = job->layer->sees_block;
    int32_t end = sees_block ? seq->position + seq->n_rows : position_of_row(job->b, row) + 1;
    int32_t earliest = sees_ring(job->stretches, job->b->row_seqs[row]) ? 0 : seq->position;
    int32_t first = max_int(earliest, (sees_block ? seq->position : end) - job->layer->window);
    return (row_keys){seq, first, end - first, job->chosen ? list_read_by(job->chosen, row) : (row_list){0}};
}

static void unpack_key(float *out, const window_job *job, const row_keys *keys, int32_t index) {
    const window_layer *layer = job->layer;
    if (index >= keys->n_positions) {
        int32_t place = keys->pooled.entries[index - keys->n_positions];
        unpack_row(out, pooled_row_at(job->b, layer->pooled, place), layer->pooled->packing, layer->width);
        return;
    }
    const step_seq *seq = keys->seq;
    int32_t position = keys->first_position + index;
    const char *key = position < seq->position ? ring_row_at(job->b, &job->ring, seq->slot, position)
                                               : batch_key(job, seq->first_row + position - seq->position);
    unpack_row(out, key, layer->packing, layer->width);
}

static void lay_out_queries(const head_strips *strips, const window_job *job, int32_t row,
                            int64_t first_head) {
    int32_t width = strips->width;
    end_turn turn;
    find_end_turn(&turn, &job->layer->rotation, position_of_row(job->b, row));
    clear_spare_lanes(strips);
    for (int32_t h = 0; h < strips->n_heads; h++) {
        float query[MAX_TURNED_WIDTH];
        turn_as_trained(job->d, query, row_of(job->queries, row) + (first_head + h) * width, &turn, width);
        set_head(strips, h, query, 1 / sqrtf((float)width));
    }
}

static void take_keys(running_softmax *s, float *scratch, const window_job *job, int32_t row) {
    row_keys keys = keys_of_row(job, row);
    int32_t n_keys = keys.n_positions + keys.pooled.count;
    for (int32_t first = 0; first < n_keys; first += SOFTMAX_KEYS) {
        key_block block = {scratch, min_int(SOFTMAX_KEYS, n_keys - first)};
        for (int32_t i = 0; i < block.count; i++)
            unpack_key(block.values + i * row_stride(job->layer->width), job, &keys, first + i);
        add_to_softmax(s, &block);
    }
}

static void turn_results_back(float *out, const running_softmax *s, const window_job *job, int32_t row) {
    int32_t width = job->layer->width;
    end_turn turn;
    find_end_turn(&turn, &job->layer->rotation, -position_of_row(job->b, row));
    for (int32_t h = 0; h < s->queries.n_heads; h++, out += width) {
        float *result = finish_softmax(s, h);
        round_as_trained(job->d, result, width);
        turn_as_trained(job->d, out, result, &turn, width);
    }
}

static void attend(const void *context, int task, int thread) {
    const window_job *job = context;
    const window_layer *layer = job->layer;
    int32_t tasks_per_row = ceil_div(layer->n_heads, job->task_heads);
    int32_t row = task / tasks_per_row, first_head = task % tasks_per_row * job->task_heads;
    int32_t n_heads = min_int(job->task_heads, layer->n_heads - first_head);
    float *out = row_of(job->out, row) + (int64_t)first_head * layer->width;
    if (seq_of_row(job->b, row)->seat < 0) {
        memset(out, 0, (size_t)n_heads * (size_t)layer->width * sizeof *out);
        return;
    }
    float *scratch = scratch_of_thread(as_cpu(job->d), thread);
    running_softmax s = {.queries = {scratch + queries_offset(layer), n_heads, layer->width},
                         .value_width = layer->width,
                         .rounds_weights = job->d->options.rounds_as_trained,
                         .sums = scratch + SOFTMAX_KEYS * row_stride(layer->width)};
    lay_out_queries(&s.queries, job, row, first_head);
    begin_softmax(&s, layer->sinks + first_head);
    take_keys(&s, scratch, job, row);
    turn_results_back(out, &s, job, row);
}

/* Heads share the unpacking of keys, and are parted only to keep threads from idling. */
static int32_t heads_per_task(const device *d, int32_t n_heads, int32_t n_rows) {
    int32_t n_parts = ceil_div(d->options.threads, max_int(1, n_rows));
    return min_int(MAX_SOFTMAX_HEADS, round_up(ceil_div(n_heads, n_parts), STRIP));
}

void cpu_window_attention(device *d, activation *out, unsigned feeds, activation *queries,
                          const column_run *keys, const selection *chosen, const row_stretch *stretches,
                          const window_layer *layer, const batch *b) {
    assert(b->n_rows <= d->options.max_rows && keys->count == layer->width && (!chosen || layer->pooled));
    window_job job = {d, keys, stretches, layer, b, ring_of(layer), .out = out, .queries = queries};
    job.chosen = chosen;
    job.task_heads = heads_per_task(d, layer->n_heads, b->n_rows);
    for_each_row(d, b->n_rows, CACHED_ROW_COST, make_batch_key, &job);
    parallel_for(d, b->n_rows * ceil_div(layer->n_heads, job.task_heads), attend, &job);
    cpu_feed_rows(d, out, feeds, b->n_rows);
    cpu_op_done(d, "window_attention");
}

void cpu_write_window(device *d, const column_run *keys, const row_stretch *stretches,
                      const window_layer *layer, const batch *b) {
    window_job job = {d, keys, stretches, layer, b, .ring = ring_of(layer)};
    write_rings(d, &job.ring, stretches, b, make_key, &job);
    cpu_op_done(d, "write_window");
}
