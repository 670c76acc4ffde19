#include "base/yaml.h"

#include "base/file.h"
#include "base/memory.h"
#include "base/numbers.h"

#include <errno.h>
#include <stdio.h>
#include <string.h>
#include <yaml.h>

/* What aliases repeat is weighed as its text plus NODE_WEIGHT for each value. */
enum { MAX_DEPTH = 64, NODE_WEIGHT = 16, MAX_ALIASED_WEIGHT = 16 << 20 };

#define DIGITS "0123456789"

typedef struct {
    yaml_file *file;
    const char *text;
    size_t len;
    yaml_parser_t parser;
    yaml_event_t event;
    json_t *anchors; /* name -> [value, weight, height], or null while its value is being read */
    int64_t weight, aliased_weight;
    int deepest; /* within the value being read, aliases included */
    kaon_error *err;
} reader;

static int event_line(const reader *r) {
    return (int)r->event.start_mark.line + 1;
}

#define refuse_here(r, ...) refuse_at((r)->err, (r)->file, event_line(r), __VA_ARGS__)

/* Each mapping and list has [its line, its members' lines] under its address. */
static json_t *lines_of(const yaml_file *file, const json_t *container) {
    char address[32];
    snprintf(address, sizeof address, "%p", (const void *)container);
    return json_object_get(file->lines, address);
}

static json_t *start_lines(const reader *r, const json_t *container) {
    char address[32];
    snprintf(address, sizeof address, "%p", (const void *)container);
    json_t *members = json_is_object(container) ? json_object() : json_array();
    json_object_set_new(r->file->lines, address, json_pack("[io]", event_line(r), members));
    return members;
}

static int line_or_start(const json_t *lines, const json_t *member) {
    return max_int(1, (int)json_integer_value(member ? member : json_array_get(lines, 0)));
}

int yaml_line(const yaml_file *file, const json_t *mapping, const char *key) {
    const json_t *lines = lines_of(file, mapping);
    return line_or_start(lines, json_object_get(json_array_get(lines, 1), key));
}

int yaml_item_line(const yaml_file *file, const json_t *list, size_t index) {
    const json_t *lines = lines_of(file, list);
    return line_or_start(lines, json_array_get(json_array_get(lines, 1), index));
}

static int line_at(const reader *r, size_t offset) {
    int line = 1;
    for (size_t i = 0; i < offset && i < r->len; i++)
        line += r->text[i] == '\n';
    return line;
}

static bool refuse_syntax(const reader *r) {
    const yaml_parser_t *p = &r->parser;
    const char *problem = p->problem ? p->problem : "out of memory";
    if (p->error == YAML_READER_ERROR)
        return refuse_at(r->err, r->file, line_at(r, p->problem_offset), "%s: save the file as UTF-8 text",
                         problem);
    int line = (int)p->problem_mark.line + 1;
    int next = p->buffer.pointer < p->buffer.last ? *p->buffer.pointer : 0;
    if (next == '\t')
        return refuse_at(r->err, r->file, line, "not valid YAML: indent with spaces, not tabs");
    if (next == '`')
        return refuse_at(r->err, r->file, line,
                         "not valid YAML: nothing starts with `, as a Markdown fence does");
    /* Text copied from a web page has these. They are no spaces to YAML, which stumbles a little later. */
    const char *no_break = memmem(r->text, r->len, ":\xc2\xa0", 3);
    if (no_break && line_at(r, no_break - r->text) <= line)
        return refuse_at(r->err, r->file, line,
                         "not valid YAML: %s; line %d has a no-break space after a colon", problem,
                         line_at(r, no_break - r->text));
    if (!p->context)
        return refuse_at(r->err, r->file, line, "not valid YAML: %s", problem);
    return refuse_at(r->err, r->file, line, "not valid YAML: %s %s (from line %d)", problem, p->context,
                     (int)p->context_mark.line + 1);
}

static bool next_event(reader *r) {
    yaml_event_delete(&r->event);
    return yaml_parser_parse(&r->parser, &r->event) || refuse_syntax(r);
}

/* `words` has a space around each word. */
static bool is_word_of(const char *text, const char *words) {
    char spaced[16];
    return !strchr(text, ' ') && snprintf(spaced, sizeof spaced, " %s ", text) < (int)sizeof spaced &&
           strstr(words, spaced);
}

static bool is_run_of(const char *text, const char *allowed) {
    return text[strspn(text, "_")] && !text[strspn(text, allowed)];
}

/* The base of an unsigned integer, or 0. Readers disagree on whether 010 is eight or ten, so it is neither.
 */
static int integer_base(const char *text) {
    if (strncmp(text, "0x", 2) == 0)
        return is_run_of(text + 2, DIGITS "abcdefABCDEF_") ? 16 : 0;
    return *text != '_' && (*text != '0' || !text[1]) && is_run_of(text, DIGITS "_") ? 10 : 0;
}

/* A real has a point, and a sign in its exponent; so a commit such as 1234e56 is text. */
static bool spells_real(const char *text) {
    const char *point = text + strspn(text, DIGITS "_");
    if (*text == '_' || *point != '.' || (point == text && !strspn(point + 1, DIGITS)))
        return false;
    const char *end = point + 1 + strspn(point + 1, DIGITS "_");
    return !*end || (strchr("eE", *end) && (end[1] == '+' || end[1] == '-') && is_run_of(end + 2, DIGITS));
}

static bool read_number(reader *r, const char *text, int base, json_t **out) {
    char *digits = xstrdup(text), *end = digits;
    for (const char *at = text; *at; at++)
        if (*at != '_')
            *end++ = *at;
    *end = 0;
    errno = 0;
    *out = base ? json_integer(strtoll(digits, NULL, base)) : json_real(strtod(digits, NULL));
    bool ok = *out && errno != ERANGE;
    free(digits);
    return ok || refuse_here(r, "the number %.40s is out of range; quote it if it is text", text);
}

static bool read_scalar(reader *r, json_t **out) {
    const char *text = (const char *)r->event.data.scalar.value;
    size_t len = r->event.data.scalar.length;
    r->weight += (int64_t)len;
    if (r->event.data.scalar.style == YAML_PLAIN_SCALAR_STYLE && !r->event.data.scalar.tag) {
        const char *magnitude = text + (*text == '+' || *text == '-');
        if (integer_base(magnitude) || spells_real(magnitude))
            return read_number(r, text, integer_base(magnitude), out);
        if (is_word_of(magnitude, " .inf .Inf .INF .nan .NaN .NAN "))
            return refuse_here(r, "%s is not a finite number", text);
        *out = !*text || is_word_of(text, " ~ null Null NULL ")               ? json_null()
               : is_word_of(text, " true True TRUE yes Yes YES on On ON ")    ? json_true()
               : is_word_of(text, " false False FALSE no No NO off Off OFF ") ? json_false()
                                                                              : NULL;
    }
    *out = *out ? *out : json_stringn(text, len);
    return *out || refuse_here(r, "the text is not valid Unicode");
}

static bool read_value(reader *r, int depth, json_t **out);

static bool read_list(reader *r, int depth, json_t *list) {
    json_t *lines = start_lines(r, list);
    while (next_event(r)) {
        if (r->event.type == YAML_SEQUENCE_END_EVENT)
            return true;
        json_t *item = NULL;
        json_array_append_new(lines, json_integer(event_line(r)));
        bool ok = read_value(r, depth + 1, &item);
        json_array_append_new(list, item);
        if (!ok)
            break;
    }
    return false;
}

/* The mapping's own keys win over merged ones, and an earlier source over a later one. */
static bool merge(reader *r, json_t *mapping, json_t *source, int line) {
    if (!json_is_object(source))
        return refuse_at(r->err, r->file, line, "<< takes a mapping or a list of mappings");
    json_object_update_missing(mapping, source);
    json_object_update_missing(json_array_get(lines_of(r->file, mapping), 1),
                               json_array_get(lines_of(r->file, source), 1));
    return true;
}

static bool merge_all(reader *r, json_t *mapping, json_t *sources, int line) {
    bool ok = json_is_array(sources) || merge(r, mapping, sources, line);
    for (size_t i = 0; ok && i < json_array_size(sources); i++)
        ok = merge(r, mapping, json_array_get(sources, i), line);
    return ok;
}

/* An integer key takes its usual spelling, so that 1_000 and 1000 are one key. Others stay as written. */
static bool read_key(reader *r, int depth, char **out) {
    json_t *key = NULL;
    bool scalar = r->event.type == YAML_SCALAR_EVENT;
    bool ok = read_value(r, depth + 1, &key);
    const char *text = scalar ? (const char *)r->event.data.scalar.value : json_string_value(key);
    if (ok && json_is_integer(key))
        *out = xsprintf("%" JSON_INTEGER_FORMAT, json_integer_value(key));
    else if (ok && text && strlen(text) >= json_string_length(key))
        *out = xstrdup(text);
    else if (ok)
        ok = refuse_here(r, "a key must be text or an integer; quote a value that starts with {");
    json_decref(key);
    return ok;
}

/* `own` has the line of each key that the mapping itself spells. */
static bool read_member(reader *r, int depth, json_t *mapping, json_t *lines, json_t *own) {
    int line = event_line(r);
    bool plain = r->event.type == YAML_SCALAR_EVENT && r->event.data.scalar.plain_implicit;
    char *key = NULL;
    json_t *value = NULL;
    bool ok = read_key(r, depth, &key);
    if (ok && json_object_get(own, key))
        ok = refuse_here(r, "duplicate key \"%s\" (first on line %d)", key,
                         (int)json_integer_value(json_object_get(own, key)));
    ok = ok && next_event(r) && read_value(r, depth + 1, &value);
    if (ok && plain && strcmp(key, "<<") == 0) {
        ok = merge_all(r, mapping, value, line);
    } else if (ok) {
        json_object_set(mapping, key, value);
        json_object_set_new(lines, key, json_integer(line));
    }
    json_object_set_new(own, key, json_integer(line));
    json_decref(value);
    free(key);
    return ok;
}

static bool read_mapping(reader *r, int depth, json_t *mapping) {
    json_t *lines = start_lines(r, mapping), *own = json_object();
    bool ok = next_event(r);
    while (ok && r->event.type != YAML_MAPPING_END_EVENT)
        ok = read_member(r, depth, mapping, lines, own) && next_event(r);
    json_decref(own);
    return ok;
}

static bool reach_depth(reader *r, int depth) {
    r->deepest = max_int(r->deepest, depth);
    return depth <= MAX_DEPTH || refuse_here(r, "values nest more than %d deep", MAX_DEPTH);
}

static bool read_alias(reader *r, int depth, json_t **out) {
    const char *name = (const char *)r->event.data.alias.anchor;
    json_t *anchor = json_object_get(r->anchors, name);
    if (!json_is_array(anchor))
        return refuse_here(r, "the alias *%s %s", name,
                           anchor ? "is inside its own anchor" : "has no anchor before it");
    int64_t weight = json_integer_value(json_array_get(anchor, 1));
    r->weight += weight;
    r->aliased_weight += weight;
    if (r->aliased_weight > MAX_ALIASED_WEIGHT)
        return refuse_here(r, "aliases expand to more than %d MiB", MAX_ALIASED_WEIGHT >> 20);
    *out = json_incref(json_array_get(anchor, 0));
    return reach_depth(r, depth + (int)json_integer_value(json_array_get(anchor, 2)));
}

static bool read_node(reader *r, int depth, const yaml_char_t *tag, json_t **out) {
    bool scalar = r->event.type == YAML_SCALAR_EVENT, list = r->event.type == YAML_SEQUENCE_START_EVENT;
    const char *implied = scalar ? YAML_STR_TAG : list ? YAML_SEQ_TAG : YAML_MAP_TAG;
    if (tag && strcmp((const char *)tag, implied) != 0)
        return refuse_here(r, "the tag %s is not supported", tag);
    r->weight += NODE_WEIGHT;
    if (!reach_depth(r, depth))
        return false;
    if (scalar)
        return read_scalar(r, out);
    *out = list ? json_array() : json_object();
    return list ? read_list(r, depth, *out) : read_mapping(r, depth, *out);
}

/* Starts at the value's first event and ends at its last. The caller owns *out even after a failure. */
static bool read_value(reader *r, int depth, json_t **out) {
    const yaml_event_t *e = &r->event;
    if (e->type == YAML_ALIAS_EVENT)
        return read_alias(r, depth, out);
    /* The events of scalars, lists and mappings all start with an anchor and a tag. */
    const yaml_char_t *anchor = e->data.scalar.anchor, *tag = e->data.scalar.tag;
    if (!anchor)
        return read_node(r, depth, tag, out);
    char *name = xstrdup((const char *)anchor);
    int64_t weight_before = r->weight;
    int deepest_before = r->deepest;
    r->deepest = depth;
    json_object_set_new(r->anchors, name, json_null());
    bool ok = read_node(r, depth, tag, out);
    if (ok)
        json_object_set_new(
            r->anchors, name,
            json_pack("[OIi]", *out, (json_int_t)(r->weight - weight_before), r->deepest - depth));
    r->deepest = max_int(r->deepest, deepest_before);
    free(name);
    return ok;
}

static bool read_stream(reader *r) {
    while (next_event(r)) {
        if (r->event.type == YAML_STREAM_END_EVENT)
            return true;
        if (r->event.type != YAML_DOCUMENT_START_EVENT)
            continue;
        int line = event_line(r);
        json_t *root = NULL;
        bool ok = next_event(r) && read_value(r, 0, &root);
        /* A stray --- starts an empty document, which holds nothing to lose. */
        if (ok && !json_is_null(root) && !json_is_null(r->file->root))
            ok = refuse_at(r->err, r->file, line, "a second document starts here; a file holds only one");
        if (ok && !json_is_null(root))
            r->file->root = json_incref(root);
        json_decref(root);
        if (!ok)
            break;
    }
    return false;
}

bool yaml_file_parse(yaml_file *file, const char *text, size_t len, const char *path, kaon_error *err) {
    *file = (yaml_file){xstrdup(path), json_null(), json_object()};
    reader r = {.file = file, .text = text ? text : "", .len = len, .err = err};
    if (!yaml_parser_initialize(&r.parser))
        return refuse_as(err, KAON_FAILED, "", "cannot read %s: out of memory", path);
    yaml_parser_set_input_string(&r.parser, (const unsigned char *)r.text, len);
    r.anchors = json_object();
    bool ok = read_stream(&r);
    json_decref(r.anchors);
    yaml_event_delete(&r.event);
    yaml_parser_delete(&r.parser);
    return ok;
}

bool yaml_file_read(yaml_file *file, const char *path, kaon_error *err) {
    *file = (yaml_file){0};
    buffer text = {0};
    bool ok = file_read(&text, path, err) && yaml_file_parse(file, text.data, text.len, path, err);
    buffer_free(&text);
    return ok;
}

void yaml_file_free(yaml_file *file) {
    free(file->path);
    json_decref(file->root);
    json_decref(file->lines);
    *file = (yaml_file){0};
}
