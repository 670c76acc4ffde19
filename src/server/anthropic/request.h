/* From a Messages body to the parts of a conversation. Each error starts with the place at fault. */
#pragma once
#include "server/conversation.h"

/* Reads "system" and "messages". `origins` gets, for each message of the conversation, the index of the one
 * in the body that it came from, or -1 for the system prompt. */
bool anthropic_read_history(conversation *v, token_list *origins, const json_t *body, kaon_error *err);
/* Reads "tools" and "tool_choice". */
bool anthropic_read_tools(conversation *v, const json_t *body, kaon_error *err);

/* A member of that type, which is JSON_OBJECT, JSON_ARRAY or JSON_STRING. NULL on failure. */
json_t *anthropic_require(const json_t *object, const char *key, json_type type, kaon_error *err);
