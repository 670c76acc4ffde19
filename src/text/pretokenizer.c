#include "text/pretokenizer.h"

#include "base/memory.h"
#include "base/numbers.h"
#include "text/split_pattern.h"
#include "text/unicode.h"

#include <string.h>

enum { MAX_STAGES = 16 };

static const char GPT2_PATTERN[] =
    "'s|'t|'re|'ve|'m|'ll|'d| ?\\p{L}+| ?\\p{N}+| ?[^\\s\\p{L}\\p{N}]+|\\s+(?!\\S)|\\s+";

/* Cuts each piece of the stage before. A stage without a pattern puts a space in front instead. */
typedef struct {
    pcre2_code *pattern;
    bool drop_matches, drop_gaps;
} stage;

struct pretokenizer {
    stage stages[MAX_STAGES];
    int n_stages;
    bool byte_level;
};

static bool add_stage(pretokenizer *p, stage s, kaon_error *err) {
    if (p->n_stages == MAX_STAGES) {
        pcre2_code_free(s.pattern);
        return refuse(err, "more than %d steps are not supported", MAX_STAGES);
    }
    p->stages[p->n_stages++] = s;
    return true;
}

static bool add_regex(pretokenizer *p, const char *regex, kaon_error *err) {
    stage s = {.pattern = split_pattern_compile(regex, false, err)};
    return s.pattern && add_stage(p, s, err);
}

static bool load_split(pretokenizer *p, const json_t *config, kaon_error *err) {
    const json_t *pattern = json_member(config, "pattern");
    const char *regex = NULL, *literal = NULL, *behavior = "Isolated";
    bool invert = false;
    if (!json_get_string(pattern, "Regex", &regex, err) ||
        !json_get_string(pattern, "String", &literal, err) ||
        !json_get_string(config, "behavior", &behavior, err) ||
        !json_get_bool(config, "invert", &invert, err))
        return false;
    if (!regex && !literal)
        return refuse(err, "Split needs a pattern with a Regex or a String");
    bool removed = strcmp(behavior, "Removed") == 0;
    if (!removed && strcmp(behavior, "Isolated") != 0)
        return refuse(err, "the Split behavior %s is not supported, only Isolated and Removed", behavior);
    stage s = {.pattern = split_pattern_compile(regex ? regex : literal, !regex, err),
               .drop_matches = removed && !invert,
               .drop_gaps = removed && invert};
    return s.pattern && add_stage(p, s, err);
}

static bool load_digits(pretokenizer *p, const json_t *config, kaon_error *err) {
    bool individual = false;
    return json_get_bool(config, "individual_digits", &individual, err) &&
           add_regex(p, individual ? "\\p{N}" : "\\p{N}+", err);
}

static bool load_byte_level(pretokenizer *p, const json_t *config, kaon_error *err) {
    bool prefix_space = true, use_regex = true;
    p->byte_level = true;
    return json_get_bool(config, "add_prefix_space", &prefix_space, err) &&
           json_get_bool(config, "use_regex", &use_regex, err) &&
           (!prefix_space || add_stage(p, (stage){0}, err)) &&
           (!use_regex || add_regex(p, GPT2_PATTERN, err));
}

static bool load_step(pretokenizer *p, const json_t *config, kaon_error *err) {
    const char *type = "(none)";
    if (!json_get_string(config, "type", &type, err))
        return false;
    if (p->byte_level)
        return refuse(err, "%s after ByteLevel is not supported", type);
    if (strcmp(type, "Split") == 0)
        return load_split(p, config, err);
    if (strcmp(type, "Digits") == 0)
        return load_digits(p, config, err);
    if (strcmp(type, "ByteLevel") == 0)
        return load_byte_level(p, config, err);
    if (strcmp(type, "Sequence") != 0)
        return refuse(err, "the type %s is not supported, only Sequence, Split, Digits and ByteLevel", type);
    const json_t *steps = json_member(config, "pretokenizers");
    for (size_t i = 0; i < json_array_size(steps); i++)
        if (!load_step(p, json_array_get(steps, i), err))
            return false;
    return true;
}

pretokenizer *pretokenizer_load(const json_t *config, kaon_error *err) {
    pretokenizer *p = xcalloc(1, sizeof *p);
    if (load_step(p, config, err) && (p->byte_level || refuse(err, "the last step must be ByteLevel")))
        return p;
    pretokenizer_free(p);
    return NULL;
}

pretokenizer *pretokenizer_of_pattern(const char *regex, kaon_error *err) {
    pretokenizer *p = xcalloc(1, sizeof *p);
    if (add_regex(p, regex, err))
        return p;
    pretokenizer_free(p);
    return NULL;
}

void pretokenizer_free(pretokenizer *p) {
    if (!p)
        return;
    for (int i = 0; i < p->n_stages; i++)
        pcre2_code_free(p->stages[i].pattern);
    free(p);
}

/* One call of pretokenizer_split. */
typedef struct {
    const pretokenizer *p;
    piece_sink sink;
    void *user;
    size_t text_len;
    pcre2_match_data *match;
    pcre2_match_context *limits;
    pcre2_jit_stack *large_stack;
    buffer prefixed;
    kaon_error *err;
} splitter;

static int find_match(splitter *s, const pcre2_code *pattern, const char *text, size_t len, size_t from) {
    int result = pcre2_match(pattern, (PCRE2_SPTR)text, len, from, PCRE2_NO_UTF_CHECK, s->match, s->limits);
    if (result != PCRE2_ERROR_JIT_STACKLIMIT || s->large_stack)
        return result;
    /* A repeated group takes stack at each turn. The room is only reserved until it is used. */
    s->large_stack = pcre2_jit_stack_create(1 << 16, (1 << 20) + 64 * s->text_len, NULL);
    pcre2_jit_stack_assign(s->limits, NULL, s->large_stack);
    return pcre2_match(pattern, (PCRE2_SPTR)text, len, from, PCRE2_NO_UTF_CHECK, s->match, s->limits);
}

static bool run_stage(splitter *s, int index, const char *text, size_t len);

static bool cut_at_matches(splitter *s, int index, const char *text, size_t len) {
    const stage *cut = &s->p->stages[index];
    size_t done = 0;
    for (size_t from = 0; from < len;) {
        int result = find_match(s, cut->pattern, text, len, from);
        if (result == PCRE2_ERROR_NOMATCH)
            break;
        if (result < 0)
            return refuse(s->err, "the tokenizer's pattern gave up on this text (PCRE2 error %d)", result);
        const PCRE2_SIZE *span = pcre2_get_ovector_pointer(s->match);
        size_t start = span[0], end = span[1];
        if ((!cut->drop_gaps && !run_stage(s, index + 1, text + done, start - done)) ||
            (!cut->drop_matches && !run_stage(s, index + 1, text + start, end - start)))
            return false;
        from = done = end;
        if (start == end && from < len)
            utf8_next(text, &from);
    }
    return cut->drop_gaps || run_stage(s, index + 1, text + done, len - done);
}

static bool run_stage(splitter *s, int index, const char *text, size_t len) {
    if (!len)
        return true;
    if (index == s->p->n_stages) {
        s->sink(s->user, text, len);
        return true;
    }
    if (s->p->stages[index].pattern)
        return cut_at_matches(s, index, text, len);
    buffer_truncate(&s->prefixed, 0);
    buffer_puts(&s->prefixed, text[0] == ' ' ? "" : " ");
    buffer_append(&s->prefixed, text, len);
    return run_stage(s, index + 1, s->prefixed.data, s->prefixed.len);
}

bool pretokenizer_split(const pretokenizer *p, const char *text, size_t len, piece_sink sink, void *user,
                        kaon_error *err) {
    splitter s = {.p = p,
                  .sink = sink,
                  .user = user,
                  .text_len = len,
                  .match = pcre2_match_data_create(1, NULL),
                  .limits = pcre2_match_context_create(NULL),
                  .err = err};
    bool ok = (s.match && s.limits) || refuse_as(err, KAON_FAILED, "", "out of memory");
    if (ok) {
        /* One match may walk the whole text a few times; only a pattern that explodes needs more. */
        pcre2_set_match_limit(s.limits, (uint32_t)min_i64(10000000 + 32 * (int64_t)len, UINT32_MAX));
        ok = run_stage(&s, 0, text, len);
    }
    pcre2_match_data_free(s.match);
    pcre2_match_context_free(s.limits);
    pcre2_jit_stack_free(s.large_stack);
    buffer_free(&s.prefixed);
    return ok;
}
