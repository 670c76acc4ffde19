#include "text/tiktoken.h"

#include "base/file.h"
#include "base/memory.h"
#include "text/tokenizer_parts.h"
#include "text/unicode.h"

#include <sodium/utils.h>
#include <string.h>

enum { N_CONTROL_TOKENS = 256, MAX_SLICE_CHARS = 400000, MAX_RUN_CHARS = 25000 };

/* Letters and marks but for Han: those that are not lower case, and those that are not upper or title case.
 * They are written as what they leave out, since a repeated class takes no stack and a repeated group does.
 */
#define NOT_IN_WORDS "\\p{Han}\\p{N}\\p{P}\\p{S}\\p{Z}\\p{C}"
#define UPPER "[^\\p{Ll}" NOT_IN_WORDS "]"
#define LOWER "[^\\p{Lu}\\p{Lt}" NOT_IN_WORDS "]"
#define WORD(letters) "[^\\r\\n\\p{L}\\p{N}]?" letters "(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
#define WORDS WORD(UPPER "*" LOWER "+") "|" WORD(UPPER "+" LOWER "*")

static const char KIMI_PATTERN[] =
    "\\p{Han}+|" WORDS "|\\p{N}{1,3}| ?[^\\s\\p{L}\\p{N}]+[\\r\\n]*|\\s*[\\r\\n]+|\\s+(?!\\S)|\\s+";
static const char KIMI_CLASS[] = "TikTokenTokenizer";
static const char BLANKS[] = " \t";

static bool decode_base64(buffer *bytes, const char *text, size_t len) {
    size_t n = 0;
    buffer_truncate(bytes, 0);
    buffer_append(bytes, text, len);
    bool ok = sodium_base642bin((unsigned char *)bytes->data, len, text, len, NULL, &n, NULL,
                                sodium_base64_VARIANT_ORIGINAL) == 0;
    buffer_truncate(bytes, n);
    return ok;
}

/* The line starts with no blank, and ends with a line break or the file's NUL. */
static bool read_line(vocabulary *v, buffer *bytes, const char *line, size_t len, kaon_error *err) {
    size_t spelled_len = strcspn(line, " \t\r\n");
    const char *digits = line + spelled_len + strspn(line + spelled_len, BLANKS);
    const char *rest = digits + strspn(digits, "0123456789");
    if (rest == digits || rest + strspn(rest, BLANKS) != line + len ||
        !decode_base64(bytes, line, spelled_len))
        return refuse(err, "a token in base64, a space and its rank are needed");
    long rank = strtol(digits, NULL, 10);
    if (rank > MAX_TOKEN_ID - N_CONTROL_TOKENS)
        return refuse(err, "the rank must be at most %d", MAX_TOKEN_ID - N_CONTROL_TOKENS);
    int32_t known = vocabulary_find(v, bytes->data, bytes->len);
    if (known >= 0 && known != rank)
        return refuse(err, "the token already has the rank %d", known);
    if (!vocabulary_set(v, (int32_t)rank, bytes->data, bytes->len))
        return refuse(err, "another token has the rank %ld", rank);
    vocabulary_index(v, (int32_t)rank);
    return true;
}

static bool read_lines(vocabulary *v, const buffer *file, kaon_error *err) {
    size_t n_breaks = 0;
    for (size_t i = 0; i < file->len; i++)
        n_breaks += file->data[i] == '\n' || file->data[i] == '\r';
    vocabulary_reserve(v, n_breaks + 1);
    buffer bytes = {0};
    bool ok = true;
    for (size_t at = 0, number = 1; ok && at < file->len; number++) {
        at += strspn(file->data + at, BLANKS);
        size_t len = strcspn(file->data + at, "\r\n");
        ok = (file->data[at + len] || at + len == file->len || refuse(err, "this is not a text file")) &&
             (!len || read_line(v, &bytes, file->data + at, len, err));
        if (!ok)
            error_prefix(err, "line %zu", number);
        at += len + (strncmp(file->data + at + len, "\r\n", 2) == 0 ? 2 : 1);
    }
    buffer_free(&bytes);
    return ok;
}

static bool check_ranks(const vocabulary *v, kaon_error *err) {
    if (!v->size)
        return refuse(err, "the file is empty");
    for (int32_t rank = 0; rank < v->size; rank++)
        if (!v->entries[rank].len)
            return refuse(err, "no token has the rank %d", rank);
    for (int byte = 0; byte < 256; byte++)
        if (vocabulary_find(v, &(char){(char)byte}, 1) < 0)
            return refuse(err, "the byte 0x%02x has no token", byte);
    return true;
}

static bool load_ranks(vocabulary *v, const char *folder, kaon_error *err) {
    static const char pointer[] = "version https://git-lfs";
    char *path = xsprintf("%s/tiktoken.model", folder);
    buffer file = {0};
    bool ok = file_read_text(&file, path, err);
    if (ok && file.len && strncmp(file.data, pointer, strlen(pointer)) == 0)
        ok = refuse(err, "%s is a Git LFS pointer, not the file itself; run git lfs pull", path);
    else if (ok)
        ok = (read_lines(v, &file, err) && check_ranks(v, err)) || refuse_within(err, "%s", path);
    buffer_free(&file);
    free(path);
    return ok;
}

/* The reference matches each as it is spelled, whatever its other flags say. */
static bool add_control(tokenizer *t, int32_t id, const char *text, bool special, kaon_error *err) {
    if (tokenizer_find_added(t, text) >= 0)
        return refuse(err, "\"%s\" has two ids", text);
    if (!vocabulary_set(&t->vocabulary, id, text, strlen(text)))
        return refuse(err, "\"%s\" has the id %d of another token", text, id);
    t->vocabulary.entries[id].special = special;
    added_tokens_insert(&t->raw_tokens, text, strlen(text), (added_token){.id = id, .is_control = true});
    return true;
}

static bool add_listed(tokenizer *t, const char *key, const json_t *entry, kaon_error *err) {
    char *end;
    long id = strtol(key, &end, 10);
    int32_t last = t->base_size + N_CONTROL_TOKENS - 1;
    if (end == key || *end || id < t->base_size || id > last)
        return refuse(err, "the key \"%s\" must be an id from %d to %d, since tiktoken.model has %d tokens",
                      key, t->base_size, last, t->base_size);
    const char *content = "";
    bool special = false;
    return json_get_string(entry, "content", &content, err) &&
           json_get_bool(entry, "special", &special, err) &&
           (*content || refuse(err, "the token %ld needs a content", id)) &&
           add_control(t, (int32_t)id, content, special, err);
}

static bool add_controls(tokenizer *t, json_t *listed, kaon_error *err) {
    bool ok = json_object_size(listed) || refuse(err, "an object that names the control tokens is needed");
    for (void *at = json_object_iter(listed); ok && at; at = json_object_iter_next(listed, at))
        ok = add_listed(t, json_object_iter_key(at), json_object_iter_value(at), err);
    for (int32_t id = t->base_size; ok && id < t->base_size + N_CONTROL_TOKENS; id++) {
        size_t len;
        tokenizer_bytes(t, id, &len);
        char *name = xsprintf("<|reserved_token_%d|>", id);
        ok = len || add_control(t, id, name, true, err);
        free(name);
    }
    return ok;
}

/* The pattern is in no file, so another family's ranks would load and give wrong ids. */
static bool check_class(const json_t *config, const char *path, kaon_error *err) {
    const char *name = json_string_value(json_member(config, "tokenizer_class"));
    return (name && strcmp(name, KIMI_CLASS) == 0) ||
           refuse(err, "%s: tokenizer_class is %s, but a tiktoken.model is supported only for Kimi's %s",
                  path, name ? name : "not given", KIMI_CLASS);
}

bool tiktoken_load(tokenizer *t, const char *folder, kaon_error *err) {
    char *path = xsprintf("%s/tokenizer_config.json", folder);
    json_t *config = json_read_object(path, err);
    bool ok = config && check_class(config, path, err) && load_ranks(&t->vocabulary, folder, err);
    if (ok) {
        t->base_size = t->vocabulary.size;
        t->slices_text = true;
        t->bpe = bpe_by_rank(&t->vocabulary);
        t->pretokenizer = pretokenizer_of_pattern(KIMI_PATTERN, err);
        ok = t->pretokenizer && (add_controls(t, json_member(config, "added_tokens_decoder"), err) ||
                                 refuse_within(err, "%s: added_tokens_decoder", path));
    }
    json_decref(config);
    free(path);
    return ok;
}

bool tiktoken_next_slice(tiktoken_slice *slice, const char *text, size_t len) {
    slice->start = slice->end;
    slice->n_chars %= MAX_SLICE_CHARS;
    if (len <= MAX_RUN_CHARS)
        slice->end = len;
    bool in_spaces = false;
    for (int32_t run = 0; slice->end < len && slice->n_chars < MAX_SLICE_CHARS; slice->n_chars++) {
        size_t next = slice->end;
        bool is_space = unicode_is_python_space(utf8_next(text, &next));
        run = is_space == in_spaces ? run + 1 : 1;
        if (run > MAX_RUN_CHARS)
            break;
        in_spaces = is_space;
        slice->end = next;
    }
    return slice->end > slice->start;
}
