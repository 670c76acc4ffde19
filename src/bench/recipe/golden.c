#include "bench/recipe/golden.h"

#include "base/file.h"
#include "base/memory.h"
#include "base/numbers.h"
#include "base/yaml.h"

#include <ctype.h>
#include <dirent.h>
#include <errno.h>
#include <stdio.h>
#include <string.h>

#define NATIVE "native"
#define DEFAULT_SAMPLING "default-default"

/* Measured by SemiAnalysis for InferenceX (Apache-2.0) on SPEED-Bench's coding prompts. */
static const struct {
    const char *name, *text;
} built_in[] = {
    {"qwen3.8-27b-fp8__mtp__native__default-default", "qwen3.8-27b-fp8: {thinking_on: {3: 2.52}}"},
    {"glm-5.2-fp8__mtp__native__default-default", "glm-5.2-fp8: {thinking_on: {3: 2.99}}"},
    {"kimi-k3__dspark__kimi-k3-dspark__probabilistic-block", "kimi-k3: {thinking_on: {2: 2.51, 6: 3.75}}"},
    {"deepseek-v4.1-flash__dspark__native__probabilistic-block",
     "deepseek-v4.1-flash: {thinking_on: {5: 3.51}}"},
};

enum { PART = 256 };

/* What a file's name says about it. An empty method means that it says nothing. */
typedef struct {
    char model[PART], method[PART], variant[PART], sampling[PART];
    bool is_new;
} label;

typedef struct {
    const golden_query *query;
    yaml_file best;
    const json_t *modes; /* the model's part of it */
    int rank;
    char *rival;   /* a file that ranks as high */
    buffer others; /* the model's files for other drafts */
} search;

static const char *last_part(const char *path) {
    const char *end = path + strlen(path);
    while (end > path && end[-1] == '/')
        end--;
    while (end > path && end[-1] != '/')
        end--;
    return end;
}

/* Old names drop the punctuation that new ones keep: kimik3 is Kimi-K3. */
static bool same_name(const char *a, const char *b) {
    for (;; a++, b++) {
        a += strspn(a, "-_./ ");
        b += strspn(b, "-_./ ");
        if (!*a || tolower((unsigned char)*a) != tolower((unsigned char)*b))
            return !*a && !*b;
    }
}

static bool same_as_pair(const char *name, const char *first, const char *second) {
    char *pair = xsprintf("%s-%s", first, second);
    bool same = same_name(name, pair);
    free(pair);
    return same;
}

/* MODEL__METHOD__DRAFT__SAMPLER-VERIFIER, read from the right, since a model's key may hold anything. */
static bool read_new_name(label *l, const char *stem) {
    char *parts[] = {l->sampling, l->variant, l->method};
    int n = 0, end = (int)strlen(stem);
    for (int at = end - 2; at > 0 && n < COUNT_OF(parts); at--)
        if (at + 2 < end && strncmp(stem + at, "__", 2) == 0) {
            snprintf(parts[n++], PART, "%.*s", end - at - 2, stem + at + 2);
            end = at;
        }
    snprintf(l->model, PART, "%.*s", end, stem);
    return n == COUNT_OF(parts);
}

/* MODEL_METHOD, then perhaps _VARIANT or _SAMPLER_sample_method_VERIFIER_rejection_sample_method. */
static bool read_old_name(label *l, const char *stem, const char *method) {
    size_t len = strlen(method);
    for (const char *at = stem; (at = strpbrk(at, "_-")); at++) {
        if (strncmp(at + 1, method, len) != 0 || !strchr("_-", at[len + 1]))
            continue;
        const char *rest = at + len + 1 + (at[len + 1] != 0), *verifier = strstr(rest, "_sample_method_");
        snprintf(l->model, PART, "%.*s", (int)(at - stem), stem);
        snprintf(l->method, PART, "%s", method);
        if (verifier) {
            int sampler_len = (int)(verifier - rest);
            verifier += strlen("_sample_method_");
            snprintf(l->sampling, PART, "%.*s-%.*s", sampler_len, rest, (int)strcspn(verifier, "_"),
                     verifier);
        } else if (*rest) {
            snprintf(l->variant, PART, "%s", rest);
        }
        return true;
    }
    return false;
}

static const char *yaml_suffix(const char *name) {
    const char *dot = strrchr(name, '.');
    return dot && (strcmp(dot, ".yaml") == 0 || strcmp(dot, ".yml") == 0) ? dot : NULL;
}

static label read_name(const char *name, const char *wanted_method) {
    const char *methods[] = {wanted_method, "mtp", "eagle", "eagle3", "dspark"}, *suffix = yaml_suffix(name);
    char stem[PART];
    snprintf(stem, sizeof stem, "%.*s", (int)(suffix ? (size_t)(suffix - name) : strlen(name)), name);
    label l = {.is_new = true};
    if (read_new_name(&l, stem))
        return l;
    l = (label){.variant = NATIVE, .sampling = DEFAULT_SAMPLING};
    for (int i = 0; i < COUNT_OF(methods) && !read_old_name(&l, stem, methods[i]); i++)
        continue;
    return l;
}

static bool has_draft(const label *l, const golden_query *q) {
    if (!*l->method)
        return true;
    /* An old name leaves out the draft that was made for the model, which a new one calls MODEL-METHOD. */
    bool own_draft =
        !l->is_new && strcmp(l->variant, NATIVE) == 0 && same_as_pair(q->variant, l->model, l->method);
    return strcmp(l->method, q->method) == 0 && (own_draft || same_name(l->variant, q->variant)) &&
           same_name(l->sampling, q->sampling);
}

/* 0 if the file is about another model. A file's name speaks only for a file of one model. */
static int rank_model(const yaml_file *file, const label *l, const golden_query *q, const json_t **modes) {
    const char *key;
    json_t *value;
    int n_models = 0;
    json_object_foreach(file->root, key, value) {
        if (strcmp(key, "source_run") == 0 || strcmp(key, "collection") == 0)
            continue;
        n_models++;
        *modes = value;
        if (same_name(last_part(key), last_part(q->model)))
            return 3;
    }
    if (n_models != 1 || !q->prefix || !*l->model)
        return 0;
    return q->precision && same_as_pair(l->model, q->prefix, q->precision) ? 2
                                                                           : same_name(l->model, q->prefix);
}

/* Keeps the file if it is the best so far, and leaves the caller the loser to free. */
static void consider(search *s, yaml_file *file, const label *l) {
    const json_t *modes = NULL;
    int rank = 2 * rank_model(file, l, s->query, &modes);
    if (!rank)
        return;
    if (!has_draft(l, s->query)) {
        buffer_printf(&s->others, "; it has method %s, draft-variant %s, draft-sampling %s", l->method,
                      l->variant, l->sampling);
        return;
    }
    rank += l->is_new;
    if (rank < s->rank)
        return;
    free(s->rival);
    s->rival = rank == s->rank ? xstrdup(s->best.path) : NULL;
    yaml_file loser = s->best;
    s->best = *file;
    *file = loser;
    s->modes = modes;
    s->rank = rank;
}

/* `text` is NULL for a file on disk. */
static bool search_file(search *s, const char *path, const char *text, kaon_error *err) {
    yaml_file file;
    label l = read_name(last_part(path), s->query->method);
    bool ok = text ? yaml_file_parse(&file, text, strlen(text), path, err) : yaml_file_read(&file, path, err);
    if (ok)
        consider(s, &file, &l);
    yaml_file_free(&file);
    return ok;
}

static bool search_folder(search *s, const char *folder, kaon_error *err) {
    struct dirent **names;
    int n = scandir(folder, &names, NULL, alphasort);
    if (n < 0)
        return refuse(err, "cannot read %s: %s", folder, strerror(errno));
    bool ok = true;
    for (int i = 0; i < n; i++) {
        const char *name = names[i]->d_name;
        char *path = xsprintf("%s/%s", folder, name);
        if (ok && *name != '.' && yaml_suffix(name) && file_exists(path) &&
            read_name(name, s->query->method).method[0])
            ok = search_file(s, path, NULL, err);
        free(path);
        free(names[i]);
    }
    free(names);
    return ok;
}

static bool search_all(search *s, kaon_error *err) {
    const golden_query *q = s->query;
    bool ok = !q->path ||
              (folder_exists(q->path) ? search_folder(s, q->path, err) : search_file(s, q->path, NULL, err));
    for (int i = 0; ok && !q->path && i < COUNT_OF(built_in); i++)
        ok = search_file(s, built_in[i].name, built_in[i].text, err);
    if (ok && !s->rank)
        return refuse(
            err,
            "%s has no golden acceptance length for %s with method %s, draft-variant %s, draft-sampling %s%s",
            q->path ? q->path : "the built-in table", q->model, q->method, q->variant, q->sampling,
            s->others.len ? s->others.data : "");
    return ok && (!s->rival ||
                  refuse(err, "the golden files %s and %s match equally well", s->rival, s->best.path));
}

static bool refuse_unmeasured(const char *source, const char *what, const json_t *measured, kaon_error *err) {
    buffer keys = {0};
    const char *key;
    json_t *value;
    json_object_foreach((json_t *)measured, key, value) {
        if (!json_is_null(value))
            buffer_printf(&keys, "%s%s", keys.len ? ", " : "", key);
    }
    error_set(err, KAON_INVALID, "", "no golden acceptance length was measured for %s: %s has %s", what,
              source, keys.len ? keys.data : "none");
    buffer_free(&keys);
    return false;
}

static bool read_cell(golden_cell *out, const search *s, kaon_error *err) {
    const golden_query *q = s->query;
    const char *mode = q->thinking_off ? "thinking_off" : "thinking_on";
    snprintf(out->source, sizeof out->source, "%s%s", q->path ? "" : "the built-in table of InferenceX's ",
             last_part(s->best.path));
    const json_t *by_k = json_member(s->modes, mode);
    if (!by_k)
        return refuse_unmeasured(out->source, mode, s->modes, err);
    char k[16], what[48];
    snprintf(k, sizeof k, "%d", q->k);
    snprintf(what, sizeof what, "k = %s with %s", k, mode);
    const json_t *cell = json_member(by_k, k);
    if (!cell)
        return refuse_unmeasured(out->source, what, by_k, err);
    out->length = json_number_value(cell);
    return (out->length >= 1 && out->length <= q->k + 1.0) ||
           refuse_at(err, &s->best, yaml_line(&s->best, by_k, k),
                     "the acceptance length for k = %s must be a number from 1 to %.0f", k, q->k + 1.0);
}

bool golden_lookup(golden_cell *out, const golden_query *query, kaon_error *err) {
    golden_query q = *query;
    q.variant = q.variant ? q.variant : NATIVE;
    q.sampling = q.sampling ? q.sampling : DEFAULT_SAMPLING;
    search s = {.query = &q};
    bool ok = search_all(&s, err) && read_cell(out, &s, err);
    yaml_file_free(&s.best);
    free(s.rival);
    buffer_free(&s.others);
    return ok;
}

double golden_built_in_length(const char *model, int32_t k) {
    for (int i = 0; i < COUNT_OF(built_in); i++) {
        label l = {0};
        read_new_name(&l, built_in[i].name);
        const golden_query query = {model, .method = l.method, .variant = l.variant, .sampling = l.sampling,
                                    .k = k};
        golden_cell cell;
        kaon_error unmeasured;
        if (golden_lookup(&cell, &query, &unmeasured))
            return cell.length;
    }
    return 0;
}
