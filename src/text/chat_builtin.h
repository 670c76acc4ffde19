/* Prompt formats that are published as code, not as a template, and whose pieces are tokenized one by one. */
#pragma once
#include "text/chat_traits.h"
#include "text/prompt_pieces.h"

typedef struct {
    const json_t *messages; /* normalised as CHAT_IN_PIECES */
    const json_t *tools;
    const json_t *variables; /* the kwargs, with tool_choice and response_format as OpenAI spells them */
    bool add_generation_prompt, continue_final_message;
} builtin_chat;

enum { MAX_BUILTIN_WORDS = 8 };

/* Lists end with NULL. */
typedef struct {
    const char *controls[MAX_BUILTIN_WORDS]; /* a vocabulary that has all these is the family's */
    const char *markup;                      /* stands for a template's source in choosing the parsers */
    const char *thinking_switch, *effort_variable, *efforts[MAX_BUILTIN_WORDS];
    bool (*render)(prompt_pieces *out, const builtin_chat *chat, kaon_error *err);
    turn_places (*find_turns)(const tokenizer *t, const int32_t *ids, int32_t n);
} builtin_format;

extern const builtin_format kimi_k3_format;

/* NULL if the vocabulary is of no such family. */
const builtin_format *builtin_format_for(const tokenizer *t);

/* A format as one server uses it. */
typedef struct {
    const builtin_format *format;
    const json_t *default_kwargs; /* borrowed, or NULL */
    chat_traits traits;           /* they hold nothing to free */
} builtin_renderer;

/* Tries the defaults at once, so that a bad one stops the start. */
bool builtin_init(builtin_renderer *r, const builtin_format *format, const json_t *default_kwargs,
                  kaon_error *err);
bool builtin_render(const builtin_renderer *r, prompt_pieces *out, const chat_input *input, kaon_error *err);
