/* A growing list of parts with their bytes. A zeroed one is empty and ready. */
#pragma once
#include "text/reply.h"

typedef struct {
    buffer bytes;
    reply_part *items;
    int32_t n, capacity;
} reply_parts;

/* Makes a part of the bytes that were appended since the last one, or lengthens that if it is of their kind.
 */
void reply_parts_mark(reply_parts *parts, part_kind kind);
void reply_parts_add(reply_parts *parts, part_kind kind, const char *bytes, size_t len);
void reply_parts_clear(reply_parts *parts);
void reply_parts_free(reply_parts *parts);
