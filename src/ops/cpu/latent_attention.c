/* Multi-head latent attention in its absorbed form: `up` turns each query into the latents' space, the heads
 * attend to the latents themselves, and `up` turns each result into values.
 *
 * piece  a run of one row's keys, with a softmax of its own. The cuts depend on the number of its keys alone,
 *        so a single row keeps many threads busy and still gets the same bits as in any batch
 * wave   the rows whose pieces are in scratch at once. `up` is read once for each */
#include "base/memory.h"
#include "ops/cpu/latent.h"
#include "ops/cpu/product.h"
#include "ops/cpu/rotation.h"
#include "ops/cpu/strip_product.h"

#include <assert.h>
#include <string.h>

enum {
    PIECE_KEYS = 512, /* or a multiple, where a row would have too many pieces */
    MAX_ROW_PIECES = 32,
    WAVE_ROWS = 48,
    WAVE_PIECES = 128,
    WIDE_ROWS = 16, /* of `up`, widened at a time */
};

static_assert(MAX_ROW_PIECES <= WAVE_PIECES, "any row must fit a wave");

typedef struct {
    key_list keys;
    int32_t position, first_piece, n_pieces, piece_keys;
} wave_row;

typedef struct {
    const cpu_device *cpu;
    activation *out, *queries;
    const column_run *gate;
    const selection *chosen;
    const latent_layer *layer;
    const batch *b;

    int64_t stride;          /* between vectors of `rank` */
    float *absorbed;         /* [WAVE_ROWS][head_rows][stride] */
    float *sums;             /* [WAVE_PIECES][n_heads][stride] */
    float *largest, *totals; /* [WAVE_PIECES][n_heads] */

    int32_t first_row, n_rows, n_pieces, task_heads;
    wave_row rows[WAVE_ROWS];
    int32_t piece_rows[WAVE_PIECES];
} wave;

/* An odd count, so that one head's rows do not crowd into a few cache sets. */
static int64_t head_rows(const latent_layer *layer) {
    return layer->n_heads | 1;
}

static int64_t shared_floats(const latent_layer *layer) {
    int64_t stride = row_stride(layer->rank);
    return WAVE_ROWS * head_rows(layer) * stride + (stride + 2) * WAVE_PIECES * layer->n_heads;
}

static int64_t thread_floats(const latent_layer *layer) {
    int64_t for_up = WAVE_ROWS * (row_stride(layer->rank) + layer->value_dim) + layer->up->rows;
    return max_i64(for_up, piece_scratch_floats(layer));
}

bool cpu_prepare_latent(device *d, const latent_layer *layer, kaon_error *err) {
    if (layer->rank > MAX_LATENT_RANK)
        return refuse(err, "attention's latents have %d dimensions; the CPU runs up to %d", layer->rank,
                      MAX_LATENT_RANK);
    if (layer->rotary_dim > MAX_ROTARY_DIM || (layer->inv_freq && layer->rotary_dim % 2 != 0))
        return refuse(err, "latent attention has %d rotary dimensions; the CPU turns an even number up to %d",
                      layer->rotary_dim, MAX_ROTARY_DIM);
    if (layer->kv_type != DT_F32 && layer->kv_type != DT_BF16 && layer->kv_type != DT_FP8)
        return refuse(err, "the CPU keeps latents in F32, BF16 or FP8, not %s", dtype_name(layer->kv_type));
    assert(layer->up->input == FEED_PLAIN && layer->up->cols == layer->rank &&
           layer->up->rows == layer->n_heads * (layer->plain_dim + layer->value_dim));
    int64_t shared_bytes = shared_floats(layer) * (int64_t)sizeof(float);
    if (!cpu_reserve_scratch(d, shared_bytes, thread_floats(layer) * (int64_t)sizeof(float)))
        return refuse(err, "latent attention needs %.2f GiB of memory for %d heads, and %.2f GiB is free",
                      to_gib(shared_bytes), layer->n_heads, to_gib(memory_available_bytes()));
    return true;
}

/* Padding has no keys, and so no pieces. */
static wave_row describe_row(const wave *w, int32_t row) {
    const step_seq *seq = &w->b->seqs[w->b->row_seqs[row]];
    if (seq->seat < 0)
        return (wave_row){0};
    wave_row r = {.keys = {w->layer, w->b, .pages = w->b->words + seq->pages_at},
                  .position = seq->position + row - seq->first_row};
    if (w->chosen) {
        int64_t source = w->chosen->source_rows ? w->chosen->source_rows[row] : row;
        r.keys.chosen = w->chosen->keys + source * w->chosen->top_k;
        r.keys.count = w->chosen->counts[source];
    } else {
        r.keys.count = w->layer->sees_block ? seq->position + seq->n_rows : r.position + 1;
    }
    r.piece_keys = PIECE_KEYS * max_int(1, ceil_div(r.keys.count, PIECE_KEYS * MAX_ROW_PIECES));
    r.n_pieces = ceil_div(r.keys.count, r.piece_keys);
    return r;
}

static void fill_wave(wave *w) {
    w->n_rows = w->n_pieces = 0;
    while (w->n_rows < WAVE_ROWS && w->first_row + w->n_rows < w->b->n_rows) {
        wave_row r = describe_row(w, w->first_row + w->n_rows);
        if (w->n_pieces + r.n_pieces > WAVE_PIECES)
            return;
        r.first_piece = w->n_pieces;
        for (int i = 0; i < r.n_pieces; i++)
            w->piece_rows[w->n_pieces++] = w->n_rows;
        w->rows[w->n_rows++] = r;
    }
}

static const float *query_of(const wave *w, int32_t row, int64_t head) {
    return row_of(w->queries, w->first_row + row) + head * (w->layer->plain_dim + w->layer->rotary_dim);
}

static float *absorbed_of(const wave *w, int32_t row, int64_t head) {
    return w->absorbed + (row * head_rows(w->layer) + head) * w->stride;
}

static void absorb_head(const void *context, int head, int thread) {
    const wave *w = context;
    const latent_layer *layer = w->layer;
    float *wide = scratch_of_thread(w->cpu, thread), all[WAVE_ROWS];
    for (int row = 0; row < w->n_rows; row++)
        all[row] = 1;
    strip_product p = {.factor_stride = ((const cpu_rows *)w->queries)->stride,
                       .factor_step = 1,
                       .out_stride = head_rows(layer) * w->stride,
                       .strip_stride = w->stride};
    for (int32_t first = 0; first < layer->plain_dim; first += WIDE_ROWS) {
        p.depth = min_int(WIDE_ROWS, layer->plain_dim - first);
        p.kept = first > 0 ? all : NULL;
        p.factors = query_of(w, 0, head) + first;
        for (int32_t i = 0; i < p.depth; i++) {
            int32_t row = head * (layer->plain_dim + layer->value_dim) + first + i;
            const cpu_part *part = part_holding(layer->up, row);
            widen_weights(wide + i * w->stride, part, row - part->first_row, 0, layer->rank);
        }
        for (int32_t i = 0; i < layer->rank; i += STRIP) {
            p.out = absorbed_of(w, 0, head) + i;
            p.strip = (const char *)(wide + i);
            multiply_strip(&p, w->n_rows, DT_F32);
        }
    }
}

static void run_piece(const void *context, int task, int thread) {
    const wave *w = context;
    int32_t n_heads = w->layer->n_heads, tasks_per_piece = ceil_div(n_heads, w->task_heads);
    int32_t index = task / tasks_per_piece, head = task % tasks_per_piece * w->task_heads;
    int32_t row = w->piece_rows[index];
    const wave_row *r = &w->rows[row];
    int32_t first_key = (index - r->first_piece) * r->piece_keys;
    int64_t at = (int64_t)index * n_heads + head;
    latent_piece piece = {.keys = &r->keys,
                          .first_key = first_key,
                          .end_key = first_key + min_int(r->piece_keys, r->keys.count - first_key),
                          .position = r->position,
                          .n_heads = min_int(w->task_heads, n_heads - head),
                          .queries = query_of(w, row, head),
                          .absorbed = absorbed_of(w, row, head),
                          .sums = w->sums + at * w->stride,
                          .largest = w->largest + at,
                          .totals = w->totals + at};
    attend_piece(&piece, scratch_of_thread(w->cpu, thread));
}

/* The mean of the row's latents under one head's softmax, with the zeros that a product wants after it. */
static void join_pieces(float *mean, const wave *w, const wave_row *r, int32_t head) {
    int64_t n_heads = w->layer->n_heads, first = r->first_piece * n_heads + head;
    float shares[MAX_ROW_PIECES], largest = -INFINITY, total = 0;
    for (int i = 0; i < r->n_pieces; i++)
        largest = fmaxf(largest, w->largest[first + i * n_heads]);
    for (int i = 0; i < r->n_pieces; i++) {
        shares[i] = expf(w->largest[first + i * n_heads] - largest);
        total += shares[i] * w->totals[first + i * n_heads];
    }
    memset(mean, 0, (size_t)w->stride * sizeof *mean);
    for (int i = 0; i < r->n_pieces; i++) {
        const float *sums = w->sums + (first + i * n_heads) * w->stride;
        vec share = splat(shares[i] / total);
        for (int32_t c = 0; c < w->layer->rank; c += LANES)
            store_up_to(mean + c, w->layer->rank - c, multiply_add(share, load(sums + c), load(mean + c)));
    }
}

static void write_head(const wave *w, int32_t row, int64_t head, const float *values) {
    int32_t dim = w->layer->value_dim;
    float *out = row_of(w->out, w->first_row + row) + head * dim;
    if (w->rows[row].n_pieces == 0) {
        memset(out, 0, (size_t)dim * sizeof *out);
    } else if (w->gate) {
        const float *gate = row_of(w->gate->rows, w->first_row + row) + w->gate->first + head * dim;
        for (int32_t i = 0; i < dim; i += LANES)
            store_up_to(out + i, dim - i,
                        gated_by(load_up_to(values + i, dim - i, 0), load_up_to(gate + i, dim - i, 0)));
    } else {
        memcpy(out, values, (size_t)dim * sizeof *out);
    }
}

static void finish_head(const void *context, int head, int thread) {
    const wave *w = context;
    const latent_layer *layer = w->layer;
    cpu_rows means = {.stride = w->stride, .values = scratch_of_thread(w->cpu, thread)};
    for (int32_t row = 0; row < w->n_rows; row++)
        join_pieces(row_of(&means.base, row), w, &w->rows[row], head);
    /* Only this head's columns of the product are written, so its rows can overlap. */
    cpu_rows values = {.stride = layer->value_dim, .values = means.values + WAVE_ROWS * w->stride};
    int32_t first = head * (layer->plain_dim + layer->value_dim) + layer->plain_dim;
    product job = {.out = &values.base,
                   .in = &means.base,
                   .w = layer->up,
                   .n_tokens = w->n_rows,
                   .block_tokens = w->n_rows,
                   .chunk = MAX_CHUNK};
    multiply_rows(&job, first, first + layer->value_dim, 0);
    for (int32_t row = 0; row < w->n_rows; row++)
        write_head(w, row, head, row_of(&values.base, row) + first);
}

/* Heads share the widening of keys, and are parted only to keep threads from idling. */
static int32_t heads_per_task(const device *d, const wave *w) {
    int threads = d->options.threads, n_tasks = threads == 1 ? 1 : 4 * threads;
    int n_parts =
        max_int(ceil_div(n_tasks, max_int(1, w->n_pieces)), ceil_div(w->layer->n_heads, MAX_PIECE_HEADS));
    return round_up(ceil_div(w->layer->n_heads, n_parts), STRIP);
}

void cpu_latent_attention(device *d, activation *out, unsigned feeds, activation *queries,
                          const column_run *gate, const selection *chosen, const latent_layer *layer,
                          const batch *b) {
    wave w = {as_cpu(d), out, queries, gate, chosen, layer, b, .stride = row_stride(layer->rank)};
    int64_t n_softmaxes = (int64_t)WAVE_PIECES * layer->n_heads;
    w.absorbed = (float *)w.cpu->shared.data;
    w.sums = absorbed_of(&w, WAVE_ROWS, 0);
    w.largest = w.sums + n_softmaxes * w.stride;
    w.totals = w.largest + n_softmaxes;
    for (; w.first_row < b->n_rows; w.first_row += w.n_rows) {
        fill_wave(&w);
        w.task_heads = heads_per_task(d, &w);
        parallel_for(d, layer->n_heads, absorb_head, &w);
        parallel_for(d, w.n_pieces * ceil_div(layer->n_heads, w.task_heads), run_piece, &w);
        parallel_for(d, layer->n_heads, finish_head, &w);
    }
    cpu_feed_rows(d, out, feeds, b->n_rows);
    cpu_op_done(d, "latent_attention");
}
