/* Checks what an OpenAI client sends, and gives it the shape that templates expect.
 * An error's field names the place, such as messages[2].content. */
#pragma once
#include "text/chat_tools.h"

/* A new array, which shares the parts that needed no change. Every message in it has a string as content. */
json_t *chat_normalize_messages(const json_t *messages, chat_tools *tools, kaon_error *err);
/* NULL and null are no tools. */
bool chat_check_tools(const json_t *tools, kaon_error *err);

bool chat_has_role(const json_t *message, const char *role);
/* The contents of normalised messages as one new string, with a blank line between them. */
json_t *chat_join_contents(const json_t *messages);

typedef struct {
    const char *bytes;
    size_t len;
} text_slice;

/* As a template's trim. */
text_slice chat_trim(text_slice text);
