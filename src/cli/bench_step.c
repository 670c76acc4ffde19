#include "cli/command.h"
#include "cli/model_files.h"
#include "engine/floor.h"
#include "engine/step_timing.h"
#include "ranks/world.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { MAX_CASES = 64 };

typedef struct {
    text_list decodes, prefills;
    int32_t steps, prefill_repeats;
    bool samples, no_profile, has_no_peers;
} step_settings;

#define FIELD(name) offsetof(step_settings, name)

static const option rows[] = {
    {"--decode", "SEQUENCESxCONTEXT...", OPTION_TEXTS, FIELD(decodes),
     .help = "Decode steps to time, such as 1x1536 64x1536. Default: 1x1536, unless --prefill is given."},
    {"--prefill", "TOKENS...", OPTION_TEXTS, FIELD(prefills),
     .help = "Prompt lengths to time. 65536+500 times 500 new tokens behind 65,536 cached ones."},
    {"--steps", "N", OPTION_INT, FIELD(steps), .min = 1, .max = 100000, .preset = "32",
     .help = "How many decode steps each figure is the mean of."},
    {"--prefill-repeats", "N", OPTION_INT, FIELD(prefill_repeats), .min = 1, .max = 1000, .preset = "2",
     .help = "How many prefills each figure is the mean of."},
    {"--sample", NULL, OPTION_FLAG, FIELD(samples),
     .help = "Sample with top-k 20 and top-p 0.95 instead of greedily."},
    {"--no-profile", NULL, OPTION_FLAG, FIELD(no_profile), .help = "Leave out the table of kernels."},
    {"--no-peers", NULL, OPTION_FLAG, FIELD(has_no_peers),
     .help = "Time rank 0 of -tp without the others. Nothing is exchanged, so the times leave that out."},
};

/* Returns 0 unless a count is followed by `then`, which it steps over. */
static int32_t read_count(const char **text, char then) {
    char *end;
    long count = strtol(*text, &end, 10);
    *text = *end ? end + 1 : end;
    return *end == then && count > 0 && count <= 1 << 24 ? (int32_t)count : 0;
}

static bool read_cases(timing_case *cases, int *n_cases, const step_settings *own, kaon_error *err) {
    if (own->decodes.n + own->prefills.n > MAX_CASES)
        return refuse(err, "--decode and --prefill take at most %d cases together", MAX_CASES);
    for (int i = 0; i < own->decodes.n + own->prefills.n; i++) {
        bool decodes = i < own->decodes.n;
        const char *given = decodes ? own->decodes.items[i] : own->prefills.items[i - own->decodes.n],
                   *text = given;
        timing_case *c = &cases[(*n_cases)++];
        *c = (timing_case){.repeats = decodes ? own->steps : own->prefill_repeats, .samples = own->samples};
        c->n_seqs = decodes ? read_count(&text, 'x') : 0;
        bool resumes = !decodes && strchr(text, '+');
        c->n_cached = resumes ? read_count(&text, '+') : 0;
        c->context = c->n_cached + read_count(&text, 0);
        if (c->context == c->n_cached || (decodes && !c->n_seqs) || (resumes && !c->n_cached))
            return refuse(err, "%s, not '%s'",
                          decodes ? "--decode takes cases such as 16x1536" : "--prefill takes token counts",
                          given);
    }
    if (*n_cases == 0)
        cases[(*n_cases)++] = (timing_case){1, 1536, own->steps, .samples = own->samples};
    return true;
}

static void print_timing(const deployment *p, const ceilings *limit, const timing_case *c,
                         const step_timing *t) {
    if (c->n_seqs)
        printf("\ndecode, %d x %d tokens: %.3f ms", c->n_seqs, c->context, t->seconds * 1e3);
    else if (c->n_cached)
        printf("\nprefill, %d + %d tokens: %.3f ms", c->n_cached, c->context - c->n_cached, t->seconds * 1e3);
    else
        printf("\nprefill, %d tokens: %.3f ms", c->context, t->seconds * 1e3);
    /* A CPU's prefill is bound by arithmetic, for which we have no ceiling. */
    if (limit && !c->n_cached && (c->n_seqs || p->kind != DEVICE_CPU)) {
        double least = c->n_seqs
                           ? floor_decode_seconds_touching(p, limit, c->n_seqs, c->context, t->touched_share)
                           : floor_prefill_seconds(p, limit, c->context);
        printf("; floor on %s %.3f ms (%.0f %% of its rate)", limit->name, least * 1e3,
               100 * least / t->seconds);
    }
    printf("\n");
    if (t->touched_share > 0)
        printf(
            "  touched %.2f %% of the routed experts, which the floor counts; even choices touch %.2f %%\n",
            100 * t->touched_share, 100 * floor_even_share(p, c->n_seqs));
    for (const kernel_time *k = t->kernels; k < t->kernels + t->n_kernels; k++)
        printf("  %-40.40s %6d calls %10.3f ms\n", k->name, k->calls, k->seconds * 1e3);
    fflush(stdout);
}

/* Where ranks share a memory bus or a card, one rank's floor would say nothing. */
static bool find_ceilings(ceilings *c, const model_runner *r) {
    const deployment *p = &r->deployment;
    if (p->kind == DEVICE_CPU && p->place.n_ranks == 1) {
        *c = cpu_ceilings(p->threads, 1);
        return true;
    }
    const ceilings *card = gpu_ceilings(r->device->name);
    if (!card || r->n_on_card > 1)
        return false;
    *c = *card;
    if (world_is_played())
        c->link = c->network = FREE_LINK;
    return true;
}

static bool run_cases(model_runner *r, timing_case *cases, int n_cases, bool profiles, kaon_error *err) {
    const deployment *p = &r->deployment;
    bool prints = p->place.rank == 0;
    ceilings found;
    const ceilings *limit = find_ceilings(&found, r) ? &found : NULL;
    if (prints)
        printf("%s on %s, %s weights, %d drafts\n", p->model->family, r->device->name,
               p->checkpoint ? "stored" : "random", p->limits.n_drafts);
    if (world_is_played())
        printf("rank 0 of %d with no peers: times and floors leave out the collectives\n", p->place.n_ranks);
    step_timing timing = {0};
    for (int i = 0; i < n_cases; i++) {
        cases[i].n_kept = timing.n_kept;
        if (!step_timing_run(&timing, r, &cases[i], profiles, err))
            return false;
        if (prints)
            print_timing(p, limit, &cases[i], &timing);
    }
    return true;
}

static bool bench_step(const kaon_options *options, const void *settings, kaon_error *err) {
    const step_settings *own = settings;
    timing_case cases[MAX_CASES];
    int n_cases = 0;
    char *folder = NULL;
    if (own->has_no_peers)
        world_play_one_of(options->tensor_parallel_size);
    json_t *config = read_cases(cases, &n_cases, own, err) ? model_files_read(options, &folder, err) : NULL;
    runner *r = config ? model_runner_open(options, folder, config, err) : NULL;
    bool ok = r && run_cases((model_runner *)r, cases, n_cases, !own->no_profile, err);
    if (r)
        r->close(r);
    json_decref(config);
    free(folder);
    return ok;
}

static bool has_no_peers(const void *settings) {
    return ((const step_settings *)settings)->has_no_peers;
}

const command bench_step_command = {
    .name = "bench step",
    .summary = "Time decode steps and prefills, kernel by kernel, beside their floor.",
    .takes_engine_options = true,
    .options = {"Step options", rows, COUNT_OF(rows)},
    .settings_size = sizeof(step_settings),
    .run = bench_step,
    .follow = bench_step, /* the steps are the same on every rank, so none needs orders */
    .stays_alone = has_no_peers,
};
