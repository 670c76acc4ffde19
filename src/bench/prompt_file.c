#include "bench/prompt_file.h"

#include "base/file.h"
#include "base/log.h"
#include "bench/text_lines.h"

#include <string.h>

static const char BLANKS[] = " \t\r\n";

typedef struct {
    json_t *prompts;
    bool is_json;
    int n_with_later_turns;
} reader;

static bool set_text(json_t *prompt, json_t *text, const char *what, kaon_error *err) {
    if (!json_is_string(text))
        return refuse(err, "%s must be a string, not %s", what, json_kind(text));
    if (!json_string_length(text))
        return refuse(err, "%s is empty", what);
    json_object_set(prompt, "text", text);
    json_object_set_new(prompt, "messages", json_pack("[{ss sO}]", "role", "user", "content", text));
    return true;
}

static bool read_object(reader *r, json_t *prompt, const json_t *row, kaon_error *err) {
    if (!json_is_object(row))
        return refuse(err, "each line must be a JSON object, not %s", json_kind(row));
    json_t *text = json_member(row, "prompt"), *messages = json_member(row, "messages");
    json_t *turns = json_member(row, "turns"), *tools = json_member(row, "tools");
    if (!!text + !!messages + !!turns != 1)
        return refuse(err, "the object must have exactly one of \"prompt\", \"messages\" and \"turns\"");
    if (tools)
        json_object_set(prompt, "tools", tools);
    if (text)
        return set_text(prompt, text, "\"prompt\"", err);
    if (!json_array_size(messages ? messages : turns))
        return refuse(err, "\"%s\" must be an array that is not empty", messages ? "messages" : "turns");
    if (messages)
        return json_object_set(prompt, "messages", messages) == 0;
    r->n_with_later_turns += json_array_size(turns) > 1;
    return set_text(prompt, json_array_get(turns, 0), "the first turn", err);
}

static bool read_line(reader *r, int number, const char *line, size_t len, kaon_error *err) {
    if (memchr(line, 0, len))
        return refuse(err, "it holds a NUL byte; the file must be UTF-8 text");
    json_t *prompt = json_pack("{si}", "line", number);
    json_array_append_new(r->prompts, prompt);
    json_error_t syntax;
    json_t *value = r->is_json ? json_loadb(line, len, JSON_DECODE_ANY | JSON_ALLOW_NUL, &syntax)
                               : json_stringn(line, len);
    if (!value)
        return r->is_json
                   ? refuse(err, "it is not one JSON object: %s, at column %d", syntax.text, syntax.column)
                   : refuse(err, "it is not valid UTF-8");
    bool ok = r->is_json ? read_object(r, prompt, value, err) : set_text(prompt, value, "it", err);
    json_decref(value);
    return ok;
}

/* An array of objects counts too, so that it is refused and not taken for text. */
static bool holds_json(const char *path, const char *text) {
    const char *extension = strrchr(path, '.');
    text += strspn(text, BLANKS);
    if (*text == '[')
        text += 1 + strspn(text + 1, BLANKS);
    return *text == '{' ||
           (extension && (strcasecmp(extension, ".jsonl") == 0 || strcasecmp(extension, ".json") == 0));
}

static bool read_lines(reader *r, const char *path, const buffer *file, kaon_error *err) {
    r->is_json = holds_json(path, file->data);
    for (text_line line = {0}; text_line_next(&line, file);)
        if (!read_line(r, line.number, line.text, line.len, err))
            return refuse_within(err, "%s, line %d", path, line.number);
    if (r->n_with_later_turns)
        log_warning("%d prompts have several turns; only the first of each is used", r->n_with_later_turns);
    return json_array_size(r->prompts) || refuse(err, "%s holds no prompt", path);
}

json_t *prompt_file_read(const char *path, kaon_error *err) {
    buffer file = {0};
    reader r = {.prompts = json_array()};
    bool ok = file_read_text(&file, path, err) && read_lines(&r, path, &file, err);
    buffer_free(&file);
    if (!ok)
        json_decref(r.prompts);
    return ok ? r.prompts : NULL;
}
