#include "bench/report/escape.h"

#include <assert.h>
#include <stdarg.h>
#include <string.h>
#include <utf8proc.h>

static int next_code_point(const char *text, int32_t *code_point) {
    return (int)utf8proc_iterate((const uint8_t *)text, (ssize_t)strnlen(text, 4), code_point);
}

static bool steers_display(int32_t c) {
    bool sets_direction = (c >= 0x202a && c <= 0x202e) || (c >= 0x2066 && c <= 0x2069);
    return sets_direction || c == 0x2028 || c == 0x2029 || utf8proc_category(c) == UTF8PROC_CATEGORY_CC;
}

void put_visible(buffer *out, const char *text) {
    buffer_puts(out, "");
    while (*text) {
        int32_t c;
        int len = next_code_point(text, &c);
        if (len <= 0)
            buffer_printf(out, "\\x%02x", (unsigned char)*text);
        else if (c == '\n' || c == '\r' || c == '\t')
            buffer_putc(out, ' ');
        else if (steers_display(c))
            buffer_printf(out, "\\u%04x", c);
        else
            buffer_append(out, text, len);
        text += len > 0 ? len : 1;
    }
}

static void put_html_text(buffer *out, const char *text) {
    buffer visible = {0};
    put_visible(&visible, text);
    for (const char *c = visible.data; *c; c++) {
        if (strchr("<>&\"'", *c))
            buffer_printf(out, "&#%d;", *c);
        else
            buffer_putc(out, *c);
    }
    buffer_free(&visible);
}

void put_markup(buffer *out, const char *format, ...) {
    va_list args;
    va_start(args, format);
    for (const char *at = format; *at; at++) {
        if (*at != '%' || *++at == '%') {
            buffer_putc(out, *at);
        } else if (*at == 's') {
            put_html_text(out, va_arg(args, const char *));
        } else if (*at == 'd') {
            buffer_printf(out, "%d", va_arg(args, int));
        } else {
            assert(at[0] == '.' && at[2] == 'f');
            buffer_printf(out, "%.*f", at[1] - '0', va_arg(args, double));
            at += 2;
        }
    }
    va_end(args);
}

void put_csv_text(buffer *out, const char *text) {
    buffer visible = {0};
    put_visible(&visible, text);
    char first = visible.data[strspn(visible.data, " ")];
    buffer_puts(out, first && strchr("=+-@", first) ? "\"'" : "\"");
    for (const char *c = visible.data; *c; c++) {
        if (*c == '"')
            buffer_putc(out, '"');
        buffer_putc(out, *c);
    }
    buffer_putc(out, '"');
    buffer_free(&visible);
}

size_t bytes_within_columns(const char *visible, int columns) {
    size_t bytes = 0;
    while (visible[bytes]) {
        int32_t c;
        int len = next_code_point(visible + bytes, &c);
        assert(len > 0);
        columns -= utf8proc_charwidth(c);
        if (columns < 0)
            break;
        bytes += len;
    }
    return bytes;
}
