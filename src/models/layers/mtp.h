/* A multi-token-prediction head: one attention layer that reads the target's hidden state at a position and
 * the token after it, and guesses the token after that. It shares the target's embedding, output head and
 * scratch. */
#pragma once
#include "models/layers/decoder.h"

drafter *mtp_create(model *target, bool is_apart, kaon_error *err);
