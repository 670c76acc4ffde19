/* What the scheduler needs of a pool beyond a sequence's own tokens. */
#pragma once

#include "ops/plan.h"

/* Past its last token a sequence may hold the rows of a step in flight, of the next, and its drafts. */
static inline int32_t slack_tokens(const step_limits *limits) {
    return limits->n_drafts ? 3 * (limits->n_drafts + 1) : 0;
}
