/* A replay's figures under InferenceX's names, with ours under "kaon". */
#pragma once
#include "bench/agentx/replay.h"

#include <stdio.h>

/* `fault` is set, and its status is not KAON_OK, if the result is invalid for more than being short. */
json_t *agentx_result_make(const replay_options *options, const trace_set *traces, const replay_log *log,
                           kaon_error *fault);
json_t *agentx_record_describe(const request_record *record);
void agentx_result_print(const json_t *result, FILE *out);
