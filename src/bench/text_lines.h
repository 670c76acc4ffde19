/* The lines of a user's text file, however it was saved. */
#pragma once
#include "base/buffer.h"

typedef struct {
    const char *text; /* not terminated */
    size_t len;
    int number;  /* from 1 */
    size_t next; /* private */
} text_line;

/* Moves a line that starts zeroed to the next that is not blank, and is false at the end. Lines end with LF,
 * CRLF or CR. A byte-order mark is dropped from any of them, since joined files have one at each joint. */
bool text_line_next(text_line *line, const buffer *file);
