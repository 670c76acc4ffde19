/* DeepSeek-V4.1's prompt. The wording of its instructions is what the model was trained on.
 * It follows the published encoder where the Jinja port differs: without tools the port keeps the reasoning
 * before a turn of results alone, and it drops the request's tools if the first system message has its own.
 * Unlike the port, it shows only the four members of a tool that a template gets. */
#include "base/memory.h"
#include "text/chat_builtin.h"
#include "text/chat_results.h"
#include "text/reply/markup.h"

#include <stdio.h>
#include <string.h>

#define BEGIN "<｜begin▁of▁sentence｜>"
#define END "<｜end▁of▁sentence｜>"
#define SYSTEM "<｜System｜>"
#define USER "<｜User｜>"
#define ASSISTANT "<｜Assistant｜>"
#define THINK "<think>"
#define THINK_END "</think>"
#define INVOKE DSML_INVOKE DSML_NAME
#define PARAMETER DSML_PARAMETER DSML_NAME

static const char BEFORE_TOOLS[] =
    "\n\n## Tools\n\nYou have access to a set of tools to help answer the user's question. "
    "You can invoke tools by writing a \"" DSML_CALLS "\" block like the following:\n\n" DSML_CALLS
    "\n" INVOKE "$TOOL_NAME\">\n" PARAMETER
    "$PARAMETER_NAME\" string=\"true|false\">$PARAMETER_VALUE" DSML_PARAMETER_END "\n...\n" DSML_INVOKE_END
    "\n" INVOKE "$TOOL_NAME2\">\n...\n" DSML_INVOKE_END "\n" DSML_CALLS_END "\n\n"
    "String parameters should be specified as is and set `string=\"true\"`. For all other types (numbers, "
    "booleans, arrays, objects), pass the value in JSON format and set `string=\"false\"`.\n\n"
    "If thinking_mode is enabled (triggered by " THINK
    "), you MUST output your complete reasoning inside " THINK "..." THINK_END
    " BEFORE any tool calls or final response.\n\n"
    "Otherwise, output directly after " THINK_END " with tool calls or final response.\n\n"
    "### Available Tool Schemas\n\n";
static const char AFTER_TOOLS[] =
    "\nYou MUST strictly follow the above defined tool name and parameter schemas to invoke tool calls.\n";
static const char BEFORE_SCHEMA[] =
    "\n\n## Response Format:\n\nYou MUST strictly adhere to the following schema to reply:\n";

enum { LOW_EFFORT = 50, HIGH_EFFORT = 75, MAX_EFFORT = 100 };

typedef struct {
    prompt_pieces *out;
    const builtin_chat *chat;
    bool thinks, shows_tools;
    size_t first_reasoning; /* earlier messages lose theirs */
    size_t n_finished;      /* a message after these is to be continued */
    json_t *call_places;    /* the indices of the latest calls, by id */
    kaon_error *err;
} writer;

static void put_markup(writer *w, const char *markup) {
    pieces_add_control(w->out, markup);
}

static const json_t *message_at(const writer *w, size_t index) {
    return json_array_get(w->chat->messages, index);
}

static bool has_role(const writer *w, size_t index, const char *role) {
    return chat_has_role(message_at(w, index), role);
}

static bool is_in_user_turn(const writer *w, size_t index) {
    return has_role(w, index, "user") || has_role(w, index, "tool");
}

static bool asks_for_reply(const writer *w, size_t index) {
    return is_in_user_turn(w, index) || (index > 0 && has_role(w, index, "system"));
}

static bool refuse_unfinished(const writer *w, const char *what) {
    return refuse_field(w->err, "continue_final_message",
                        "continue_final_message is set, but %s follow the final message's text", what);
}

static void put_effort(writer *w) {
    const json_t *effort = json_member(w->chat->variables, "reasoning_effort");
    int number = json_is_integer(effort)       ? (int)json_integer_value(effort)
                 : chat_is_text(effort, "low") ? LOW_EFFORT
                 : chat_is_text(effort, "max") ? MAX_EFFORT
                                               : HIGH_EFFORT;
    char line[128];
    snprintf(line, sizeof line,
             "Reasoning Effort: %d (range 1-100, the higher the value, the more thorough the reasoning)\n\n",
             number);
    put_markup(w, line);
}

static void put_tool_lines(writer *w, const json_t *tools) {
    for (size_t i = 0; i < json_array_size(tools); i++)
        pieces_add_json(w->out, "", json_member(json_array_get(tools, i), "function"), JSON_SPACED, "\n",
                        "a tool");
}

/* The first system message also shows the request's tools and schema. `message` is NULL if it is only there
 * for them. */
static bool put_system(writer *w, const json_t *message, const json_t *tools, const json_t *schema) {
    const json_t *own_tools = json_member(message, "tools");
    pieces_add_string(w->out, json_member(message, "content"));
    size_t text_end = w->out->text.len;
    if (w->shows_tools && (own_tools || json_array_size(tools))) {
        put_markup(w, BEFORE_TOOLS);
        put_tool_lines(w, tools);
        put_tool_lines(w, own_tools);
        put_markup(w, AFTER_TOOLS);
    }
    if (!schema)
        schema = json_member(message, "response_format");
    if (json_object_size(schema))
        pieces_add_json(w->out, BEFORE_SCHEMA, schema, JSON_SPACED, "", "response_format");
    bool is_unfinished = message && message == message_at(w, w->n_finished);
    return !is_unfinished || w->out->text.len == text_end || refuse_unfinished(w, "tools or a schema");
}

/* Up to the end of the first system message, if there is one. */
static bool put_start(writer *w) {
    builtin_answer answer;
    if (!builtin_read_answer(w->chat, &answer, w->err))
        return false;
    json_t *any_object = answer.is_any_object ? json_pack("{ss}", "type", "object") : NULL;
    const json_t *schema = any_object ? any_object : answer.schema;
    const json_t *system = has_role(w, 0, "system") ? message_at(w, 0) : NULL;
    put_markup(w, BEGIN);
    if (w->thinks || system || json_object_size(schema) ||
        (w->shows_tools && json_array_size(w->chat->tools)))
        put_markup(w, SYSTEM);
    if (w->thinks)
        put_effort(w);
    bool ok = put_system(w, system, w->chat->tools, schema);
    json_decref(any_object);
    return ok;
}

/* An id that is no call's counts as the first call's. */
static size_t call_answered_by(const writer *w, size_t index) {
    const json_t *id = json_member(message_at(w, index), "tool_call_id");
    return (size_t)json_integer_value(
        json_object_getn(w->call_places, json_string_value(id), json_string_length(id)));
}

/* Results change places only with each other, and an unfinished one stays last. */
static void put_user_turn(writer *w, size_t first, size_t end) {
    result_place *results = xcalloc(end - first, sizeof *results);
    size_t n_results = 0;
    for (size_t i = first; i < end; i++)
        if (has_role(w, i, "tool"))
            results[n_results++] = (result_place){i < w->n_finished ? call_answered_by(w, i) : SIZE_MAX, i};
    chat_sort_results(results, n_results);
    const result_place *next = results;
    for (size_t i = first; i < end; i++) {
        bool is_result = has_role(w, i, "tool");
        put_markup(w, i == first ? USER : "\n\n");
        put_markup(w, is_result ? "<tool_result>" : "");
        pieces_add_string(w->out, json_member(message_at(w, is_result ? next++->message : i), "content"));
        put_markup(w, is_result && i < w->n_finished ? "</tool_result>" : "");
    }
    free(results);
}

static void put_call(writer *w, const json_t *function) {
    json_t *arguments = json_member(function, "arguments");
    put_markup(w, INVOKE);
    pieces_add_string(w->out, json_member(function, "name"));
    put_markup(w, json_object_size(arguments) ? "\">\n" : "\">\n\n");
    for (void *at = json_object_iter(arguments); at; at = json_object_iter_next(arguments, at)) {
        const json_t *value = json_object_iter_value(at);
        put_markup(w, PARAMETER);
        pieces_add_text(w->out, json_object_iter_key(at), json_object_iter_key_len(at));
        put_markup(w, json_is_string(value) ? "\"" DSML_IS_STRING ">" : "\"" DSML_IS_JSON ">");
        pieces_add_argument(w->out, value);
        put_markup(w, DSML_PARAMETER_END "\n");
    }
    put_markup(w, DSML_INVOKE_END "\n");
}

static void put_calls(writer *w, const json_t *calls) {
    json_decref(w->call_places);
    w->call_places = json_object();
    put_markup(w, "\n\n" DSML_CALLS "\n");
    for (size_t i = 0; i < json_array_size(calls); i++) {
        const json_t *call = json_array_get(calls, i), *id = json_member(call, "id");
        if (json_string_length(id))
            json_object_setn_new(w->call_places, json_string_value(id), json_string_length(id),
                                 json_integer((json_int_t)i));
        put_call(w, json_member(call, "function"));
    }
    put_markup(w, DSML_CALLS_END);
}

static void put_header(writer *w, bool opens_reasoning) {
    put_markup(w, opens_reasoning ? ASSISTANT THINK : ASSISTANT THINK_END);
}

/* The published encoder gives no header to a reply that nothing asked for. One to be continued needs it. */
static bool put_reply(writer *w, size_t index) {
    const json_t *message = message_at(w, index), *calls = json_member(message, "tool_calls");
    bool reasons = w->thinks && index >= w->first_reasoning, is_unfinished = index == w->n_finished;
    if (is_unfinished || (index > 0 && asks_for_reply(w, index - 1)))
        put_header(w, reasons);
    if (reasons) {
        const json_t *reasoning = json_member(message, "reasoning_content");
        pieces_add_string(w->out, reasoning ? reasoning : json_member(message, "thinking"));
        put_markup(w, THINK_END);
    }
    pieces_add_string(w->out, json_member(message, "content"));
    if (is_unfinished)
        return !calls || refuse_unfinished(w, "calls");
    if (calls)
        put_calls(w, calls);
    put_markup(w, END);
    return true;
}

static bool put_messages(writer *w) {
    bool ok = put_start(w);
    for (size_t at = has_role(w, 0, "system"), end; ok && message_at(w, at); at = end) {
        end = at + 1;
        if (has_role(w, at, "assistant")) {
            ok = put_reply(w, at);
        } else if (has_role(w, at, "system")) {
            put_markup(w, SYSTEM);
            ok = put_system(w, message_at(w, at), NULL, NULL);
        } else {
            while (is_in_user_turn(w, end))
                end++;
            put_user_turn(w, at, end);
        }
    }
    if (w->chat->add_generation_prompt)
        put_header(w, w->thinks);
    return ok;
}

/* Tools anywhere keep all reasoning. */
static size_t first_kept_reasoning(const writer *w) {
    size_t first = 0;
    bool has_tools = json_array_size(w->chat->tools) > 0;
    for (size_t i = 0; message_at(w, i); i++) {
        has_tools |= json_member(message_at(w, i), "tools") != NULL;
        first = asks_for_reply(w, i) ? i + 1 : first;
    }
    return has_tools && w->shows_tools ? 0 : first;
}

static bool read_settings(writer *w) {
    const json_t *variables = w->chat->variables;
    const json_t *mode = json_member(variables, "thinking_mode"),
                 *drops = json_member(variables, "drop_thinking");
    if (mode && !chat_is_text(mode, "thinking") && !chat_is_text(mode, "chat"))
        return builtin_refuse_variable(w->chat, "thinking_mode", "thinking or chat", w->err);
    if (drops && !json_is_boolean(drops))
        return builtin_refuse_variable(w->chat, "drop_thinking", "a boolean", w->err);
    w->thinks = mode ? chat_is_text(mode, "thinking") : !json_is_false(json_member(variables, "thinking"));
    /* The format has no words to forbid a call. */
    w->shows_tools = !chat_is_text(json_member(variables, "tool_choice"), "none");
    w->first_reasoning = json_is_false(drops) ? 0 : first_kept_reasoning(w);
    return true;
}

static bool render(prompt_pieces *out, const builtin_chat *chat, kaon_error *err) {
    writer w = {.out = out,
                .chat = chat,
                .n_finished = json_array_size(chat->messages) - chat->continue_final_message,
                .err = err};
    bool ok = read_settings(&w) && put_messages(&w);
    json_decref(w.call_places);
    return ok;
}

static bool refuse_member(const char *place, const char *key, const char *why, kaon_error *err) {
    char *field = xsprintf("%s.%s", place, key);
    error_set(err, KAON_INVALID, field, "%s %s", field, why);
    free(field);
    return false;
}

/* For tools and for calls. */
static bool check_namespaces(const json_t *list, const char *list_name, kaon_error *err) {
    for (size_t i = 0; i < json_array_size(list); i++) {
        const json_t *item = json_array_get(list, i);
        bool is_outer = json_member(item, "namespace") != NULL;
        if (is_outer || json_member(json_member(item, "function"), "namespace")) {
            char place[sizeof err->field];
            snprintf(place, sizeof place, "%s[%zu]", list_name, i);
            return refuse_member(place, is_outer ? "namespace" : "function.namespace",
                                 "is not supported: name the function NAMESPACE::NAME", err);
        }
    }
    return true;
}

static bool has_misplaced_tools(const json_t *message) {
    const json_t *tools = json_member(message, "tools");
    return tools && !(json_is_array(tools) && !json_array_size(tools)) && !chat_has_role(message, "system") &&
           !chat_has_role(message, "developer");
}

static bool check_message(const json_t *message, size_t index, kaon_error *err) {
    const json_t *omits_end = json_member(message, "wo_eos"), *thinking = json_member(message, "thinking"),
                 *schema = json_member(message, "response_format");
    char place[32], tools[48], calls[48];
    snprintf(place, sizeof place, "messages[%zu]", index);
    snprintf(tools, sizeof tools, "%s.tools", place);
    snprintf(calls, sizeof calls, "%s.tool_calls", place);
    if (json_member(message, "task"))
        return refuse_member(place, "task", "is not supported", err);
    if (json_member(message, "content_blocks"))
        return refuse_member(place, "content_blocks", "is not supported: send the parts as content", err);
    /* The published encoder would not show these tools, and yet keep all reasoning for their sake. */
    if (has_misplaced_tools(message))
        return refuse_member(place, "tools",
                             "is not supported: declare tools in the request or in a system message", err);
    if (omits_end && !json_is_false(omits_end))
        return refuse_member(place, "wo_eos", "is not supported: use continue_final_message", err);
    if (thinking && !json_is_string(thinking))
        return refuse_member(place, "thinking", "must be a string", err);
    if (schema && !json_is_object(schema))
        return refuse_member(place, "response_format", "must be an object", err);
    return check_namespaces(json_member(message, "tools"), tools, err) &&
           check_namespaces(json_member(message, "tool_calls"), calls, err);
}

/* Refuses what would change the published encoder's prompt and not ours. */
static bool check(const chat_input *input, kaon_error *err) {
    for (size_t i = 0; i < json_array_size(input->messages); i++)
        if (!check_message(json_array_get(input->messages, i), i, err))
            return false;
    return check_namespaces(input->tools, "tools", err);
}

const builtin_format deepseek_v41_format = {
    .controls = {BEGIN, END, SYSTEM, USER, ASSISTANT, THINK, THINK_END, DSML},
    .markup = ASSISTANT THINK THINK_END DSML_CALLS INVOKE PARAMETER END,
    .shape = CHAT_IN_PARAGRAPHS,
    .thinking_switch = "thinking",
    .effort_variable = "reasoning_effort",
    /* The publisher counts xhigh as high. */
    .efforts = {"low", "high", "xhigh", "max"},
    .max_effort = MAX_EFFORT,
    .check = check,
    .render = render,
    .user_token = USER,
    .assistant_token = ASSISTANT,
};
