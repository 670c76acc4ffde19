#include "engine/step_timing.h"

#include "base/clock.h"
#include "base/memory.h"
#include "engine/expert_count.h"

#include <string.h>

/* Sequence i has its slot and then its pages in the i-th region of the pool. */
typedef struct {
    model_runner *runner;
    const timing_case *timed;
    int32_t kv_pages, region_pages, n_kept;
    step_plan plan;
    int in_flight;
    kaon_error *err;
} bench;

static bool collect(bench *b, int keep_in_flight) {
    step_result result;
    for (; b->in_flight > keep_in_flight; b->in_flight--) {
        if (!model_runner_collect(&b->runner->base, &result, b->err))
            return false;
    }
    return true;
}

/* Keeps a step queued behind the running one, as the engine does. */
static bool launch(bench *b) {
    model_runner_launch(&b->runner->base, &b->plan);
    b->in_flight++;
    b->plan = (step_plan){.seqs = b->plan.seqs, .words = b->plan.words};
    return collect(b, STEPS_IN_FLIGHT - 1);
}

static step_seq *add_seq(bench *b, int32_t index, int32_t n_rows, int32_t n_outputs) {
    static const step_sampling sampled = {
        .temperature = 1, .top_k = 20, .top_p = 0.95f, .repetition_penalty = 1, .top_logprobs = -1};
    step_plan *plan = &b->plan;
    step_seq *seq = &plan->seqs[plan->n_seqs++];
    *seq = (step_seq){.seat = index,
                      .slot = index * b->region_pages,
                      .first_row = plan->n_rows,
                      .n_rows = n_rows,
                      .pages_at = plan->n_words,
                      .tokens_at = -1,
                      .first_output = plan->n_outputs,
                      .n_outputs = n_outputs,
                      .sampling = b->timed->samples ? sampled : greedy_sampling};
    seq->sampling.seed = (uint64_t)index;
    for (int i = 0; i < b->kv_pages; i++)
        plan->words[plan->n_words++] = (index + 1) * b->region_pages - b->kv_pages + i;
    plan->n_rows += n_rows;
    plan->n_outputs += n_outputs;
    return seq;
}

/* No peer would embed a token outside this rank's band. */
static uint64_t n_embedded_tokens(const model_runner *r) {
    const device_options *o = &r->device->options;
    return (uint64_t)max_int(r->base.limits.vocab_size / (o->has_no_peers ? o->ranks->n_ranks : 1), 1);
}

static void add_chunk(bench *b, int32_t index, int32_t from, int32_t to) {
    bool last = to == b->timed->context;
    step_seq *seq = add_seq(b, index, to - from, last);
    seq->position = from;
    seq->tokens_at = b->plan.n_words;
    for (int32_t position = from; position <= to; position++) {
        uint64_t draw = mix64((uint64_t)position << 16 | (uint64_t)index) % n_embedded_tokens(b->runner);
        b->plan.words[b->plan.n_words++] = last && position == to ? NO_TOKEN : (int32_t)draw;
    }
}

static bool prefill_first(bench *b, int32_t first, int32_t n_tokens) {
    int32_t max_rows = b->runner->base.limits.max_rows;
    for (int32_t from = first; from < n_tokens; from += max_rows) {
        add_chunk(b, 0, from, min_int(from + max_rows, n_tokens));
        if (!launch(b))
            return false;
    }
    return true;
}

/* Real cache contents for every sequence at the cost of one prefill: copies of it, each with its own last
 * token. */
static bool prepare_decodes(bench *b) {
    device *d = b->runner->device;
    const batch *step = &b->runner->tables.step;
    int64_t region_bytes = b->region_pages * step->page_bytes;
    if (!prefill_first(b, b->n_kept, b->timed->context - 1))
        return false;
    for (int i = 0; i < b->timed->n_seqs; i++) {
        if (i > 0)
            d->ops->copy(d, step->pool + i * region_bytes, step->pool, region_bytes);
        add_chunk(b, i, b->timed->context - 1, b->timed->context);
    }
    return launch(b);
}

static bool decode(bench *b) {
    int32_t n_rows = 1 + b->runner->base.limits.n_drafts;
    for (int i = 0; i < b->timed->n_seqs; i++)
        add_seq(b, i, n_rows, n_rows);
    b->plan.n_decodes = b->plan.n_seqs;
    return launch(b);
}

static bool repeat(bench *b, int32_t times) {
    for (int i = 0; i < times; i++)
        if (!(b->timed->n_seqs ? decode(b) : prefill_first(b, b->timed->n_cached, b->timed->context)))
            return false;
    return collect(b, 0);
}

static int slower_first(const void *a, const void *b) {
    double x = ((const kernel_time *)a)->seconds, y = ((const kernel_time *)b)->seconds;
    return (x < y) - (x > y);
}

static bool profile(step_timing *out, bench *b) {
    device *d = b->runner->device;
    if (!d->ops->begin_profile(d, b->err))
        return false;
    bool ok = repeat(b, b->timed->repeats);
    out->n_kernels = d->ops->end_profile(d, out->kernels, MAX_TIMED_KERNELS);
    for (kernel_time *k = out->kernels; k < out->kernels + out->n_kernels; k++) {
        k->seconds /= b->timed->repeats;
        k->calls /= b->timed->repeats;
    }
    qsort(out->kernels, (size_t)out->n_kernels, sizeof *out->kernels, slower_first);
    return ok;
}

static bool warm_up(bench *b) {
    bool ok = b->timed->n_seqs ? prepare_decodes(b) : prefill_first(b, b->n_kept, b->timed->n_cached);
    /* Recurrent state cannot go back to an earlier token, but pages can. */
    b->n_kept = b->runner->base.limits.slot_pages ? 0 : b->timed->context - 1;
    return ok && repeat(b, 1);
}

static bool count_experts(step_timing *out, bench *b) {
    if (!warm_up(b))
        return false;
    expert_count count;
    expert_count_begin(&count, b->runner);
    bool ok = repeat(b, b->timed->repeats);
    out->touched_share = expert_count_end(&count);
    return ok;
}

static bool measure(step_timing *out, bench *b, bool profiles) {
    if (!warm_up(b))
        return false;
    double start = clock_seconds();
    if (!repeat(b, b->timed->repeats))
        return false;
    out->seconds = (clock_seconds() - start) / b->timed->repeats;
    bool has_routes = b->timed->n_seqs && b->runner->deployment.weights.expert_bytes;
    return (!profiles || profile(out, b)) && (!has_routes || count_experts(out, b));
}

bool step_timing_run(step_timing *out, model_runner *r, const timing_case *c, bool profiles,
                     kaon_error *err) {
    const step_limits *l = &r->base.limits;
    int64_t n_steps = c->n_seqs ? 2 * (int64_t)c->repeats + 2 : 1,
            longest = c->context + n_steps * (1 + l->n_drafts);
    *out = (step_timing){0};
    if (c->n_seqs > l->max_seqs)
        return refuse(err, "the case has %d sequences, and --max-num-seqs is %d", c->n_seqs, l->max_seqs);
    if (longest > l->max_model_len)
        return refuse(err, "with its steps the case reaches %lld tokens, and --max-model-len is %d",
                      (long long)longest, l->max_model_len);
    bench b = {.runner = r, .timed = c, .kv_pages = ceil_div((int)longest, PAGE_TOKENS), .err = err};
    b.region_pages = l->slot_pages + b.kv_pages;
    b.n_kept = c->n_kept;
    if ((int64_t)max_int(c->n_seqs, 1) * b.region_pages > l->n_pages)
        return refuse(err, "%d sequences of %d tokens do not fit the cache", max_int(c->n_seqs, 1),
                      c->context);
    b.plan.seqs = xcalloc((size_t)l->max_seqs, sizeof *b.plan.seqs);
    b.plan.words = xcalloc((size_t)l->max_words, sizeof *b.plan.words);
    bool ok = measure(out, &b, profiles);
    out->n_kept = b.n_kept;
    free(b.plan.seqs);
    free(b.plan.words);
    return ok;
}
