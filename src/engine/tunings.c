#include "engine/tunings.h"

#include "base/error.h"
#include "base/log.h"

#include <string.h>

static bool read_one(tuning *t, const char *value, const char *field, const char *flag, kaon_error *err) {
    static const char *const names[] = {[TUNING_AUTO] = "auto", [TUNING_ON] = "on", [TUNING_OFF] = "off"};
    for (int i = 0; i < COUNT_OF(names); i++) {
        *t = (tuning)i;
        if (strcmp(value ? value : "auto", names[i]) == 0)
            return true;
    }
    return refuse_field(err, field, "%s must be auto, on or off, not '%s'", flag, value);
}

bool tunings_read(tunings *t, const kaon_options *o, kaon_error *err) {
    return read_one(&t->fused_norms, o->fused_norms, "fused_norms", "--fused-norms", err) &&
           read_one(&t->expert_streams, o->expert_streams, "expert_streams", "--expert-streams", err) &&
           read_one(&t->one_launch_layers, o->one_launch_layers, "one_launch_layers", "--one-launch-layers",
                    err) &&
           read_one(&t->one_launch_indexer, o->one_launch_indexer, "one_launch_indexer",
                    "--one-launch-indexer", err) &&
           read_one(&t->one_launch_collectives, o->one_launch_collectives, "one_launch_collectives",
                    "--one-launch-collectives", err);
}

void tunings_log_idle(const tunings *t, const model *m, const cache_layout *layout,
                      const weight_counts *weights, device_kind kind) {
    const struct {
        const char *flag, *needs;
        tuning chosen;
        bool fits;
    } all[] = {
        {"--fused-norms", "FP8 products", t->fused_norms,
         weights->body_fp8_values + weights->expert_fp8_values > 0},
        {"--expert-streams", "shared experts", t->expert_streams, m->has_shared_experts},
        {"--one-launch-layers", "attention residuals", t->one_launch_layers, m->has_one_launch_layers},
        {"--one-launch-indexer", "sparse indexer", t->one_launch_indexer, layout->costs.top_k > 0},
        {"--one-launch-collectives", "one-launch kernel that spans ranks", t->one_launch_collectives,
         weights->collectives[SUM_OF_ROWS].count > 0 &&
             (layout->costs.top_k > 0 || (m->has_one_launch_layers && t->one_launch_layers == TUNING_ON))},
    };
    for (int i = 0; i < COUNT_OF(all); i++) {
        if (all[i].chosen == TUNING_ON && !all[i].fits)
            log_info("%s on has no effect: this %s model has no %s", all[i].flag, m->family, all[i].needs);
        else if (all[i].chosen == TUNING_ON && kind == DEVICE_CPU)
            log_info("%s on has no effect on the CPU", all[i].flag);
    }
}
