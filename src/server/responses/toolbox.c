#include "server/responses/toolbox.h"

#include "server/fields.h"
#include "server/responses/members.h"

enum { MAX_NAME_BYTES = 256 };

typedef struct {
    const char *name;
    const char *description; /* until one of its tools has shown it */
} tool_space;

toolbox toolbox_new(void) {
    return (toolbox){json_array(), json_object(), json_object()};
}

void toolbox_free(toolbox *box) {
    json_decref(box->functions);
    json_decref(box->by_shown);
    json_decref(box->by_identity);
}

static buffer identity_key(tool_identity id) {
    buffer key = {0};
    buffer_printf(&key, "%s%c%s", id.space ? id.space : "", '\0', id.name);
    return key;
}

static json_t *find_shown_name(const toolbox *box, tool_identity id) {
    buffer key = identity_key(id);
    json_t *shown = json_object_getn(box->by_identity, key.data, key.len);
    buffer_free(&key);
    return shown;
}

static json_t *unused_name(const toolbox *box, tool_identity id) {
    buffer name = {0};
    if (id.space)
        buffer_printf(&name, "%s.", id.space);
    buffer_puts(&name, id.name);
    while (json_object_get(box->by_shown, name.data))
        buffer_putc(&name, '_');
    return take_string(&name);
}

static json_t *give_name(toolbox *box, tool_identity id) {
    json_t *shown = unused_name(box, id);
    json_object_set_new(
        box->by_shown, json_string_value(shown),
        json_pack("{ss ss* sb}", "name", id.name, "namespace", id.space, "is_custom", id.is_custom));
    buffer key = identity_key(id);
    json_object_setn_new(box->by_identity, key.data, key.len, shown);
    buffer_free(&key);
    return shown;
}

static bool read_name(const json_t *tool, const char **name, kaon_error *err) {
    return require_string(tool, "name", name, err) &&
           ((**name && strlen(*name) <= MAX_NAME_BYTES) ||
            refuse(err, "name must have 1 to %d bytes", MAX_NAME_BYTES));
}

/* The grammar guides the model, as a function's schema does. */
static json_t *custom_parameters(const json_t *tool, kaon_error *err) {
    const json_t *format = json_member(tool, "format");
    const char *syntax = "formal", *definition = NULL;
    if (!check_type(format, "format", JSON_OBJECT, err) || !json_get_string(format, "syntax", &syntax, err) ||
        !json_get_string(format, "definition", &definition, err))
        return NULL;
    json_t *description = definition ? json_sprintf("Raw text in this %s grammar:\n%s", syntax, definition)
                                     : json_string("Raw text.");
    return json_pack("{ss s{s{ss so}} s[s]}", "type", "object", "properties", CUSTOM_PARAMETER, "type",
                     "string", "description", description, "required", CUSTOM_PARAMETER);
}

static void describe(json_t *function, tool_space *space, const char *description) {
    json_t *text = description ? json_string(description) : NULL;
    if (space->description && *space->description) {
        json_decref(text);
        text = json_sprintf("%s: %s\n\n%s", space->name, space->description, description ? description : "");
        space->description = NULL;
    }
    if (text)
        json_object_set_new(function, "description", text);
}

static bool add_function(toolbox *box, const json_t *tool, tool_space *space, bool is_custom,
                         kaon_error *err) {
    tool_identity id = {.space = space->name, .is_custom = is_custom};
    const char *description = NULL;
    json_t *parameters = json_member(tool, "parameters");
    /* OpenAI takes an absent `strict` as leave to try. Here that would refuse schemas that nobody insisted
     * on. */
    bool is_strict = false;
    if (!read_name(tool, &id.name, err) || !json_get_string(tool, "description", &description, err) ||
        !check_type(parameters, "parameters", JSON_OBJECT, err) ||
        !json_get_bool(tool, "strict", &is_strict, err))
        return false;
    if (find_shown_name(box, id))
        return refuse(err, "the tool \"%.100s\" is declared twice", id.name);
    parameters = is_custom ? custom_parameters(tool, err) : json_incref(parameters);
    if (is_custom && !parameters)
        return false;
    json_t *function =
        json_pack("{sO sO*}", "name", give_name(box, id), "strict", is_strict ? json_true() : NULL);
    describe(function, space, description);
    if (parameters)
        json_object_set_new(function, "parameters", parameters);
    json_array_append_new(box->functions, json_pack("{ss so}", "type", "function", "function", function));
    return true;
}

static bool add_tool(toolbox *box, const json_t *tool, tool_space *space, kaon_error *err) {
    const char *type;
    if (!require_object(tool, err) || !require_string(tool, "type", &type, err))
        return false;
    if (is_word(type, "function") || is_word(type, "custom"))
        return add_function(box, tool, space, is_word(type, "custom"), err);
    /* Codex offers these unasked, and works without them. */
    if (strncmp(type, "web_search", strlen("web_search")) == 0 || is_word(type, "tool_search"))
        return true;
    return refuse(err, "tools of type \"%.60s\" are not supported here", type);
}

static bool add_namespace(toolbox *box, const json_t *given, kaon_error *err) {
    tool_space space = {0};
    const json_t *tools = json_member(given, "tools");
    if (!read_name(given, &space.name, err) ||
        !json_get_string(given, "description", &space.description, err) ||
        !check_type(tools, "tools", JSON_ARRAY, err))
        return false;
    for (size_t i = 0; i < json_array_size(tools); i++)
        if (!add_tool(box, json_array_get(tools, i), &space, err))
            return refuse_within(err, "tools[%zu]", i);
    return true;
}

static bool is_namespace(const json_t *tool) {
    return is_text(json_member(tool, "type"), "namespace");
}

/* Namespaces come last, so that in a clash the plain tool keeps its name. */
bool toolbox_add(toolbox *box, const json_t *tools, kaon_error *err) {
    if (!check_type(tools, "tools", JSON_ARRAY, err))
        return false;
    for (int in_namespace = 0; in_namespace < 2; in_namespace++) {
        for (size_t i = 0; i < json_array_size(tools); i++) {
            const json_t *tool = json_array_get(tools, i);
            if (is_namespace(tool) != in_namespace)
                continue;
            if (!(in_namespace ? add_namespace(box, tool, err) : add_tool(box, tool, &(tool_space){0}, err)))
                return blame_item("tools", i, err);
        }
    }
    return true;
}

json_t *toolbox_shown_name(const toolbox *box, const json_t *item, kaon_error *err) {
    tool_identity id = {0};
    if (!require_string(item, "name", &id.name, err) || !json_get_string(item, "namespace", &id.space, err))
        return NULL;
    if (is_word(id.space, ""))
        id.space = NULL;
    json_t *shown = find_shown_name(box, id);
    return shown ? json_incref(shown) : unused_name(box, id);
}

tool_identity toolbox_identify(const toolbox *box, const char *shown, size_t len) {
    const json_t *entry = json_object_getn(box->by_shown, shown, len);
    return (tool_identity){
        .space = json_string_value(json_member(entry, "namespace")),
        .name = json_string_value(json_member(entry, "name")),
        .is_custom = json_is_true(json_member(entry, "is_custom")),
    };
}
