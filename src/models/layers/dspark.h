/* DSpark: a small model of its own that drafts a whole block in one pass. Its keys for the context come from
 * several of the target's layers. A Markov head then makes each draft depend on the one before. It shares the
 * target's embedding and output head. */
#pragma once
#include "models/model.h"

drafter *dspark_create(model *target, const json_t *config, kaon_error *err);
