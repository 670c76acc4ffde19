/* Tables that say what a YAML mapping may hold. An optional field that is null counts as absent. */
#pragma once
#include "base/yaml.h"

typedef enum {
    SCHEMA_TEXT,   /* not blank; one of `choices`, if there are any */
    SCHEMA_INT,    /* from min to max */
    SCHEMA_NUMBER, /* from min to max */
    SCHEMA_BOOL,
    SCHEMA_MAPPING, /* of `members`; without them, of anything */
    SCHEMA_LIST,    /* of at least `min` items like `members[0]` */
    SCHEMA_ANY,
} schema_kind;

/* A table ends with a row that has no name, and goes on in that row's `members`, if any. */
typedef struct schema_field {
    const char *name;
    schema_kind kind;
    bool required;
    double min, max;
    const char *choices; /* "none, dram" */
    const struct schema_field *members;
} schema_field;

/* The file being checked, and where its first fault goes. */
typedef struct {
    const yaml_file *file;
    kaon_error *err;
    json_t *faults; /* if set, checks go on after a fault, and its message becomes a key of this object */
} schema_check;

/* Keeps the error of a check that was not `ok`, if faults are kept. Returns whether to go on. */
bool schema_keep_fault(const schema_check *c, bool ok);

/* `name` is what errors call the value. */
bool schema_check_value(const schema_check *c, const json_t *value, int line, const char *name,
                        const schema_field *field);
/* A mapping of the fields of `table` and of `more`, which may be NULL. */
bool schema_check_mapping(const schema_check *c, const json_t *value, int line, const char *name,
                          const schema_field *table, const schema_field *more);

/* Refuses at the line of a mapping's key, or of the mapping. */
#define refuse_key(c, mapping, key, ...)                                                                     \
    refuse_at((c)->err, (c)->file, yaml_line((c)->file, mapping, key), __VA_ARGS__)

/* Members of a mapping that has passed. */
const char *text_or(const json_t *mapping, const char *key, const char *absent);
int32_t int_or(const json_t *mapping, const char *key, int32_t absent);
bool text_is(const json_t *mapping, const char *key, const char *text);
