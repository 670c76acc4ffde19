/* An accepted request: its sequence, its text, and the way back to whoever asked. */
#pragma once
#include "engine/engine.h"
#include "sched/sched.h"
#include "text/reply/stream.h"

/* Seconds on the engine's clock; 0 for what has not happened. */
typedef struct {
    double arrived, started, first_token, last_token;
} request_times;

typedef struct open_request {
    sequence seq;
    text_stream *stream;          /* without a format */
    reply_stream *reply;          /* with one */
    const token_list *eos_tokens; /* the model's own; a client's stop token cuts a reply off */
    int32_t min_tokens;
    int32_t n_generated; /* handed to the sink, which a stop may leave short of the sequence */
    request_times times;
    kaon_sink sink;
    void *user;

    /* The rest belongs to the inbox. */
    uint64_t id;
    bool cancelled, posted;
    TAILQ_ENTRY(open_request) post_link;
    LIST_ENTRY(open_request) id_link;
} open_request;

bool request_check(const step_limits *limits, const kaon_request *request, kaon_error *err);
bool request_check_tokens(const char *field, const int32_t *tokens, int32_t n, int32_t vocab_size,
                          kaon_error *err);

/* Copies a request that has passed the check, and borrows the text. */
open_request *request_new(const step_limits *limits, const engine_text *text, const kaon_request *request,
                          const reply_format *format);
void request_free(open_request *r);

/* Cuts a step's tokens at the first stop. The event lasts until `text` or the request changes. */
engine_event request_advance(open_request *r, buffer *text, const sched_update *update);
/* The last event of a request that ends from outside: failed, or cancelled if `error` is NULL. */
engine_event request_abort(open_request *r, buffer *text, const kaon_error *error);
