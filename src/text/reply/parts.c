#include "text/reply/parts.h"

#include "base/memory.h"

static void push(reply_parts *parts, reply_part part) {
    if (!parts->items || parts->n == parts->capacity) {
        parts->capacity = parts->capacity * 2 + 4;
        parts->items = xrealloc(parts->items, (size_t)parts->capacity * sizeof *parts->items);
    }
    parts->items[parts->n++] = part;
}

void reply_parts_mark(reply_parts *parts, part_kind kind) {
    reply_part *last = parts->n ? &parts->items[parts->n - 1] : NULL;
    size_t at = last ? last->at + last->len : 0;
    size_t len = parts->bytes.len - at;
    if (last && last->kind == kind && kind != PART_CALL && kind != PART_CALL_END)
        last->len += len;
    else if (len || kind == PART_CALL_END)
        push(parts, (reply_part){kind, at, len});
}

void reply_parts_add(reply_parts *parts, part_kind kind, const char *bytes, size_t len) {
    buffer_append(&parts->bytes, bytes, len);
    reply_parts_mark(parts, kind);
}

void reply_parts_clear(reply_parts *parts) {
    buffer_truncate(&parts->bytes, 0);
    parts->n = 0;
}

void reply_parts_free(reply_parts *parts) {
    buffer_free(&parts->bytes);
    free(parts->items);
    *parts = (reply_parts){0};
}
