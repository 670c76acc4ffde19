/* The plain fields of Python's two ways to format. Widths and precisions are refused. */
#include "text/jinja/origin.h"
#include "text/jinja/strings.h"
#include "text/jinja/writers.h"

#include <string.h>

static value next_argument(run *r, value arguments, uint32_t *n_used) {
    if (*n_used >= arguments.len)
        run_fail(r, "the format string has more fields than arguments");
    return arguments.items[(*n_used)++];
}

static void write_conversion(run *r, char letter, value argument) {
    if (letter == 's')
        write_str(r, argument);
    else if (letter == 'r')
        write_repr(r, argument);
    else if (letter == 'd' || letter == 'i')
        write_repr(r, value_int(value_need_int(r, argument)));
    else
        run_fail(r, "of the %% formats only %%s, %%r, %%d and %%%% are supported");
}

value format_percent(run *r, value format, value arguments) {
    value only = arguments;
    if (arguments.kind != VALUE_TUPLE)
        arguments = (value){.kind = VALUE_TUPLE, .len = 1, .items = &only};
    size_t mark = r->text->len;
    uint32_t n_used = 0;
    for (uint32_t at = 0; at < format.len; at++) {
        bool is_field = format.text[at] == '%';
        if (is_field && ++at == format.len)
            run_fail(r, "the format string ends in %%");
        if (is_field && format.text[at] != '%')
            write_conversion(r, format.text[at], next_argument(r, arguments, &n_used));
        else
            write_text(r, string_part(format, at, at + 1));
    }
    if (n_used < arguments.len)
        run_fail(r, "the format string has fewer fields than arguments");
    return string_take(r, mark);
}

static value field_value(run *r, value field, value arguments, const dict *keywords, uint32_t *n_used) {
    if (!field.len)
        return next_argument(r, arguments, n_used);
    if (field.len == 1 && field.text[0] >= '0' && field.text[0] <= '9')
        return next_argument(r, arguments, &(uint32_t){(uint32_t)(field.text[0] - '0')});
    value found = keywords ? dict_get(r, keywords, field) : (value){.kind = VALUE_ABSENT};
    if (found.kind == VALUE_ABSENT)
        run_fail(r, "the format field {%.*s} is not supported or has no argument", QUOTED(field));
    return found;
}

value format_braces(run *r, value format, value arguments, const dict *keywords) {
    size_t mark = r->text->len;
    uint32_t n_used = 0;
    for (size_t at = 0; at < format.len; at++) {
        char c = format.text[at];
        bool is_brace = c == '{' || c == '}';
        if (!is_brace || (at + 1 < format.len && format.text[at + 1] == c)) {
            write_text(r, string_part(format, at, at + 1));
            at += is_brace;
            continue;
        }
        int64_t end = c == '{' ? string_find(r, format, value_literal("}"), at) : -1;
        if (end < 0)
            run_fail(r, "the format string has a single '%c'", c);
        write_str(r, field_value(r, string_part(format, at + 1, (size_t)end), arguments, keywords, &n_used));
        at = (size_t)end;
    }
    return string_take(r, mark);
}
