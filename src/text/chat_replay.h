/* Some clients send a reply back as the model wrote it, with its reasoning and calls inside the content.
 * Those markers are the model's own, and templates split on them. */
#pragma once
#include "text/chat_traits.h"

/* Trusts them in the normalised messages. All other control tokens there stay quoted. */
void chat_trust_replayed_markers(jinja_quotes *quotes, json_t *messages, const chat_traits *traits,
                                 const tokenizer *t);
