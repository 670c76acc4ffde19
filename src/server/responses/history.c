#include "server/responses/history.h"

#include "base/numbers.h"
#include "server/conversation_fields.h"
#include "server/fields.h"
#include "server/responses/members.h"

/* An assistant's turn arrives as several items: its reasoning, then texts and calls. */
typedef struct {
    json_t *messages;
    token_list *origins;
    int32_t at; /* the item that is being read */
    toolbox *box;
    bool is_past_system; /* there is a message of another role */
    json_t *turn;        /* the assistant's message that items may still join, or NULL */
    buffer reasoning;    /* the turn's */
    bool ends_in_text;
} history;

static void close_turn(history *h) {
    if (h->reasoning.len)
        json_object_set_new(h->turn, "reasoning_content", take_string(&h->reasoning));
    h->turn = NULL;
    h->ends_in_text = false;
}

static json_t *add_message(history *h, const char *role, json_t *content) {
    close_turn(h);
    h->is_past_system |= !is_word(role, "system");
    json_t *message = json_pack("{ss so}", "role", role, "content", content);
    json_array_append_new(h->messages, message);
    token_list_push(h->origins, h->at);
    return message;
}

static void open_turn(history *h) {
    h->turn = add_message(h, "assistant", json_array());
    json_object_set_new(h->turn, "tool_calls", json_array());
}

static bool has_items(const json_t *turn, const char *key) {
    return json_array_size(json_member(turn, key));
}

static json_t *text_part(json_t *text) {
    return json_pack("{ss sO}", "type", "text", "text", text);
}

static json_t *read_part(json_t *part, kaon_error *err) {
    const char *type;
    if (!require_object(part, err) || !require_string(part, "type", &type, err))
        return NULL;
    /* The renderer refuses these, or in a tool's result puts a note in their place. */
    if (is_word(type, "input_image") || is_word(type, "input_file") || is_word(type, "input_audio"))
        return json_incref(part);
    bool is_refusal = is_word(type, "refusal");
    if (!is_refusal && !is_word(type, "input_text") && !is_word(type, "output_text") &&
        !is_word(type, "text")) {
        error_set(err, KAON_INVALID, "", "parts of type \"%.60s\" are not supported", type);
        return NULL;
    }
    json_t *text = require_text(part, is_refusal ? "refusal" : "text", err);
    return text ? text_part(text) : NULL;
}

/* Appends the member, a string or an array of parts, as parts. */
static bool read_content(json_t *parts, const json_t *item, const char *key, kaon_error *err) {
    json_t *content = json_member(item, key);
    if (json_is_string(content))
        return json_array_append_new(parts, text_part(content)) == 0;
    if (!json_is_array(content))
        return refuse(err, "%s must be a string or an array of parts, not %s", key, json_kind(content));
    for (size_t i = 0; i < json_array_size(content); i++) {
        json_t *part = read_part(json_array_get(content, i), err);
        if (!part)
            return refuse_within(err, "%s[%zu]", key, i);
        json_array_append_new(parts, part);
    }
    return true;
}

static bool read_message(history *h, const json_t *item, kaon_error *err) {
    const char *role;
    if (!require_string(item, "role", &role, err))
        return false;
    if (is_word(role, "assistant")) {
        if (!h->turn || h->ends_in_text)
            open_turn(h);
        h->ends_in_text = true;
        return read_content(json_member(h->turn, "content"), item, "content", err);
    }
    if (is_word(role, "developer"))
        role = "system";
    if (!is_word(role, "user") && !is_word(role, "system"))
        return refuse(err, "role must be user, assistant, system or developer, not \"%.60s\"", role);
    return read_content(json_member(add_message(h, role, json_array()), "content"), item, "content", err);
}

/* A summary stands in only for missing text. Encrypted reasoning is another server's. */
static bool read_reasoning(history *h, const json_t *item, kaon_error *err) {
    if (!check_type(json_member(item, "content"), "content", JSON_ARRAY, err) ||
        !check_type(json_member(item, "summary"), "summary", JSON_ARRAY, err))
        return false;
    const char *key = has_items(item, "content") ? "content" : "summary";
    const json_t *parts = json_member(item, key);
    for (size_t i = 0; i < json_array_size(parts); i++) {
        const json_t *text = require_text(json_array_get(parts, i), "text", err);
        if (!text)
            return refuse_within(err, "%s[%zu]", key, i);
        if (!h->turn || has_items(h->turn, "content") || has_items(h->turn, "tool_calls"))
            open_turn(h);
        if (h->reasoning.len)
            buffer_putc(&h->reasoning, '\n');
        buffer_append(&h->reasoning, json_string_value(text), json_string_length(text));
    }
    return true;
}

static bool add_call(history *h, const json_t *item, json_t *arguments, kaon_error *err) {
    const char *id;
    json_t *name = require_string(item, "call_id", &id, err) ? toolbox_shown_name(h->box, item, err) : NULL;
    if (!name)
        return false;
    if (!h->turn)
        open_turn(h);
    h->ends_in_text = false;
    json_t *made = json_pack("{ss ss s{so sO}}", "id", id, "type", "function", "function", "name", name,
                             "arguments", arguments);
    return json_array_append_new(json_member(h->turn, "tool_calls"), made) == 0;
}

static bool read_function_call(history *h, const json_t *item, kaon_error *err) {
    json_t *arguments = require_text(item, "arguments", err);
    return arguments && add_call(h, item, arguments, err);
}

static bool read_custom_call(history *h, const json_t *item, kaon_error *err) {
    json_t *input = require_text(item, "input", err);
    if (!input)
        return false;
    json_t *arguments = json_pack("{sO}", CUSTOM_PARAMETER, input);
    bool ok = add_call(h, item, arguments, err);
    json_decref(arguments);
    return ok;
}

static bool read_result(history *h, const json_t *item, kaon_error *err) {
    const char *id;
    if (!require_string(item, "call_id", &id, err))
        return false;
    json_t *message = add_message(h, "tool", json_array());
    json_object_set_new(message, "tool_call_id", json_string(id));
    return read_content(json_member(message, "content"), item, "output", err);
}

/* Tools that come mid-run are shown there, so that the prompt's start stays the same. */
static bool read_additional_tools(history *h, const json_t *item, kaon_error *err) {
    const json_t *functions = h->box->functions;
    size_t first = json_array_size(functions);
    if (!toolbox_add(h->box, json_member(item, "tools"), err))
        return false;
    if (!h->is_past_system || first == json_array_size(functions))
        return true;
    json_t *references = json_array();
    for (size_t i = first; i < json_array_size(functions); i++) {
        json_t *tool = json_array_get(functions, i),
               *name = json_member(json_member(tool, "function"), "name");
        json_object_set_new(tool, "defer_loading", json_true());
        json_array_append_new(references, json_pack("{ss sO}", "type", "tool_reference", "tool_name", name));
    }
    add_message(h, "system", references);
    return true;
}

static bool refuse_reference(history *h, const json_t *item, kaon_error *err) {
    (void)h, (void)item;
    return refuse(err, "item_reference is not supported, since this server stores nothing: send the item "
                       "itself (most clients do so with store: false)");
}

/* Without a reader, the item records the use of a tool that is skipped. */
static const struct {
    const char *type;
    bool (*read)(history *h, const json_t *item, kaon_error *err);
} item_readers[] = {
    {"message", read_message},
    {"reasoning", read_reasoning},
    {"function_call", read_function_call},
    {"function_call_output", read_result},
    {"custom_tool_call", read_custom_call},
    {"custom_tool_call_output", read_result},
    {"additional_tools", read_additional_tools},
    {"item_reference", refuse_reference},
    {"web_search_call", NULL},
};

static bool read_item(history *h, const json_t *item, kaon_error *err) {
    const char *type = json_member(item, "id") && !json_member(item, "role") ? "item_reference" : "message";
    if (!require_object(item, err) || !json_get_string(item, "type", &type, err))
        return false;
    for (int i = 0; i < COUNT_OF(item_readers); i++)
        if (is_word(type, item_readers[i].type))
            return !item_readers[i].read || item_readers[i].read(h, item, err);
    return refuse(err, "items of type \"%.60s\" are not supported", type);
}

bool read_history(json_t *messages, token_list *origins, toolbox *box, const json_t *body, kaon_error *err) {
    json_t *instructions = json_member(body, "instructions"), *input = json_member(body, "input");
    if (!check_type(instructions, "instructions", JSON_STRING, err))
        return false;
    if (!json_is_string(input) && !json_is_array(input))
        return refuse_field(err, "input", "input must be a string or an array of items, not %s",
                            json_kind(input));
    history h = {.messages = messages, .origins = origins, .box = box};
    if (json_string_length(instructions))
        add_message(&h, "system", json_incref(instructions));
    if (json_is_string(input))
        add_message(&h, "user", json_incref(input));
    bool ok = true;
    for (; ok && (size_t)h.at < json_array_size(input); h.at++)
        ok = read_item(&h, json_array_get(input, h.at), err) || blame_item("input", h.at, err);
    close_turn(&h);
    buffer_free(&h.reasoning);
    return ok && (json_array_size(messages) || refuse_field(err, "input", "input holds no message"));
}

bool blame_input(const token_list *origins, kaon_error *err) {
    int32_t origin;
    const char *rest = find_blamed_origin(origins, err, &origin);
    return rest && refuse_as(err, err->status, "input", "input[%d]%s", origin, rest);
}
