#include "server/anthropic/reply.h"

#include "base/memory.h"
#include "server/anthropic/anthropic.h"
#include "server/json_out.h"
#include "server/replies.h"

#include <inttypes.h>

/* Clients replay only the thinking that has one. Nothing checks it. */
#define SIGNATURE "\"signature\":\"unsigned\""

typedef enum { BLOCK_NONE, BLOCK_THINKING, BLOCK_TEXT, BLOCK_TOOL_USE } block_kind;

static const struct {
    const char *type, *member, *delta_type, *delta_member;
} block_forms[] = {
    [BLOCK_THINKING] = {"thinking", "thinking", "thinking_delta", "thinking"},
    [BLOCK_TEXT] = {"text", "text", "text_delta", "text"},
    [BLOCK_TOOL_USE] = {"tool_use", "input", "input_json_delta", "partial_json"},
};

typedef struct {
    reply_writer writer;
    char *model;
    bool stream, has_started;
    block_kind open;
    int32_t index;  /* of the open block, or of the next */
    buffer content; /* unstreamed: the blocks so far, the open one without its value */
    buffer value;   /* unstreamed: the open block's text or arguments */
    bool has_call, is_cut_off;
    char *stop_string;
} message_reply;

static void put_usage(buffer *out, token_usage usage) {
    buffer_printf(out,
                  "\"usage\":{\"input_tokens\":%" PRId64 ",\"cache_creation_input_tokens\":0,"
                  "\"cache_read_input_tokens\":%" PRId64 ",\"output_tokens\":%" PRId64 "}",
                  usage.prompt_tokens - usage.cached_tokens, usage.cached_tokens, usage.completion_tokens);
}

static void put_stop(const message_reply *r, buffer *out) {
    const char *reason = r->is_cut_off    ? "max_tokens"
                         : r->stop_string ? "stop_sequence"
                         : r->has_call    ? "tool_use"
                                          : "end_turn";
    buffer_printf(out, "\"stop_reason\":\"%s\",\"stop_sequence\":", reason);
    put_json_text(out, r->is_cut_off ? NULL : r->stop_string);
}

static void put_message(const message_reply *r, buffer *out, token_usage usage) {
    buffer_printf(out, "{\"id\":\"%s\",\"type\":\"message\",\"role\":\"assistant\",\"model\":",
                  unique_id_new("msg_").text);
    put_json_text(out, r->model);
    buffer_putc(out, ',');
    put_json_list(out, "content", &r->content);
    buffer_putc(out, ',');
    if (r->stream)
        buffer_puts(out, "\"stop_reason\":null,\"stop_sequence\":null");
    else
        put_stop(r, out);
    buffer_putc(out, ',');
    put_usage(out, usage);
    buffer_putc(out, '}');
}

static void begin_block_event(const message_reply *r, buffer *out, const char *type) {
    begin_typed_event(out, type);
    buffer_printf(out, ",\"index\":%d", r->index);
}

static void send_block_stop(const message_reply *r, buffer *out) {
    if (r->open == BLOCK_THINKING) {
        begin_block_event(r, out, "content_block_delta");
        buffer_puts(out, ",\"delta\":{\"type\":\"signature_delta\"," SIGNATURE "}");
        end_typed_event(out);
    }
    begin_block_event(r, out, "content_block_stop");
    end_typed_event(out);
}

static void keep_value(message_reply *r, bool is_whole_call) {
    if (r->open != BLOCK_TOOL_USE)
        put_json_string(&r->content, r->value.data, r->value.len);
    else if (is_whole_call)
        buffer_append(&r->content, r->value.data, r->value.len);
    else
        buffer_puts(&r->content, "{}");
    buffer_puts(&r->content, r->open == BLOCK_THINKING ? "," SIGNATURE "}" : "}");
    buffer_truncate(&r->value, 0);
}

static void close_block(message_reply *r, buffer *out, bool is_whole_call) {
    if (r->open == BLOCK_NONE)
        return;
    r->has_call |= is_whole_call;
    r->is_cut_off |= r->open == BLOCK_TOOL_USE && !is_whole_call;
    if (r->stream)
        send_block_stop(r, out);
    else
        keep_value(r, is_whole_call);
    r->open = BLOCK_NONE;
    r->index++;
}

/* Stops where the block's value would begin. */
static void put_block_head(buffer *out, block_kind kind, const char *name, size_t name_len) {
    buffer_printf(out, "{\"type\":\"%s\",", block_forms[kind].type);
    if (kind == BLOCK_TOOL_USE) {
        buffer_printf(out, "\"id\":\"%s\",\"name\":", unique_id_new("toolu_").text);
        put_json_string(out, name, name_len);
        buffer_putc(out, ',');
    }
    buffer_printf(out, "\"%s\":", block_forms[kind].member);
}

static void open_block(message_reply *r, buffer *out, block_kind kind, const char *name, size_t name_len) {
    static const char *const empty_values[] = {
        [BLOCK_THINKING] = "\"\",\"signature\":\"\"}", [BLOCK_TEXT] = "\"\"}", [BLOCK_TOOL_USE] = "{}}"};
    close_block(r, out, false);
    r->open = kind;
    if (!r->stream) {
        put_json_comma(&r->content);
        put_block_head(&r->content, kind, name, name_len);
        return;
    }
    begin_block_event(r, out, "content_block_start");
    buffer_puts(out, ",\"content_block\":");
    put_block_head(out, kind, name, name_len);
    buffer_puts(out, empty_values[kind]);
    end_typed_event(out);
}

static void extend_block(message_reply *r, buffer *out, block_kind kind, const char *bytes, size_t len) {
    if (r->open != kind)
        open_block(r, out, kind, "", 0);
    if (!r->stream) {
        buffer_append(&r->value, bytes, len);
        return;
    }
    begin_block_event(r, out, "content_block_delta");
    buffer_printf(out, ",\"delta\":{\"type\":\"%s\",\"%s\":", block_forms[kind].delta_type,
                  block_forms[kind].delta_member);
    put_json_string(out, bytes, len);
    buffer_putc(out, '}');
    end_typed_event(out);
}

static void add_part(message_reply *r, buffer *out, const reply_part *part, const char *text) {
    static const block_kind blocks[] = {
        [PART_REASONING] = BLOCK_THINKING, [PART_TEXT] = BLOCK_TEXT, [PART_ARGUMENTS] = BLOCK_TOOL_USE};
    if (part->kind == PART_CALL)
        open_block(r, out, BLOCK_TOOL_USE, text + part->at, part->len);
    else if (part->kind == PART_CALL_END)
        close_block(r, out, true);
    else
        extend_block(r, out, blocks[part->kind], text + part->at, part->len);
}

static bool add_event(reply_writer *w, buffer *out, int32_t choice, const engine_event *event,
                      token_usage usage, kaon_error *err) {
    (void)choice;
    message_reply *r = (message_reply *)w;
    /* Only now is it known how much of the prompt was cached. */
    if (r->stream && !r->has_started) {
        begin_typed_event(out, "message_start");
        buffer_puts(out, ",\"message\":");
        put_message(r, out, usage);
        end_typed_event(out);
    }
    r->has_started = true;
    for (int32_t i = 0; i < event->n_parts; i++)
        add_part(r, out, &event->parts[i], event->base.text);
    r->is_cut_off |= event->base.finish == KAON_FINISH_LENGTH;
    if (event->base.finish != KAON_RUNNING && event->base.stop_string)
        r->stop_string = xstrdup(event->base.stop_string);
    return check_held_bytes(r->content.len + r->value.len, err);
}

static void send_bare_event(buffer *out, const char *type) {
    begin_typed_event(out, type);
    end_typed_event(out);
}

static void finish(reply_writer *w, buffer *out, token_usage usage) {
    message_reply *r = (message_reply *)w;
    close_block(r, out, false);
    if (!r->stream) {
        put_message(r, out, usage);
        return;
    }
    begin_typed_event(out, "message_delta");
    buffer_puts(out, ",\"delta\":{");
    put_stop(r, out);
    buffer_puts(out, "},");
    put_usage(out, usage);
    end_typed_event(out);
    send_bare_event(out, "message_stop");
}

static void ping(reply_writer *w, buffer *out) {
    (void)w;
    send_bare_event(out, "ping");
}

static void fail_stream(reply_writer *w, buffer *out, const kaon_error *err) {
    (void)w;
    buffer_puts(out, "event: error\ndata: ");
    anthropic_write_error(out, http_status_of(err), err);
    buffer_puts(out, "\n\n");
}

static void close_reply(reply_writer *w) {
    message_reply *r = (message_reply *)w;
    buffer_free(&r->content);
    buffer_free(&r->value);
    free(r->stop_string);
    free(r->model);
    free(r);
}

reply_writer *anthropic_reply_new(const char *model, bool stream) {
    message_reply r = {
        .writer = {add_event, finish, ping, fail_stream, close_reply},
        .model = xstrdup(model),
        .stream = stream,
    };
    return xmemdup(&r, sizeof r);
}

static const char *error_type(int http_status) {
    switch (http_status) {
    case 401:
        return "authentication_error";
    case 413:
        return "request_too_large";
    case 429:
        return "rate_limit_error";
    case 503:
        return "overloaded_error";
    default:
        return http_status < 500 ? "invalid_request_error" : "api_error";
    }
}

void anthropic_write_error(buffer *out, int http_status, const kaon_error *err) {
    buffer_printf(out,
                  "{\"type\":\"error\",\"error\":{\"type\":\"%s\",\"message\":", error_type(http_status));
    put_error_message(out, err);
    buffer_puts(out, "}}");
}
