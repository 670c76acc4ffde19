/* POST /v1/chat/completions */
#include "base/memory.h"
#include "server/fields.h"
#include "server/json_out.h"
#include "server/openai.h"

#include <string.h>

enum { LOGPROBS_CONTENT };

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

static void write_message(const openai_reply *r, buffer *out, const openai_choice *choice) {
    buffer_puts(out, r->request->stream ? "\"delta\":{" : "\"message\":{");
    /* The role goes with the first token, since benchmarks take the first chunk for it. */
    if (!choice->has_chunks)
        buffer_puts(out, "\"role\":\"assistant\",");
    buffer_puts(out, "\"content\":");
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
    .collect = collect_logprobs,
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

bool handle_chat_completions(call *c, kaon_error *err) {
    generation_request *g = &c->generation;
    g->prompts = xcalloc(1, sizeof *g->prompts);
    g->n_prompts = 1;
    if (check_model(c, err) && check_unsupported(c->body, err) && check_no_echo(c->body, err) &&
        read_generation_settings(c, -1, err) && read_logprobs(c->body, &g->settings, err) &&
        read_chat_prompt(c, g->prompts, err) && openai_reply_open(c, &chat_form, err))
        return true;
    if (strcmp(err->field, "prompt") == 0)
        error_set(err, err->status, "messages", "%s", err->message);
    return false;
}
