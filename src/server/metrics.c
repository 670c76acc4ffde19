/* GET /metrics: Prometheus text, under vLLM's names so that its dashboards and routers work. */
#include "base/numbers.h"
#include "server/service.h"
#include "server/speculation_totals.h"

#include <stdio.h>

typedef struct {
    buffer *out;
    buffer labels; /* those that every sample has */
} exposition;

static void put_label_value(buffer *out, const char *text) {
    for (; *text; text++) {
        if (*text == '"' || *text == '\\' || *text == '\n')
            buffer_putc(out, '\\');
        buffer_putc(out, *text == '\n' ? 'n' : *text);
    }
}

static void declare(exposition *e, const char *name, const char *type, const char *help) {
    buffer_printf(e->out, "# HELP vllm:%s %s\n# TYPE vllm:%s %s\n", name, help, name, type);
}

static void put_sample(exposition *e, const char *name, const char *suffix, const char *more_labels,
                       double value) {
    buffer_printf(e->out, "vllm:%s%s{%s%s} %.15g\n", name, suffix, e->labels.data, more_labels, value);
}

static void put_gauge(exposition *e, const char *name, const char *help, double value) {
    declare(e, name, "gauge", help);
    put_sample(e, name, "", "", value);
}

static void put_counter(exposition *e, const char *name, const char *help, uint64_t value) {
    declare(e, name, "counter", help);
    put_sample(e, name, "", "", (double)value);
}

static void put_histogram(exposition *e, const char *name, const char *help, const histogram *h) {
    declare(e, name, "histogram", help);
    uint64_t count = 0;
    for (int i = 0; i <= h->n_bounds; i++) {
        char label[48] = ",le=\"+Inf\"";
        if (i < h->n_bounds)
            snprintf(label, sizeof label, ",le=\"%.15g\"", h->bounds[i]);
        count += h->counts[i];
        put_sample(e, name, "_bucket", label, (double)count);
    }
    put_sample(e, name, "_sum", "", h->sum);
    put_sample(e, name, "_count", "", (double)count);
}

static void put_gauges(exposition *e, const engine_stats *s, const step_limits *limits) {
    put_gauge(e, "num_requests_running", "Requests that are being computed.", s->n_running);
    put_gauge(e, "num_requests_waiting", "Requests that wait for their turn.", s->n_waiting);
    put_gauge(e, "kv_cache_usage_perc", "The share of the cache in use, from 0 to 1.", s->cache_usage);
    char sizes[80];
    snprintf(sizes, sizeof sizes, ",block_size=\"%d\",num_gpu_blocks=\"%d\"", PAGE_TOKENS,
             limits->n_pages - limits->n_slots * limits->slot_pages);
    declare(e, "cache_config_info", "gauge", "Tokens in a page, and pages that can hold tokens.");
    put_sample(e, "cache_config_info", "", sizes, 1);
}

static void put_counters(exposition *e, const engine_stats *s, const step_limits *limits) {
    put_counter(e, "prompt_tokens_total", "Prompt tokens.", s->prompt_tokens);
    put_counter(e, "generation_tokens_total", "Generated tokens.", s->generation_tokens);
    put_counter(e, "num_preemptions_total", "Times a request gave up its cache.", s->preemptions);

    static const char *const reasons[] = {
        [KAON_FINISH_STOP] = ",finished_reason=\"stop\"",
        [KAON_FINISH_LENGTH] = ",finished_reason=\"length\"",
        [KAON_FINISH_CANCELLED] = ",finished_reason=\"abort\"",
        [KAON_FINISH_ERROR] = ",finished_reason=\"error\"",
    };
    declare(e, "request_success_total", "counter", "Requests that have ended.");
    for (int i = KAON_FINISH_STOP; i < COUNT_OF(reasons); i++)
        put_sample(e, "request_success_total", "", reasons[i], (double)s->finished[i]);

    speculation_totals totals = total_speculation(s, limits->n_drafts);
    put_counter(e, "spec_decode_num_drafts_total", "Times a request's drafts were verified.", totals.steps);
    put_counter(e, "spec_decode_num_draft_tokens_total", "Drafted tokens verified.", totals.drafted);
    put_counter(e, "spec_decode_num_accepted_tokens_total", "Drafted tokens accepted.", totals.accepted);
}

/* As in vLLM, the host tier is asked for the tokens that the device's cache lacks. */
static void put_cache_counters(exposition *e, const engine_stats *s, const step_limits *limits) {
    const cache_counts *c = &s->cache;
    uint64_t device = c->hit_tokens[TIER_DEVICE], host = c->hit_tokens[TIER_HOST];
    put_counter(e, "prefix_cache_queries_total", "Prompt tokens looked up in the prefix cache.",
                c->prompt_tokens);
    put_counter(e, "prefix_cache_hits_total", "Prompt tokens found on the device.", device);
    put_counter(e, "external_prefix_cache_queries_total", "Prompt tokens looked up in the host tier.",
                limits->n_host_pages ? c->prompt_tokens - device : 0);
    put_counter(e, "external_prefix_cache_hits_total", "Prompt tokens restored from the host tier.", host);

    uint64_t computed = limits->prefix_caching ? c->prompt_tokens - device - host : s->prompt_tokens;
    const char *name = "prompt_tokens_by_source_total";
    declare(e, name, "counter", "Prompt tokens of admitted requests, by where their cache came from.");
    put_sample(e, name, "", ",source=\"local_compute\"", (double)computed);
    put_sample(e, name, "", ",source=\"local_cache_hit\"", (double)device);
    put_sample(e, name, "", ",source=\"external_kv_transfer\"", (double)host);
}

static void put_histograms(exposition *e, const engine_stats *s) {
    put_histogram(e, "time_to_first_token_seconds", "From arrival to the first token.",
                  &s->time_to_first_token);
    put_histogram(e, "inter_token_latency_seconds", "Between a request's steps.", &s->inter_token_latency);
    put_histogram(e, "request_time_per_output_token_seconds",
                  "A request's mean time for a token after the first.", &s->time_per_output_token);
    put_histogram(e, "e2e_request_latency_seconds", "From arrival to the last token.", &s->e2e_latency);
    put_histogram(e, "request_queue_time_seconds", "From arrival to the first step.", &s->queue_time);
    put_histogram(e, "request_prefill_time_seconds", "From the first step to the first token.",
                  &s->prefill_time);
    put_histogram(e, "request_decode_time_seconds", "From the first token to the last.", &s->decode_time);
    put_histogram(e, "request_prompt_tokens", "A request's prompt tokens.", &s->request_prompt_tokens);
    put_histogram(e, "request_generation_tokens", "A request's generated tokens.",
                  &s->request_generation_tokens);
}

bool handle_metrics(call *c, kaon_error *err) {
    (void)err;
    engine_stats stats;
    engine_get_stats(c->service->engine, &stats);
    const step_limits *limits = engine_get_limits(c->service->engine);

    exposition e = {.out = &c->reply};
    buffer_puts(&e.labels, "model_name=\"");
    put_label_value(&e.labels, service_model_name(c->service));
    buffer_puts(&e.labels, "\",engine=\"0\"");
    put_gauges(&e, &stats, limits);
    put_counters(&e, &stats, limits);
    put_cache_counters(&e, &stats, limits);
    put_histograms(&e, &stats);
    buffer_free(&e.labels);
    c->content_type = "text/plain; version=0.0.4; charset=utf-8";
    return true;
}
