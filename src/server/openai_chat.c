/* POST /v1/chat/completions */
#include "server/fields.h"
#include "server/json_out.h"
#include "server/openai.h"
#include "server/openai_conversation.h"
#include "server/replies.h"

/* A choice's lists. The last item of TOOL_CALLS is left open inside its arguments' string. */
enum { LOGPROBS_CONTENT, REASONING, TOOL_CALLS };

/* Leaves the object open. */
static void put_logprob(const openai_reply *r, buffer *out, int32_t token, float logprob) {
    buffer_puts(out, "{\"token\":");
    openai_put_token(r, out, token);
    buffer_puts(out, ",\"logprob\":");
    put_json_logprob(out, logprob);
    buffer_puts(out, ",\"bytes\":[");
    size_t len;
    const char *bytes = tokenizer_bytes(r->tokenizer, token, &len);
    for (size_t i = 0; i < len; i++)
        buffer_printf(out, "%s%d", i ? "," : "", (unsigned char)bytes[i]);
    buffer_putc(out, ']');
}

static void collect_logprobs(const openai_reply *r, openai_choice *choice, const kaon_event *event) {
    buffer *out = &choice->lists[LOGPROBS_CONTENT];
    for (int32_t i = 0; i < event->n_tokens; i++) {
        const kaon_token *token = &event->tokens[i];
        put_json_comma(out);
        put_logprob(r, out, token->token, token->logprob);
        buffer_puts(out, ",\"top_logprobs\":[");
        for (int32_t k = 0; k < r->request->settings.top_logprobs; k++) {
            buffer_puts(out, k ? "," : "");
            put_logprob(r, out, token->top[k].token, token->top[k].logprob);
            buffer_putc(out, '}');
        }
        buffer_puts(out, "]}");
    }
}

static void begin_call_item(const openai_reply *r, openai_choice *choice) {
    buffer *out = &choice->lists[TOOL_CALLS];
    buffer_puts(out, out->len ? "\"}},{" : "{");
    if (r->request->stream)
        buffer_printf(out, "\"index\":%d,", choice->n_calls - 1);
}

/* Clients concatenate every string of a call's deltas, so the id and the name come only once. */
static void begin_call(const openai_reply *r, openai_choice *choice, const char *name, size_t len) {
    buffer *out = &choice->lists[TOOL_CALLS];
    choice->n_calls++;
    begin_call_item(r, choice);
    buffer_printf(out,
                  "\"id\":\"%s\",\"type\":\"function\",\"function\":{\"name\":", unique_id_new("call_").text);
    put_json_string(out, name, len);
    buffer_puts(out, ",\"arguments\":\"");
}

static void add_arguments(const openai_reply *r, openai_choice *choice, const char *text, size_t len) {
    buffer *out = &choice->lists[TOOL_CALLS];
    if (!out->len) {
        begin_call_item(r, choice);
        buffer_puts(out, "\"function\":{\"arguments\":\"");
    }
    put_json_characters(out, text, len);
}

static void collect_part(const openai_reply *r, openai_choice *choice, part_kind kind, const char *bytes,
                         size_t len) {
    switch (kind) {
    case PART_REASONING:
        choice->has_reasoned = true;
        if (!r->hides_reasoning)
            buffer_append(&choice->lists[REASONING], bytes, len);
        break;
    case PART_TEXT:
        buffer_append(&choice->text, bytes, len);
        break;
    case PART_CALL:
        begin_call(r, choice, bytes, len);
        break;
    case PART_ARGUMENTS:
        add_arguments(r, choice, bytes, len);
        break;
    case PART_CALL_END:
        choice->n_complete_calls++;
        break;
    }
}

static void collect(const openai_reply *r, openai_choice *choice, const engine_event *event) {
    if (r->request->settings.top_logprobs >= 0)
        collect_logprobs(r, choice, &event->base);
    for (int32_t i = 0; i < event->n_parts; i++) {
        const reply_part *part = &event->parts[i];
        collect_part(r, choice, part->kind, part->len ? event->base.text + part->at : "", part->len);
    }
}

/* Clients differ in which name they read. */
static void put_reasoning(buffer *out, const buffer *reasoning) {
    buffer_puts(out, "\"reasoning_content\":");
    put_json_string(out, reasoning->data, reasoning->len);
    buffer_puts(out, ",\"reasoning\":");
    put_json_string(out, reasoning->data, reasoning->len);
    buffer_putc(out, ',');
}

static void put_calls(buffer *out, const buffer *calls) {
    buffer_puts(out, "\"tool_calls\":[");
    buffer_append(out, calls->data, calls->len);
    buffer_puts(out, "\"}}],");
}

static void write_message(const openai_reply *r, buffer *out, const openai_choice *choice) {
    const buffer *reasoning = &choice->lists[REASONING], *calls = &choice->lists[TOOL_CALLS];
    buffer_puts(out, r->request->stream ? "\"delta\":{" : "\"message\":{");
    /* The role goes with the first token, since benchmarks take the first chunk for it. */
    if (!choice->has_chunks)
        buffer_puts(out, "\"role\":\"assistant\",");
    if (reasoning->len)
        put_reasoning(out, reasoning);
    if (calls->len)
        put_calls(out, calls);
    buffer_puts(out, "\"content\":");
    /* Some clients take even empty content for the end of the reasoning or of a call. */
    bool is_elsewhere = choice->n_calls || (r->request->stream && choice->has_reasoned);
    if (is_elsewhere && !choice->text.len)
        buffer_puts(out, "null");
    else
        put_json_string(out, choice->text.data, choice->text.len);
    if (r->request->settings.top_logprobs < 0) {
        buffer_puts(out, "},\"logprobs\":null");
        return;
    }
    buffer_puts(out, "},\"logprobs\":{");
    put_json_list(out, "content", &choice->lists[LOGPROBS_CONTENT]);
    buffer_putc(out, '}');
}

static const openai_form chat_form = {
    .id_prefix = "chatcmpl-",
    .object = "chat.completion",
    .chunk_object = "chat.completion.chunk",
    .collect = collect,
    .write_content = write_message,
};

static bool read_logprobs(const json_t *body, kaon_request *settings, kaon_error *err) {
    bool wanted = false;
    int32_t n_top = 0;
    if (!json_get_bool(body, "logprobs", &wanted, err) ||
        !json_get_int(body, "top_logprobs", 0, KAON_MAX_TOP_LOGPROBS, &n_top, err))
        return false;
    settings->top_logprobs = wanted ? n_top : -1;
    return wanted || !n_top || refuse_field(err, "top_logprobs", "top_logprobs needs logprobs: true");
}

static bool check_no_echo(const json_t *body, kaon_error *err) {
    bool echo = false;
    return json_get_bool(body, "echo", &echo, err) &&
           (!echo || refuse_field(err, "echo", "echo is supported only by /v1/completions"));
}

static bool converse(call *c, kaon_error *err) {
    openai_conversation asked;
    bool ok =
        openai_read_conversation(&asked, c->body, err) && conversation_prepare(c, &asked.conversation, err);
    conversation_free(&asked.conversation);
    openai_reply *reply = ok ? openai_reply_open(c, &chat_form, err) : NULL;
    if (reply)
        reply->hides_reasoning = asked.hides_reasoning;
    return reply;
}

bool handle_chat_completions(call *c, kaon_error *err) {
    return check_model(c, err) && check_unsupported(c->body, err) && check_no_echo(c->body, err) &&
           read_generation_settings(c, -1, err) && read_logprobs(c->body, &c->generation.settings, err) &&
           converse(c, err);
}
