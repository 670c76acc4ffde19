#include "text/tokenizer_parts.h"

#include "base/file.h"
#include "base/memory.h"
#include "base/numbers.h"
#include "text/tiktoken.h"
#include "text/unicode.h"

#include <string.h>

static const char *type_of(const json_t *step) {
    const char *type = json_string_value(json_member(step, "type"));
    return type ? type : "(none)";
}

static bool has_type(const json_t *step, const char *type) {
    return strcmp(type_of(step), type) == 0;
}

typedef bool (*section_loader)(tokenizer *t, const json_t *section, kaon_error *err);

static bool load_each(tokenizer *t, const json_t *list, section_loader load, kaon_error *err) {
    if (list && !json_is_array(list))
        return refuse(err, "an array is needed, not %s", json_kind(list));
    for (size_t i = 0; i < json_array_size(list); i++)
        if (!load(t, json_array_get(list, i), err))
            return false;
    return true;
}

static bool load_model(tokenizer *t, const json_t *model, kaon_error *err) {
    t->bpe = bpe_load(model, &t->vocabulary, err);
    t->base_size = t->vocabulary.size;
    return t->bpe;
}

static bool load_normalizer(tokenizer *t, const json_t *step, kaon_error *err) {
    if (has_type(step, "Sequence"))
        return load_each(t, json_member(step, "normalizers"), load_normalizer, err);
    if (step && !has_type(step, "NFC"))
        return refuse(err, "the type %s is not supported, only NFC", type_of(step));
    t->nfc = step;
    return true;
}

static bool load_pretokenizer(tokenizer *t, const json_t *config, kaon_error *err) {
    t->pretokenizer = pretokenizer_load(config, err);
    return t->pretokenizer;
}

static bool check_decoder(tokenizer *t, const json_t *decoder, kaon_error *err) {
    (void)t;
    return has_type(decoder, "ByteLevel") ||
           refuse(err, "the type %s is not supported, only ByteLevel", type_of(decoder));
}

/* Qwen's <think> and DeepSeek's turn markers are not called special. Added words and runs of spaces or of
 * punctuation are ordinary text. */
static bool looks_like_markup(const char *text) {
    bool has_word = false, has_sign = false;
    for (size_t at = 0; text[at];) {
        int32_t c = utf8_next(text, &at);
        has_word |= unicode_is_word(c);
        has_sign |= !unicode_is_word(c) && !unicode_is_space(c);
    }
    return has_word && has_sign;
}

static bool add_token(tokenizer *t, const json_t *entry, int32_t id, kaon_error *err) {
    added_token token = {.id = id};
    const char *content = "";
    bool special = false;
    if (!json_get_string(entry, "content", &content, err) || !json_get_bool(entry, "special", &special, err))
        return false;
    bool normalized = !special;
    if (!json_get_bool(entry, "normalized", &normalized, err) ||
        !json_get_bool(entry, "single_word", &token.single_word, err) ||
        !json_get_bool(entry, "lstrip", &token.lstrip, err) ||
        !json_get_bool(entry, "rstrip", &token.rstrip, err))
        return false;
    if (id < 0 || !*content)
        return refuse(err, "each token needs an id and a content");
    token.is_control = special || looks_like_markup(content);

    buffer text = {0}, bytes = {0};
    if (normalized && t->nfc)
        unicode_append_nfc(&text, content, strlen(content));
    else
        buffer_puts(&text, content);
    added_tokens_insert(normalized ? &t->normalized_tokens : &t->raw_tokens, text.data, text.len, token);
    /* The reference decodes an added token like any other, through the byte alphabet. */
    vocabulary_unspell(&bytes, text.data, text.len);
    bool ok = vocabulary_set(&t->vocabulary, id, bytes.data, bytes.len) ||
              refuse(err, "\"%s\" has the id %d of another token", content, id);
    t->vocabulary.entries[id].special = special;
    buffer_free(&text);
    buffer_free(&bytes);
    return ok;
}

static bool load_added_token(tokenizer *t, const json_t *entry, kaon_error *err) {
    int32_t id = -1;
    return json_get_int(entry, "id", 0, MAX_TOKEN_ID, &id, err) && add_token(t, entry, id, err);
}

static bool load_added_tokens(tokenizer *t, const json_t *list, kaon_error *err) {
    return load_each(t, list, load_added_token, err);
}

static bool append_template_token(const tokenizer *t, token_list *side, const json_t *step, const char *name,
                                  kaon_error *err) {
    const json_t *ids = json_member(json_member(json_member(step, "special_tokens"), name), "ids");
    if (!json_is_array(ids))
        return refuse(err, "special_tokens gives no ids for \"%s\"", name);
    for (size_t i = 0; i < json_array_size(ids); i++) {
        const json_t *item = json_array_get(ids, i);
        json_int_t id = json_is_integer(item) ? json_integer_value(item) : -1;
        if (id < 0 || id >= tokenizer_size(t))
            return refuse(err, "an id of \"%s\" is not in the vocabulary", name);
        token_list_push(side, (int32_t)id);
    }
    return true;
}

static bool load_template(tokenizer *t, const json_t *step, kaon_error *err) {
    if (t->before.n || t->after.n)
        return refuse(err, "a second TemplateProcessing is not supported");
    const json_t *single = json_member(step, "single");
    int n_texts = 0;
    for (size_t i = 0; i < json_array_size(single); i++) {
        const json_t *item = json_array_get(single, i);
        const char *name = "";
        if (json_member(item, "Sequence"))
            n_texts++;
        else if (!json_get_string(json_member(item, "SpecialToken"), "id", &name, err) ||
                 !append_template_token(t, n_texts ? &t->after : &t->before, step, name, err))
            return false;
    }
    return n_texts == 1 ||
           refuse(err, "the template \"single\" must hold the text once, not %d times", n_texts);
}

static bool load_post_processor(tokenizer *t, const json_t *step, kaon_error *err) {
    if (has_type(step, "Sequence"))
        return load_each(t, json_member(step, "processors"), load_post_processor, err);
    if (has_type(step, "TemplateProcessing"))
        return load_template(t, step, err);
    /* ByteLevel changes only offsets. */
    return !step || has_type(step, "ByteLevel") ||
           refuse(err, "the type %s is not supported, only Sequence, TemplateProcessing and ByteLevel",
                  type_of(step));
}

/* "truncation" and "padding" are left-overs of training, which transformers also resets on every call. */
static bool load_main_file(tokenizer *t, const char *folder, kaon_error *err) {
    static const struct {
        const char *key;
        section_loader load;
    } sections[] = {
        {"model", load_model},
        {"normalizer", load_normalizer},
        {"pre_tokenizer", load_pretokenizer},
        {"decoder", check_decoder},
        {"added_tokens", load_added_tokens},
        {"post_processor", load_post_processor},
    };
    char *path = xsprintf("%s/tokenizer.json", folder);
    json_t *root = json_read_object(path, err);
    bool ok = root;
    for (int i = 0; ok && i < COUNT_OF(sections); i++)
        ok = sections[i].load(t, json_member(root, sections[i].key), err) ||
             refuse_within(err, "%s: %s", path, sections[i].key);
    json_decref(root);
    free(path);
    return ok;
}

/* Where both files speak of an id or a text, tokenizer.json decides. */
static bool load_config_token(tokenizer *t, const char *key, const json_t *entry, kaon_error *err) {
    char *end;
    long id = strtol(key, &end, 10);
    if (end == key || *end || id < 0 || id > MAX_TOKEN_ID)
        return refuse(err, "the key \"%s\" must be an id from 0 to %d", key, MAX_TOKEN_ID);
    const char *content = json_string_value(json_member(entry, "content"));
    size_t len;
    tokenizer_bytes(t, (int32_t)id, &len);
    return len || (content && tokenizer_find_added(t, content) >= 0) || add_token(t, entry, (int32_t)id, err);
}

static bool load_config_file(tokenizer *t, const char *folder, kaon_error *err) {
    json_t *config = json_read_optional_object(folder, "tokenizer_config.json", err);
    json_t *listed = json_member(config, "added_tokens_decoder");
    bool ok = config;
    for (void *member = json_object_iter(listed); ok && member;
         member = json_object_iter_next(listed, member))
        ok = load_config_token(t, json_object_iter_key(member), json_object_iter_value(member), err) ||
             refuse_within(err, "%s/tokenizer_config.json: added_tokens_decoder", folder);
    json_decref(config);
    return ok;
}

static bool has_file(const char *folder, const char *name) {
    char *path = xsprintf("%s/%s", folder, name);
    bool found = file_exists(path);
    free(path);
    return found;
}

bool tokenizer_exists(const char *folder) {
    return has_file(folder, "tokenizer.json") || has_file(folder, "tiktoken.model");
}

tokenizer *tokenizer_load(const char *folder, kaon_error *err) {
    tokenizer *t = xcalloc(1, sizeof *t);
    bool is_tiktoken = !has_file(folder, "tokenizer.json") && has_file(folder, "tiktoken.model");
    if (is_tiktoken ? tiktoken_load(t, folder, err)
                    : load_main_file(t, folder, err) && load_config_file(t, folder, err))
        return t;
    tokenizer_free(t);
    return NULL;
}

void tokenizer_free(tokenizer *t) {
    if (!t)
        return;
    added_tokens_free(&t->raw_tokens);
    added_tokens_free(&t->normalized_tokens);
    pretokenizer_free(t->pretokenizer);
    bpe_free(t->bpe);
    token_list_free(&t->before);
    token_list_free(&t->after);
    vocabulary_free(&t->vocabulary);
    free(t);
}
