#include "cli/plan_fit.h"

#include "base/log.h"
#include "engine/model_runner.h"

#include <stdio.h>
#include <string.h>

bool plan_fit(deployment *p, const ceilings *c, kaon_error *err) {
    int64_t left = c->memory_bytes - deployment_fixed_bytes(p);
    return deployment_fit(p, model_runner_pool_budget(p, c->memory_bytes, c->memory_bytes, left, 1), err);
}

typedef struct {
    const ceilings *card;
    rank_place place;
    int32_t context; /* 0 until some place holds the model */
} fewest_cards;

/* Fitting changes only the limits, so one binding serves every card. */
static void try_cards(fewest_cards *all, int n_cards, const deployment *p) {
    for (fewest_cards *f = all; f < all + n_cards; f++) {
        deployment trial = *p;
        kaon_error ignored;
        if (plan_fit(&trial, f->card, &ignored) && (!f->context || p->place.n_ranks < f->place.n_ranks))
            *f = (fewest_cards){f->card, p->place, trial.limits.max_model_len};
    }
}

static bool could_improve(const fewest_cards *all, int n_cards, int32_t n_ranks) {
    for (const fewest_cards *f = all; f < all + n_cards; f++)
        if (!f->context || n_ranks < f->place.n_ranks)
            return true;
    return false;
}

static void search(fewest_cards *all, int n_cards, kaon_options options, const json_t *config) {
    rank_sizes known = {0};
    for (int32_t n = 1; n <= MOST_RANKS && could_improve(all, n_cards, n); n++) {
        if (known.is_ruled_out[n])
            continue;
        deployment p;
        kaon_error ignored;
        options.tensor_parallel_size = n;
        if (deployment_read(&p, &options, DEVICE_CUDA, NULL, config, &ignored)) {
            try_cards(all, n_cards, &p);
            known = p.rank_sizes;
        }
        deployment_free(&p);
    }
}

void plan_print_fewest(const kaon_options *options, const json_t *config, const ceilings *chosen) {
    fewest_cards all[1 + N_KNOWN_GPUS] = {{.card = chosen}};
    int n_cards = 1;
    for (const ceilings *card = known_gpus; card < known_gpus + N_KNOWN_GPUS; card++)
        if (strcmp(card->name, chosen->name) != 0)
            all[n_cards++].card = card;
    log_set_level(LOG_ERROR);
    search(all, n_cards, *options, config);
    /* A thin part of each expert is padded, or splits its scales, so whole ones may take fewer cards. */
    kaon_options whole_experts = *options;
    whole_experts.enable_expert_parallel = true;
    if (!options->enable_expert_parallel)
        search(all, n_cards, whole_experts, config);
    log_set_level(LOG_INFO);
    printf("\nThe fewest GPUs that divide it and hold it:\n");
    for (const fewest_cards *f = all; f < all + n_cards; f++)
        if (f->context)
            printf("  %s: -tp %d%s, for a context of %d\n", f->card->name, f->place.n_ranks,
                   f->place.splits_experts ? " --enable-expert-parallel" : "", f->context);
        else
            printf("  %s: none up to %d\n", f->card->name, MOST_RANKS);
}
