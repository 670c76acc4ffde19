/* From a chat request's fields to its prompt. */
#include "server/fields.h"

#include <string.h>

/* Leaves *tools NULL if the model is not to see any. */
static bool read_tools(const json_t *body, const json_t **tools, kaon_error *err) {
    const json_t *offered = json_member(body, "tools"), *choice = json_member(body, "tool_choice");
    bool parallel = true;
    if (!check_type(offered, "tools", JSON_ARRAY, err) ||
        !json_get_bool(body, "parallel_tool_calls", &parallel, err))
        return false;
    if (choice && !is_text(choice, "auto") && !is_text(choice, "none"))
        return refuse_field(err, "tool_choice",
                            "tool_choice must be \"auto\" or \"none\"; forcing a call is "
                            "not supported");
    if (!json_array_size(offered) || is_text(choice, "none"))
        return true;
    *tools = offered;
    return parallel ||
           refuse_field(err, "parallel_tool_calls", "parallel_tool_calls: false is not supported");
}

static void set_effort(json_t *variables, const char *effort) {
    if (effort && strcmp(effort, "none") == 0)
        json_object_set_new(variables, "enable_thinking", json_false());
    else if (effort)
        json_object_set_new(variables, "reasoning_effort", json_string(effort));
}

/* The form {"type": "enabled", "effort": "low"}. */
static bool read_thinking_object(const json_t *thinking, json_t *variables, kaon_error *err) {
    const char *type = NULL, *effort = NULL;
    if (!json_get_string(thinking, "type", &type, err) || !json_get_string(thinking, "effort", &effort, err))
        return false;
    if (json_member(thinking, "budget_tokens"))
        return refuse(err, "budget_tokens is not supported");
    if (type) {
        bool enabled = strcmp(type, "enabled") == 0 || strcmp(type, "adaptive") == 0;
        if (!enabled && strcmp(type, "disabled") != 0)
            return refuse(err, "type must be enabled, adaptive or disabled, not \"%.60s\"", type);
        json_object_set_new(variables, "enable_thinking", json_boolean(enabled));
    }
    set_effort(variables, effort);
    return true;
}

/* Later spellings win over earlier ones. */
static bool read_variables(const json_t *body, json_t *variables, kaon_error *err) {
    json_t *thinking = json_member(body, "thinking"), *given = json_member(body, "chat_template_kwargs");
    const char *effort = NULL;
    bool enabled = false;
    if (!check_type(thinking, "thinking", JSON_OBJECT, err) ||
        !check_type(given, "chat_template_kwargs", JSON_OBJECT, err) ||
        !json_get_string(body, "reasoning_effort", &effort, err) ||
        !json_get_bool(body, "enable_thinking", &enabled, err))
        return false;
    if (!read_thinking_object(thinking, variables, err))
        return blame_field("thinking", err);
    set_effort(variables, effort);
    if (json_member(body, "enable_thinking"))
        json_object_set_new(variables, "enable_thinking", json_boolean(enabled));
    if (given)
        json_object_update(variables, given);
    return true;
}

static bool read_ending(const json_t *body, chat_input *input, kaon_error *err) {
    if (!json_get_bool(body, "continue_final_message", &input->continue_final_message, err))
        return false;
    input->add_generation_prompt = !input->continue_final_message;
    if (!json_get_bool(body, "add_generation_prompt", &input->add_generation_prompt, err))
        return false;
    if (input->add_generation_prompt && input->continue_final_message)
        return refuse_field(err, "continue_final_message",
                            "continue_final_message and add_generation_prompt cannot both be true");
    return true;
}

static bool render(const service *s, token_list *out, const chat_input *input, bool add_special,
                   kaon_error *err) {
    buffer prompt = {0};
    bool ok = chat_render_text(engine_get_text(s->engine)->chat, &prompt, input, err) &&
              encode_prompt(s, out, prompt.data, prompt.len, add_special, err);
    buffer_free(&prompt);
    return ok;
}

bool read_chat_prompt(const call *c, token_list *out, kaon_error *err) {
    json_t *variables = json_object();
    chat_input input = {.messages = json_member(c->body, "messages"), .kwargs = variables};
    bool add_special = false;
    bool ok = (input.messages || refuse_field(err, "messages", "messages is required")) &&
              read_tools(c->body, &input.tools, err) && read_variables(c->body, variables, err) &&
              read_ending(c->body, &input, err) &&
              json_get_bool(c->body, "add_special_tokens", &add_special, err) &&
              render(c->service, out, &input, add_special, err);
    json_decref(variables);
    if (!ok && !*err->field)
        error_set(err, err->status, "messages", "%s", err->message);
    return ok;
}
