/* From a Responses request's instructions and input items to chat messages. */
#pragma once
#include "base/buffer.h"
#include "server/responses/toolbox.h"

/* Appends to `messages`, and for each the index of its first item to `origins`. Tools that the input brings
 * go into the box. */
bool read_history(json_t *messages, token_list *origins, toolbox *box, const json_t *body, kaon_error *err);
/* Makes a renderer's error about a message name its item instead, and is false. */
bool blame_input(const token_list *origins, kaon_error *err);
