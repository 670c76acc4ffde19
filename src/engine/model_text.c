#include "engine/model_text.h"

#include "base/log.h"
#include "base/numbers.h"

#include <float.h>
#include <string.h>

static void add_eos(engine_text *text, int32_t token) {
    if (token >= 0 && !token_list_has(&text->eos_tokens, token))
        token_list_push(&text->eos_tokens, token);
}

/* eos_token_id is one id, or a list of them. */
static bool read_eos_ids(engine_text *text, const json_t *object, const char *file, kaon_error *err) {
    const json_t *value = json_member(object, "eos_token_id");
    size_t n = json_is_array(value) ? json_array_size(value) : value != NULL;
    for (size_t i = 0; i < n; i++) {
        const json_t *id = json_is_array(value) ? json_array_get(value, i) : value;
        if (!json_is_integer(id) || json_integer_value(id) < -1 || json_integer_value(id) > INT32_MAX)
            return refuse(err, "%s: eos_token_id must be a token id or a list of them", file);
        add_eos(text, (int32_t)json_integer_value(id));
        if (text->eos_tokens.n > KAON_MAX_STOPS)
            return refuse(err, "%s: eos_token_id lists more than %d tokens", file, KAON_MAX_STOPS);
    }
    return true;
}

/* A name that is not one token of this tokenizer adds nothing. */
static void add_named_eos(engine_text *text, const char *name) {
    token_list ids = {0};
    kaon_error ignored;
    if (tokenizer_encode(text->tokenizer, &ids, name, strlen(name), false, &ignored) && ids.n == 1)
        add_eos(text, ids.ids[0]);
    token_list_free(&ids);
}

static bool read_tokenizer_eos(engine_text *text, const char *folder, kaon_error *err) {
    json_t *config = json_read_optional_object(folder, "tokenizer_config.json", err);
    if (!config)
        return false;
    const json_t *token = json_member(config, "eos_token");
    const char *name = json_string_value(json_is_object(token) ? json_member(token, "content") : token);
    if (name)
        add_named_eos(text, name);
    json_decref(config);
    return true;
}

/* Some checkpoints name only one of the two tokens that end their replies. */
static void add_family_eos(engine_text *text, const json_t *config) {
    static const struct {
        const char *prefix, *tokens[2];
    } families[] = {
        {"qwen", {"<|im_end|>", "<|endoftext|>"}},
        {"kimi_k3", {"<|end_of_msg|>", "[EOS]"}},
    };
    const char *type = json_string_value(json_member(config, "model_type"));
    for (int i = 0; type && i < COUNT_OF(families); i++) {
        if (strncmp(type, families[i].prefix, strlen(families[i].prefix)) != 0)
            continue;
        for (int j = 0; j < COUNT_OF(families[i].tokens); j++)
            add_eos(text, tokenizer_find_added(text->tokenizer, families[i].tokens[j]));
    }
}

/* As in vLLM, do_sample decides nothing: these values hold unless a request has its own. */
static bool read_sampling(engine_text *text, const json_t *config, kaon_error *err) {
    bool ok =
        json_get_float(config, "temperature", 0, FLT_MAX, &text->temperature, err) &&
        json_get_float(config, "top_p", FLT_MIN, 1, &text->top_p, err) &&
        json_get_float(config, "min_p", 0, 1, &text->min_p, err) &&
        json_get_float(config, "repetition_penalty", FLT_MIN, FLT_MAX, &text->repetition_penalty, err) &&
        json_get_int(config, "top_k", -1, INT32_MAX, &text->top_k, err) &&
        json_get_int(config, "max_new_tokens", 1, INT32_MAX, &text->max_new_tokens, err);
    if (text->top_k < 0)
        text->top_k = 0;
    if (json_is_false(json_member(config, "do_sample")) && text->temperature > 0)
        log_warning("generation_config.json has do_sample: false, which is not followed; "
                    "ask for temperature 0 to get greedy text");
    return ok || refuse_within(err, "generation_config.json");
}

static bool read_generation_config(engine_text *text, const char *folder, kaon_error *err) {
    json_t *config = json_read_optional_object(folder, "generation_config.json", err);
    bool ok = config && read_sampling(text, config, err) &&
              read_eos_ids(text, config, "generation_config.json", err);
    json_decref(config);
    return ok;
}

static bool load_members(engine_text *text, const model_text_source *source, kaon_error *err) {
    const kaon_options *options = source->options;
    text->tokenizer = tokenizer_load(source->tokenizer_folder, err);
    if (!text->tokenizer)
        return false;
    text->chat = chat_load(source->tokenizer_folder, text->tokenizer, options->chat_template,
                           options->default_chat_template_kwargs, err);
    if (text->chat && options->parse_quoted_control_tokens)
        chat_parse_quoted_control_tokens(text->chat);
    if (!text->chat || !read_generation_config(text, source->model_folder, err) ||
        !read_eos_ids(text, source->config, "config.json", err) ||
        !read_eos_ids(text, json_member(source->config, "text_config"), "config.json", err) ||
        !read_tokenizer_eos(text, source->tokenizer_folder, err))
        return false;
    if (!reply_syntax_choose(&text->syntax, chat_markup(text->chat), options->reasoning_parser,
                             options->tool_call_parser, err))
        return false;
    add_family_eos(text, source->config);
    return text->eos_tokens.n <= KAON_MAX_STOPS ||
           refuse(err, "the model names more than %d end-of-sequence tokens", KAON_MAX_STOPS);
}

bool model_text_load(engine_text *text, const model_text_source *source, kaon_error *err) {
    *text = (engine_text){.temperature = 1, .top_p = 1, .repetition_penalty = 1};
    if (load_members(text, source, err))
        return true;
    model_text_free(text);
    return false;
}

void model_text_free(engine_text *text) {
    if (text->chat)
        chat_free(text->chat);
    if (text->tokenizer)
        tokenizer_free(text->tokenizer);
    token_list_free(&text->eos_tokens);
    *text = (engine_text){0};
}
