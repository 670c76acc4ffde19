/* Turns a request's tokens into parts as they come. Stop strings apply to PART_TEXT alone. */
#pragma once
#include "text/reply/parser.h"
#include "text/text_stream.h"

typedef struct reply_stream reply_stream;

/* The format's tools must outlive the stream. */
reply_stream *reply_stream_new(const tokenizer *t, const text_stream_options *options,
                               const reply_format *format);
/* NULL is fine. */
void reply_stream_free(reply_stream *s);

/* Each returns the stop string that ended the reply, or NULL. After one, neither may be called again. */
const char *reply_stream_push(reply_stream *s, int32_t token, bool may_stop);
const char *reply_stream_finish(reply_stream *s, reply_ending ending, bool may_stop);

/* Whether the model has gone on after the one call that the format allows. */
bool reply_stream_has_overrun(const reply_stream *s);

typedef struct {
    const reply_parts *parts;   /* until the stream's next call */
    int32_t n_reasoning_tokens; /* its markers included */
} reply_news;

/* What has become certain since the last time. */
reply_news reply_stream_take(reply_stream *s);
