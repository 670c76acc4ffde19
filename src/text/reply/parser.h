/* A reply's bytes in, its parts out. docs/replies.md has the rules. */
#pragma once
#include "text/reply/parts.h"

typedef struct reply_parser reply_parser;

typedef enum {
    REPLY_ENDED,   /* by the model, so a call whose values are closed needs no closing markers */
    REPLY_CUT_OFF, /* from outside */
} reply_ending;

/* Parts are appended to `out`, which may be cleared between calls. It and the tools must outlive the parser.
 */
reply_parser *reply_parser_new(const reply_format *format, reply_parts *out);
void reply_parser_free(reply_parser *p);

/* Any bytes: what is not UTF-8 becomes U+FFFD. */
void reply_parser_push(reply_parser *p, const char *bytes, size_t len);
/* The same for bytes that are known to be no control token, whatever they spell. */
void reply_parser_push_quoted(reply_parser *p, const char *bytes, size_t len);
void reply_parser_finish(reply_parser *p, reply_ending ending);

bool reply_parser_is_reasoning(const reply_parser *p);
/* Whether bytes have come after the one call that the format allows. */
bool reply_parser_has_overrun(const reply_parser *p);
/* Whether a token with these bytes is markup, or a piece of it, and so must not be skipped as special. */
bool reply_parser_needs(const reply_parser *p, const char *bytes, size_t len);
