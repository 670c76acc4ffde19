/* Deals a product out to the threads, in bands of weight rows and blocks of tokens. */
#include "ops/cpu/product.h"
#include "ops/cpu/simd.h"

#include <assert.h>

enum {
    BLOCK_VALUES = 48 * 1024, /* one chunk of a block of tokens stays in the second-level cache */
    BAND_UNIT = 16,           /* a cache line of outputs */
    WIDE_BAND = 128,
    STREAM_BYTES = 1 << 20, /* a band of few tokens is long, since each starts with a wait for memory */
};

static void activate(const product *job, int32_t first, int32_t end, int32_t first_token) {
    for (int32_t t = first_token; t < min_int(first_token + job->block_tokens, job->n_tokens); t++) {
        const float *gate = row_of(job->out, t), *up = gate + job->n_columns_out;
        float *out = row_of(job->activated, t);
        for (int32_t i = first; i < end; i += LANES)
            store_up_to(out + i, end - i,
                        silu(load_up_to(gate + i, end - i, 0)) * load_up_to(up + i, end - i, 0));
    }
}

static void multiply_band(const void *context, int task, int thread) {
    (void)thread;
    const product *job = context;
    int32_t n_bands = ceil_div(job->n_columns_out, job->band);
    int32_t first = task % n_bands * job->band, end = min_int(first + job->band, job->n_columns_out);
    int32_t first_token = task / n_bands * job->block_tokens;
    multiply_rows(job, first, end, first_token);
    if (job->activated) {
        multiply_rows(job, job->n_columns_out + first, job->n_columns_out + end, first_token);
        activate(job, first, end, first_token);
    }
}

/* The size of the fewest near-equal pieces that are at most about `limit`. */
static int32_t even_piece(int32_t total, int32_t limit, int32_t unit) {
    return round_up(ceil_div(total, ceil_div(total, limit)), unit);
}

static void run_product(device *d, product job) {
    assert(job.in->width == job.w->cols && job.out->width >= job.w->rows);
    if (job.n_tokens == 0)
        return;
    int threads = d->options.threads;
    job.chunk = even_piece(job.w->cols, MAX_CHUNK, FP8_BLOCK);
    job.block_tokens = even_piece(job.n_tokens, BLOCK_VALUES / job.chunk, WIDE_TILE);
    int n_bands = threads * (int)ceil_div_i64(job.w->bytes, (int64_t)threads * STREAM_BYTES);
    if (job.n_tokens > MAX_STREAM_TOKENS)
        n_bands = max_int(n_bands, round_up(ceil_div(job.n_columns_out, WIDE_BAND), threads));
    job.band = round_up(ceil_div(job.n_columns_out, n_bands), BAND_UNIT);
    int n_tasks = ceil_div(job.n_columns_out, job.band) * ceil_div(job.n_tokens, job.block_tokens);
    parallel_for(d, n_tasks, multiply_band, &job);
}

void cpu_linear(device *d, activation *out, activation *in, const matrix *w, int32_t n_rows) {
    run_product(d, (product){.out = out, .in = in, .w = w, .n_tokens = n_rows, .n_columns_out = w->rows});
    cpu_op_done(d, out->kind == ROWS_LOGITS ? "linear_logits" : "linear");
}

void cpu_linear_swiglu(device *d, activation *out, unsigned feeds, activation *scratch, activation *in,
                       const matrix *w, int32_t n_rows) {
    (void)feeds;
    run_product(d, (product){.out = scratch,
                             .in = in,
                             .activated = out,
                             .w = w,
                             .n_tokens = n_rows,
                             .n_columns_out = w->rows / 2});
    cpu_op_done(d, "linear_swiglu");
}
