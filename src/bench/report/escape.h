/* Text from result files stays text. */
#pragma once
#include "base/buffer.h"

/* Line breaks and tabs become spaces. Other controls, changes of direction and bytes that are not UTF-8 are
 * spelled out, as in \u001b and \xff. */
void put_visible(buffer *out, const char *text);
/* printf for HTML and SVG: every %s is made visible and escaped. It also knows %d, %f with a precision, and
 * %%. */
void put_markup(buffer *out, const char *format, ...) PRINTF_LIKE(2);
/* A quoted cell, with an apostrophe before what a spreadsheet would take for a formula. */
void put_csv_text(buffer *out, const char *text);

/* The bytes at the start of visible text that fill at most `columns` of a terminal. */
size_t bytes_within_columns(const char *visible, int columns);
