/* Keeps later system messages in place under templates that would refuse, drop or hoist them.
 * Passing one as a user's would end the tool loop in the template's eyes, and so drop earlier reasoning. */
#pragma once
#include "text/chat_traits.h"

/* Renders variables["messages"], which are normalised. On failure `out` is to be ignored. */
bool chat_render_in_place(const jinja_template *t, const chat_traits *traits, buffer *out,
                          jinja_quotes *quotes, json_t *variables, kaon_error *err);
