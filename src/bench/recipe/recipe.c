#include "bench/recipe/parts.h"

#include "base/file.h"
#include "base/memory.h"
#include "base/numbers.h"

#include <ctype.h>
#include <sodium.h>
#include <string.h>

/* Jansson's own 17 digits would print 0.1 as 0.10000000000000001. */
#define AS_WRITTEN (JSON_COMPACT | JSON_ENCODE_ANY | JSON_REAL_PRECISION(15))

static char *dump(const json_t *value, size_t flags) {
    size_t len = json_dumpb(value, NULL, 0, flags);
    char *text = xcalloc(len + 1, 1);
    json_dumpb(value, text, len, flags);
    return text;
}

char *recipe_json_text(const json_t *value) {
    return dump(value, AS_WRITTEN);
}

/* InferenceX hashes Python's JSON, which escapes DEL too and writes hex digits in lower case. */
static void respell_as_python(buffer *out, char *text) {
    for (char *at = text; (at = strchr(at, '\\')); at += 2)
        for (int i = 2; at[1] == 'u' && i < 6; i++)
            at[i] = (char)tolower(at[i]);
    for (const char *at = text; *at; at++)
        if (*at == 0x7f)
            buffer_puts(out, "\\u007f");
        else
            buffer_putc(out, *at);
}

/* After a run, waivers are written and the not-run mark goes. Neither may make its results stale. */
static void leave_out_remarks(json_t *fields) {
    json_t *settings = json_copy(json_object_get(fields, "kaon"));
    json_object_del(settings, "waivers");
    json_object_del(settings, "not-run");
    json_object_del(fields, "kaon");
    if (json_object_size(settings))
        json_object_set(fields, "kaon", settings);
    json_decref(settings);
}

void write_fingerprint(recipe_point *p) {
    json_t *fields = json_copy(p->fields);
    json_object_del(fields, "conc");
    json_object_del(fields, "exp-name");
    leave_out_remarks(fields);
    char *text = dump(fields, AS_WRITTEN | JSON_SORT_KEYS | JSON_ENSURE_ASCII);
    buffer hashed = {0};
    respell_as_python(&hashed, text);
    uint8_t digest[crypto_hash_sha256_BYTES];
    crypto_hash_sha256(digest, (const uint8_t *)hashed.data, hashed.len);
    buffer_free(&hashed);
    sodium_bin2hex(p->fingerprint, sizeof p->fingerprint, digest, sizeof digest);
    free(text);
    json_decref(fields);
}

json_t *keep_value(loader *l, json_t *value) {
    json_array_append_new(l->set->owned, value);
    return value;
}

const char *keep_text(loader *l, char *text) {
    json_t *kept = keep_value(l, json_string_nocheck(text));
    free(text);
    return json_string_value(kept);
}

static char *path_beside(const char *file, const char *name) {
    const char *slash = strrchr(file, '/');
    return slash
               ? xsprintf("%.*s/%s", (int)(slash - file), file, name + (strncmp(name, "./", 2) == 0 ? 2 : 0))
               : xstrdup(name);
}

const char *recipe_path(loader *l, const recipe_point *p, const char *path) {
    return !path || *path == '/' ? path : keep_text(l, path_beside(p->file->path, path));
}

const char *recipe_path_or_word(loader *l, const recipe_point *p, const char *word) {
    return word && (strncmp(word, "./", 2) == 0 || strncmp(word, "../", 3) == 0) ? recipe_path(l, p, word)
                                                                                 : word;
}

int recipe_line(const recipe_point *point, const char *field) {
    const json_t *levels[] = {point->row, point->item, point->entry};
    for (int i = 0; i < COUNT_OF(levels); i++)
        if (json_member(levels[i], field))
            return yaml_line(point->file, levels[i], field);
    return yaml_line(point->file, point->row, NULL);
}

int recipe_setting_line(const recipe_point *point, const char *section, const char *name) {
    const json_t *levels[] = {point->row, point->item, point->entry};
    for (int i = 0; i < COUNT_OF(levels); i++) {
        const json_t *block = json_member(levels[i], "kaon");
        json_t *settings = json_member(block, section), *value;
        if (settings && !name)
            return yaml_line(point->file, block, section);
        const char *key;
        json_object_foreach(settings, key, value) {
            if (same_flag(key, name))
                return yaml_line(point->file, settings, key);
        }
    }
    return name ? recipe_setting_line(point, section, NULL) : yaml_line(point->file, point->row, NULL);
}

static bool read_runners(loader *l) {
    const recipe_sources *s = l->sources;
    char *beside = path_beside(s->paths[0], "runners.yaml");
    const char *path = s->runners ? s->runners : file_exists(beside) ? beside : NULL;
    bool ok = !path || (yaml_file_read(&l->set->runners, path, l->err) &&
                        check_runners(&(schema_check){&l->set->runners, l->err, l->sources->faults}));
    free(beside);
    return ok;
}

static bool check_key_is_new(const loader *l, const yaml_file *file, const char *key) {
    for (const yaml_file *other = l->set->files; other < file; other++)
        if (json_object_get(other->root, key))
            return refuse_at(l->err, file, yaml_line(file, file->root, key), "the key %s is already at %s:%d",
                             key, other->path, yaml_line(other, other->root, key));
    return true;
}

static bool read_recipes(loader *l, yaml_file *file, const char *path) {
    if (!yaml_file_read(file, path, l->err))
        return false;
    if (!json_object_size(file->root))
        return refuse_at(l->err, file, yaml_line(file, file->root, NULL),
                         "a recipe file must be a mapping of one key or more, each with its entry");
    const char *key;
    json_t *entry;
    json_object_foreach(file->root, key, entry) {
        const schema_check c = {file, l->err, l->sources->faults};
        int n_before = l->set->n_points;
        bool ok = check_key_is_new(l, file, key) && check_entry(&c, key, entry) &&
                  expand_entry(l, file, key, entry);
        if (ok)
            json_object_set(l->set->entries, key, entry);
        else
            l->set->n_points = n_before;
        if (!schema_keep_fault(&c, ok))
            return false;
    }
    return true;
}

bool recipe_load(recipe_set *set, const recipe_sources *sources, kaon_error *err) {
    *set = (recipe_set){.entries = json_object(), .owned = json_array()};
    if (sources->n_paths < 1)
        return refuse(err, "no recipe file is given");
    set->files = xcalloc(sources->n_paths, sizeof *set->files);
    loader l = {set, sources, json_object(), json_object(), .err = err};
    bool ok = read_runners(&l);
    for (int i = 0; ok && i < sources->n_paths; i++)
        ok = schema_keep_fault(&(schema_check){NULL, err, sources->faults},
                               read_recipes(&l, &set->files[set->n_files++], sources->paths[i]));
    json_decref(l.name_counts);
    json_decref(l.first_names);
    if (!ok || !check_eval_points(&l))
        return false;
    if (sources->trim)
        trim_points(set);
    select_evals(set, sources->agentic_evals);
    return true;
}

void recipe_free(recipe_set *set) {
    for (int i = 0; i < set->n_files; i++)
        yaml_file_free(&set->files[i]);
    yaml_file_free(&set->runners);
    free(set->files);
    free(set->points);
    json_decref(set->entries);
    json_decref(set->owned);
    *set = (recipe_set){0};
}
