/* Python's case mappings, from utf8proc's tables. */
#include "text/jinja/origin.h"
#include "text/jinja/strings.h"

#include <string.h>
#include <utf8proc.h>

enum {
    DOTTED_I = 0x130,
    DOT_ABOVE = 0x307,
    IOTA_BELOW = 0x345,
    CAPITAL_SIGMA = 0x3a3,
    SMALL_IOTA = 0x3b9,
    FINAL_SIGMA = 0x3c2,
};

static bool is_lower(int32_t c) {
    return utf8proc_category(c) == UTF8PROC_CATEGORY_LL || utf8proc_islower(c);
}

static bool is_upper(int32_t c) {
    return utf8proc_category(c) == UTF8PROC_CATEGORY_LU || utf8proc_isupper(c);
}

static bool is_cased(int32_t c) {
    return is_lower(c) || is_upper(c) || utf8proc_category(c) == UTF8PROC_CATEGORY_LT;
}

static bool is_case_ignorable(int32_t c) {
    utf8proc_category_t category = utf8proc_category(c);
    return category == UTF8PROC_CATEGORY_MN || category == UTF8PROC_CATEGORY_ME ||
           category == UTF8PROC_CATEGORY_CF || category == UTF8PROC_CATEGORY_LM ||
           category == UTF8PROC_CATEGORY_SK || c == '\'' || c == '.' || c == ':' || c == 0xb7 || c == 0x2019;
}

static bool has_cased_neighbour(run *r, value s, size_t at, string_side side) {
    while (side == SIDE_LEFT ? at > 0 : at < s.len) {
        run_charge(r, 1);
        int32_t c = side == SIDE_LEFT ? utf8_previous(s.text, &at) : utf8_next(s.text, &at);
        if (!is_case_ignorable(c))
            return is_cased(c);
    }
    return false;
}

static void write_lower(run *r, value s, size_t start, size_t end, int32_t c) {
    bool ends_word = c == CAPITAL_SIGMA && has_cased_neighbour(r, s, start, SIDE_LEFT) &&
                     !has_cased_neighbour(r, s, end, SIDE_RIGHT);
    write_char(r, ends_word ? FINAL_SIGMA : utf8proc_tolower(c));
    if (c == DOTTED_I)
        write_char(r, DOT_ABOVE);
}

/* utf8proc maps one character to one. A letter whose capital is several, like ß, also folds to several. */
static void write_upper(run *r, int32_t c, bool as_title) {
    int32_t folded[4];
    int boundary = 0;
    utf8proc_ssize_t n = utf8proc_decompose_char(c, folded, 4, UTF8PROC_CASEFOLD, &boundary);
    utf8proc_category_t own = utf8proc_category(c), title = utf8proc_category(utf8proc_totitle(c));
    if (n < 2 || n > 4 || own == UTF8PROC_CATEGORY_LU || (as_title && title == UTF8PROC_CATEGORY_LT)) {
        write_char(r, as_title ? utf8proc_totitle(c) : utf8proc_toupper(c));
        return;
    }
    if (as_title && folded[n - 1] == SMALL_IOTA)
        folded[n - 1] = IOTA_BELOW;
    for (utf8proc_ssize_t i = 0; i < n; i++)
        write_char(r, as_title && i > 0 && is_cased(folded[0]) ? folded[i] : utf8proc_toupper(folded[i]));
}

static bool starts_word(letter_case wanted, bool is_first, int32_t previous) {
    if (wanted == CASE_LOWER || wanted == CASE_UPPER)
        return wanted == CASE_UPPER;
    if (is_first || wanted == CASE_CAPITALIZE)
        return is_first;
    if (wanted == CASE_TITLE)
        return !is_cased(previous);
    return unicode_is_python_space(previous) ||
           (previous > 0 && previous < 0x80 && strchr("-({[<", previous));
}

value string_recase(run *r, value s, letter_case wanted) {
    size_t mark = r->text->len;
    int32_t previous = 0;
    for (size_t at = 0; at < s.len;) {
        size_t start = at, written = r->text->len;
        int32_t c = utf8_next(s.text, &at);
        if (starts_word(wanted, start == 0, previous))
            write_upper(r, c, wanted == CASE_CAPITALIZE || wanted == CASE_TITLE);
        else
            write_lower(r, s, start, at, c);
        origin_inherit(r, written, s, start);
        previous = c;
    }
    value result = string_take(r, mark);
    result.is_markup = s.is_markup;
    return result;
}

bool string_has_case(run *r, value s, letter_case wanted) {
    run_charge(r, s.len);
    bool found = false;
    for (size_t at = 0; at < s.len;) {
        int32_t c = utf8_next(s.text, &at);
        if (wanted == CASE_LOWER ? is_lower(c) : is_upper(c))
            found = true;
        else if (is_cased(c))
            return false;
    }
    return found;
}
