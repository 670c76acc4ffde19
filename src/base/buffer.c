#include "base/buffer.h"

#include "base/memory.h"
#include "base/numbers.h"

#include <assert.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

static void reserve(buffer *b, size_t more) {
    if (b->data && b->len + more < b->capacity)
        return;
    b->capacity = (b->len + more) * 3 / 2 + 64;
    b->data = xrealloc(b->data, b->capacity);
}

void buffer_append(buffer *b, const void *bytes, size_t len) {
    reserve(b, len);
    if (len)
        memcpy(b->data + b->len, bytes, len);
    b->len += len;
    b->data[b->len] = 0;
}

void buffer_puts(buffer *b, const char *text) {
    buffer_append(b, text, strlen(text));
}

void buffer_putc(buffer *b, char c) {
    buffer_append(b, &c, 1);
}

void buffer_printf(buffer *b, const char *format, ...) {
    va_list args, again;
    va_start(args, format);
    va_copy(again, args);
    size_t len = (size_t)max_int(vsnprintf(NULL, 0, format, args), 0);
    reserve(b, len);
    vsnprintf(b->data + b->len, len + 1, format, again);
    b->len += len;
    va_end(again);
    va_end(args);
}

void buffer_truncate(buffer *b, size_t len) {
    assert(len <= b->len);
    b->len = len;
    if (b->data)
        b->data[len] = 0;
}

void buffer_free(buffer *b) {
    free(b->data);
    *b = (buffer){0};
}

void token_list_append(token_list *list, const int32_t *ids, int32_t n) {
    int64_t needed = (int64_t)list->n + n;
    assert(needed <= INT32_MAX);
    if (!list->ids || needed > list->capacity) {
        list->capacity = (int32_t)min_i64(needed * 3 / 2 + 16, INT32_MAX);
        list->ids = xrealloc(list->ids, (size_t)list->capacity * sizeof *ids);
    }
    if (n)
        memcpy(list->ids + list->n, ids, (size_t)n * sizeof *ids);
    list->n += n;
}

void token_list_push(token_list *list, int32_t id) {
    token_list_append(list, &id, 1);
}

bool token_list_has(const token_list *list, int32_t id) {
    for (int32_t i = 0; i < list->n; i++)
        if (list->ids[i] == id)
            return true;
    return false;
}

void token_list_free(token_list *list) {
    free(list->ids);
    *list = (token_list){0};
}
