#include "text/grammar/pattern_tree.h"

#include "base/numbers.h"
#include "text/unicode.h"

#include <ctype.h>
#include <string.h>

enum { MAX_PATTERN_BYTES = 4096, MAX_GROUP_DEPTH = 64, MAX_REPEATS = 100000, NOT_ONE_CHAR = -1 };

/* After a failure it acts as if the text had ended. */
typedef struct {
    pattern_tree *tree;
    const char *text;
    size_t at, len;
    int depth;
    const char *problem;
    size_t problem_at;
} pattern_reader;

static int32_t fail(pattern_reader *r, const char *problem) {
    if (!r->problem) {
        r->problem = problem;
        r->problem_at = r->at;
    }
    r->at = r->len;
    return 0;
}

static int peek(const pattern_reader *r) {
    return r->at < r->len ? (uint8_t)r->text[r->at] : -1;
}

static bool take(pattern_reader *r, const char *word) {
    size_t len = strlen(word);
    bool found = r->len - r->at >= len && !memcmp(r->text + r->at, word, len);
    r->at += found ? len : 0;
    return found;
}

static int32_t take_char(pattern_reader *r) {
    return r->at < r->len ? utf8_next(r->text, &r->at) : fail(r, "it ends too early");
}

static int32_t add_term(pattern_reader *r, term_kind kind, int32_t left, int32_t right) {
    return APPEND(r->tree->terms, (pattern_term){.kind = kind, .left = left, .right = right});
}

static int32_t add_repeat(pattern_reader *r, int32_t term, int32_t min, int32_t max) {
    return APPEND(r->tree->terms, (pattern_term){.kind = TERM_REPEAT, .left = term, .min = min, .max = max});
}

static void add_range(pattern_reader *r, int32_t low, int32_t high) {
    if (low <= high)
        APPEND(r->tree->ranges, (char_range){low, high});
}

static int compare_ranges(const void *a, const void *b) {
    return ((const char_range *)a)->low - ((const char_range *)b)->low;
}

/* Replaces the ranges from `first` on by the characters that they lack. */
static void invert_ranges(pattern_reader *r, int32_t first) {
    int32_t end = r->tree->ranges.n, next = 0;
    if (end > first)
        qsort(r->tree->ranges.at + first, end - first, sizeof(char_range), compare_ranges);
    r->tree->ranges.n = first;
    for (int32_t i = first; i < end; i++) {
        char_range range = r->tree->ranges.at[i];
        add_range(r, next, range.low - 1);
        next = max_int(next, range.high + 1);
    }
    add_range(r, next, LAST_CHAR);
}

static bool add_named_class(pattern_reader *r, int letter) {
    static const struct {
        char letter;
        char_range ranges[11];
    } classes[] = {
        {'d', {{'0', '9'}}},
        {'w', {{'0', '9'}, {'A', 'Z'}, {'_', '_'}, {'a', 'z'}}},
        {'s',
         {{9, 13},
          {' ', ' '},
          {0xa0, 0xa0},
          {0x1680, 0x1680},
          {0x2000, 0x200a},
          {0x2028, 0x2029},
          {0x202f, 0x202f},
          {0x205f, 0x205f},
          {0x3000, 0x3000},
          {0xfeff, 0xfeff}}},
    };
    for (int i = 0; i < COUNT_OF(classes); i++) {
        if (classes[i].letter != (letter | 0x20))
            continue;
        int32_t first = r->tree->ranges.n;
        for (const char_range *range = classes[i].ranges; range->high; range++)
            add_range(r, range->low, range->high);
        if (letter != classes[i].letter)
            invert_ranges(r, first);
        return true;
    }
    return false;
}

static int32_t read_hex(pattern_reader *r, int n_digits) {
    int32_t value = 0;
    for (int i = 0; i < n_digits; i++, r->at++) {
        if (!isxdigit(peek(r)))
            return fail(r, "an escape lacks hexadecimal digits");
        value = 16 * value + (isdigit(peek(r)) ? peek(r) - '0' : (peek(r) | 0x20) - 'a' + 10);
    }
    return value >= 0xd800 && value < 0xe000 ? fail(r, "surrogates are not supported") : value;
}

/* A character, or NOT_ONE_CHAR after adding the ranges of a class such as \d. */
static int32_t read_char(pattern_reader *r) {
    static const char letters[] = "nrtfv", controls[] = "\n\r\t\f\v";
    if (!take(r, "\\"))
        return take_char(r);
    int32_t c = take_char(r);
    if (c > 127 || !isalnum(c))
        return c;
    if (c == 'x' || c == 'u')
        return read_hex(r, c == 'x' ? 2 : 4);
    if (c == '0' && !isdigit(peek(r)))
        return 0;
    if (strchr(letters, c))
        return controls[strchr(letters, c) - letters];
    return add_named_class(r, c) ? NOT_ONE_CHAR : fail(r, "this escape is not supported");
}

static void read_class(pattern_reader *r) {
    int32_t first = r->tree->ranges.n;
    bool inverted = take(r, "^");
    while (!r->problem && !take(r, "]")) {
        int32_t low = read_char(r), high = low;
        if (low == NOT_ONE_CHAR)
            continue;
        if (peek(r) == '-' && r->at + 1 < r->len && r->text[r->at + 1] != ']') {
            r->at++;
            if ((high = read_char(r)) < low)
                fail(r, "a range is out of order");
        }
        add_range(r, low, high);
    }
    if (inverted)
        invert_ranges(r, first);
}

static int32_t read_set(pattern_reader *r) {
    int32_t first = r->tree->ranges.n;
    if (take(r, "[")) {
        read_class(r);
    } else if (take(r, ".")) {
        add_range(r, '\n', '\n');
        add_range(r, '\r', '\r');
        add_range(r, 0x2028, 0x2029);
        invert_ranges(r, first);
    } else {
        int32_t c = read_char(r);
        if (c != NOT_ONE_CHAR)
            add_range(r, c, c);
    }
    return add_term(r, TERM_SET, first, r->tree->ranges.n);
}

static int32_t read_alternatives(pattern_reader *r);

static int32_t read_group(pattern_reader *r) {
    if (r->depth == MAX_GROUP_DEPTH)
        return fail(r, "groups are nested too deeply");
    if (take(r, "?=") || take(r, "?!") || take(r, "?<=") || take(r, "?<!"))
        return fail(r, "looking ahead or behind is not supported");
    if (take(r, "?<") || take(r, "?P<")) {
        while (!r->problem && take_char(r) != '>') {
        }
    } else if (take(r, "?") && !take(r, ":")) {
        return fail(r, "this kind of group is not supported");
    }
    r->depth++;
    int32_t term = read_alternatives(r);
    r->depth--;
    return take(r, ")") ? term : fail(r, "a group is not closed");
}

static int32_t read_count(pattern_reader *r) {
    int32_t count = isdigit(peek(r)) ? 0 : fail(r, "a count of repeats is missing");
    for (; isdigit(peek(r)); r->at++)
        if ((count = 10 * count + peek(r) - '0') > MAX_REPEATS)
            return fail(r, "a count of repeats is too large");
    return count;
}

static int32_t read_repeated(pattern_reader *r) {
    if (peek(r) == '^' || peek(r) == '$')
        return fail(r, "an anchor is supported only at either end of the pattern");
    if (peek(r) == '*' || peek(r) == '+' || peek(r) == '?')
        return fail(r, "there is nothing to repeat");
    int32_t term = take(r, "(") ? read_group(r) : read_set(r);
    int32_t min = 0, max = UNBOUNDED;
    if (take(r, "+")) {
        min = 1;
    } else if (take(r, "?")) {
        max = 1;
    } else if (take(r, "{")) {
        min = read_count(r);
        max = !take(r, ",") ? min : peek(r) == '}' ? UNBOUNDED : read_count(r);
        if (!take(r, "}") || min > max)
            return fail(r, "a count of repeats is malformed");
    } else if (!take(r, "*")) {
        return term;
    }
    take(r, "?"); /* a lazy repeat matches the same texts */
    return add_repeat(r, term, min, max);
}

static int32_t add_any_text(pattern_reader *r) {
    add_range(r, 0, LAST_CHAR);
    return add_repeat(r, add_term(r, TERM_SET, r->tree->ranges.n - 1, r->tree->ranges.n), 0, UNBOUNDED);
}

static bool at_sequence_end(const pattern_reader *r) {
    return peek(r) < 0 || peek(r) == '|' || peek(r) == ')';
}

static int32_t read_sequence(pattern_reader *r) {
    bool outermost = r->depth == 0;
    int32_t term = outermost && !take(r, "^") ? add_any_text(r) : add_term(r, TERM_EMPTY, 0, 0);
    while (!at_sequence_end(r)) {
        if (outermost && take(r, "$"))
            return at_sequence_end(r) ? term : fail(r, "text follows an anchor");
        term = add_term(r, TERM_BOTH, term, read_repeated(r));
    }
    return outermost ? add_term(r, TERM_BOTH, term, add_any_text(r)) : term;
}

static int32_t read_alternatives(pattern_reader *r) {
    int32_t term = read_sequence(r);
    while (take(r, "|"))
        term = add_term(r, TERM_EITHER, term, read_sequence(r));
    return term;
}

bool pattern_parse(pattern_tree *tree, const char *text, size_t len, kaon_error *err) {
    *tree = (pattern_tree){0};
    if (len > MAX_PATTERN_BYTES)
        return refuse(err, "it is longer than %d bytes", MAX_PATTERN_BYTES);
    pattern_reader r = {.tree = tree, .text = text, .len = len};
    tree->root = read_alternatives(&r);
    if (r.at < len)
        fail(&r, "a group is not open");
    return !r.problem || refuse(err, "%s (near byte %zu)", r.problem, r.problem_at);
}

void pattern_tree_free(pattern_tree *tree) {
    free(tree->terms.at);
    free(tree->ranges.at);
}
