/* Turns a request's tokens into text as they come: whole characters only, cut at the first stop string. */
#pragma once
#include "text/tokenizer.h"

typedef struct text_stream text_stream;

typedef struct {
    const char *const *stop_strings; /* copied */
    int32_t n_stop_strings;
    bool include_stop_string;
    bool skip_special_tokens;
} text_stream_options;

text_stream *text_stream_new(const tokenizer *t, const text_stream_options *options);
void text_stream_free(text_stream *s);

/* Appends the text that is now certain. Returns the stop string that this token completed, or NULL; after
 * one, the stream takes no more tokens. While may_stop is false, completed stop strings pass as text. */
const char *text_stream_push(text_stream *s, buffer *out, int32_t token, bool may_stop);
/* The same for text that is valid UTF-8. */
const char *text_stream_push_text(text_stream *s, buffer *out, const char *text, size_t len, bool may_stop);
/* Appends the start of a stop string that was held back. No match reaches across this point. */
void text_stream_break(text_stream *s, buffer *out);
/* Appends what was held back. */
void text_stream_finish(text_stream *s, buffer *out);
