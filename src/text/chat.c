#include "text/chat.h"

#include "base/memory.h"
#include "base/numbers.h"
#include "text/chat_files.h"
#include "text/chat_messages.h"
#include "text/unicode.h"

#include <string.h>

/* transformers' own marker. Whether its space survives shows whether the template trims messages. */
#define CONTINUE_MARKER "CONTINUE_FINAL_MESSAGE_TAG"

struct chat_renderer {
    const tokenizer *tokenizer;
    chat_files files;
    json_t *default_kwargs; /* or NULL */
};

static bool check_kwargs(const json_t *kwargs, const char *field, kaon_error *err) {
    static const char *const reserved[] = {"messages", "tools", "chat_template", "add_generation_prompt",
                                           "continue_final_message"};
    if (kwargs && !json_is_null(kwargs) && !json_is_object(kwargs))
        return refuse_field(err, field, "%s must be an object, not %s", field, json_kind(kwargs));
    for (int i = 0; i < COUNT_OF(reserved); i++)
        if (json_object_get(kwargs, reserved[i]))
            return refuse_field(err, field, "%s may not set %s", field, reserved[i]);
    return true;
}

static bool read_default_kwargs(chat_renderer *c, const char *text, kaon_error *err) {
    static const char field[] = "default_chat_template_kwargs";
    if (!text)
        return true;
    c->default_kwargs = json_parse(text, strlen(text), field, err);
    return c->default_kwargs ? check_kwargs(c->default_kwargs, field, err)
                             : refuse_field(err, field, "%s", err->message);
}

chat_renderer *chat_load(const char *folder, const tokenizer *t, const char *template_override,
                         const char *default_kwargs, kaon_error *err) {
    chat_renderer *c = xcalloc(1, sizeof *c);
    c->tokenizer = t;
    if (read_default_kwargs(c, default_kwargs, err) &&
        chat_files_read(&c->files, folder, template_override, err))
        return c;
    chat_free(c);
    return NULL;
}

void chat_free(chat_renderer *c) {
    if (!c)
        return;
    chat_files_free(&c->files);
    json_decref(c->default_kwargs);
    free(c);
}

/* Jansson counts references atomically, so threads may share the renderer's values. */
static json_t *collect_variables(const chat_renderer *c, const chat_input *input, json_t *messages) {
    json_t *tools = json_array_size(input->tools) ? (json_t *)input->tools : json_null();
    json_t *variables = json_pack("{sO sO sn sb}", "messages", messages, "tools", tools, "documents",
                                  "add_generation_prompt", input->add_generation_prompt);
    const json_t *layers[] = {c->files.special_tokens, c->default_kwargs, input->kwargs};
    for (int i = 0; i < COUNT_OF(layers); i++)
        if (json_is_object(layers[i]))
            json_object_update(variables, (json_t *)layers[i]);
    return variables;
}

static size_t without_trailing_space(const char *text, size_t len) {
    for (size_t at = len; at > 0 && jinja_is_space(utf8_previous(text, &at));)
        len = at;
    return len;
}

static bool holds_stripped(const char *text, size_t len, const json_t *content) {
    const char *wanted = json_string_value(content);
    size_t start = 0, end = without_trailing_space(wanted, json_string_length(content));
    for (size_t at = 0; at < end && jinja_is_space(utf8_next(wanted, &at));)
        start = at;
    return memmem(text, len, wanted + start, end - start) != NULL;
}

static bool cut_at_marker(buffer *out, size_t start, const json_t *content, kaon_error *err) {
    const size_t marker_len = strlen(CONTINUE_MARKER);
    const char *text = out->data + start, *end = out->data + out->len, *last = NULL;
    for (const char *at = text; (at = memmem(at, (size_t)(end - at), CONTINUE_MARKER, marker_len)); at++)
        last = at;
    if (!last || !holds_stripped(text, out->len - start, content)) {
        buffer_truncate(out, start);
        return refuse_field(
            err, "continue_final_message",
            "continue_final_message is set, but the chat template changes or drops the final message");
    }
    size_t len = (size_t)(last - text);
    buffer_truncate(out, start + (last[marker_len] == ' ' ? len : without_trailing_space(text, len)));
    return true;
}

/* Renders with a marker after the final message's text, and ends the prompt there. */
static bool render_unfinished(const jinja_template *t, buffer *out, const json_t *variables,
                              kaon_error *err) {
    const json_t *messages = json_object_get(variables, "messages");
    json_t *last = json_array_get(messages, json_array_size(messages) - 1);
    json_t *content = json_incref(json_object_get(last, "content"));
    json_object_set_new(
        last, "content",
        json_pack("s%+", json_string_value(content), json_string_length(content), CONTINUE_MARKER " "));
    size_t start = out->len;
    bool ok = jinja_render(t, out, variables, err) && cut_at_marker(out, start, content, err);
    json_decref(content);
    return ok;
}

bool chat_render_text(const chat_renderer *c, buffer *out, const chat_input *input, kaon_error *err) {
    if (!chat_check_tools(input->tools, err) || !check_kwargs(input->kwargs, "chat_template_kwargs", err))
        return false;
    if (input->continue_final_message && input->add_generation_prompt)
        return refuse_field(err, "continue_final_message",
                            "continue_final_message needs add_generation_prompt to be false");
    const jinja_template *chosen =
        json_array_size(input->tools) && c->files.with_tools ? c->files.with_tools : c->files.plain;
    if (!chosen)
        return refuse(
            err, "the model has no chat template: give one with --chat-template, or send a plain prompt");
    json_t *messages = chat_normalize_messages(input->messages, err);
    if (!messages)
        return false;
    json_t *variables = collect_variables(c, input, messages);
    bool ok = (input->continue_final_message ? render_unfinished : jinja_render)(chosen, out, variables, err);
    json_decref(variables);
    json_decref(messages);
    return ok;
}

bool chat_render_prompt(const chat_renderer *c, token_list *out, buffer *text, const chat_input *input,
                        kaon_error *err) {
    size_t start = text->len;
    return chat_render_text(c, text, input, err) &&
           (!input->context || check_prompt_bytes(text->len - start, input->context, err)) &&
           tokenizer_encode(c->tokenizer, out, text->data + start, text->len - start, input->add_special,
                            err);
}

bool chat_render(const chat_renderer *c, token_list *out, const chat_input *input, kaon_error *err) {
    buffer text = {0};
    bool ok = chat_render_prompt(c, out, &text, input, err);
    buffer_free(&text);
    return ok;
}

turn_tokens chat_turn_tokens(const chat_renderer *c) {
    int32_t opener = tokenizer_find_added(c->tokenizer, "<|im_start|>");
    return (turn_tokens){opener, opener};
}

const json_t *chat_special_tokens(const chat_renderer *c) {
    return c->files.special_tokens;
}

const char *chat_template_source(const chat_renderer *c) {
    const jinja_template *t = c->files.with_tools ? c->files.with_tools : c->files.plain;
    return t ? jinja_source(t) : "";
}
