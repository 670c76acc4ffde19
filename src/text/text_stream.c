#include "text/text_stream.h"

#include "base/memory.h"
#include "text/unicode.h"

#include <string.h>

/* One Knuth-Morris-Pratt matcher. */
typedef struct {
    char *text;
    size_t len;
    uint32_t *border; /* [len + 1] the longest proper prefix that also ends the first i bytes */
    size_t matched;
} stop_matcher;

struct text_stream {
    const tokenizer *tokenizer;
    bool include_stop_string, skip_special_tokens, stopped;
    stop_matcher *stops;
    int32_t n_stops;
    utf8_pending pending;
    /* What is held back is always the start of a stop string, so it is pointed at and never copied. */
    const char *held;
    size_t held_len;
    buffer fresh; /* the characters that the current token completes */
};

static size_t advance(const stop_matcher *m, size_t matched, char byte) {
    while (matched && (matched == m->len || m->text[matched] != byte))
        matched = m->border[matched];
    return matched + (m->text[matched] == byte);
}

static void add_stop(text_stream *s, const char *text) {
    size_t len = strlen(text);
    /* A part of a character never occurs in the text on its own. */
    if (!len || utf8_valid_prefix(text, len) < len)
        return;
    stop_matcher m = {.text = xstrdup(text), .len = len, .border = xcalloc(len + 1, sizeof *m.border)};
    for (size_t i = 1; i < len; i++)
        m.border[i + 1] = (uint32_t)advance(&m, m.border[i], text[i]);
    s->stops[s->n_stops++] = m;
}

text_stream *text_stream_new(const tokenizer *t, const text_stream_options *options) {
    text_stream *s = xmalloc(sizeof *s);
    *s = (text_stream){.tokenizer = t,
                       .include_stop_string = options->include_stop_string,
                       .skip_special_tokens = options->skip_special_tokens,
                       .stops = xcalloc((size_t)options->n_stop_strings + 1, sizeof *s->stops),
                       .held = ""};
    for (int32_t i = 0; i < options->n_stop_strings; i++)
        add_stop(s, options->stop_strings[i]);
    return s;
}

void text_stream_free(text_stream *s) {
    if (!s)
        return;
    for (int32_t i = 0; i < s->n_stops; i++) {
        free(s->stops[i].text);
        free(s->stops[i].border);
    }
    free(s->stops);
    buffer_free(&s->fresh);
    free(s);
}

/* Returns the longest stop string that this byte completes, or NULL. */
static const stop_matcher *feed(text_stream *s, char byte) {
    const stop_matcher *completed = NULL;
    for (stop_matcher *m = s->stops; m < s->stops + s->n_stops; m++) {
        m->matched = advance(m, m->matched, byte);
        if (m->matched == m->len && (!completed || m->len > completed->len))
            completed = m;
    }
    return completed;
}

/* Appends the first `len` bytes of the held text followed by the fresh text. */
static void release(const text_stream *s, buffer *out, size_t len) {
    size_t from_held = len < s->held_len ? len : s->held_len;
    buffer_append(out, s->held, from_held);
    buffer_append(out, s->fresh.data, len - from_held);
}

static void hold_partial_match(text_stream *s, buffer *out) {
    const char *held = "";
    size_t held_len = 0;
    for (const stop_matcher *m = s->stops; m < s->stops + s->n_stops; m++) {
        size_t partial = m->matched == m->len ? m->border[m->len] : m->matched;
        if (partial > held_len) {
            held = m->text;
            held_len = partial;
        }
    }
    release(s, out, s->held_len + s->fresh.len - held_len);
    s->held = held;
    s->held_len = held_len;
}

static const char *pass_fresh(text_stream *s, buffer *out, bool may_stop) {
    for (size_t i = 0; i < s->fresh.len; i++) {
        const stop_matcher *stop = feed(s, s->fresh.data[i]);
        if (stop && may_stop) {
            release(s, out, s->held_len + i + 1 - (s->include_stop_string ? 0 : stop->len));
            s->stopped = true;
            return stop->text;
        }
    }
    hold_partial_match(s, out);
    return NULL;
}

const char *text_stream_push(text_stream *s, buffer *out, int32_t token, bool may_stop) {
    if (s->stopped || (s->skip_special_tokens && tokenizer_is_special(s->tokenizer, token)))
        return NULL;
    size_t len;
    const char *bytes = tokenizer_bytes(s->tokenizer, token, &len);
    buffer_truncate(&s->fresh, 0);
    utf8_repair(&s->pending, &s->fresh, bytes, len);
    return pass_fresh(s, out, may_stop);
}

const char *text_stream_push_text(text_stream *s, buffer *out, const char *text, size_t len, bool may_stop) {
    if (s->stopped)
        return NULL;
    buffer_truncate(&s->fresh, 0);
    buffer_append(&s->fresh, text, len);
    return pass_fresh(s, out, may_stop);
}

void text_stream_break(text_stream *s, buffer *out) {
    if (s->stopped)
        return;
    buffer_append(out, s->held, s->held_len);
    s->held_len = 0;
    for (int32_t i = 0; i < s->n_stops; i++)
        s->stops[i].matched = 0;
}

void text_stream_finish(text_stream *s, buffer *out) {
    if (s->stopped)
        return;
    buffer_append(out, s->held, s->held_len);
    utf8_repair_finish(&s->pending, out);
    s->stopped = true;
}
