/* Reads weka traces: a file holds one, an array of them, or one on each line. */
#include "base/file.h"
#include "base/json.h"
#include "base/memory.h"
#include "base/numbers.h"
#include "bench/agentx/trace.h"

#include <dirent.h>
#include <errno.h>
#include <math.h>
#include <string.h>
#include <strings.h>

enum { MAX_TOKENS = 1 << 24, MAX_NESTING = 32 };
static const double max_seconds = 1e10;

typedef struct {
    trace_set *set;
    int32_t max_context, shortest_peak;
    key_map ids;
    trace *trace; /* the one being read */
    int32_t n_places;
} reader;

/* Where a list of requests sits in the tree. */
typedef struct {
    int32_t depth, parent; /* the parent is -1 at the top, and within an orphan */
    double start, end;     /* of the sub-agent; the end is negative if it was not recorded */
} list_origin;

static bool require(const json_t *object, const char *key, kaon_error *err) {
    return json_member(object, key) || refuse(err, "\"%s\" is missing", key);
}

static bool read_ids(trace *t, const json_t *ids, trace_turn *turn, kaon_error *err) {
    if (!json_is_array(ids) || json_array_size(ids) > MAX_TOKENS)
        return refuse(err, "hash_ids must be an array of at most %d integers, not %s", MAX_TOKENS,
                      json_kind(ids));
    turn->n_ids = (int32_t)json_array_size(ids);
    for (int32_t i = 0; i < turn->n_ids; i++) {
        const json_t *id = json_array_get(ids, i);
        double number = json_number_value(id);
        if (!json_is_integer(id) && !(json_is_real(id) && number == floor(number) && fabs(number) < 0x1p53))
            return refuse(err, "hash_ids[%d] must be an integer, not %s", i, json_kind(id));
        turn->tip = block_tree_extend(&t->blocks, turn->tip,
                                      json_is_integer(id) ? json_integer_value(id) : (int64_t)number);
    }
    turn->n_blocks = min_int(turn->n_ids, turn->n_input / t->block_size);
    return true;
}

static bool read_turn(reader *r, const json_t *item, trace_turn *turn, kaon_error *err) {
    const char *model = "";
    double api_time = 0;
    bool ok = require(item, "in", err) && json_get_int(item, "in", 0, MAX_TOKENS, &turn->n_input, err) &&
              require(item, "out", err) && json_get_int(item, "out", 0, MAX_TOKENS, &turn->n_output, err) &&
              json_get_string(item, "model", &model, err) &&
              json_get_double(item, "api_time", 0, max_seconds, &api_time, err) &&
              require(item, "hash_ids", err) && read_ids(r->trace, json_member(item, "hash_ids"), turn, err);
    turn->end = turn->start + api_time;
    turn->model = hash_text(model);
    turn->place = r->n_places++;
    return ok;
}

static bool is_marker(const json_t *item) {
    const char *type = json_string_value(json_member(item, "type"));
    return type && strcmp(type, "subagent") == 0;
}

/* Checks what turns and markers share, and gives the item's time. */
static bool read_item_head(const json_t *item, double *time, kaon_error *err) {
    if (!json_is_object(item))
        return refuse(err, "a request must be an object, not %s", json_kind(item));
    const char *type = "n";
    if (!json_get_string(item, "type", &type, err))
        return false;
    if (strcmp(type, "n") != 0 && strcmp(type, "s") != 0 && !is_marker(item))
        return refuse(err, "type must be \"n\", \"s\" or \"subagent\", not \"%s\"", type);
    return require(item, "t", err) && json_get_double(item, "t", 0, max_seconds, time, err);
}

/* One time before the spawn shows that the whole list counts from the spawn. */
static bool find_time_offset(const json_t *items, double spawn, double *offset, kaon_error *err) {
    for (size_t i = 0; i < json_array_size(items); i++) {
        double time = 0;
        if (!read_item_head(json_array_get(items, i), &time, err))
            return refuse_within(err, "requests[%zu]", i);
        if (time < spawn - TRACE_EPSILON)
            *offset = spawn;
    }
    return true;
}

static double item_time(const json_t *item, double offset) {
    return offset + json_number_value(json_member(item, "t"));
}

/* *agent stays -1 when the list has no turn or nowhere to hang. */
static bool read_turns(reader *r, const json_t *owner, const list_origin *origin, double offset,
                       int32_t *agent, kaon_error *err) {
    const json_t *items = json_member(owner, "requests");
    int32_t n_tool = 0, n_system = 0, n_turns = 0;
    bool ok = json_get_int(owner, "tool_tokens", 0, MAX_TOKENS, &n_tool, err) &&
              json_get_int(owner, "system_tokens", 0, MAX_TOKENS, &n_system, err);
    trace_turn *turns = xcalloc(json_array_size(items) + 1, sizeof *turns);
    double last_end = 0;
    for (size_t i = 0; ok && i < json_array_size(items); i++) {
        const json_t *item = json_array_get(items, i);
        if (is_marker(item))
            continue;
        turns[n_turns].start = item_time(item, offset);
        ok = read_turn(r, item, &turns[n_turns], err) || refuse_within(err, "requests[%zu]", i);
        last_end = fmax(last_end, turns[n_turns++].end);
    }
    if (ok && n_turns && (!origin->depth || origin->parent >= 0)) {
        *agent = trace_add_agents(r->trace, turns, n_turns, n_tool + n_system);
        if (origin->depth)
            trace_attach(r->trace, *agent, origin->parent, origin->start,
                         origin->end < 0 ? last_end : origin->end);
    }
    free(turns);
    return ok;
}

static bool read_list(reader *r, const json_t *owner, const list_origin *origin, kaon_error *err) {
    const json_t *items = json_member(owner, "requests");
    if (!json_is_array(items))
        return refuse(err, "requests must be an array, not %s", json_kind(items));
    if (origin->depth > MAX_NESTING)
        return refuse(err, "sub-agents are nested more than %d deep", MAX_NESTING);
    double offset = 0;
    int32_t agent = -1;
    if (!find_time_offset(items, origin->start, &offset, err) ||
        !read_turns(r, owner, origin, offset, &agent, err))
        return false;
    for (size_t i = 0; i < json_array_size(items); i++) {
        const json_t *marker = json_array_get(items, i);
        if (!is_marker(marker))
            continue;
        double start = item_time(marker, offset), duration_ms = -1;
        bool follows = agent >= 0 && r->trace->agents[agent].turns[0].start <= start + TRACE_EPSILON;
        r->trace->n_orphans += !follows;
        bool ok = json_get_double(marker, "duration_ms", 0, max_seconds, &duration_ms, err);
        list_origin inner = {origin->depth + 1, follows ? agent : -1, start,
                             duration_ms < 0 ? -1 : start + duration_ms / 1000};
        if (!ok || !read_list(r, marker, &inner, err))
            return refuse_within(err, "requests[%zu]", i);
    }
    return true;
}

static bool read_trace(reader *r, const json_t *object, kaon_error *err) {
    if (!json_is_object(object))
        return refuse(err, "a trace must be an object, not %s", json_kind(object));
    const char *id = "";
    if (!require(object, "id", err) || !json_get_string(object, "id", &id, err))
        return false;
    if ((*key_map_find(&r->ids, hash_text(id)))++)
        return refuse(err, "an earlier trace has the id \"%s\" too", id);
    trace t = {.id = xstrdup(id), .block_size = 64};
    block_tree_init(&t.blocks);
    r->trace = &t;
    r->n_places = 0;
    bool ok = json_get_int(object, "block_size", 1, 1 << 16, &t.block_size, err) &&
              read_list(r, object, &(list_origin){.parent = -1}, err) &&
              (t.n_turns || refuse(err, "the trace has no request of its own"));
    r->trace = NULL;
    if (ok) {
        trace_finish(&t);
        r->shortest_peak = min_int(r->shortest_peak, t.peak_tokens);
    }
    trace_set *set = r->set;
    if (!ok || (r->max_context && t.peak_tokens > r->max_context)) {
        set->n_too_long += ok;
        trace_free(&t);
        return ok;
    }
    set->traces = xrealloc(set->traces, (set->n_traces + 1) * sizeof *set->traces);
    set->traces[set->n_traces++] = t;
    return true;
}

static bool read_value(reader *r, const json_t *value, kaon_error *err) {
    if (!json_is_array(value))
        return read_trace(r, value, err);
    for (size_t i = 0; i < json_array_size(value); i++)
        if (!read_trace(r, json_array_get(value, i), err))
            return refuse_within(err, "[%zu]", i);
    return true;
}

/* Files are read a value at a time, since a corpus on one file may be gigabytes. */
typedef struct {
    FILE *file;
    long line;
} source;

/* One byte at a time, or the parser would take in the start of the next value. */
static size_t next_byte(void *out, size_t room, void *user) {
    (void)room;
    source *s = user;
    int c = getc_unlocked(s->file);
    s->line += c == '\n';
    *(char *)out = (char)c;
    return c != EOF;
}

/* Passes white space, and byte-order marks, which joined files have in the middle too. */
static bool find_value(source *s) {
    for (int c; (c = getc_unlocked(s->file)) != EOF; s->line += c == '\n')
        if (!c || !strchr(" \t\r\n\xEF\xBB\xBF", c))
            return ungetc(c, s->file) != EOF;
    return false;
}

static bool read_file(reader *r, const char *path, kaon_error *err) {
    source s = {fopen(path, "rb"), 1};
    if (!s.file)
        return refuse(err, "cannot read %s: %s", path, strerror(errno));
    bool ok = find_value(&s) || refuse(err, "%s is empty", path);
    for (bool more = ok; more; more = ok && find_value(&s)) {
        long line = s.line;
        json_error_t problem;
        json_t *value =
            json_load_callback(next_byte, &s, JSON_DISABLE_EOF_CHECK | JSON_REJECT_DUPLICATES, &problem);
        if (value)
            ok = read_value(r, value, err) || refuse_within(err, "%s:%ld", path, line);
        else
            ok = refuse(err, "%s:%ld: not valid JSON in UTF-8: %s (column %d)", path,
                        line + max_int(problem.line, 1) - 1, problem.text, problem.column);
        json_decref(value);
    }
    if (ferror(s.file))
        ok = refuse(err, "cannot read %s", path);
    fclose(s.file);
    return ok;
}

static int names_traces(const struct dirent *entry) {
    const char *ending = strrchr(entry->d_name, '.');
    return entry->d_name[0] != '.' && ending &&
           (strcasecmp(ending, ".json") == 0 || strcasecmp(ending, ".jsonl") == 0);
}

static bool read_folder(reader *r, const char *folder, kaon_error *err) {
    struct dirent **entries;
    int n = scandir(folder, &entries, names_traces, alphasort);
    if (n < 0)
        return refuse(err, "cannot read %s: %s", folder, strerror(errno));
    bool ok = n || refuse(err, "%s has no .json or .jsonl file", folder);
    for (int i = 0; i < n; i++) {
        char *path = xsprintf("%s/%s", folder, entries[i]->d_name);
        ok = ok && read_file(r, path, err);
        free(path);
        free(entries[i]);
    }
    free((void *)entries);
    return ok;
}

bool trace_set_read(trace_set *set, const char *path, int32_t max_context, kaon_error *err) {
    *set = (trace_set){0};
    reader r = {.set = set, .max_context = max_context, .shortest_peak = INT32_MAX};
    bool ok = folder_exists(path) ? read_folder(&r, path, err) : read_file(&r, path, err);
    key_map_free(&r.ids);
    if (ok && !set->n_traces && set->n_too_long)
        return refuse(err, "no trace of %s fits a context of %d tokens; the shortest needs %d", path,
                      max_context, r.shortest_peak);
    return ok && (set->n_traces || refuse(err, "%s holds no trace", path));
}

void trace_set_free(trace_set *set) {
    for (int32_t i = 0; i < set->n_traces; i++)
        trace_free(&set->traces[i]);
    free(set->traces);
}
