/* Python's values, as far as templates see them. All but namespaces, loops and generators are immutable, so
 * slices share their parent's memory and strings from the request are never copied on the way in.
 * A string knows where each of its bytes came from, so whatever copies text goes through origin.h. */
#pragma once
#include "base/json.h"
#include "text/jinja/run.h"

typedef enum {
    VALUE_ABSENT, /* an argument left out or a key not found; templates never see it */
    VALUE_UNDEFINED,
    VALUE_NONE,
    VALUE_BOOL,
    VALUE_INT,
    VALUE_FLOAT,
    VALUE_STRING,
    VALUE_LIST,
    VALUE_TUPLE,
    VALUE_RANGE,
    VALUE_VIEW,      /* a dict's keys, values or items */
    VALUE_GENERATOR, /* what map and select give: always true, of no length, and empty once read */
    VALUE_DICT,
    VALUE_NAMESPACE,
    VALUE_LOOP,
    VALUE_MACRO,
    VALUE_FUNCTION,
} value_kind;

typedef struct value value;
typedef struct dict dict;

struct value {
    uint8_t kind;   /* first, since value_concat tells an item from spare room by its first byte */
    bool is_markup; /* a string marked by `safe`: what is added to it gets escaped */
    bool may_grow;  /* made by value_concat, so spare room may follow it */
    uint8_t origin; /* of a string's bytes: see origin.h */
    uint32_t len;   /* bytes of text, or items */
    union {
        int64_t integer; /* booleans too */
        double real;
        const char *text; /* UTF-8, not terminated. For an undefined value, the name that was missing */
        value *items;
        value *unread; /* a generator's remaining items, as a list */
        dict *dict;
        struct loop *loop;
        const struct closure *macro;
        const struct bound_builtin *function;
    };
};

typedef struct {
    value key, item;
} dict_entry;

struct dict {
    dict_entry *entries; /* in the order of insertion */
    uint32_t n, capacity;
    uint32_t *index; /* [2 * capacity] entry + 1, or 0; small dicts have none */
};

/* For "%.*s" in an error. */
#define QUOTED(v) (int)((v).len < 80 ? (v).len : 80), (v).text

static inline value value_none(void) {
    return (value){.kind = VALUE_NONE};
}
static inline value value_bool(bool truth) {
    return (value){.kind = VALUE_BOOL, .integer = truth};
}
static inline value value_int(int64_t number) {
    return (value){.kind = VALUE_INT, .integer = number};
}
static inline value value_float(double number) {
    return (value){.kind = VALUE_FLOAT, .real = number};
}
/* Borrows the text. */
static inline value value_string(const char *text, size_t len) {
    return (value){.kind = VALUE_STRING, .len = (uint32_t)len, .text = text};
}
static inline value value_literal(const char *text) {
    return value_string(text, __builtin_strlen(text));
}
static inline value value_or(value v, value fallback) {
    return v.kind == VALUE_ABSENT ? fallback : v;
}

/* False for an argument that is left out or None. */
static inline bool value_is_given(value v) {
    return v.kind != VALUE_ABSENT && v.kind != VALUE_NONE;
}
static inline bool value_is_integral(value v) {
    return v.kind == VALUE_INT || v.kind == VALUE_BOOL;
}
static inline bool value_is_number(value v) {
    return value_is_integral(v) || v.kind == VALUE_FLOAT;
}
static inline bool value_is_array(value v) {
    return v.kind == VALUE_LIST || v.kind == VALUE_TUPLE || v.kind == VALUE_RANGE;
}
static inline double value_real(value number) {
    return number.kind == VALUE_FLOAT ? number.real : (double)number.integer;
}

value value_undefined(value name);
/* Python's name for the type. */
const char *value_type(value v);
bool value_is_true(value v);

/* Fails with "cannot ACTION a value of type T", or with the name of an undefined value. */
_Noreturn void value_reject(run *r, value v, const char *action);
int64_t value_need_int(run *r, value v);
value value_need_string(run *r, value v);

/* Turns what was written since r->text->len was `mark` into a string, and takes it off the output. */
value string_take(run *r, size_t mark);
bool string_is(value v, const char *text);

/* An empty list with room for `capacity` calls of list_add. */
value list_new(run *r, size_t capacity);
static inline void list_add(value *list, value item) {
    list->items[list->len++] = item;
}
value list_reversed(run *r, value list);
value value_pair(run *r, value first, value second);
value value_generator(run *r, value list);
/* Two strings, lists or tuples. Appending to the latest result again and again takes linear time in all. */
value value_concat(run *r, value left, value right);

/* What a loop would visit, as a list. */
value value_iterate(run *r, value v);
int64_t value_length(run *r, value v);
/* Adds the size of the JSON to *bytes. */
value value_from_json(run *r, const json_t *json, size_t *bytes);

/* dict.c */
value dict_new(run *r);
value dict_get(run *r, const dict *d, value key); /* absent if the key is */
void dict_set(run *r, dict *d, value key, value item);
value dict_pairs(run *r, const dict *d);

/* compare.c */
bool value_equals(run *r, value a, value b);
/* -1, 0 or 1, or ORDER_NONE for a NaN. Fails on types that have no order. */
enum { ORDER_NONE = 2 };
int value_order(run *r, value a, value b);
bool value_contains(run *r, value container, value item);
