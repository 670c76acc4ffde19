#include "server/openai.h"

#include "base/memory.h"
#include "server/fields.h"
#include "server/json_out.h"
#include "server/replies.h"

#include <inttypes.h>
#include <string.h>
#include <time.h>

static const char *error_type(int http_status) {
    if (http_status == 401)
        return "authentication_error";
    if (http_status == 429)
        return "rate_limit_error";
    return http_status < 500 ? "invalid_request_error" : "server_error";
}

static const char *error_code(int http_status, const kaon_error *err) {
    if (err->status == KAON_TOO_LONG)
        return "context_length_exceeded";
    if (http_status == 401)
        return "invalid_api_key";
    return http_status == 404 && *err->field ? "model_not_found" : NULL;
}

void openai_write_error(buffer *out, int http_status, const kaon_error *err) {
    buffer_puts(out, "{\"error\":{\"message\":");
    put_error_message(out, err);
    buffer_printf(out, ",\"type\":\"%s\",\"param\":", error_type(http_status));
    put_json_text(out, *err->field ? err->field : NULL);
    buffer_puts(out, ",\"code\":");
    put_json_text(out, error_code(http_status, err));
    buffer_puts(out, "}}");
}

void openai_put_token(const openai_reply *r, buffer *out, int32_t token) {
    size_t len;
    const char *bytes = tokenizer_bytes(r->tokenizer, token, &len);
    if (r->tokens_as_ids || !len) {
        buffer_printf(out, "\"token_id:%d\"", token);
    } else if (is_utf8(bytes, len)) {
        put_json_string(out, bytes, len);
    } else {
        buffer_puts(out, "\"bytes:");
        for (size_t i = 0; i < len; i++)
            buffer_printf(out, "\\\\x%02x", (unsigned char)bytes[i]);
        buffer_putc(out, '"');
    }
}

static void put_usage(buffer *out, token_usage usage) {
    buffer_printf(out, ",\"usage\":{\"prompt_tokens\":%" PRId64 ",\"completion_tokens\":%" PRId64,
                  usage.prompt_tokens, usage.completion_tokens);
    buffer_printf(out, ",\"total_tokens\":%" PRId64, usage.prompt_tokens + usage.completion_tokens);
    buffer_printf(out, ",\"prompt_tokens_details\":{\"cached_tokens\":%" PRId64 "}", usage.cached_tokens);
    buffer_printf(out, ",\"completion_tokens_details\":{\"reasoning_tokens\":%" PRId64 "}}",
                  usage.reasoning_tokens);
}

static void put_prompt_ids(const openai_reply *r, buffer *out, const openai_choice *choice) {
    if (!r->return_token_ids || choice->has_chunks)
        return;
    buffer_puts(out, ",\"prompt_token_ids\":");
    put_json_ids(out, choice->prompt->ids, choice->prompt->n);
}

/* A client must not run a call that was cut off, whatever cut it. */
static const char *finish_reason(const openai_choice *choice) {
    if (choice->finish == KAON_RUNNING)
        return NULL;
    if (choice->finish == KAON_FINISH_LENGTH || choice->n_complete_calls < choice->n_calls)
        return "length";
    return choice->n_calls ? "tool_calls" : "stop";
}

static void put_choice(const openai_reply *r, buffer *out, const openai_choice *choice) {
    buffer_printf(out, "{\"index\":%d,", (int)(choice - r->choices));
    r->form->write_content(r, out, choice);
    buffer_puts(out, ",\"finish_reason\":");
    put_json_text(out, finish_reason(choice));
    if (choice->stop_string) {
        buffer_puts(out, ",\"stop_reason\":");
        put_json_text(out, choice->stop_string);
    }
    if (r->return_token_ids) {
        buffer_putc(out, ',');
        put_json_list(out, "token_ids", &choice->token_ids);
    }
    if (r->form->prompt_ids_in_choice)
        put_prompt_ids(r, out, choice);
    buffer_putc(out, '}');
}

/* Leaves the object open for its usage. */
static void put_choices(const openai_reply *r, buffer *out, const openai_choice *choices, int32_t n) {
    buffer_append(out, r->opening.data, r->opening.len);
    for (int32_t i = 0; i < n; i++) {
        if (i)
            buffer_putc(out, ',');
        put_choice(r, out, &choices[i]);
    }
    buffer_putc(out, ']');
    if (n && !r->form->prompt_ids_in_choice)
        put_prompt_ids(r, out, choices);
}

/* Either pointer may be NULL. */
static void put_chunk(const openai_reply *r, buffer *out, const openai_choice *choice,
                      const token_usage *usage) {
    buffer_puts(out, "data: ");
    put_choices(r, out, choice, choice != NULL);
    if (usage)
        put_usage(out, *usage);
    buffer_puts(out, "}\n\n");
}

static size_t bytes_held_by(const openai_choice *choice) {
    size_t bytes = choice->text.len + choice->token_ids.len;
    for (int i = 0; i < CHOICE_LISTS; i++)
        bytes += choice->lists[i].len;
    return bytes;
}

bool openai_hold(openai_reply *r, size_t bytes, kaon_error *err) {
    r->held_bytes += bytes;
    return check_held_bytes(r->held_bytes, err);
}

static void mark_sent(openai_choice *choice) {
    choice->has_chunks = true;
    buffer_truncate(&choice->text, 0);
    buffer_truncate(&choice->token_ids, 0);
    for (int i = 0; i < CHOICE_LISTS; i++)
        buffer_truncate(&choice->lists[i], 0);
}

static void collect(const openai_reply *r, openai_choice *choice, const engine_event *whole) {
    const kaon_event *event = &whole->base;
    r->form->collect(r, choice, whole);
    choice->has_events = true;
    for (int32_t i = 0; r->return_token_ids && i < event->n_tokens; i++) {
        put_json_comma(&choice->token_ids);
        buffer_printf(&choice->token_ids, "%d", event->tokens[i].token);
    }
    choice->finish = event->finish;
    if (event->stop_string && event->finish != KAON_RUNNING)
        choice->stop_string = xstrdup(event->stop_string);
}

static bool add_event(reply_writer *w, buffer *out, int32_t index, const engine_event *whole,
                      token_usage usage, kaon_error *err) {
    const kaon_event *event = &whole->base;
    openai_reply *r = (openai_reply *)w;
    openai_choice *choice = &r->choices[index];
    r->held_bytes -= bytes_held_by(choice);
    collect(r, choice, whole);
    /* Tokens without text get a chunk too, since benchmarks time chunks. */
    if (r->request->stream && (event->n_tokens || event->text_len || event->finish != KAON_RUNNING)) {
        put_chunk(r, out, choice, r->continuous_usage ? &usage : NULL);
        mark_sent(choice);
    }
    return openai_hold(r, bytes_held_by(choice), err);
}

static void finish(reply_writer *w, buffer *out, token_usage usage) {
    const openai_reply *r = (openai_reply *)w;
    if (r->request->stream) {
        if (r->include_usage)
            put_chunk(r, out, NULL, &usage);
        buffer_puts(out, "data: [DONE]\n\n");
    } else {
        put_choices(r, out, r->choices, r->n_choices);
        put_usage(out, usage);
        buffer_putc(out, '}');
    }
}

/* Some benchmark clients fail on a comment. They ask for usage, and so expect a chunk without choices. */
static void heartbeat(reply_writer *w, buffer *out) {
    const openai_reply *r = (openai_reply *)w;
    if (r->include_usage)
        put_chunk(r, out, NULL, NULL);
    else
        buffer_puts(out, ": keep-alive\n\n");
}

static void fail_stream(reply_writer *w, buffer *out, const kaon_error *err) {
    (void)w;
    buffer_puts(out, "data: ");
    openai_write_error(out, http_status_of(err), err);
    buffer_puts(out, "\n\ndata: [DONE]\n\n");
}

static void close_reply(reply_writer *w) {
    openai_reply *r = (openai_reply *)w;
    for (openai_choice *choice = r->choices; choice < r->choices + r->n_choices; choice++) {
        buffer_free(&choice->text);
        buffer_free(&choice->token_ids);
        for (int i = 0; i < CHOICE_LISTS; i++)
            buffer_free(&choice->lists[i]);
        free(choice->stop_string);
    }
    free(r->choices);
    buffer_free(&r->opening);
    free(r);
}

static bool read_reply_options(const json_t *body, openai_reply *r, kaon_error *err) {
    const json_t *options = json_member(body, "stream_options");
    if (!check_type(options, "stream_options", JSON_OBJECT, err))
        return false;
    if (!json_get_bool(options, "include_usage", &r->include_usage, err) ||
        !json_get_bool(options, "continuous_usage_stats", &r->continuous_usage, err))
        return blame_field("stream_options", err);
    return json_get_bool(body, "return_token_ids", &r->return_token_ids, err) &&
           json_get_bool(body, "return_tokens_as_token_ids", &r->tokens_as_ids, err);
}

static void write_opening(openai_reply *r, const char *model_name) {
    const char *object = r->request->stream ? r->form->chunk_object : r->form->object;
    buffer_printf(&r->opening, "{\"id\":\"%s\"", unique_id_new(r->form->id_prefix).text);
    buffer_printf(&r->opening, ",\"object\":\"%s\",\"created\":%ld,\"model\":", object, time(NULL));
    put_json_text(&r->opening, model_name);
    buffer_puts(&r->opening, ",\"choices\":[");
}

openai_reply *openai_reply_open(call *c, const openai_form *form, kaon_error *err) {
    generation_request *request = &c->generation;
    openai_reply r = {
        .writer = {add_event, finish, heartbeat, fail_stream, close_reply},
        .form = form,
        .request = request,
        .tokenizer = service_tokenizer(c->service),
        .n_choices = request->n_prompts * request->n_samples,
    };
    if (!read_reply_options(c->body, &r, err) || !generation_request_check(request, c->service->engine, err))
        return NULL;
    write_opening(&r, service_model_name(c->service));
    r.choices = xcalloc(r.n_choices, sizeof *r.choices);
    for (int32_t i = 0; i < r.n_choices; i++)
        r.choices[i].prompt = &request->prompts[i / request->n_samples];
    request->writer = xmemdup(&r, sizeof r);
    return (openai_reply *)request->writer;
}
