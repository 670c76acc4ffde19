/* What a template does, found by rendering small chats with it. */
#pragma once
#include "text/chat.h"
#include "text/jinja/jinja.h"

enum { N_EFFORTS = 7, N_SWITCHES = 2 };
extern const char *const chat_efforts[N_EFFORTS];   /* from none to max */
extern const char *const chat_switches[N_SWITCHES]; /* the names that templates give to "think or not" */

/* The text around a message, for templates whose turns differ only in the role's name. */
typedef struct {
    char *system_open, *system_close;
    char *assistant_open, *assistant_close;
    bool trims;
} turn_frames;

typedef struct {
    bool keeps_late_system; /* renders a system message wherever it stands */
    turn_frames frames;     /* else these, or NULLs */
    turn_tokens turns;

    bool reads_switch[N_SWITCHES];
    bool thinking_is_off;        /* with the default variables */
    const char *effort_variable; /* or NULL */
    bool takes_effort[N_EFFORTS];

    bool shows_tool_wrapper; /* {"type": "function", ...}, and not the function alone */
    bool numbers_calls;      /* see chat_call_ids.h */
    token_list call_markers; /* the control tokens of a call, in order */
} chat_traits;

/* `variables` are those of every rendering. Without a tokenizer, no tokens are found. */
void chat_traits_probe(chat_traits *traits, const jinja_template *t, const json_t *variables,
                       const tokenizer *tokens);
void chat_traits_free(chat_traits *traits);
