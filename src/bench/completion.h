/* Reads the event stream of one completion or chat reply, and records when its events came. */
#pragma once
#include "base/buffer.h"
#include "bench/samples.h"

/* Times are seconds on one clock. Start with a zeroed one. */
typedef struct {
    bool chat; /* set by the caller. A chat's text is not kept */
    double sent_at, ended_at;
    samples event_times; /* of the events that have choices; in a chat, those with tokens or the finish */
    buffer text;
    int32_t output_len;            /* from usage, or 0 */
    int32_t input_len, cached_len; /* the same, of a chat */
    bool tells_cached;
    char *failure;     /* the first thing that went wrong, or NULL */
    buffer line, data; /* the unfinished line and event */
} completion;

/* The bytes may be cut anywhere. */
void completion_feed(completion *c, const char *bytes, size_t len, double now);
/* `failure` is the transport's, or NULL. */
void completion_end(completion *c, const char *failure, double now);
void completion_free(completion *c);
