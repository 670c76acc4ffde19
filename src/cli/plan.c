#include "base/log.h"
#include "cli/command.h"
#include "cli/model_files.h"
#include "cli/plan_card.h"
#include "cli/plan_fit.h"
#include "engine/floor.h"

#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { USUAL_CONTEXT = 1536, USUAL_PREFILL = 8192 };

typedef struct {
    card_flags card;
    int32_t context, input_len, output_len;
} plan_settings;

#define CARD(name) offsetof(plan_settings, card.name)

static const option rows[] = {
    {"--gpu", "NAME", OPTION_TEXT, CARD(name), .preset = "h100",
     .help = "The card to plan for, which need not be present: h100, h200, or another that the flags below "
             "describe. With --device cpu, the plan is for this machine."},
    {"--context", "N", OPTION_INT, offsetof(plan_settings, context), .min = 1, .max = 1 << 24,
     .help = "Tokens in each sequence, for the table of floors. Default: 1536, or the longest context."},
    {"--input-len", "N", OPTION_INT, offsetof(plan_settings, input_len), .min = 1, .max = 1 << 24,
     .help = "With --output-len, also print the floor of a load whose prompts have this mean length."},
    {"--output-len", "N", OPTION_INT, offsetof(plan_settings, output_len), .min = 1, .max = 1 << 24,
     .help = "The mean length of that load's replies. With drafts it needs --spec-decode-acceptance-length."},
    {"--gpu-memory", "GIB", OPTION_DOUBLE, CARD(memory_gib), .min = 0.001, .max = 1e5,
     .help = "A card's memory. This and the flags below replace the figures of an h100 or h200."},
    {"--gpu-read-rate", "GB/S", OPTION_DOUBLE, CARD(read_gb), .min = 0.001, .max = 1e9,
     .help = "How fast it reads that memory."},
    {"--gpu-bf16-tflops", "X", OPTION_DOUBLE, CARD(bf16_tflops), .min = 0.001, .max = 1e9,
     .help = "Its rate for dense BF16 products."},
    {"--gpu-fp8-tflops", "X", OPTION_DOUBLE, CARD(fp8_tflops), .min = 0.001, .max = 1e9,
     .help = "The same for FP8. Default for another card: its BF16 rate."},
    {"--gpus-per-host", "N", OPTION_INT, CARD(per_host), .min = 1, .max = MOST_RANKS,
     .help = "How many cards the link joins. Default: 8."},
    {"--link-rate", "GB/S", OPTION_DOUBLE, CARD(link_gb), .min = 0.001, .max = 1e9,
     .help = "What one card can send to the others of its host, one way."},
    {"--link-latency", "US", OPTION_DOUBLE, CARD(link_us), .min = 1e-6, .max = 1e6,
     .help = "Microseconds of the smallest collective within a host."},
    {"--network-rate", "GB/S", OPTION_DOUBLE, CARD(network_gb), .min = 0.001, .max = 1e9,
     .help = "What one card can send to other hosts, one way."},
    {"--network-latency", "US", OPTION_DOUBLE, CARD(network_us), .min = 1e-6, .max = 1e6,
     .help = "Microseconds of the smallest collective across hosts."},
};

static void print_heading(const deployment *p, const ceilings *c) {
    rank_place place = p->place;
    printf("%s on %s (%.1f GiB)", p->model->family, c->name, to_gib(c->memory_bytes));
    if (place.n_ranks > 1)
        printf(", as one of %d ranks", place.n_ranks);
    if (place.splits_experts && p->weights.expert_bytes)
        printf(", with whole experts");
    if (place.n_context_ranks > 1)
        printf(", with 1/%d of the tokens", place.n_context_ranks);
    printf("\n");
}

static void print_memory(const deployment *p) {
    printf("\n");
    int64_t weights = p->weights.bytes + p->draft_weights.bytes;
    printf("weights              %10.2f GiB\n", to_gib(weights));
    const weight_counts *w = &p->weights;
    if (w->expert_bytes)
        printf("  read for one token %10.2f GiB\n",
               to_gib(w->body_bytes + w->head_bytes + llround(w->chosen_share * (double)w->expert_bytes)));
    if (w->host_table_bytes)
        printf("tables on each host  %10.2f GiB\n", to_gib(w->host_table_bytes));
    printf("activations          %10.2f GiB\n", to_gib(deployment_fixed_bytes(p) - weights));
    printf("KV for each token    %10.2f KiB\n", (double)p->layout.page_bytes / PAGE_TOKENS / (1 << 10));
    if (p->used_page_bytes < p->layout.page_bytes)
        printf("  before rounding    %10.0f B\n", (double)p->used_page_bytes / PAGE_TOKENS);
    printf("state of a sequence  %10.2f MiB\n", (double)p->layout.slot_bytes / (1 << 20));
}

static int32_t count_fitting(const deployment *p, int32_t context) {
    int32_t n_seqs = 0;
    while (n_seqs < p->limits.max_seqs &&
           deployment_tokens(p, n_seqs + 1) >= (int64_t)(n_seqs + 1) * round_up(context, PAGE_TOKENS))
        n_seqs++;
    return n_seqs;
}

static void print_step_floors(const deployment *p, const ceilings *c, int32_t most_seqs, int32_t context) {
    bool has_links = p->place.n_ranks > 1 && p->kind != DEVICE_CPU;
    ceilings unlinked = *c;
    unlinked.link = unlinked.network = (rank_link){INFINITY, 0};
    printf("Floors at %.0f GB/s\nsequences  decode step, ms  steps x sequences / s%s\n",
           c->read_bytes_per_second / 1e9, has_links ? "  in collectives, ms" : "");
    for (int32_t n_seqs = 1; n_seqs <= most_seqs; n_seqs *= 4) {
        double seconds = floor_decode_seconds(p, c, n_seqs, context);
        printf("%9d  %15.2f  %21.0f", n_seqs, seconds * 1e3, n_seqs / seconds);
        if (has_links)
            printf("  %18.2f", (seconds - floor_decode_seconds(p, &unlinked, n_seqs, context)) * 1e3);
        printf("\n");
    }
}

static void print_floors(const deployment *p, const ceilings *c, int32_t context) {
    int32_t n_fitting = count_fitting(p, context);
    printf("cache                %10.2f GiB\n\n", to_gib(p->limits.n_pages * p->layout.page_bytes));
    printf("It holds %" PRId64
           " tokens of one sequence, or %d sequences of %d tokens. The longest context is %d.\n\n",
           deployment_tokens(p, 1), n_fitting, context, p->limits.max_model_len);
    char *prefix_cache = deployment_describe_cache(p);
    printf("Prefix cache: %s.\n\n", prefix_cache);
    free(prefix_cache);
    print_step_floors(p, c, n_fitting, context);
    int32_t n_prefill = min_int(USUAL_PREFILL, p->limits.max_model_len);
    if (isfinite(c->bf16_flops))
        printf("\nA prefill of %d tokens takes at least %.0f ms.\n", n_prefill,
               floor_prefill_seconds(p, c, n_prefill) * 1e3);
}

static void print_load_floors(const deployment *p, const ceilings *c, const plan_settings *own) {
    floor_load load = {1, own->input_len, own->output_len, fmax(p->speculation.forced_length, 1)};
    printf("\nFloors of a load with %d tokens in and %d out\nclients  output tok/s  with input\n",
           own->input_len, own->output_len);
    for (; load.n_clients <= p->limits.max_seqs; load.n_clients *= 2) {
        double rate = floor_output_rate(p, c, &load);
        printf("%7d  %12.1f  %10.1f\n", load.n_clients, rate, rate * (1 + load.input_len / load.output_len));
    }
}

static bool check_load(const deployment *p, const plan_settings *own, kaon_error *err) {
    if (!own->input_len != !own->output_len)
        return refuse(err, "--input-len and --output-len go together");
    if (own->input_len + own->output_len > p->limits.max_model_len)
        return refuse(err, "--input-len and --output-len make %d tokens, and the longest context is %d",
                      own->input_len + own->output_len, p->limits.max_model_len);
    return !own->input_len || !p->limits.n_drafts || p->speculation.forced_length > 0 ||
           refuse(err, "the floor of a load with drafts needs --spec-decode-acceptance-length");
}

static bool print_plan(deployment *p, const kaon_options *options, const plan_settings *own,
                       kaon_error *err) {
    bool on_gpu = p->kind != DEVICE_CPU;
    ceilings c;
    if (!on_gpu)
        c = cpu_ceilings(p->threads, p->place.n_ranks);
    else if (!card_read(&c, &own->card, p->place.n_ranks, err))
        return false;
    print_heading(p, &c);
    if (on_gpu)
        card_print_sources(&c, &own->card, p->place.n_ranks);
    print_memory(p);
    if (!plan_fit(p, &c, err)) {
        if (on_gpu)
            plan_print_fewest(options, p->config, &c);
        fflush(stdout);
        return false;
    }
    print_floors(p, &c, own->context ? own->context : min_int(USUAL_CONTEXT, p->limits.max_model_len));
    if (own->input_len)
        print_load_floors(p, &c, own);
    return true;
}

static bool plan(const kaon_options *options, const void *settings, kaon_error *err) {
    const plan_settings *own = settings;
    device_kind kind = options->device && strcmp(options->device, "cpu") == 0 ? DEVICE_CPU : DEVICE_CUDA;
    json_t *config = model_files_read(options, NULL, err);
    if (!config)
        return false;
    deployment p;
    bool ok =
        deployment_read(&p, options, kind, NULL, config, err) &&
        (kind != DEVICE_CPU || deployment_check_host_tier(&p, err)) && check_load(&p, own, err) &&
        deployment_report_quantisation(&p, err) &&
        (own->context <= p.limits.max_model_len ||
         refuse(err, "--context is %d, and the longest context is %d", own->context, p.limits.max_model_len));
    ok = ok && print_plan(&p, options, own, err);
    deployment_free(&p);
    json_decref(config);
    return ok;
}

const command plan_command = {
    .name = "plan",
    .summary = "From the config alone: what a model weighs, how much cache fits, and its speed floor.",
    .takes_engine_options = true,
    .options = {"Plan options", rows, COUNT_OF(rows)},
    .settings_size = sizeof(plan_settings),
    .run = plan,
};
