/* The options that change a GPU's speed and no result. */
#pragma once
#include "models/model.h"

typedef struct {
    tuning fused_norms, expert_streams, one_launch_layers, one_launch_indexer, one_launch_collectives;
} tunings;

bool tunings_read(tunings *t, const kaon_options *options, kaon_error *err);
/* Says which of them are on to no effect, and why. */
void tunings_log_idle(const tunings *t, const model *m, const cache_layout *layout,
                      const weight_counts *weights, device_kind kind);
