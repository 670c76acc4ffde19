/* Python's str() and repr(). */
#include "text/jinja/origin.h"
#include "text/jinja/strings.h"
#include "text/jinja/writers.h"

#include <float.h>
#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <utf8proc.h>

/* digits * 10^exponent. It has no decimal point, so the locale plays no part. */
typedef struct {
    uint64_t digits;
    int exponent;
} decimal;

static decimal round_to_digits(double x, int n_digits) {
    char text[40];
    snprintf(text, sizeof text, "%.*e", n_digits - 1, x);
    decimal d = {0};
    const char *at = text;
    for (; *at != 'e'; at++)
        if (*at >= '0' && *at <= '9')
            d.digits = d.digits * 10 + (uint64_t)(*at - '0');
    d.exponent = (int)strtol(at + 1, NULL, 10) - (n_digits - 1);
    return d;
}

static bool reads_back(decimal d, double x) {
    char text[40];
    snprintf(text, sizeof text, "%" PRIu64 "e%d", d.digits, d.exponent);
    return strtod(text, NULL) == x;
}

static decimal shortest_decimal(double x) {
    for (int n_digits = x < DBL_MIN ? 1 : DBL_DIG; n_digits < DBL_DECIMAL_DIG; n_digits++) {
        decimal nearest = round_to_digits(x, n_digits), above = {nearest.digits + 1, nearest.exponent};
        if (reads_back(nearest, x))
            return nearest;
        /* Floats lie twice as far apart above a power of two, so there the farther decimal can be the one. */
        if (reads_back(above, x))
            return above;
    }
    return round_to_digits(x, DBL_DECIMAL_DIG);
}

static void write_float(run *r, double x) {
    static const char zeros[] = "0000000000000000";
    if (signbit(x) && !isnan(x))
        run_puts(r, "-");
    if (!isfinite(x) || x == 0) {
        run_puts(r, isnan(x) ? "nan" : x == 0 ? "0.0" : "inf");
        return;
    }
    run_charge(r, 100);
    decimal d = shortest_decimal(fabs(x));
    for (; d.digits % 10 == 0; d.digits /= 10)
        d.exponent++;
    char digits[24];
    int n = snprintf(digits, sizeof digits, "%" PRIu64, d.digits), point = n + d.exponent;
    if (point > 16 || point < -3)
        run_printf(r, "%c%s%se%+03d", digits[0], n > 1 ? "." : "", digits + 1, point - 1);
    else if (point <= 0)
        run_printf(r, "0.%.*s%s", -point, zeros, digits);
    else if (point >= n)
        run_printf(r, "%s%.*s.0", digits, point - n, zeros);
    else
        run_printf(r, "%.*s.%s", point, digits, digits + point);
}

static bool is_printable(int32_t c) {
    utf8proc_category_t category = utf8proc_category(c);
    return c == ' ' || (category != UTF8PROC_CATEGORY_CN && category < UTF8PROC_CATEGORY_ZS);
}

void write_char_escape(run *r, int32_t c) {
    run_printf(r, c < 0x100 ? "\\x%02x" : c < 0x10000 ? "\\u%04x" : "\\U%08x", (unsigned)c);
}

static void write_quoted(run *r, value s) {
    char quote = memchr(s.text, '\'', s.len) && !memchr(s.text, '"', s.len) ? '"' : '\'';
    write_char(r, quote);
    for (size_t at = 0; at < s.len;) {
        size_t start = at;
        int32_t c = utf8_next(s.text, &at);
        if (c == quote || c == '\\')
            run_printf(r, "\\%c", c);
        else if (c == '\n' || c == '\r' || c == '\t')
            run_puts(r, c == '\n' ? "\\n" : c == '\r' ? "\\r" : "\\t");
        else if (is_printable(c))
            write_text(r, string_part(s, start, at));
        else
            write_char_escape(r, c);
    }
    write_char(r, quote);
}

static void write_items(run *r, value v) {
    run_puts(r, v.kind == VALUE_LIST ? "[" : "(");
    for (uint32_t i = 0; i < v.len; i++) {
        run_puts(r, i ? ", " : "");
        write_repr(r, v.items[i]);
    }
    run_puts(r, v.kind == VALUE_LIST ? "]" : v.len == 1 ? ",)" : ")");
}

static void write_entries(run *r, value v) {
    run_puts(r, v.kind == VALUE_DICT ? "{" : "<Namespace {");
    for (uint32_t i = 0; i < v.dict->n; i++) {
        run_puts(r, i ? ", " : "");
        write_repr(r, v.dict->entries[i].key);
        run_puts(r, ": ");
        write_repr(r, v.dict->entries[i].item);
    }
    run_puts(r, v.kind == VALUE_DICT ? "}" : "}>");
}

void write_repr(run *r, value v) {
    run_enter(r);
    switch (v.kind) {
    case VALUE_UNDEFINED:
        run_puts(r, "Undefined");
        break;
    case VALUE_NONE:
        run_puts(r, "None");
        break;
    case VALUE_BOOL:
        run_puts(r, v.integer ? "True" : "False");
        break;
    case VALUE_INT:
        run_printf(r, "%" PRId64, v.integer);
        break;
    case VALUE_FLOAT:
        write_float(r, v.real);
        break;
    case VALUE_STRING:
        run_puts(r, v.is_markup ? "Markup(" : "");
        write_quoted(r, v);
        run_puts(r, v.is_markup ? ")" : "");
        break;
    case VALUE_LIST:
    case VALUE_TUPLE:
        write_items(r, v);
        break;
    case VALUE_DICT:
    case VALUE_NAMESPACE:
        write_entries(r, v);
        break;
    default:
        /* Python prints most of these with their address, which no prompt can mean. */
        value_reject(r, v, "print");
    }
    run_leave(r);
}

void write_str(run *r, value v) {
    if (v.kind == VALUE_STRING)
        write_text(r, v);
    else if (v.kind != VALUE_UNDEFINED)
        write_repr(r, v);
}

value value_to_string(run *r, value v) {
    if (v.kind == VALUE_STRING)
        return v;
    size_t mark = r->text->len;
    write_str(r, v);
    return string_take(r, mark);
}
