/* InferenceX's thresholds.yaml, in YAML or JSON. */
#pragma once
#include "base/error.h"

/* models.PREFIX.gsm8k, else default.gsm8k, else 0.85. The prefix may be NULL. */
bool threshold_look_up(double *threshold, const char *path, const char *model_prefix, kaon_error *err);
