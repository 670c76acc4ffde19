/* The one request that every protocol is turned into, and its run through the engine.
 *
 * choice  one sample of one prompt: a request to the engine. Choice i continues prompt i / n_samples */
#pragma once
#include "engine/engine.h"
#include "server/exchange.h"
#include "text/grammar.h"

enum { MAX_SAMPLES = 128, MAX_CHOICES = 1024 };

typedef struct {
    int64_t prompt_tokens; /* each prompt counts once, however many samples it has */
    int64_t completion_tokens;
    int64_t cached_tokens;    /* among the prompt's; known from the first event on */
    int64_t reasoning_tokens; /* among the completion's */
} token_usage;

/* Turns the engine's events into a protocol's reply, on the event loop's thread. For a stream each call
 * appends whole events to `out`, or nothing. Otherwise only finish appends, and that is the body. */
typedef struct reply_writer reply_writer;
struct reply_writer {
    bool (*add)(reply_writer *w, buffer *out, int32_t choice, const engine_event *event, token_usage usage,
                kaon_error *err);
    void (*finish)(reply_writer *w, buffer *out, token_usage usage);
    void (*heartbeat)(reply_writer *w, buffer *out);                   /* streams only */
    void (*fail)(reply_writer *w, buffer *out, const kaon_error *err); /* streams only */
    void (*close)(reply_writer *w);
};

/* Owns all that it points to. A zeroed one is empty. */
typedef struct {
    token_list *prompts;
    int32_t n_prompts, n_samples;
    const char *prompt_field; /* static: what errors call the prompt; or NULL */
    kaon_request settings;    /* for every choice, so without a prompt */
    bool stream;
    reply_format *format; /* NULL for plain text. It holds a reference to its tools */
    grammar *grammar;     /* or NULL */
    reply_writer *writer;
} generation_request;

/* Lowers max_tokens to the room that the first prompt leaves, if it leaves any. */
void generation_request_clamp(generation_request *r, const kaon_engine *engine);
/* Refuses what the engine would, before any choice runs. */
bool generation_request_check(const generation_request *r, const kaon_engine *engine, kaon_error *err);
void generation_request_free(generation_request *r);

typedef struct generation generation;

/* What it points to must last until on_end. */
typedef struct {
    kaon_engine *engine;
    const generation_request *request;
    exchange *exchange;
    struct event_base *base;
    double heartbeat_seconds;
    /* Comes from the event loop, once the reply is over and the engine holds no choice. The generation has
     * been freed by then. */
    void (*on_end)(void *user);
    void *user;
} generation_options;

/* These two are for the event loop's thread. The generation answers the exchange, whatever happens. */
generation *generation_start(const generation_options *options);
/* Cancels every choice, and tells the client why if it is still there. */
void generation_abort(generation *g, const kaon_error *why);
