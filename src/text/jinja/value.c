#include "text/jinja/value.h"

#include "text/jinja/origin.h"
#include "text/jinja/strings.h"

#include <string.h>

/* Spare room starts with a byte that is neither UTF-8 nor a value's kind, and then its size. */
enum { SPARE_MARK = 0xff, SPARE_HEADER_BYTES = 1 + sizeof(uint32_t) };
/* What one JSON value adds to the input's size, besides its text. */
enum { JSON_VALUE_BYTES = 32 };

value value_undefined(value name) {
    value v = name.kind == VALUE_STRING ? name : value_literal("the item");
    v.kind = VALUE_UNDEFINED;
    return v;
}

const char *value_type(value v) {
    static const char *const names[] = {
        [VALUE_ABSENT] = "nothing",    [VALUE_UNDEFINED] = "Undefined",
        [VALUE_NONE] = "NoneType",     [VALUE_BOOL] = "bool",
        [VALUE_INT] = "int",           [VALUE_FLOAT] = "float",
        [VALUE_STRING] = "str",        [VALUE_LIST] = "list",
        [VALUE_TUPLE] = "tuple",       [VALUE_RANGE] = "range",
        [VALUE_VIEW] = "dict view",    [VALUE_GENERATOR] = "generator",
        [VALUE_DICT] = "dict",         [VALUE_NAMESPACE] = "Namespace",
        [VALUE_LOOP] = "LoopContext",  [VALUE_MACRO] = "Macro",
        [VALUE_FUNCTION] = "function",
    };
    return names[v.kind];
}

bool value_is_true(value v) {
    if (v.kind <= VALUE_NONE)
        return false;
    if (value_is_number(v))
        return value_real(v) != 0;
    if (v.kind == VALUE_STRING || v.kind == VALUE_VIEW || value_is_array(v))
        return v.len > 0;
    return v.kind != VALUE_DICT || v.dict->n > 0;
}

void value_reject(run *r, value v, const char *action) {
    if (v.kind == VALUE_UNDEFINED)
        run_fail(r, "'%.*s' is undefined", QUOTED(v));
    run_fail(r, "cannot %s a value of type %s", action, value_type(v));
}

int64_t value_need_int(run *r, value v) {
    if (!value_is_integral(v))
        value_reject(r, v, "use as an integer");
    return v.integer;
}

value value_need_string(run *r, value v) {
    if (v.kind != VALUE_STRING)
        value_reject(r, v, "use as a string");
    return v;
}

value string_take(run *r, size_t mark) {
    size_t len = r->text->len - mark;
    if (!len)
        return value_literal("");
    value s = origin_take(r, mark);
    memcpy((char *)s.text, r->text->data + mark, len);
    buffer_truncate(r->text, mark);
    return s;
}

bool string_is(value v, const char *text) {
    return v.kind == VALUE_STRING && (v.len ? v.text[0] : 0) == text[0] && strlen(text) == v.len &&
           memcmp(v.text, text, v.len) == 0;
}

value list_new(run *r, size_t capacity) {
    value list = {.kind = VALUE_LIST, .items = run_alloc(r, capacity, sizeof(value))};
    run_charge_bytes(r, capacity * sizeof(value));
    return list;
}

value list_reversed(run *r, value list) {
    value reversed = list_new(r, list.len);
    for (uint32_t i = list.len; i > 0; i--)
        list_add(&reversed, list.items[i - 1]);
    return reversed;
}

value value_pair(run *r, value first, value second) {
    value pair = list_new(r, 2);
    list_add(&pair, first);
    list_add(&pair, second);
    pair.kind = VALUE_TUPLE;
    return pair;
}

value value_generator(run *r, value list) {
    value *unread = run_alloc(r, 1, sizeof *unread);
    *unread = list;
    return (value){.kind = VALUE_GENERATOR, .unread = unread};
}

/* Templates collect text and lists as `ns.all = ns.all + x`. Writing x into the spare room overwrites the
 * mark, so any other value that ends at the same place finds no room and is copied. */
value value_concat(run *r, value left, value right) {
    size_t unit = left.kind == VALUE_STRING ? 1 : sizeof(value);
    size_t used = left.len * unit, added = right.len * unit;
    uint32_t spare = 0;
    if (!added)
        return left;
    uint8_t origin = origin_of_both(left, right);
    if (left.may_grow && (uint8_t)left.text[used] == SPARE_MARK && origin == left.origin)
        memcpy(&spare, left.text + used + 1, sizeof spare);
    value sum = left;
    if (spare < added) {
        size_t capacity = used + added + used / 4 + 32;
        sum = origin_alloc(r, capacity + SPARE_HEADER_BYTES, origin);
        origin_copy(sum, 0, left, used);
        spare = (uint32_t)(capacity - used);
        run_charge_bytes(r, used);
    }
    run_charge_bytes(r, added);
    origin_copy(sum, used, right, added);
    spare -= (uint32_t)added;
    char *end = (char *)sum.text + used + added;
    *end = (char)SPARE_MARK;
    memcpy(end + 1, &spare, sizeof spare);
    return (value){.kind = left.kind,
                   .may_grow = true,
                   .origin = sum.origin,
                   .len = left.len + right.len,
                   .text = sum.text};
}

value value_iterate(run *r, value v) {
    value list;
    if (value_is_array(v) || v.kind == VALUE_VIEW) {
        list = v;
        list.kind = VALUE_LIST;
    } else if (v.kind == VALUE_GENERATOR) {
        list = *v.unread;
        v.unread->len = 0;
    } else if (v.kind == VALUE_DICT) {
        list = list_new(r, v.dict->n);
        for (uint32_t i = 0; i < v.dict->n; i++)
            list_add(&list, v.dict->entries[i].key);
    } else if (v.kind == VALUE_STRING) {
        list = string_characters(r, v);
    } else if (v.kind == VALUE_UNDEFINED) {
        list = list_new(r, 0);
    } else {
        value_reject(r, v, "iterate over");
    }
    return list;
}

int64_t value_length(run *r, value v) {
    if (v.kind == VALUE_STRING)
        return string_length(r, v);
    if (value_is_array(v) || v.kind == VALUE_VIEW)
        return v.len;
    if (v.kind == VALUE_DICT)
        return v.dict->n;
    if (v.kind != VALUE_UNDEFINED)
        value_reject(r, v, "take the length of");
    return 0;
}

static value import_string(run *r, const char *text, size_t len, size_t *bytes, uint8_t origin) {
    /* Jansson's unchecked constructors take any bytes, and all that handles strings here trusts them. */
    if (len > INT32_MAX || utf8_valid_prefix(text, len) != len)
        run_fail(r, "a string for the template is over 2 GiB or is not UTF-8");
    *bytes += len;
    value s = value_string(text, len);
    s.origin = origin;
    return s;
}

static value import(run *r, const json_t *json, size_t *bytes, int depth, uint8_t origin) {
    if (depth > JINJA_MAX_JSON_DEPTH)
        run_fail(r, "a value for the template is nested deeper than %d levels", JINJA_MAX_JSON_DEPTH);
    *bytes += JSON_VALUE_BYTES;
    const json_t *trust = origin_trust(r, json);
    if (json_is_true(trust))
        origin = ORIGIN_TEMPLATE;
    if (json_is_object(json)) {
        value object = dict_new(r);
        const char *key;
        size_t key_len;
        json_t *member;
        json_object_keylen_foreach((json_t *)json, key, key_len, member) {
            value name = import_string(r, key, key_len, bytes, origin);
            dict_set(r, object.dict, name, import(r, member, bytes, depth + 1, origin));
        }
        return object;
    }
    if (json_is_array(json)) {
        value list = list_new(r, json_array_size(json));
        for (size_t i = 0; i < json_array_size(json); i++)
            list_add(&list, import(r, json_array_get(json, i), bytes, depth + 1, origin));
        return list;
    }
    if (json_is_string(json)) {
        value s = import_string(r, json_string_value(json), json_string_length(json), bytes, origin);
        return json_is_array(trust) ? origin_with_trusted(r, s, trust) : s;
    }
    if (json_is_integer(json))
        return value_int(json_integer_value(json));
    if (json_is_real(json))
        return value_float(json_real_value(json));
    return json_is_boolean(json) ? value_bool(json_is_true(json)) : value_none();
}

value value_from_json(run *r, const json_t *json, size_t *bytes) {
    return import(r, json, bytes, 0, r->quotes ? ORIGIN_QUOTED : ORIGIN_TEMPLATE);
}
