/* Agents run calls at once and report each as it ends, but many templates show results without their ids. */
#pragma once
#include "base/json.h"

/* Puts the results that directly follow a message with calls into the order of those calls. Results that
 * answer none of them come last. If the calls lack distinct ids, nothing moves. */
void chat_order_results(json_t *messages);
