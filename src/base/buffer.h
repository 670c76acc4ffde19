/* Growing arrays. A zeroed one is empty and ready. */
#pragma once
#include "base/error.h"

typedef struct {
    char *data; /* NUL-terminated once anything has been appended; may hold NULs too */
    size_t len, capacity;
} buffer;

void buffer_append(buffer *b, const void *bytes, size_t len);
void buffer_puts(buffer *b, const char *text);
void buffer_putc(buffer *b, char c);
void buffer_printf(buffer *b, const char *format, ...) PRINTF_LIKE(2);
void buffer_truncate(buffer *b, size_t len);
void buffer_free(buffer *b);

typedef struct {
    int32_t *ids;
    int32_t n, capacity;
} token_list;

void token_list_append(token_list *list, const int32_t *ids, int32_t n);
void token_list_push(token_list *list, int32_t id);
bool token_list_has(const token_list *list, int32_t id);
void token_list_free(token_list *list);
