#include "text/jinja/origin.h"

#include <string.h>

static bool is_mixed(value s) {
    return s.origin >= ORIGIN_MIXED;
}

static char *marks_of(value mixed) {
    return (char *)mixed.text + ((size_t)1 << mixed.origin);
}

static void store_marks(char *marks, value from, size_t n) {
    if (is_mixed(from))
        memcpy(marks, marks_of(from), n);
    else
        memset(marks, from.origin, n);
}

uint8_t origin_of_both(value left, value right) {
    if (left.kind != VALUE_STRING)
        return ORIGIN_TEMPLATE;
    if (is_mixed(left) || left.origin == right.origin)
        return left.origin;
    return left.len ? ORIGIN_MIXED : right.origin;
}

value origin_alloc(run *r, size_t bytes, uint8_t origin) {
    /* Past the limit nothing is allocated, and the distance must not overflow. */
    if (origin >= ORIGIN_MIXED && bytes <= r->max_memory_bytes) {
        for (origin = ORIGIN_MIXED; (size_t)1 << origin < bytes;)
            origin++;
        bytes += (size_t)1 << origin;
    }
    return (value){.kind = VALUE_STRING, .origin = origin, .text = run_alloc(r, bytes, 1)};
}

void origin_copy(value room, size_t at, value from, size_t bytes) {
    memcpy((char *)room.text + at, from.text, bytes);
    if (is_mixed(room))
        store_marks(marks_of(room) + at, from, bytes);
}

/* Makes the marks as long as the output, and leaves those from `start` on to the caller. */
static char *extend_marks(run *r, size_t start) {
    buffer *marks = &r->quotes->marks;
    size_t known = marks->len;
    buffer_append(marks, r->text->data + known, r->text->len - known);
    memset(marks->data + known, ORIGIN_TEMPLATE, start - known);
    return marks->data + start;
}

void write_text(run *r, value s) {
    size_t start = r->text->len;
    run_write(r, s.text, s.len);
    if (s.origin != ORIGIN_TEMPLATE && s.len)
        store_marks(extend_marks(r, start), s, s.len);
}

void origin_inherit(run *r, size_t mark, value s, size_t at) {
    if (is_mixed(s) ? marks_of(s)[at] : s.origin)
        memset(extend_marks(r, mark), ORIGIN_QUOTED, r->text->len - mark);
}

value origin_take(run *r, size_t mark) {
    size_t len = r->text->len - mark;
    uint8_t origin = ORIGIN_TEMPLATE;
    buffer *marks = r->quotes && r->quotes->marks.len > mark ? &r->quotes->marks : NULL;
    if (marks) {
        extend_marks(r, r->text->len);
        origin = memchr(marks->data + mark, ORIGIN_TEMPLATE, len) ? ORIGIN_MIXED : ORIGIN_QUOTED;
    }
    value s = origin_alloc(r, len, origin);
    s.len = (uint32_t)len;
    if (marks && is_mixed(s))
        memcpy(marks_of(s), marks->data + mark, len);
    if (marks)
        buffer_truncate(marks, mark);
    return s;
}

void origin_finish(run *r) {
    if (r->quotes->marks.len > r->text->len)
        buffer_truncate(&r->quotes->marks, r->text->len);
    extend_marks(r, r->text->len);
}

static json_t *find_trust(const jinja_quotes *q, const json_t *json) {
    uintptr_t address = (uintptr_t)json;
    return json_object_getn(q->trusted, (const char *)&address, sizeof address);
}

static void set_trust(jinja_quotes *q, const json_t *json, json_t *trust) {
    uintptr_t address = (uintptr_t)json;
    if (!q->trusted)
        q->trusted = json_object();
    json_object_setn_new_nocheck(q->trusted, (const char *)&address, sizeof address, trust);
}

void jinja_trust(jinja_quotes *q, const json_t *json) {
    set_trust(q, json, json_true());
}

void jinja_trust_span(jinja_quotes *q, const json_t *string, size_t start, size_t end) {
    if (!find_trust(q, string))
        set_trust(q, string, json_array());
    json_t *spans = find_trust(q, string);
    json_array_append_new(spans, json_integer((json_int_t)start));
    json_array_append_new(spans, json_integer((json_int_t)end));
}

void jinja_quotes_free(jinja_quotes *q) {
    buffer_free(&q->marks);
    json_decref(q->trusted);
    q->trusted = NULL;
}

const json_t *origin_trust(const run *r, const json_t *json) {
    return r->quotes ? find_trust(r->quotes, json) : NULL;
}

value origin_with_trusted(run *r, value s, const json_t *spans) {
    value copy = origin_alloc(r, s.len, ORIGIN_MIXED);
    origin_copy(copy, 0, s, s.len);
    copy.len = s.len;
    for (size_t i = 0; i < json_array_size(spans); i += 2) {
        json_int_t start = json_integer_value(json_array_get(spans, i));
        json_int_t end = json_integer_value(json_array_get(spans, i + 1));
        memset(marks_of(copy) + start, ORIGIN_TEMPLATE, (size_t)(end - start));
    }
    return copy;
}

bool origin_hides(run *r, value found, value wanted) {
    if (found.origin == ORIGIN_TEMPLATE || wanted.origin != ORIGIN_TEMPLATE || !r->quotes->tokenizer)
        return false;
    run_charge(r, found.len);
    for (control_span span = {0}; tokenizer_next_control(r->quotes->tokenizer, found.text, found.len, &span);)
        if (!is_mixed(found) || memchr(marks_of(found) + span.start, ORIGIN_QUOTED, span.end - span.start))
            return true;
    return false;
}
