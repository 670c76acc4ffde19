/* Reads the body of a call in one layout. Its functions change nothing once the scan has starved. */
#pragma once
#include "text/reply/call_writer.h"

/* A call outside its usual place is recovered only if it names a declared function. */
typedef enum {
    PLACE_USUAL,
    PLACE_UNWRAPPED, /* in the answer, without the form's opening marker */
    PLACE_REASONING,
} call_place;

typedef enum {
    BODY_GOES_ON,
    BODY_OVER,
    BODY_NO_CALL, /* nothing was written, and `raw` is text after all */
} body_status;

typedef struct {
    bool is_inline;  /* no line break came before the value */
    bool is_empty;   /* so far */
    size_t n_quoted; /* elements that it has opened and not closed */
} xml_value;

typedef enum { JSON_AT_MEMBER, JSON_IN_STRING, JSON_IN_OTHER, JSON_IN_BODY, JSON_AT_TAIL } json_place;

typedef struct {
    json_place place;
    size_t depth;
    bool in_string, escaped;
} json_position;

typedef struct {
    const call_form *form;
    const json_t *tools;
    call_writer writer;
    buffer raw; /* what was read while it is not known to be a call */
    union {
        xml_value xml;
        json_position json;
    };
} call_reader;

typedef struct {
    /* Whether a body starts here. If so, the scan has moved. */
    bool (*open)(call_reader *r, scan *in, call_place place, body_status *status);
    /* Reads a little more. At the end of a whole reply it brings the body to an end. */
    body_status (*step)(call_reader *r, scan *in);
    const char *markup; /* every tag of the layout, which a tokenizer may have made special */
} layout_reader;

extern const layout_reader XML_READER, JSON_READER;
