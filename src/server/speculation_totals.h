#pragma once
#include "engine/engine.h"

typedef struct {
    uint64_t steps, drafted, accepted; /* a step is one sequence's verification of its drafts */
} speculation_totals;

static inline speculation_totals total_speculation(const engine_stats *stats, int32_t n_drafts) {
    speculation_totals totals = {.drafted = stats->verified_drafts};
    for (int32_t accepted = 0; n_drafts && accepted <= n_drafts; accepted++) {
        uint64_t steps = stats->decodes_by_accepted[accepted];
        totals.steps += steps;
        totals.accepted += steps * accepted;
    }
    return totals;
}
