#include "text/chat_builtin.h"

#include "base/numbers.h"
#include "text/chat_messages.h"
#include "text/chat_thinking.h"

#include <string.h>

static const builtin_format *const formats[] = {&kimi_k3_format};

static bool has_controls(const tokenizer *t, const builtin_format *format) {
    for (const char *const *control = format->controls; *control; control++)
        if (tokenizer_find_added(t, *control) < 0)
            return false;
    return true;
}

const builtin_format *builtin_format_for(const tokenizer *t) {
    for (int i = 0; t && i < COUNT_OF(formats); i++)
        if (has_controls(t, formats[i]))
            return formats[i];
    return NULL;
}

static void add_demands(json_t *variables, const chat_input *input) {
    if (input->tool_choice != TOOL_CHOICE_AUTO)
        json_object_set_new(variables, "tool_choice",
                            json_string(input->tool_choice == TOOL_CHOICE_NONE ? "none" : "required"));
    if (json_object_size(input->schema) == 1 && chat_is_text(json_member(input->schema, "type"), "object"))
        json_object_set_new(variables, "response_format", json_pack("{ss}", "type", "json_object"));
    else if (input->schema)
        json_object_set_new(
            variables, "response_format",
            json_pack("{ss s{sO}}", "type", "json_schema", "json_schema", "schema", input->schema));
}

static bool check_switches(const json_t *kwargs, kaon_error *err) {
    bool on, ok = true;
    for (int i = 0; ok && i < N_SWITCHES; i++)
        ok = json_get_bool(kwargs, chat_switches[i], &on, err);
    return ok;
}

/* No template reads a reasoning_effort among the kwargs here, so it is mapped like the request's own.
 * A null leaves a variable as it is, except that it takes the effort away. */
static bool add_kwargs(json_t *variables, const json_t *kwargs, const chat_traits *traits, kaon_error *err) {
    const char *effort = NULL;
    if (!check_switches(kwargs, err) || !json_get_string(kwargs, "reasoning_effort", &effort, err) ||
        !chat_add_effort(variables, effort, traits, err))
        return refuse_field(err, "chat_template_kwargs", "%s", err->message);
    json_t *given = chat_copy_without_nulls(kwargs);
    if (json_is_null(json_object_get(kwargs, traits->effort_variable)))
        json_object_set_new(given, traits->effort_variable, json_null());
    chat_add_kwargs(variables, given, traits);
    json_decref(given);
    return true;
}

static bool add_settings(const builtin_renderer *r, json_t *variables, const chat_input *input,
                         kaon_error *err) {
    if (!add_kwargs(variables, r->default_kwargs, &r->traits, err))
        return false;
    add_demands(variables, input);
    return chat_add_effort(variables, input->effort, &r->traits, err) &&
           add_kwargs(variables, input->kwargs, &r->traits, err);
}

bool builtin_render(const builtin_renderer *r, prompt_pieces *out, const chat_input *input, kaon_error *err) {
    if (!chat_check_tools(input->tools, err))
        return false;
    chat_tools tools = chat_tools_new(input->tools, true);
    json_t *messages = chat_normalize_messages(input->messages, &tools, CHAT_IN_PIECES, err);
    json_t *variables = json_object();
    builtin_chat chat = {messages, tools.listed, variables, input->add_generation_prompt,
                         input->continue_final_message};
    bool ok = messages && add_settings(r, variables, input, err) && r->format->render(out, &chat, err);
    if (ok && out->failed)
        *err = out->error;
    json_decref(variables);
    json_decref(messages);
    chat_tools_free(&tools);
    return ok && !out->failed;
}

static chat_traits traits_of(const builtin_format *format) {
    chat_traits traits = {.turns = {-1, -1}, .effort_variable = format->effort_variable};
    for (int i = 0; i < N_SWITCHES; i++)
        traits.reads_switch[i] = strcmp(chat_switches[i], format->thinking_switch) == 0;
    for (int i = 0; i < N_EFFORTS; i++)
        for (const char *const *effort = format->efforts; *effort; effort++)
            traits.takes_effort[i] |= strcmp(chat_efforts[i], *effort) == 0;
    return traits;
}

bool builtin_init(builtin_renderer *r, const builtin_format *format, const json_t *default_kwargs,
                  kaon_error *err) {
    *r = (builtin_renderer){format, default_kwargs, traits_of(format)};
    json_t *defaults = json_object(), *messages = json_pack("[{ss}]", "role", "user");
    prompt_pieces pieces = {0};
    bool ok = add_kwargs(defaults, default_kwargs, &r->traits, err) &&
              builtin_render(r, &pieces, &(chat_input){.messages = messages}, err);
    r->traits.thinking_is_off = json_is_false(json_member(defaults, format->thinking_switch));
    pieces_free(&pieces);
    json_decref(messages);
    json_decref(defaults);
    return ok || refuse_field(err, "default_chat_template_kwargs", "default_chat_template_kwargs: %s",
                              err->message);
}
