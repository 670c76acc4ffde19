#include "bench/recipe/schema.h"

#include "base/buffer.h"

#include <stdio.h>
#include <string.h>

const char *text_or(const json_t *mapping, const char *key, const char *absent) {
    const char *text = json_string_value(json_object_get(mapping, key));
    return text ? text : absent;
}

int32_t int_or(const json_t *mapping, const char *key, int32_t absent) {
    const json_t *value = json_member(mapping, key);
    return value ? (int32_t)json_integer_value(value) : absent;
}

bool text_is(const json_t *mapping, const char *key, const char *text) {
    return strcmp(text_or(mapping, key, ""), text) == 0;
}

bool schema_keep_fault(const schema_check *c, bool ok) {
    if (!ok && c->faults)
        json_object_set_new_nocheck(c->faults, c->err->message, json_null());
    return ok || c->faults;
}

static bool refuse_value(const schema_check *c, const json_t *value, int line, const char *name,
                         const char *wanted) {
    char found[96] = "a mapping";
    if (json_is_string(value))
        snprintf(found, sizeof found, "\"%.80s\"", json_string_value(value));
    else if (json_is_number(value))
        snprintf(found, sizeof found, json_is_real(value) ? "the number %.15g" : "%.0f",
                 json_number_value(value));
    else if (!json_is_object(value))
        snprintf(found, sizeof found, "%s",
                 json_is_array(value)  ? (json_array_size(value) ? "a list" : "an empty list")
                 : json_is_null(value) ? "empty"
                 : json_is_true(value) ? "true"
                                       : "false");
    return refuse_at(c->err, c->file, line, "%s must be %s, not %s", name, wanted, found);
}

static bool is_choice(const char *choices, const char *text) {
    for (size_t len; (len = strcspn(choices, ",")); choices += len + strspn(choices + len, ", "))
        if (strncmp(choices, text, len) == 0 && !text[len])
            return true;
    return false;
}

static bool check_text(const schema_check *c, const json_t *value, int line, const char *name,
                       const char *choices) {
    const char *text = json_string_value(value);
    if (text && strlen(text) != json_string_length(value))
        return refuse_at(c->err, c->file, line, "%s must not hold a NUL character", name);
    char wanted[128];
    if (choices)
        snprintf(wanted, sizeof wanted, "one of %s", choices);
    else
        snprintf(wanted, sizeof wanted, "text%s",
                 json_is_number(value) || json_is_boolean(value) ? " (quote it)" : "");
    return (text && text[strspn(text, " \t\r\n")] && (!choices || is_choice(choices, text))) ||
           refuse_value(c, value, line, name, wanted);
}

static bool check_number(const schema_check *c, const json_t *value, int line, const char *name,
                         const schema_field *field) {
    bool whole = field->kind == SCHEMA_INT;
    double number = json_number_value(value);
    if ((whole ? json_is_integer(value) : json_is_number(value)) && number >= field->min &&
        number <= field->max)
        return true;
    char wanted[96];
    snprintf(wanted, sizeof wanted, "%s from %.15g to %.15g", whole ? "an integer" : "a number", field->min,
             field->max);
    return refuse_value(c, value, line, name, wanted);
}

static bool check_list(const schema_check *c, const json_t *list, int line, const char *name,
                       const schema_field *field) {
    if (!json_is_array(list) || (double)json_array_size(list) < field->min)
        return refuse_value(c, list, line, name, field->min > 0 ? "a list of one item or more" : "a list");
    char item_name[128];
    snprintf(item_name, sizeof item_name, "an item of %s", name);
    for (size_t i = 0; i < json_array_size(list); i++)
        if (!schema_check_value(c, json_array_get(list, i), yaml_item_line(c->file, list, i), item_name,
                                field->members))
            return false;
    return true;
}

bool schema_check_value(const schema_check *c, const json_t *value, int line, const char *name,
                        const schema_field *field) {
    switch (field->kind) {
    case SCHEMA_TEXT:
        return check_text(c, value, line, name, field->choices);
    case SCHEMA_INT:
    case SCHEMA_NUMBER:
        return check_number(c, value, line, name, field);
    case SCHEMA_BOOL:
        return json_is_boolean(value) || refuse_value(c, value, line, name, "true or false");
    case SCHEMA_MAPPING:
        return schema_check_mapping(c, value, line, name, field->members, NULL);
    case SCHEMA_LIST:
        return check_list(c, value, line, name, field);
    default:
        return true;
    }
}

/* The row itself, or the first of the table that it leads on to. NULL at the end. */
static const schema_field *named_row(const schema_field *row) {
    while (row && !row->name)
        row = row->members;
    return row;
}

#define each_field(f, table) for (const schema_field *(f) = named_row(table); (f); (f) = named_row((f) + 1))

static const schema_field *find_field(const schema_field *table, const char *name) {
    each_field(f, table) {
        if (strcmp(f->name, name) == 0)
            return f;
    }
    return NULL;
}

static void list_fields(buffer *names, const schema_field *table) {
    each_field(f, table) {
        buffer_printf(names, "%s%s", names->len ? ", " : "", f->name);
    }
}

static bool check_required(const schema_check *c, const json_t *mapping, int line, const char *name,
                           const schema_field *table) {
    bool ok = true;
    each_field(f, table) {
        if (!f->required || json_object_get(mapping, f->name))
            continue;
        ok = refuse_at(c->err, c->file, line, "%s lacks %s", name, f->name);
        if (!schema_keep_fault(c, ok))
            break;
    }
    return ok;
}

static bool refuse_unknown(const schema_check *c, const json_t *mapping, const char *key, const char *name,
                           const schema_field *table, const schema_field *more) {
    buffer names = {0};
    list_fields(&names, table);
    list_fields(&names, more);
    (void)refuse_key(c, mapping, key, "unknown field \"%.80s\" in %s, which takes %s", key, name, names.data);
    buffer_free(&names);
    return false;
}

bool schema_check_mapping(const schema_check *c, const json_t *value, int line, const char *name,
                          const schema_field *table, const schema_field *more) {
    if (!json_is_object(value))
        return refuse_value(c, value, line, name, "a mapping");
    if (!table)
        return true;
    const char *key;
    json_t *member;
    bool all_ok = true;
    json_object_foreach((json_t *)value, key, member) {
        const schema_field *field = find_field(table, key);
        field = field ? field : find_field(more, key);
        bool ok = !field ? refuse_unknown(c, value, key, name, table, more)
                         : (!field->required && json_is_null(member)) ||
                               schema_check_value(c, member, yaml_line(c->file, value, key), key, field);
        if (!schema_keep_fault(c, ok))
            return false;
        all_ok &= ok;
    }
    return check_required(c, value, line, name, table) && check_required(c, value, line, name, more) &&
           all_ok;
}
