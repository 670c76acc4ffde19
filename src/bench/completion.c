#include "bench/completion.h"

#include "base/json.h"
#include "base/memory.h"

#include <string.h>

enum { MAX_EVENT_BYTES = 1 << 24 };

static void fail(completion *c, const char *failure) {
    if (!c->failure)
        c->failure = xstrdup(failure);
}

/* Servers announce the role before they have a token. A finish counts, since tokens may have no text. */
static bool shows_progress(const json_t *choice) {
    const json_t *delta = json_member(choice, "delta");
    return json_string_length(json_member(delta, "content")) ||
           json_string_length(json_member(delta, "reasoning_content")) ||
           json_string_length(json_member(delta, "reasoning")) ||
           json_array_size(json_member(delta, "tool_calls")) ||
           json_string_length(json_member(choice, "finish_reason"));
}

static void read_chat_event(completion *c, const json_t *choice, const json_t *usage, double now) {
    if (shows_progress(choice))
        samples_add(&c->event_times, now);
    const json_t *details = json_member(usage, "prompt_tokens_details");
    c->tells_cached |= json_member(details, "cached_tokens") != NULL;
    kaon_error err;
    if (!json_get_int(usage, "prompt_tokens", 0, INT32_MAX, &c->input_len, &err) ||
        !json_get_int(usage, "completion_tokens", 0, INT32_MAX, &c->output_len, &err) ||
        !json_get_int(details, "cached_tokens", 0, INT32_MAX, &c->cached_len, &err))
        fail(c, err.message);
}

static void read_event(completion *c, const json_t *event, double now) {
    const json_t *choice = json_array_get(json_member(event, "choices"), 0);
    const json_t *error = json_member(event, "error");
    kaon_error err;
    if (error) {
        const char *message =
            json_string_value(json_is_object(error) ? json_member(error, "message") : error);
        error_set(&err, KAON_FAILED, "", "the stream reported an error: %s",
                  message ? message : "(no message)");
        fail(c, err.message);
    } else if (c->chat) {
        read_chat_event(c, choice, json_member(event, "usage"), now);
    } else if (choice) {
        const json_t *text = json_member(choice, "text");
        buffer_append(&c->text, json_string_value(text), json_string_length(text));
        samples_add(&c->event_times, now);
    } else if (!json_get_int(json_member(event, "usage"), "completion_tokens", 0, INT32_MAX, &c->output_len,
                             &err)) {
        fail(c, err.message);
    }
}

static void end_event(completion *c, double now) {
    if (c->data.len && strcmp(c->data.data, "[DONE]") != 0) {
        kaon_error err;
        json_t *event = json_parse(c->data.data, c->data.len, "an event", &err);
        if (event)
            read_event(c, event, now);
        else
            fail(c, err.message);
        json_decref(event);
    }
    buffer_truncate(&c->data, 0);
}

/* Comments and fields other than data mean nothing here. */
static void end_line(completion *c, double now) {
    const char *line = c->line.data;
    size_t len = c->line.len - (c->line.len && line[c->line.len - 1] == '\r');
    if (!len) {
        end_event(c, now);
    } else if (strncmp(line, "data:", 5) == 0) {
        size_t start = line[5] == ' ' ? 6 : 5;
        buffer_puts(&c->data, c->data.len ? "\n" : "");
        buffer_append(&c->data, line + start, len - start);
    }
    buffer_truncate(&c->line, 0);
}

void completion_feed(completion *c, const char *bytes, size_t len, double now) {
    for (const char *end = bytes + len; bytes < end && !c->failure;) {
        const char *newline = memchr(bytes, '\n', end - bytes);
        buffer_append(&c->line, bytes, (newline ? newline : end) - bytes);
        if (c->line.len + c->data.len > MAX_EVENT_BYTES)
            fail(c, "an event is longer than 16 MiB");
        else if (newline)
            end_line(c, now);
        bytes = newline ? newline + 1 : end;
    }
}

void completion_end(completion *c, const char *failure, double now) {
    if (failure)
        fail(c, failure);
    /* The last event may lack its blank line. */
    completion_feed(c, "\n\n", 2, now);
    if (!c->event_times.n)
        fail(c, "the reply had no event with choices");
    c->ended_at = now;
    buffer_free(&c->line);
    buffer_free(&c->data);
}

void completion_free(completion *c) {
    samples_free(&c->event_times);
    buffer_free(&c->text);
    free(c->failure);
}
