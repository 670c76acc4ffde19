/* Fields are added in InferenceX's order, so that its points come out the same byte for byte. */
#include "bench/recipe/parts.h"

#include "base/buffer.h"
#include "base/memory.h"
#include "base/numbers.h"

#include <ctype.h>
#include <string.h>

enum { MAX_POINTS_BYTES = 16 << 20, CONTEXT_MARGIN = 256, MAX_NAME_KEY = 120 };

/* Takes over `absent`. Without it, a missing field stays out. */
static void copy_or(json_t *to, const json_t *from, const char *key, json_t *absent) {
    json_t *value = json_member(from, key);
    if (value || absent)
        json_object_set(to, key, value ? value : absent);
    json_decref(absent);
}

static void copy(json_t *to, const json_t *from, const char *key) {
    copy_or(to, from, key, NULL);
}

static void set_int(json_t *to, const char *key, int64_t value) {
    json_object_set_new(to, key, json_integer(value));
}

static void add_splits(json_t *to, const json_t *layout) {
    copy_or(to, layout, "pp", json_integer(1));
    copy_or(to, layout, "dcp-size", json_integer(1));
    copy_or(to, layout, "pcp-size", json_integer(1));
}

static json_t *without_nulls(json_t *mapping) {
    json_t *kept = mapping ? json_object() : NULL, *value;
    const char *key;
    json_object_foreach(mapping, key, value) {
        copy(kept, mapping, key);
    }
    return kept;
}

static int32_t add_worker(json_t *to, const json_t *row, const char *role) {
    json_t *worker = without_nulls(json_member(row, role));
    add_splits(worker, worker);
    json_object_set_new(to, role, worker);
    return count_gpus(worker) * int_or(worker, "num-worker", 1);
}

/* conc is null until a point is made, and only holds its place. */
static void add_layout(recipe_point *p) {
    json_t *f = p->fields;
    if (p->multinode) {
        copy_or(f, p->row, "spec-decoding", json_string("none"));
        p->n_gpus = add_worker(f, p->row, "prefill");
        p->n_gpus += add_worker(f, p->row, "decode");
    } else {
        copy(f, p->row, "tp");
        add_splits(f, p->row);
        p->n_gpus = count_gpus(p->row);
    }
    if (!p->agentic) {
        json_object_set_new(f, "conc", json_null());
        set_int(f, "max-model-len", int_or(f, "isl", 0) + int_or(f, "osl", 0) + CONTEXT_MARGIN);
    }
    if (!p->multinode) {
        copy_or(f, p->row, "ep", json_integer(1));
        copy_or(f, p->row, "dp-attn", json_false());
        copy_or(f, p->row, "spec-decoding", json_string("none"));
    }
    json_object_set_new(f, "conc", json_null());
}

/* What all points of a row share. */
static bool build_fields(loader *l, recipe_point *p) {
    static const char *const identity[] = {"image",     "model",     "model-prefix",
                                           "precision", "framework", "runner"};
    json_t *f = p->fields;
    for (int i = 0; i < COUNT_OF(identity); i++)
        copy(f, p->entry, identity[i]);
    copy(f, p->item, "isl");
    copy(f, p->item, "osl");
    add_layout(p);
    if (p->agentic) {
        int64_t gb = 0;
        if (text_is(p->row, "kv-offloading", "dram") && !dram_budget_gb(l, p, &gb))
            return false;
        copy_or(f, p->row, "kv-offloading", json_string("none"));
        set_int(f, "total-cpu-dram-gb", gb);
        set_int(f, "duration", AGENTIC_DURATION_S);
    }
    json_object_set_new(f, "exp-name", json_null());
    if (!p->agentic || p->multinode)
        copy_or(f, p->entry, "disagg", json_false());
    json_object_set_new(f, p->agentic ? "scenario-type" : "run-eval",
                        p->agentic ? json_string(AGENTIC_SCENARIO) : json_false());
    if (json_member(p->row, "kv-offload-backend"))
        json_object_set_new(f, "kv-offload-backend",
                            without_nulls(json_member(p->row, "kv-offload-backend")));
    copy_or(f, p->row, "router", json_incref(json_member(p->entry, "router")));
    copy_or(f, p->row, "kv-p2p-transfer", json_incref(json_member(p->entry, "kv-p2p-transfer")));
    return true;
}

static void put_lengths(buffer *out, const json_t *f) {
    int32_t isl = int_or(f, "isl", 0), osl = int_or(f, "osl", 0);
    if (osl == 1024 && (isl == 1024 || isl == 8192))
        buffer_printf(out, "_%dk1k", isl / 1024);
    else
        buffer_printf(out, "_%d_%d", isl, osl);
}

static void put_worker(buffer *out, char role, const json_t *worker) {
    buffer_printf(out, "_%c%dx%d", role, int_or(worker, "num-worker", 0), int_or(worker, "tp", 0));
    if (int_or(worker, "ep", 1) != 1)
        buffer_printf(out, "ep%d", int_or(worker, "ep", 1));
    if (json_is_true(json_member(worker, "dp-attn")))
        buffer_puts(out, "dpa");
}

static void put_setup(buffer *out, const recipe_point *p) {
    const json_t *f = p->fields;
    if (p->multinode) {
        put_worker(out, 'p', json_member(f, "prefill"));
        put_worker(out, 'd', json_member(f, "decode"));
    } else {
        buffer_printf(out, "_tp%d", int_or(f, "tp", 0));
    }
    buffer_printf(out, "_conc%d", p->conc);
    if (text_is(f, "kv-offloading", "dram"))
        buffer_printf(out, "_kvdram-%s", text_or(json_member(f, "kv-offload-backend"), "name", ""));
    else if (p->agentic && !p->multinode)
        buffer_puts(out, "_kvnone");
    if (!p->multinode && !text_is(f, "spec-decoding", "none"))
        buffer_printf(out, "_spec-%s", text_or(f, "spec-decoding", ""));
}

static void set_experiment_name(const recipe_point *p) {
    buffer name = {0};
    buffer_puts(&name, text_or(p->fields, "model-prefix", ""));
    if (p->agentic)
        put_setup(&name, p);
    else
        put_lengths(&name, p->fields);
    json_object_set_new(p->fields, "exp-name", json_string(name.data));
    buffer_free(&name);
}

/* In lower case, since some file systems cannot tell cases apart. A count after a + keeps equal names apart.
 */
static const char *file_safe_name(loader *l, const recipe_point *p) {
    buffer name = {0};
    buffer_printf(&name, "%.*s", MAX_NAME_KEY, p->key);
    if (p->agentic)
        buffer_puts(&name, "_agentic");
    else
        put_lengths(&name, p->fields);
    put_setup(&name, p);
    buffer_truncate(&name, min_i64((int64_t)name.len, MAX_NAME_KEY + 80));
    for (char *c = name.data; *c; c++)
        *c = (char)(isalnum((unsigned char)*c) || (c > name.data && strchr(".-", *c)) ? tolower(*c) : '_');
    int32_t count = int_or(l->name_counts, name.data, 0) + 1;
    set_int(l->name_counts, name.data, count);
    if (count > 1)
        buffer_printf(&name, "+%d", count);
    return keep_text(l, name.data);
}

/* Results are told apart by fingerprint and concurrency. InferenceX's configs do repeat points. */
static bool check_new(loader *l, const recipe_point *p) {
    if (!json_member(p->fields, "kaon"))
        return true;
    const char *identity = keep_text(l, xsprintf("%s %d", p->fingerprint, p->conc));
    const char *first = text_or(l->first_names, identity, NULL);
    if (first)
        return refuse_point(l, p, "conc-list", "the point at concurrency %d repeats %s", p->conc, first);
    json_object_set_new(l->first_names, identity, json_string(p->name));
    return true;
}

/* Takes over `conc`, the value of the field. */
static bool add_point(loader *l, const recipe_point *row, json_t *conc) {
    recipe_set *set = l->set;
    if ((set->n_points & (set->n_points - 1)) == 0)
        set->points = xrealloc(set->points, (2 * (size_t)set->n_points + 1) * sizeof *set->points);
    recipe_point *p = &set->points[set->n_points++];
    *p = *row;
    p->fields = keep_value(l, json_copy(row->fields));
    json_object_set_new(p->fields, "conc", conc);
    p->conc = p->multinode ? MAX_CONC : (int32_t)json_integer_value(conc);
    for (size_t i = 0; i < json_array_size(conc); i++)
        p->conc = min_int(p->conc, (int32_t)json_integer_value(json_array_get(conc, i)));
    set_experiment_name(p);
    p->name = file_safe_name(l, p);
    l->points_bytes += json_dumpb(p->fields, NULL, 0, JSON_COMPACT);
    if (l->points_bytes > MAX_POINTS_BYTES)
        return refuse_point(l, p, "conc-list", "the points take more than %d MiB", MAX_POINTS_BYTES >> 20);
    return check_new(l, p) && resolve_flags(l, p);
}

/* A range doubles from its start, and always has its end. */
static json_t *list_concurrencies(const json_t *row) {
    if (json_member(row, "conc-list"))
        return json_copy(json_member(row, "conc-list"));
    json_t *list = json_array();
    int32_t end = int_or(row, "conc-end", 1);
    for (int32_t conc = int_or(row, "conc-start", 1); conc < end; conc *= 2)
        json_array_append_new(list, json_integer(conc));
    json_array_append_new(list, json_integer(end));
    return list;
}

static bool expand_row(loader *l, recipe_point row) {
    row.fields = keep_value(l, json_object());
    if (!build_fields(l, &row) || !resolve_settings(l, &row))
        return false;
    write_fingerprint(&row);
    json_t *list = keep_value(l, list_concurrencies(row.row)), *conc;
    if (row.multinode && !row.agentic)
        return add_point(l, &row, json_incref(list));
    size_t i;
    json_array_foreach(list, i, conc) {
        if (!add_point(l, &row, row.multinode ? json_pack("[O]", conc) : json_incref(conc)))
            return false;
    }
    return true;
}

/* Settings of speculation pass over rows that do not speculate, but they must not pass over all. */
static bool check_speculation_is_used(const loader *l, const yaml_file *file, const json_t *level,
                                      int first_point) {
    const json_t *block = json_member(level, "kaon");
    bool ok = !json_member(block, "speculation");
    for (int i = first_point; !ok && i < l->set->n_points; i++)
        ok = l->set->points[i].settings.speculation.method;
    return ok || refuse_at(l->err, file, yaml_line(file, block, "speculation"),
                           "speculation has no effect: no row here sets spec-decoding");
}

static bool expand_item(loader *l, recipe_point item) {
    const json_t *rows = json_member(item.item, "search-space");
    int first_of_item = l->set->n_points;
    for (size_t i = 0; i < json_array_size(rows); i++) {
        int first_of_row = l->set->n_points;
        item.row = json_array_get(rows, i);
        if (!expand_row(l, item) || !check_speculation_is_used(l, item.file, item.row, first_of_row))
            return false;
    }
    return check_speculation_is_used(l, item.file, item.item, first_of_item);
}

bool expand_entry(loader *l, const yaml_file *file, const char *key, const json_t *entry) {
    recipe_point p = {
        .key = key, .file = file, .entry = entry, .multinode = json_is_true(json_member(entry, "multinode"))};
    int first_point = l->set->n_points;
    for (int agentic = 0; agentic < 2; agentic++) {
        const json_t *items =
            json_member(json_member(entry, "scenarios"), agentic ? AGENTIC_SCENARIO : FIXED_SCENARIO);
        p.agentic = agentic;
        for (size_t i = 0; i < json_array_size(items); i++) {
            p.item = json_array_get(items, i);
            if (!expand_item(l, p))
                return false;
        }
    }
    return check_speculation_is_used(l, file, entry, first_point);
}
