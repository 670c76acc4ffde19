/* A Responses request's tools, as the plain functions that templates know, and the way back from their names.
 *
 * shown name  what the model calls a tool: NAME or NAMESPACE.NAME, with underscores after it if that is taken
 */
#pragma once
#include "base/json.h"

/* The one parameter of the function that stands for a custom tool. */
#define CUSTOM_PARAMETER "input"

/* Owns a reference to each member. */
typedef struct {
    json_t *functions;   /* in the form of chat_input */
    json_t *by_shown;    /* shown name: {name, namespace, is_custom} */
    json_t *by_identity; /* NAMESPACE, a NUL and NAME: the shown name */
} toolbox;

/* As the client knows a tool. */
typedef struct {
    const char *space; /* its namespace, or NULL */
    const char *name;
    bool is_custom;
} tool_identity;

toolbox toolbox_new(void);
void toolbox_free(toolbox *box);

/* Adds a list of tools. Those that were added before keep their shown names. */
bool toolbox_add(toolbox *box, const json_t *tools, kaon_error *err);

/* Reads "name" and "namespace" of a call or of a choice, and gives a new JSON string. A tool that is no
 * longer offered has a name too, since histories keep its calls. */
json_t *toolbox_shown_name(const toolbox *box, const json_t *item, kaon_error *err);
/* Its strings are the box's. Its name is NULL if there is no such tool. */
tool_identity toolbox_identify(const toolbox *box, const char *shown, size_t len);
