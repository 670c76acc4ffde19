/* Small readers for the members of a Responses request's items and tools. */
#pragma once
#include "base/buffer.h"
#include "base/json.h"

#include <string.h>

/* `text` may be NULL. */
static inline bool is_word(const char *text, const char *word) {
    return text && strcmp(text, word) == 0;
}

static inline bool require_object(const json_t *value, kaon_error *err) {
    return json_is_object(value) || refuse(err, "an object is wanted, not %s", json_kind(value));
}

/* For names and ids, which hold no NUL. */
static inline bool require_string(const json_t *object, const char *key, const char **out, kaon_error *err) {
    *out = NULL;
    return json_get_string(object, key, out, err) && (*out || refuse(err, "%s is required", key));
}

/* Borrows a string that may hold anything. */
static inline json_t *require_text(const json_t *object, const char *key, kaon_error *err) {
    json_t *text = json_member(object, key);
    if (json_is_string(text))
        return text;
    error_set(err, KAON_INVALID, key, "%s must be a string, not %s", key, json_kind(text));
    return NULL;
}

/* Makes the error name an item of one of the request's lists, and is false. */
static inline bool blame_item(const char *list, size_t index, kaon_error *err) {
    return refuse_field(err, list, "%s[%zu]: %s", list, index, err->message);
}

/* Frees the buffer, which must hold valid UTF-8. */
static inline json_t *take_string(buffer *text) {
    json_t *string = json_stringn_nocheck(text->data, text->len);
    buffer_free(text);
    return string;
}
