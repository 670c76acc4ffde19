/* InferenceX's master configs and runners file. */
#include "bench/recipe/parts.h"

#include <stdio.h>
#include <string.h>

enum { MAX_RANKS = 4096, MAX_GPUS = 1 << 20 };

#define TEXT SCHEMA_TEXT
#define RANKS SCHEMA_INT, .min = 1, .max = MAX_RANKS
#define CONC SCHEMA_INT, .min = 1, .max = MAX_CONC
#define LENGTH SCHEMA_INT, .min = 1, .max = MAX_TOKENS
#define LIST_OF(item) SCHEMA_LIST, .min = 1, .members = &(item)
#define REQUIRED .required = true

static const schema_field any_item = {.kind = SCHEMA_ANY}, text_item = {.kind = TEXT},
                          conc_item = {.kind = CONC};

static const schema_field router[] = {{"name", TEXT, REQUIRED}, {"version", TEXT, REQUIRED}, {0}};
static const schema_field backend[] = {{"name", TEXT, REQUIRED}, {"version", .kind = TEXT}, {0}};

static const schema_field scenarios[] = {
    {FIXED_SCENARIO, SCHEMA_LIST, .members = &any_item},
    {AGENTIC_SCENARIO, SCHEMA_LIST, .members = &any_item},
    {0},
};

static const schema_field any_level[] = {{"kaon", .kind = SCHEMA_ANY}, {0}};

static const schema_field entry_fields[] = {
    {"image", TEXT, REQUIRED},
    {"model", TEXT, REQUIRED},
    {"model-prefix", TEXT, REQUIRED},
    {"precision", TEXT, REQUIRED},
    {"framework", TEXT, REQUIRED},
    {"runner", TEXT, REQUIRED},
    {"multinode", SCHEMA_BOOL, REQUIRED},
    {"scenarios", SCHEMA_MAPPING, REQUIRED, .members = scenarios},
    {"disagg", .kind = SCHEMA_BOOL},
    {"router", SCHEMA_MAPPING, .members = router},
    {"kv-p2p-transfer", .kind = TEXT},
    {.members = any_level},
};

static const schema_field any_scenario[] = {{"search-space", LIST_OF(any_item), REQUIRED},
                                            {.members = any_level}};
static const schema_field fixed_item[] = {
    {"isl", LENGTH, REQUIRED}, {"osl", LENGTH, REQUIRED}, {.members = any_scenario}};
static const schema_field agentic_item[] = {{"dram-utilization", SCHEMA_NUMBER, .max = 1},
                                            {.members = any_scenario}};

static const schema_field any_row[] = {
    {"conc-list", LIST_OF(conc_item)},
    {"conc-start", CONC},
    {"conc-end", CONC},
    {"spec-decoding", TEXT, .choices = "none, mtp, draft_model"},
    {"router", SCHEMA_MAPPING, .members = router},
    {.members = any_level},
};

static const schema_field single_node_row[] = {
    {"tp", RANKS, REQUIRED}, {"pp", RANKS}, {"dcp-size", RANKS},
    {"pcp-size", RANKS},     {"ep", RANKS}, {"dp-attn", .kind = SCHEMA_BOOL},
    {.members = any_row},
};

static const schema_field worker[] = {
    {"num-worker", SCHEMA_INT, REQUIRED, .max = MAX_RANKS},
    {"tp", RANKS, REQUIRED},
    {"ep", RANKS, REQUIRED},
    {"dp-attn", SCHEMA_BOOL, REQUIRED},
    {"pp", RANKS},
    {"dcp-size", RANKS},
    {"pcp-size", RANKS},
    {"hardware", .kind = TEXT},
    {"additional-settings", SCHEMA_LIST, .members = &text_item},
    {0},
};

static const schema_field multi_node_row[] = {
    {"prefill", SCHEMA_MAPPING, REQUIRED, .members = worker},
    {"decode", SCHEMA_MAPPING, REQUIRED, .members = worker},
    {"kv-p2p-transfer", .kind = TEXT},
    {.members = any_row},
};

static const schema_field agentic_row[] = {
    {"kv-offloading", TEXT, .choices = "none, dram"},
    {"kv-offload-backend", SCHEMA_MAPPING, .members = backend},
    {0},
};

static bool check_version(const schema_check *c, const json_t *holder, const char *component) {
    const json_t *value = json_member(holder, component);
    return strncmp(text_or(value, "version", ""), "image:", 6) != 0 ||
           refuse_key(c, value, "version", "the version of %s must be its own, not \"image:...\"", component);
}

static bool check_concurrency(const schema_check *c, const json_t *row) {
    int32_t start = int_or(row, "conc-start", 0), end = int_or(row, "conc-end", 0);
    if (json_member(row, "conc-list"))
        return (!start && !end) ||
               refuse_key(c, row, "conc-list", "give conc-list or conc-start and conc-end, not both");
    if (!start || !end)
        return refuse_key(c, row, NULL, "a row needs conc-list, or both conc-start and conc-end");
    return start <= end || refuse_key(c, row, "conc-start", "conc-start %d is above conc-end %d", start, end);
}

static bool check_layout(const schema_check *c, const json_t *layout) {
    int32_t tp = int_or(layout, "tp", 1), dcp = int_or(layout, "dcp-size", 1);
    int32_t n_workers = int_or(layout, "num-worker", 1);
    if ((int64_t)tp * int_or(layout, "pp", 1) * int_or(layout, "pcp-size", 1) * (n_workers ? n_workers : 1) >
        MAX_GPUS)
        return refuse_key(c, layout, "tp", "this takes more than %d GPUs", MAX_GPUS);
    return tp % dcp == 0 || refuse_key(c, layout, "dcp-size", "dcp-size %d does not divide tp %d", dcp, tp);
}

static bool check_workers(const schema_check *c, const json_t *entry, const json_t *row) {
    const json_t *prefill = json_member(row, "prefill"), *decode = json_member(row, "decode");
    if (!json_member(prefill, "hardware") != !json_member(decode, "hardware"))
        return refuse_key(c, json_member(prefill, "hardware") ? prefill : decode, "hardware",
                          "hardware goes on both prefill and decode, or on neither");
    if (json_is_true(json_member(entry, "disagg")) && !json_member(entry, "kv-p2p-transfer") &&
        !json_member(row, "kv-p2p-transfer"))
        return refuse_key(c, row, NULL, "disagg needs kv-p2p-transfer on the entry or on every row");
    return check_layout(c, prefill) && check_layout(c, decode);
}

static bool check_offloading(const schema_check *c, const json_t *item, const json_t *row, bool multinode) {
    if (!multinode && !json_member(row, "kv-offloading"))
        return refuse_key(c, row, NULL, "a single-node agentic row lacks kv-offloading");
    bool has_backend = json_member(row, "kv-offload-backend");
    if (!text_is(row, "kv-offloading", "dram"))
        return !has_backend ||
               refuse_key(c, row, "kv-offload-backend", "kv-offload-backend needs kv-offloading: dram");
    if (!has_backend)
        return refuse_key(c, row, "kv-offloading", "kv-offloading: dram needs kv-offload-backend");
    if (!json_member(item, "dram-utilization"))
        return refuse_key(c, row, "kv-offloading",
                          "kv-offloading: dram needs dram-utilization beside search-space");
    return check_version(c, row, "kv-offload-backend");
}

static bool check_one_place(const schema_check *c, const json_t *entry, const json_t *row,
                            const char *field) {
    return !json_member(entry, field) || !json_member(row, field) ||
           refuse_key(c, row, field, "%s goes on the entry or on its rows, not on both", field);
}

static bool check_row(const schema_check *c, const json_t *entry, const json_t *item, size_t index,
                      bool agentic) {
    const json_t *rows = json_member(item, "search-space"), *row = json_array_get(rows, index);
    bool multinode = json_is_true(json_member(entry, "multinode"));
    return schema_check_mapping(c, row, yaml_item_line(c->file, rows, index),
                                multinode ? "a multi-node row" : "a single-node row",
                                multinode ? multi_node_row : single_node_row, agentic ? agentic_row : NULL) &&
           check_concurrency(c, row) && (multinode ? check_workers(c, entry, row) : check_layout(c, row)) &&
           (!agentic || check_offloading(c, item, row, multinode)) && check_version(c, row, "router") &&
           check_one_place(c, entry, row, "router") && check_one_place(c, entry, row, "kv-p2p-transfer") &&
           check_settings(c, row);
}

static bool check_item(const schema_check *c, const json_t *items, size_t index, bool agentic) {
    const json_t *item = json_array_get(items, index), *utilization = json_member(item, "dram-utilization");
    return schema_check_mapping(c, item, yaml_item_line(c->file, items, index),
                                agentic ? "an item of " AGENTIC_SCENARIO : "an item of " FIXED_SCENARIO,
                                agentic ? agentic_item : fixed_item, NULL) &&
           check_settings(c, item) &&
           (!utilization || json_number_value(utilization) != 0 ||
            refuse_key(c, item, "dram-utilization", "dram-utilization must be above 0"));
}

/* Clears *ok at a fault, and goes on past it only if faults are kept. */
static void check_items(const schema_check *c, const json_t *entry, bool agentic, bool *ok) {
    const json_t *items =
        json_member(json_member(entry, "scenarios"), agentic ? AGENTIC_SCENARIO : FIXED_SCENARIO);
    for (size_t i = 0; i < json_array_size(items) && schema_keep_fault(c, *ok); i++) {
        const json_t *item = json_array_get(items, i), *rows = json_member(item, "search-space");
        *ok &= check_item(c, items, i, agentic);
        for (size_t row = 0; row < json_array_size(rows) && schema_keep_fault(c, *ok); row++)
            *ok &= check_row(c, entry, item, row, agentic);
    }
}

static bool check_entry_fields(const schema_check *c, const char *key, const json_t *entry) {
    int line = yaml_line(c->file, c->file->root, key);
    if (!*key || strchr(key, '*'))
        return refuse_at(c->err, c->file, line, "the key \"%s\" must not be empty or hold a *", key);
    char name[160];
    snprintf(name, sizeof name, "the entry %s", key);
    if (!schema_check_mapping(c, entry, line, name, entry_fields, NULL))
        return false;
    const char *needs_nodes = json_is_true(json_member(entry, "disagg")) ? "disagg"
                              : json_member(entry, "kv-p2p-transfer")    ? "kv-p2p-transfer"
                                                                         : NULL;
    if (needs_nodes && !json_is_true(json_member(entry, "multinode")))
        return refuse_key(c, entry, needs_nodes, "%s needs multinode: true", needs_nodes);
    const json_t *all = json_member(entry, "scenarios");
    const json_t *fixed = json_member(all, FIXED_SCENARIO), *agentic = json_member(all, AGENTIC_SCENARIO);
    if (!json_array_size(fixed) && !json_array_size(agentic))
        return refuse_key(c, entry, "scenarios",
                          "scenarios needs an item under " FIXED_SCENARIO " or " AGENTIC_SCENARIO);
    const char *runner = text_or(entry, "runner", "");
    if (json_array_size(agentic) && (strncmp(runner, "cluster:", 8) != 0 || !runner[8]))
        return refuse_key(c, entry, "runner", "an agentic entry needs a runner cluster:NAME, not \"%s\"",
                          runner);
    return check_version(c, entry, "router") && check_settings(c, entry);
}

bool check_entry(const schema_check *c, const char *key, const json_t *entry) {
    bool ok = check_entry_fields(c, key, entry);
    /* What a row may hold depends on it. */
    if (!json_is_boolean(json_member(entry, "multinode")))
        return ok;
    check_items(c, entry, false, &ok);
    check_items(c, entry, true, &ok);
    return ok;
}

static bool check_each(const schema_check *c, const char *section, const schema_field *field) {
    const char *label;
    json_t *value, *mapping = json_member(c->file->root, section);
    json_object_foreach(mapping, label, value) {
        if (!schema_check_value(c, value, yaml_line(c->file, mapping, label), label, field))
            return false;
    }
    return true;
}

bool check_runners(const schema_check *c) {
    static const schema_field top[] = {
        {"labels", SCHEMA_MAPPING, REQUIRED}, {"hardware", .kind = SCHEMA_MAPPING}, {0}};
    static const schema_field node[] = {
        {"available-cpu-dram-mib", SCHEMA_INT, REQUIRED, .min = 1, .max = INT32_MAX},
        {"gpus-per-node", RANKS, REQUIRED},
        {0},
    };
    return schema_check_mapping(c, c->file->root, yaml_line(c->file, c->file->root, NULL), "a runners file",
                                top, NULL) &&
           check_each(c, "labels", &(schema_field){.kind = LIST_OF(text_item)}) &&
           check_each(c, "hardware", &(schema_field){.kind = SCHEMA_MAPPING, .members = node});
}
