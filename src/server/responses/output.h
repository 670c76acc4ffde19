/* A response's output: the reply's parts become items, and in a stream each item's events. */
#pragma once
#include "server/replies.h"
#include "server/responses/custom_input.h"
#include "server/responses/toolbox.h"
#include "text/reply.h"

typedef struct item_form item_form;

typedef struct {
    const item_form *form; /* NULL while none is open */
    unique_id id;
    buffer call_members; /* a call's id, name and namespace, as JSON */
    buffer text;         /* or its arguments, or its input */
    buffer arguments;    /* what a custom call's input comes from */
    custom_input input;
} output_item;

/* It begins zeroed, but for its first two members. */
typedef struct {
    toolbox tools; /* owned */
    bool is_streamed;
    int64_t n_events;
    int32_t n_closed;
    buffer closed; /* the items of a JSON array */
    output_item open;
    bool has_cut_call;
} response_output;

void output_free(response_output *o);

/* Begins the event "response.NAME" with its sequence number. */
void output_begin_event(response_output *o, buffer *out, const char *name);
void output_add_part(response_output *o, buffer *out, part_kind kind, const char *bytes, size_t len);
/* Closes the open item, if there is one. A call that is still open was cut off, whatever `is_whole` says. */
void output_close_item(response_output *o, buffer *out, bool is_whole);
