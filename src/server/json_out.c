#include "server/json_out.h"

#include "text/unicode.h"

#include <math.h>
#include <stdio.h>
#include <string.h>

bool is_utf8(const char *text, size_t len) {
    return utf8_valid_prefix(text, len) == len;
}

/* JSON allows these raw, but clients that split a stream with Python's splitlines would break at them. */
static int unicode_line_break(const unsigned char *at, size_t left) {
    if (left >= 2 && at[0] == 0xc2 && at[1] == 0x85)
        return 0x85;
    if (left >= 3 && at[0] == 0xe2 && at[1] == 0x80 && (at[2] == 0xa8 || at[2] == 0xa9))
        return 0x2000 | (at[2] & 0x3f);
    return 0;
}

void put_json_characters(buffer *out, const char *text, size_t len) {
    for (size_t i = 0; i < len; i++) {
        const unsigned char *at = (const unsigned char *)text + i;
        int line_break = unicode_line_break(at, len - i);
        if (line_break) {
            buffer_printf(out, "\\u%04x", line_break);
            i += line_break < 0x800 ? 1 : 2;
        } else if (*at == '\n') {
            buffer_puts(out, "\\n");
        } else if (*at < ' ') {
            buffer_printf(out, "\\u%04x", *at);
        } else {
            if (*at == '"' || *at == '\\')
                buffer_putc(out, '\\');
            buffer_putc(out, text[i]);
        }
    }
}

void put_json_string(buffer *out, const char *text, size_t len) {
    buffer_putc(out, '"');
    put_json_characters(out, text, len);
    buffer_putc(out, '"');
}

void put_json_text(buffer *out, const char *text) {
    if (text)
        put_json_string(out, text, strlen(text));
    else
        buffer_puts(out, "null");
}

void put_json_logprob(buffer *out, float logprob) {
    char digits[32];
    snprintf(digits, sizeof digits, "%.9g", isfinite(logprob) ? logprob : -9999.0);
    buffer_puts(out, digits);
    if (!strpbrk(digits, ".e"))
        buffer_puts(out, ".0");
}

void put_json_ids(buffer *out, const int32_t *ids, int32_t n) {
    buffer_putc(out, '[');
    for (int32_t i = 0; i < n; i++)
        buffer_printf(out, "%s%d", i ? "," : "", ids[i]);
    buffer_putc(out, ']');
}

void put_json_comma(buffer *items) {
    if (items->len)
        buffer_putc(items, ',');
}

void put_json_list(buffer *out, const char *key, const buffer *items) {
    buffer_printf(out, "\"%s\":[", key);
    buffer_append(out, items->data, items->len);
    buffer_putc(out, ']');
}
