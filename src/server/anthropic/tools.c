/* Anthropic's tools, rewritten as OpenAI's, which is the form that templates were trained on. */
#include "server/anthropic/request.h"
#include "server/fields.h"

#include <string.h>

static bool add_tool(json_t *tools, const json_t *given, kaon_error *err) {
    const char *type = "custom";
    if (!json_get_string(given, "type", &type, err))
        return false;
    if (strcmp(type, "custom") != 0)
        return refuse(err, "tools of type \"%.60s\" are not supported; describe it with an input_schema",
                      type);
    const json_t *name = anthropic_require(given, "name", JSON_STRING, err);
    const json_t *schema = name ? anthropic_require(given, "input_schema", JSON_OBJECT, err) : NULL;
    const json_t *description = json_member(given, "description");
    const json_t *examples = json_member(given, "input_examples");
    bool is_deferred = false, is_strict = false;
    if (!schema || !check_type(description, "description", JSON_STRING, err) ||
        !check_type(examples, "input_examples", JSON_ARRAY, err) ||
        !json_get_bool(given, "defer_loading", &is_deferred, err) ||
        !json_get_bool(given, "strict", &is_strict, err))
        return false;
    json_t *function =
        json_pack("{sOsO*sOsO*sO*}", "name", name, "description", description, "parameters", schema,
                  "input_examples", examples, "strict", is_strict ? json_true() : NULL);
    json_array_append_new(tools, json_pack("{sssosO*}", "type", "function", "function", function,
                                           "defer_loading", is_deferred ? json_true() : NULL));
    return true;
}

static bool read_tool_choice(conversation *v, const json_t *choice, kaon_error *err) {
    const json_t *type = anthropic_require(choice, "type", JSON_STRING, err);
    if (!type || !json_get_bool(choice, "disable_parallel_tool_use", &v->one_call, err))
        return false;
    if (is_text(type, "tool")) {
        v->calls = CALLS_NAMED;
        return anthropic_require(choice, "name", JSON_STRING, err) &&
               json_get_string(choice, "name", &v->function, err);
    }
    v->calls = is_text(type, "any") ? CALLS_REQUIRED : CALLS_AUTO;
    v->hide_tools = is_text(type, "none");
    return v->calls == CALLS_REQUIRED || v->hide_tools || is_text(type, "auto") ||
           refuse(err, "type must be auto, any, tool or none, not \"%.60s\"", json_string_value(type));
}

bool anthropic_read_tools(conversation *v, const json_t *body, kaon_error *err) {
    const json_t *tools = json_member(body, "tools"), *choice = json_member(body, "tool_choice");
    if (!check_type(tools, "tools", JSON_ARRAY, err))
        return false;
    v->tools = json_array();
    for (size_t i = 0; i < json_array_size(tools); i++)
        if (!add_tool(v->tools, json_array_get(tools, i), err))
            return refuse_within(err, "tools[%zu]", i);
    return !choice || read_tool_choice(v, choice, err) || blame_field("tool_choice", err);
}
