/* The command lines of a point, each a new array of strings that starts with "kaon". */
#pragma once
#include "bench/sweep/sweep.h"

/* What the commands write in the point's folder of logs. */
#define LOAD_OUTPUT "load.json"
#define REPLAY_OUTPUT "agg_agentx.json"
#define EVAL_OUTPUT "gsm8k.json"

/* The point has passed sweep_check. */
json_t *server_command(const recipe_point *p, bool forcing);
/* The fixed-length load, or the agent replay. */
json_t *load_command(const sweep_options *o, const recipe_point *p, const char *url, const char *logs);
json_t *eval_command(const sweep_options *o, const recipe_point *p, const char *url, const char *logs);

/* Whether the sweep starts the server for the point's eval, or asks another's, rather than know the verdict.
 */
bool eval_needs_server(const sweep_options *o, const recipe_point *p);
