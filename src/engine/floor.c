#include "engine/floor.h"

#include "base/clock.h"
#include "base/memory.h"

#include <math.h>
#include <omp.h>
#include <string.h>

/* docs/performance.md says how these were measured. */
static const ceilings gpus[] = {
    {"H100", 81079LL << 20, 3.19e12, 1234e12, 798e12},
    {"H200", 143156LL << 20, 4.54e12, 1234e12, 798e12},
};

const ceilings *gpu_ceilings(const char *name) {
    for (int i = 0; i < COUNT_OF(gpus); i++)
        if (strcasestr(name, gpus[i].name))
            return &gpus[i];
    return NULL;
}

ceilings cpu_ceilings(int32_t threads) {
    /* Far past any cache. Streams a power of two apart would fight over cache sets, and read a quarter
     * slower. */
    enum { N_STREAMS = 8, STREAM = (1 << 23) - 1096, N_WORDS = N_STREAMS * STREAM, N_PASSES = 6 };
    uint64_t *words = memset(xmalloc(N_WORDS * sizeof *words), 1, N_WORDS * sizeof *words);
    double fastest = INFINITY;
    for (int pass = 0; pass < N_PASSES; pass++) {
        double start = clock_seconds();
        uint64_t sum = 0;
#pragma omp parallel for simd reduction(+ : sum) num_threads(threads ? threads : omp_get_num_procs())
        for (int i = 0; i < STREAM; i++) {
#pragma GCC unroll 8
            for (int stream = 0; stream < N_STREAMS; stream++)
                sum += words[i + stream * STREAM];
        }
        words[pass] = sum;
        fastest = fmin(fastest, clock_seconds() - start);
    }
    free(words);
    return (ceilings){"this CPU", memory_available_bytes(), N_WORDS * sizeof(uint64_t) / fastest, INFINITY,
                      INFINITY};
}

static double body_seconds(const weight_counts *w, const ceilings *c, double n_rows) {
    return fmax(
        (double)w->body_bytes / c->read_bytes_per_second,
        2 * n_rows *
            ((double)w->body_fp8_values / c->fp8_flops + (double)w->body_wide_values / c->bf16_flops));
}

static double head_seconds(const weight_counts *w, const ceilings *c, double n_rows) {
    return fmax((double)w->head_bytes / c->read_bytes_per_second,
                2 * n_rows * (double)w->head_values / c->bf16_flops);
}

double floor_decode_seconds(const deployment *p, const ceilings *c, int32_t n_seqs, int32_t context) {
    int32_t n_drafts = p->limits.n_drafts, n_rows = n_seqs * (1 + n_drafts);
    int64_t page_bytes =
        p->target_layout.page_bytes + n_drafts * (p->layout.page_bytes - p->target_layout.page_bytes);
    double cache_bytes = 2.0 * (double)p->layout.state_bytes + (double)page_bytes * context / PAGE_TOKENS;
    double draft = body_seconds(&p->draft_weights, c, n_seqs) + head_seconds(&p->weights, c, n_seqs);
    return body_seconds(&p->weights, c, n_rows) + head_seconds(&p->weights, c, n_rows) + n_drafts * draft +
           n_seqs * cache_bytes / c->read_bytes_per_second;
}

double floor_prefill_seconds(const deployment *p, const ceilings *c, int32_t n_tokens) {
    double causal_pairs = (double)n_tokens * n_tokens / 2;
    return body_seconds(&p->weights, c, n_tokens) +
           causal_pairs * (double)p->target_layout.attention_flops / c->bf16_flops;
}

double floor_output_rate(const deployment *p, const ceilings *c, const floor_load *load) {
    int32_t mean_context = (int32_t)(load->input_len + load->output_len / 2);
    double prefills = load->n_clients * floor_prefill_seconds(p, c, (int32_t)lround(load->input_len));
    double n_steps = load->output_len / load->acceptance_length;
    return load->n_clients * load->output_len /
           (prefills + n_steps * floor_decode_seconds(p, c, load->n_clients, mean_context));
}
