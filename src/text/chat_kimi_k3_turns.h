/* Where a Kimi-K3 prompt may part from the next. Its turns and inner tags all start with one token. */
#pragma once
#include "text/chat.h"

/* It goes by bytes, since a template for this format gives the same headers in other tokens. The demands on
 * one reply count as its header: the next prompt does not have them there. */
turn_places kimi_k3_find_turns(const tokenizer *t, const int32_t *ids, int32_t n);
