/* Runs the reply parser, checks what holds for every reply, and shows the joined parts as one string:
 * R[reasoning] T[text] C[name] A[arguments] and a full stop for a call's end, with no spaces between. */
#pragma once
#include "text/reply/parser.h"

/* The parts of `text`, fed in pieces: the first of `first` bytes, the rest of `stride`. */
void transcribe(buffer *out, const reply_format *format, const buffer *text, size_t first, size_t stride,
                reply_ending ending);
/* The parts of the whole text. It fails unless single bytes and each cut in two give the same. */
void transcribe_every_way(buffer *out, const reply_format *format, const buffer *text, reply_ending ending);
/* The format of a reply that follows `prompt`, with the qwen3 reasoning form. */
reply_format format_after(const char *prompt, const char *calls_name, const json_t *tools);
