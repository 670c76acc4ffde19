/* What OpenAI's two completion routes share: errors, and the envelope around their choices. */
#pragma once
#include "server/service.h"

error_writer openai_write_error;

enum { CHOICE_LISTS = 4 };

/* What a choice has produced and not yet sent: one step's worth in a stream, else all of it. */
typedef struct {
    const token_list *prompt;
    buffer text;
    buffer token_ids;           /* the items of a JSON array */
    buffer lists[CHOICE_LISTS]; /* the form's own: log-probabilities, reasoning, calls */
    int64_t n_characters;       /* before the next token, for forms that give offsets */
    int32_t n_calls, n_complete_calls;
    bool has_events, has_chunks, has_reasoned;
    kaon_finish finish;
    char *stop_string;
} openai_choice;

typedef struct openai_reply openai_reply;

/* How a route differs. */
typedef struct {
    const char *id_prefix, *object, *chunk_object;
    bool prompt_ids_in_choice; /* else beside the choices */
    /* Adds to the choice's text and lists. */
    void (*collect)(const openai_reply *r, openai_choice *choice, const engine_event *event);
    /* Writes the members that hold the text and the log-probabilities. */
    void (*write_content)(const openai_reply *r, buffer *out, const openai_choice *choice);
} openai_form;

struct openai_reply {
    reply_writer writer;
    const openai_form *form;
    const generation_request *request;
    const tokenizer *tokenizer;
    bool include_usage, continuous_usage, return_token_ids, tokens_as_ids, hides_reasoning;
    buffer opening; /* of the body, or of every chunk */
    openai_choice *choices;
    int32_t n_choices;
    size_t held_bytes;
};

/* Checks c->generation, whose prompts and settings are complete, and gives it its writer. */
openai_reply *openai_reply_open(call *c, const openai_form *form, kaon_error *err);

/* Counts bytes that a choice has gained, and fails once the reply holds too many. */
bool openai_hold(openai_reply *r, size_t bytes, kaon_error *err);

/* A token's name as a JSON string. Names are keys of top_logprobs, so broken characters must not share one.
 */
void openai_put_token(const openai_reply *r, buffer *out, int32_t token);
