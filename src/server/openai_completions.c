/* POST /v1/completions */
#include "base/memory.h"
#include "base/numbers.h"
#include "server/demands.h"
#include "server/fields.h"
#include "server/json_out.h"
#include "server/openai.h"
#include "text/unicode.h"

#include <inttypes.h>
#include <string.h>

enum { DEFAULT_MAX_TOKENS = 16 };
enum { TOKENS, TOKEN_LOGPROBS, TOP_LOGPROBS, TEXT_OFFSET };

static int64_t count_characters(const char *text, size_t len) {
    int64_t n = 0;
    for (size_t i = 0; i < len; i++)
        n += !utf8_is_continuation(text[i]);
    return n;
}

static void put_alternative(const openai_reply *r, buffer *out, int32_t token, float logprob) {
    openai_put_token(r, out, token);
    buffer_putc(out, ':');
    put_json_logprob(out, logprob);
}

/* The token itself is always among them, so there may be one more than was asked for. */
static void put_alternatives(const openai_reply *r, buffer *out, const kaon_token *token) {
    bool is_listed = false;
    buffer_putc(out, '{');
    for (int32_t k = 0; k < r->request->settings.top_logprobs; k++) {
        put_alternative(r, out, token->top[k].token, token->top[k].logprob);
        buffer_putc(out, ',');
        is_listed |= token->top[k].token == token->token;
    }
    if (is_listed)
        buffer_truncate(out, out->len - 1);
    else
        put_alternative(r, out, token->token, token->logprob);
    buffer_putc(out, '}');
}

/* `scores` is NULL for a prompt's first token, which nothing predicts. */
static void add_token(const openai_reply *r, openai_choice *choice, int32_t token, const kaon_token *scores,
                      bool is_in_text) {
    buffer *lists = choice->lists;
    for (int i = 0; i < CHOICE_LISTS; i++)
        put_json_comma(&lists[i]);
    openai_put_token(r, &lists[TOKENS], token);
    if (scores) {
        put_json_logprob(&lists[TOKEN_LOGPROBS], scores->logprob);
        put_alternatives(r, &lists[TOP_LOGPROBS], scores);
    } else {
        buffer_puts(&lists[TOKEN_LOGPROBS], "null");
        buffer_puts(&lists[TOP_LOGPROBS], "null");
    }
    buffer_printf(&lists[TEXT_OFFSET], "%" PRId64, choice->n_characters);
    size_t len;
    const char *bytes = tokenizer_bytes(r->tokenizer, token, &len);
    choice->n_characters += is_in_text ? count_characters(bytes, len) : 0;
}

/* True for a BOS token that the tokenizer put before the echoed text. */
static bool starts_with_added_token(const openai_reply *r, const openai_choice *choice) {
    int32_t first = choice->prompt->ids[0];
    size_t len;
    const char *bytes = tokenizer_bytes(r->tokenizer, first, &len);
    return tokenizer_is_special(r->tokenizer, first) &&
           (len > choice->text.len || memcmp(bytes, choice->text.data, len) != 0);
}

static void collect_logprobs(const openai_reply *r, openai_choice *choice, const kaon_event *event) {
    const kaon_request *settings = &r->request->settings;
    if (settings->score_prompt && !choice->has_events)
        add_token(r, choice, choice->prompt->ids[0], NULL, !starts_with_added_token(r, choice));
    for (int32_t i = 0; i < event->n_scored; i++)
        add_token(r, choice, event->scored[i].token, &event->scored[i], true);
    for (int32_t i = 0; i < event->n_tokens; i++) {
        int32_t token = event->tokens[i].token;
        bool is_skipped = settings->skip_special_tokens && tokenizer_is_special(r->tokenizer, token);
        add_token(r, choice, token, &event->tokens[i], !is_skipped);
    }
}

static void collect(const openai_reply *r, openai_choice *choice, const engine_event *event) {
    if (r->request->settings.top_logprobs >= 0)
        collect_logprobs(r, choice, &event->base);
    buffer_append(&choice->text, event->base.text, event->base.text_len);
}

static void write_text(const openai_reply *r, buffer *out, const openai_choice *choice) {
    static const char *const keys[] = {"tokens", "token_logprobs", "top_logprobs", "text_offset"};
    buffer_puts(out, "\"text\":");
    put_json_string(out, choice->text.data, choice->text.len);
    buffer_puts(out, ",\"logprobs\":");
    if (r->request->settings.top_logprobs < 0) {
        buffer_puts(out, "null");
        return;
    }
    for (int i = 0; i < COUNT_OF(keys); i++) {
        buffer_putc(out, i ? ',' : '{');
        put_json_list(out, keys[i], &choice->lists[i]);
    }
    buffer_putc(out, '}');
}

static const openai_form completion_form = {
    .id_prefix = "cmpl-",
    .object = "text_completion",
    .chunk_object = "text_completion",
    .prompt_ids_in_choice = true,
    .collect = collect,
    .write_content = write_text,
};

/* "prompt" is one prompt, a string or an array of ids, or else an array of those. */
static bool is_batch(const json_t *prompt) {
    const json_t *first = json_array_get(prompt, 0);
    return json_is_string(first) || json_is_array(first);
}

static const json_t *prompt_at(const json_t *body, int32_t index) {
    const json_t *prompt = json_member(body, "prompt");
    return is_batch(prompt) ? json_array_get(prompt, index) : prompt;
}

static bool read_prompt(const call *c, token_list *out, const json_t *prompt, kaon_error *err) {
    if (json_is_string(prompt))
        return read_text_prompt(c, out, prompt, err);
    if (json_is_array(prompt))
        return read_token_ids(c->service, out, prompt, "prompt", err);
    return refuse_field(err, "prompt", "prompt must be a string, token ids or an array of either; found %s",
                        json_kind(prompt));
}

static bool read_prompts(call *c, kaon_error *err) {
    generation_request *g = &c->generation;
    const json_t *prompt = json_member(c->body, "prompt");
    size_t n = is_batch(prompt) ? json_array_size(prompt) : 1;
    if (n * g->n_samples > MAX_CHOICES)
        return refuse_field(err, "prompt", "%zu prompts with n = %d make more than %d choices", n,
                            g->n_samples, MAX_CHOICES);
    g->prompts = xcalloc(n, sizeof *g->prompts);
    g->n_prompts = (int32_t)n;
    for (int32_t i = 0; i < g->n_prompts; i++)
        if (!read_prompt(c, &g->prompts[i], prompt_at(c->body, i), err))
            return false;
    return true;
}

static bool echo_prompts(const call *c, openai_reply *r, kaon_error *err) {
    for (int32_t i = 0; i < r->n_choices; i++) {
        openai_choice *choice = &r->choices[i];
        const json_t *prompt = prompt_at(c->body, i / r->request->n_samples);
        if (json_is_string(prompt))
            buffer_append(&choice->text, json_string_value(prompt), json_string_length(prompt));
        else
            tokenizer_decode(r->tokenizer, &choice->text, choice->prompt->ids, choice->prompt->n, false);
        if (!openai_hold(r, choice->text.len, err))
            return false;
    }
    return true;
}

/* The text is not split here, so a schema holds from the first token and nothing counts as reasoning. */
static bool read_demands(call *c, kaon_error *err) {
    int32_t budget = -1;
    if (!json_get_int(c->body, "thinking_token_budget", -1, INT32_MAX, &budget, err))
        return false;
    if (budget >= 0)
        return refuse_field(err, "thinking_token_budget", "thinking_token_budget needs a chat route");
    json_t *schema = NULL;
    const char *field = NULL;
    bool ok = read_answer_schema(c->body, &schema, &field, err) &&
              (!schema || enforce_demands(c, &(reply_demands){.reasoning_budget = -1, .schema = schema},
                                          field, NULL, err));
    json_decref(schema);
    return ok;
}

bool handle_completions(call *c, kaon_error *err) {
    kaon_request *settings = &c->generation.settings;
    bool echo = false;
    if (!check_model(c, err) || !check_unsupported(c->body, err) ||
        !read_generation_settings(c, DEFAULT_MAX_TOKENS, err) ||
        !json_get_bool(c->body, "echo", &echo, err) ||
        !json_get_int(c->body, "logprobs", 0, KAON_MAX_TOP_LOGPROBS, &settings->top_logprobs, err) ||
        !read_prompts(c, err) || !read_demands(c, err))
        return false;
    settings->score_prompt = echo && settings->top_logprobs >= 0;
    openai_reply *reply = openai_reply_open(c, &completion_form, err);
    return reply && (!echo || echo_prompts(c, reply, err));
}
