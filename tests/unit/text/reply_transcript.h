/* Runs the reply parser, checks what holds for every reply, and shows the joined parts as one string:
 * R[reasoning] T[text] C[name] A[arguments] and a full stop for a call's end, with no spaces between. */
#pragma once
#include "text/reply/parser.h"

/* In a text, a '<' that is known to begin no control token. */
#define QUOTED "\2"

/* The parts of `text`, fed in pieces: the first of `first` bytes, the rest of `stride`. */
void transcribe(buffer *out, const reply_format *format, const buffer *text, size_t first, size_t stride,
                reply_ending ending);
/* The parts of the whole text. It fails unless single bytes and each cut in two give the same. */
void transcribe_every_way(buffer *out, const reply_format *format, const buffer *text, reply_ending ending);
/* The format of a reply that follows `prompt`, with the reasoning form that goes with the calls. */
reply_format format_after(const char *prompt, const char *calls_name, const json_t *tools);

/* write(path, text, n) and ping(), for the caller to release. */
json_t *example_tools(void);

typedef struct {
    const char *reply, *parts;
} example;

void expect(const reply_format *format, reply_ending ending, example e);
void expect_all(const char *prompt, const char *calls_name, reply_ending ending, const example *e);
#define EXPECT(prompt, calls_name, ending, ...)                                                              \
    expect_all(prompt, calls_name, ending, (const example[]){__VA_ARGS__, {NULL, NULL}})
