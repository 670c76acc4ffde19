/* What executes plans: a model on a device, or a fake in tests. One thread at a time drives a runner. */
#pragma once
#include "base/json.h"
#include "cache/moves.h"
#include "ops/plan.h"
#include "text/tokenizer.h"

enum { STEPS_IN_FLIGHT = 2 };

typedef struct runner runner;

struct runner {
    step_limits limits;
    const char *device_name; /* NULL without a device */
    bool runs_ahead; /* launch returns before the step has run, so a second step is worth queuing behind it */
    /* Copies what it needs of the plan. At most STEPS_IN_FLIGHT may be launched and not collected. */
    void (*launch)(runner *r, const step_plan *plan);
    /* Waits for the oldest such step. The result lasts until the next launch. Fails if the device is lost. */
    bool (*collect)(runner *r, step_result *result, kaon_error *err);
    void (*close)(runner *r); /* waits for transfers */

    /* These copy their arguments too. The first is needed only with checkpoints, the others only with a host
     * tier. */
    void (*copy)(runner *r, const pool_copy *copies, int32_t n_copies);
    void (*start_transfer)(runner *r, const host_transfer *transfer);
    /* How the oldest transfer of that direction is doing. An end is reported once. It never waits. */
    transfer_state (*poll_transfer)(runner *r, transfer_direction direction);
};

bool uses_dummy_weights(const kaon_options *options);

/* Validates the options that concern the device, the model and memory, and gives them their defaults.
 * `folder` holds the weights unless they are dummies; `config` has its overrides applied. */
runner *model_runner_open(const kaon_options *options, const char *folder, const json_t *config,
                          kaon_error *err);
/* The same, for a caller that has loaded the tokenizer, which a model with token classes needs too. */
runner *model_runner_open_with(const kaon_options *options, const char *folder, const json_t *config,
                               const tokenizer *loaded, kaon_error *err);
