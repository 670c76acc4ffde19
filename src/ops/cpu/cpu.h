/* What the files of the CPU back end share.
 *
 * Every op runs at once, in FP32. The order of each sum depends on the model's shapes alone, so a row's
 * result is the same bit for bit whatever the other rows, the tiles and the threads are. */
#pragma once
#include "ops/cpu/batch_rows.h"
#include "ops/ops.h"

enum { MAX_PROFILED_OPS = 64, CACHE_LINE = 64 };

/* Work space that an op may use until it returns. */
typedef struct {
    char *data;
    int64_t bytes;
} scratch_space;

typedef struct allocation allocation;
typedef struct team team;

typedef struct {
    device base;
    team *team;
    allocation *allocations;
    scratch_space slab; /* what cpu_alloc_packed has left */
    scratch_space shared;
    scratch_space per_thread; /* `bytes` for each thread */
    uint64_t n_random_parts;
    bool profiling;
    double profiled_until;
    int n_times;
    kernel_time times[MAX_PROFILED_OPS];
} cpu_device;

/* Products take this many columns at a time, so each row is followed by zeros up to a multiple of it. */
enum { COLUMN_STEP = 32 };

typedef struct {
    activation base;
    int64_t stride;
    float *values;
    activation *by_block, *by_row; /* FEED_FP8 and FEED_FP8_ROW; NULL unless the device quantises inputs */
    activation *by_group;          /* FEED_FP8_GROUP; NULL unless the device rounds as trained */
    bool holds_bf16;               /* products and cpu_feed_row round its values */
} cpu_rows;

typedef struct {
    dtype type;
    int32_t first_row, rows;
    int64_t row_bytes;           /* from one row to the next; a piece of a stored matrix has gaps */
    const char *data;            /* need not be aligned */
    const float *scales;         /* FP8: n_scale_columns for each band of rows */
    const uint8_t *group_scales; /* MXFP4: [rows][n_scale_columns] */
    int32_t n_scale_columns;
    uint8_t row_shift, column_shift; /* FP8: a scale covers 2 to these powers */
} cpu_part;

typedef struct {
    matrix base;
    cpu_part parts[];
} cpu_matrix;

static inline cpu_device *as_cpu(device *d) {
    return (cpu_device *)d;
}

/* An odd number of cache lines, so that a column's values do not crowd into a few cache sets. */
static inline int64_t row_stride(int32_t width) {
    return round_up_i64(width, COLUMN_STEP) + CACHE_LINE / (int64_t)sizeof(float);
}

static inline float *row_of(const activation *rows, int32_t row) {
    const cpu_rows *own = (const cpu_rows *)rows;
    return own->values + row * own->stride;
}

static inline const cpu_part *part_holding(const matrix *w, int32_t row) {
    const cpu_part *part = ((const cpu_matrix *)w)->parts;
    while (row >= part->first_row + part->rows)
        part++;
    return part;
}

/* The scale of an FP8 weight. */
static inline const float *scale_at(const cpu_part *part, int64_t row, int32_t column) {
    return part->scales + (row >> part->row_shift) * part->n_scale_columns + (column >> part->column_shift);
}

static inline const uint8_t *group_scale_at(const cpu_part *part, int64_t row, int32_t column) {
    return part->group_scales + row * part->n_scale_columns + column / MX_GROUP;
}

static inline void *scratch_of_thread(const cpu_device *cpu, int thread) {
    return cpu->per_thread.data + thread * cpu->per_thread.bytes;
}

static inline void round_as_trained(const device *d, float *values, int32_t count) {
    if (d->options.rounds_as_trained)
        round_to_bf16(values, count);
}

/* backend.c */
void *cpu_alloc_zeroed(device *d, int64_t bytes);
/* The same, but aligned only to a cache line, so that small blocks share pages. */
void *cpu_alloc_packed(device *d, int64_t bytes);
bool cpu_reserve_scratch(device *d, int64_t shared_bytes, int64_t thread_bytes);
/* Each op ends with this, for the profile. */
void cpu_op_done(device *d, const char *name);

/* team.c */
/* The thread that calls parallel_for counts as one. */
team *team_start(int n_threads, kaon_error *err);
void team_stop(team *t);
typedef void task_function(const void *job, int task, int thread);
/* Runs tasks 0 to n_tasks - 1, starting them in order. A single task stays on the calling thread. */
void parallel_for(const device *d, int n_tasks, task_function *run, const void *job);

/* feeds.c */
/* Round the plain values if the rows hold BF16, and make from them the forms that `feeds` asks for, which
 * need whole rows. The first is for a task that has just finished the row; the second must not be called from
 * a task. */
void cpu_feed_row(activation *out, unsigned feeds, int32_t row);
void cpu_feed_rows(device *d, activation *out, unsigned feeds, int32_t n_rows);
/* The rows that a product with that input reads. */
activation *cpu_form(activation *rows, feed form);

/* conversion.c */
void convert_part(device *d, void *values, void *scales, scaled_format format, const cpu_part *from,
                  int32_t cols);

/* matrix.c */
matrix *cpu_load_matrix(device *d, const matrix_part *parts, int n_parts, int32_t cols, kaon_error *err);
/* Without the request for huge pages, which would read from the file weights that no step may need. */
matrix *cpu_load_untouched(device *d, const matrix_part *parts, int n_parts, int32_t cols, kaon_error *err);

/* random_weights.c */
/* Uniform within `limit` of 0; for MXFP4, `count` bytes of any bits. NULL when memory is short. */
const char *random_values(device *d, dtype type, int64_t count, float limit);
/* They give such MXFP4 values a variance of 1 / cols. */
void random_group_scales(uint8_t *scales, int64_t count, int32_t cols);

/* widening.c */
/* `row` counts within the part, and `column` is a multiple of FP8_BLOCK. */
void widen_weights(float *out, const cpu_part *part, int32_t row, int32_t column, int32_t count);

/* rows.c */
float inverse_rms(const float *values, int32_t count, float eps);
void normalise(float *out, const float *in, const rms_norm *norm, int32_t width);
float dot_product(const float *a, const float *b, int32_t count);
bool all_finite(const float *values, int32_t count);
void add_scaled(float *sum, const float *values, float scale, int32_t count);
typedef void row_function(const void *job, int32_t row);
/* Deals the rows out to the threads. `row_cost` is about how many values one row's work touches. */
void for_each_row(const device *d, int32_t n_rows, int32_t row_cost, row_function *run, const void *job);
enum {
    CACHED_ROW_COST = 1 << 10
}; /* for work that turns a row and writes it to a cache, or lists its keys */
void cpu_embed(device *d, activation *out, const matrix *table, const int32_t *tokens, int32_t n_rows);
void cpu_embed_held(device *d, activation *out, const matrix *table, int32_t first, const int32_t *tokens,
                    int32_t n_rows);
void cpu_add_norm(device *d, activation *out, unsigned feeds, int32_t out_column, activation *residual,
                  activation *delta, const rms_norm *norm, int32_t n_rows);
void cpu_gather(device *d, activation *out, activation *in, const int32_t *rows, int32_t n_rows);
void cpu_find_tainted(device *d, bool *is_tainted, activation *rows, const batch *b);
void cpu_take_columns(device *d, activation *out, unsigned feeds, int32_t out_column, const column_run *in,
                      const rms_norm *norm, int32_t n_rows);
void cpu_add_rows(device *d, activation *sum, activation *extra, const column_run *gate, int32_t n_rows);
void cpu_write_sigmoids(device *d, float *out, int32_t stride, activation *in, const float *bias,
                        int32_t n_rows);
void cpu_mix_norm(device *d, activation *out, unsigned feeds, activation *residual, activation *delta,
                  const residual_mix *mix, const rms_norm *norm, int32_t n_rows);

/* linear.c */
void cpu_linear(device *d, activation *out, activation *in, const matrix *w, int32_t n_rows);
void cpu_linear_groups(device *d, activation *out, activation *in, const matrix *w, int32_t n_rows);
void cpu_linear_swiglu(device *d, activation *out, unsigned feeds, activation *scratch, activation *in,
                       const matrix *w, int32_t n_rows);
void cpu_linear_gated(device *d, activation *out, unsigned feeds, activation *scratch, activation *in,
                      const matrix *w, const gated_unit *unit, int32_t n_rows);

/* routing.c */
void cpu_route(device *d, const routes *out, activation *logits, const mixture_layer *layer, const batch *b);

/* experts.c */
expert_matrices *cpu_load_experts(device *d, const matrix_part *parts, int32_t count, int n_parts,
                                  int32_t cols, kaon_error *err);
bool cpu_prepare_mixture(device *d, const mixture_layer *layer, kaon_error *err);
void cpu_run_experts(device *d, activation *out, activation *in, const routes *chosen,
                     const mixture_layer *layer, int32_t n_rows);

/* attention.c */
bool cpu_prepare_attention(device *d, const attention_layer *layer, kaon_error *err);
void cpu_attention(device *d, activation *out, unsigned feeds, activation *qkv, const attention_layer *layer,
                   const batch *b);

/* window_attention.c */
bool cpu_prepare_window(device *d, const window_layer *layer, kaon_error *err);
void cpu_window_attention(device *d, activation *out, unsigned feeds, activation *queries,
                          const column_run *keys, const selection *chosen, const row_stretch *stretches,
                          const window_layer *layer, const batch *b);
void cpu_write_window(device *d, const column_run *keys, const row_stretch *stretches,
                      const window_layer *layer, const batch *b);

/* pooled_cache.c */
bool cpu_prepare_pooling(device *d, const pooled_layer *layer, kaon_error *err);
void cpu_pool_rows(device *d, activation *out, unsigned feeds, activation *in, const pooled_layer *layer,
                   const batch *b);
void cpu_write_pooled_keys(device *d, activation *keys, const pooled_layer *layer, const batch *b);

/* pooled_index.c */
bool cpu_prepare_pooled_index(device *d, const pooled_indexer *layer, kaon_error *err);
void cpu_select_pooled(device *d, const selection *chosen, const selection *blocks, activation *queries,
                       activation *head_weights, const pooled_indexer *layer, const batch *b);

/* stretches.c */
void cpu_cut_stretches(device *d, const batch *out, int32_t *source_rows, const row_stretch *stretches,
                       const batch *whole);

/* streams.c */
void cpu_begin_streams(device *d, const residual_streams *s, activation *in, int32_t n_rows);
void cpu_add_to_streams(device *d, const residual_streams *s, activation *update, int32_t n_rows);
void cpu_read_streams(device *d, activation *out, unsigned feeds, const residual_streams *s,
                      activation *update, const stream_site *site, int32_t n_rows);
void cpu_average_streams(device *d, activation *out, int32_t out_column, const residual_streams *s,
                         int32_t n_rows);

/* engram.c */
host_table *cpu_load_host_table(device *d, const stored_tensor *values, const stored_tensor *scales,
                                int64_t n_rows, int32_t width, kaon_error *err);
void cpu_recall_classes(device *d, int32_t *ngrams, const ngram_history *history, const batch *b);
void cpu_fetch_engrams(device *d, int32_t *table_rows, const int32_t *ngrams, const engram_layer *layer,
                       int32_t n_rows);
void cpu_take_engrams(device *d, activation *out, unsigned feeds, const int32_t *table_rows,
                      const engram_layer *layer, int32_t n_rows);
void cpu_add_engrams(device *d, const residual_streams *s, activation *in, const engram_layer *layer,
                     int32_t n_rows);

/* latent_cache.c */
void cpu_write_latents(device *d, activation *latents, const latent_layer *layer, const batch *b);

/* latent_attention.c */
bool cpu_prepare_latent(device *d, const latent_layer *layer, kaon_error *err);
void cpu_latent_attention(device *d, activation *out, unsigned feeds, activation *queries,
                          const column_run *gate, const selection *chosen, const latent_layer *layer,
                          const batch *b);

/* delta_net.c */
bool cpu_prepare_delta(device *d, const delta_layer *layer, kaon_error *err);
void cpu_delta_net(device *d, activation *out, unsigned feeds, activation *qkvz, activation *gates,
                   const delta_layer *layer, const batch *b);
void cpu_channel_delta(device *d, activation *out, unsigned feeds, const channel_delta_inputs *in,
                       const delta_layer *layer, const batch *b);
void cpu_delta_fold(device *d, char *slot, const delta_layer *layer, int32_t n_records);

/* indexer.c */
bool cpu_prepare_index(device *d, const index_layer *layer, kaon_error *err);
void cpu_select_keys(device *d, const selection *out, activation *queries, activation *keys,
                     activation *head_weights, const index_layer *layer, const batch *b);
void cpu_score_keys(device *d, const key_scores *out, activation *queries, activation *head_weights,
                    const index_layer *layer, const batch *b);
void cpu_best_keys(device *d, const selection *out, const key_scores *scores, const batch *b);

/* collectives.c */
bool cpu_prepare_collective(device *d, int32_t max_rows, int32_t width, kaon_error *err);
void cpu_sum_ranks(device *d, activation *rows, int32_t n_rows);
void cpu_join_ranks(device *d, activation *out, activation *own, int32_t width, int32_t n_rows);

/* sample.c */
int64_t sampler_thread_bytes(int32_t vocab_size);
void cpu_sample(device *d, const step_tables *t, activation *logits);
void cpu_argmax(device *d, int32_t *tokens, activation *logits, int32_t n_rows);
