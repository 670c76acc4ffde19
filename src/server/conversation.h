/* The one form of a chat request. Each protocol's adapter fills it, so the same conversation gives the same
 * prompt through all of them. */
#pragma once
#include "server/service.h"
#include "text/grammar.h"

typedef enum { THINKING_DEFAULT, THINKING_ON, THINKING_OFF } thinking_switch;

/* What a protocol calls the fields that errors may name. */
typedef struct {
    const char *messages, *schema, *effort, *budget;
} conversation_fields;

/* It owns a reference to each JSON value, and borrows its strings until the handler returns. */
typedef struct {
    const conversation_fields *fields;
    json_t *messages, *tools; /* in the forms of chat_input; tools may be NULL */
    bool hide_tools;          /* tool_choice none */
    call_demand calls;
    const char *function; /* for CALLS_NAMED */
    bool one_call;
    json_t *schema; /* of the answer, or NULL */

    thinking_switch thinking;
    const char *effort;       /* as the client spelled it, or NULL */
    int32_t reasoning_budget; /* -1 for no limit */
    json_t *template_kwargs;  /* or NULL; they win over thinking and effort */

    bool add_generation_prompt, continue_final_message, add_special_tokens;
} conversation;

/* One with no messages, that asks for a plain reply. */
conversation conversation_new(const conversation_fields *fields);
void conversation_free(conversation *v);

/* The prompt alone, for counting. It may exceed the context. */
bool conversation_tokenize(const service *s, token_list *out, const conversation *v, kaon_error *err);
/* Gives c->generation, whose settings have been read, its prompt, reply format and grammar. The adapter may
 * then lower max_tokens, and must call generation_request_check before it sets the writer. */
bool conversation_prepare(call *c, const conversation *v, kaon_error *err);
