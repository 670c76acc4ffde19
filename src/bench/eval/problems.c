#include "bench/eval/problems.h"

#include "base/file.h"
#include "base/json.h"
#include "base/memory.h"
#include "bench/eval/answers.h"
#include "bench/text_lines.h"

#include <string.h>

static bool read_text(const json_t *row, const char *key, const char **text, kaon_error *err) {
    return json_get_string(row, key, text, err) &&
           ((*text && (*text)[strspn(*text, " \t\r\n")]) || refuse(err, "\"%s\" is missing or empty", key));
}

/* No reply could match any other reference, so it would lower the score unnoticed. */
static bool read_reference(problem *p, kaon_error *err) {
    size_t len = strlen(p->answer);
    while (len && strchr(" \t\r\n", p->answer[len - 1]))
        len--;
    char *trimmed = xsprintf("%.*s", (int)len, p->answer);
    p->reference = answer_normalise(trimmed);
    free(trimmed);
    const char *digits = p->reference + (p->reference[0] == '-');
    return (strpbrk(digits, "0123456789") && !digits[strspn(digits, "0123456789.")]) ||
           refuse(err, "\"answer\" must end with \"#### \" and a number");
}

static bool add_row(problem_set *set, const json_t *row, int line, kaon_error *err) {
    const char *question = NULL, *answer = NULL;
    if (!json_is_object(row))
        return refuse(err, "each line must hold an object, not %s", json_kind(row));
    if (!read_text(row, "question", &question, err) || !read_text(row, "answer", &answer, err))
        return false;
    if (set->n == set->capacity) {
        set->capacity = 2 * set->capacity + 64;
        set->items = xrealloc(set->items, (size_t)set->capacity * sizeof *set->items);
    }
    problem *p = &set->items[set->n++];
    *p = (problem){.question = xstrdup(question), .answer = xstrdup(answer), .line = line};
    return read_reference(p, err);
}

static bool add_line(problem_set *set, const char *text, size_t len, int line, kaon_error *err) {
    json_error_t cause;
    json_t *row = json_loadb(text, len, JSON_DECODE_ANY | JSON_ALLOW_NUL | JSON_REJECT_DUPLICATES, &cause);
    bool ok =
        row ? add_row(set, row, line, err)
            : refuse(err, "each line must be one JSON object: %s (column %d)", cause.text, cause.column);
    json_decref(row);
    return ok || refuse_within(err, "%s:%d", set->path, line);
}

static bool add_lines(problem_set *set, const buffer *text, kaon_error *err) {
    if (memchr(text->data, 0, text->len))
        return refuse(err, "%s is UTF-16 or binary; save it as JSON lines in UTF-8", set->path);
    for (text_line line = {0}; text_line_next(&line, text);)
        if (!add_line(set, line.text, line.len, line.number, err))
            return false;
    return set->n || refuse(err, "%s holds no questions", set->path);
}

bool problems_read(problem_set *set, const char *path, kaon_error *err) {
    set->path = xstrdup(path);
    buffer text = {0};
    bool ok = file_read(&text, path, err) && add_lines(set, &text, err);
    buffer_free(&text);
    return ok;
}

void problems_free(problem_set *set) {
    for (int32_t i = 0; i < set->n; i++) {
        free(set->items[i].question);
        free(set->items[i].answer);
        free(set->items[i].reference);
    }
    free(set->items);
    free(set->path);
}

bool problem_equals(const problem *a, const problem *b) {
    return strcmp(a->question, b->question) == 0 && strcmp(a->answer, b->answer) == 0;
}
