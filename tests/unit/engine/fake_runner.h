/* Runs plans on the fake model, with the real step rules. It keeps the model's caches in the pool's pages and
 * slots, and aborts on a plan that breaks plan.h. */
#pragma once
#include "engine/runner.h"
#include "fake_memory.h"
#include "fake_model.h"

#include <pthread.h>

typedef struct {
    step_limits limits; /* vocab_size, max_records and costs are filled in, and so is max_words if it is 0 */
    bool runs_ahead;
    bool spreads_nans;     /* as on a GPU, FAKE_POISON also spoils the earlier rows of its chunk */
    int spoiled_percent;   /* of the drafts, which are otherwise right */
    int lost_at_step;      /* counted from 1; 0 for never */
    pthread_mutex_t *gate; /* if set, no step is collected while another thread holds it */
    fake_bus bus;
} fake_options;

runner *fake_runner_new(const fake_options *options);
