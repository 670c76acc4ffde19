/* Prompt formats that are published as code, not as a template, and whose pieces are tokenized one by one. */
#pragma once
#include "text/chat.h"
#include "text/jinja/jinja.h"

/* A zeroed one is ready. After a failure, whatever is added is dropped. */
typedef struct {
    buffer text;
    buffer marks; /* as tokenizer_encode_pieces takes them */
    jinja_template *json_writer;
    bool failed;
    kaon_error error;
} prompt_pieces;

typedef enum {
    JSON_SPACED, /* as Python writes it by default */
    JSON_SORTED, /* with no spaces, and keys in code point order */
} json_spelling;

void pieces_add_control(prompt_pieces *p, const char *token);
void pieces_add_text(prompt_pieces *p, const char *text, size_t len);
/* One piece. `what` names the value in an error. */
void pieces_add_json(prompt_pieces *p, const char *before, const json_t *value, json_spelling spelling,
                     const char *after, const char *what);
void pieces_free(prompt_pieces *p);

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
