#include "text/grammar/rules.h"

#include "text/grammar/hashing.h"

#include <assert.h>
#include <string.h>

void rule_set_init(rule_set *s, uint64_t seed, uint64_t id) {
    *s = (rule_set){.seed = seed, .id = id};
    rules_add(s, RULE_SEQUENCE);
    rules_add(s, RULE_UNION);
}

void rule_set_free(rule_set *s) {
    for (int32_t i = 0; i < s->rules.n; i++) {
        rule *r = rule_at(s, i);
        for (int32_t w = 0; w < r->words.n; w++)
            free(r->words.at[w].bytes);
        free(r->words.at);
        token_list_free(&r->children);
        token_list_free(&r->next_required);
        free(r);
    }
    for (int32_t i = 0; i < s->automata.n; i++)
        automaton_free(s->automata.at[i]);
    free(s->rules.at);
    free(s->automata.at);
    token_list_free(&s->marker_tokens);
}

const automaton *rule_set_keep(rule_set *s, automaton *a) {
    if (!a)
        return NULL;
    a->hash = s->seed;
    for (int32_t i = 0; i < a->states.n; i++) {
        const automaton_state *state = &a->states.at[i];
        a->hash = hash_with(a->hash, 2 * state->accepts + state->between_chars);
        a->hash = hash_with_bytes(a->hash, state->next, sizeof state->next);
    }
    APPEND(s->automata, a);
    return a;
}

int32_t rules_add(rule_set *s, rule_kind kind) {
    rule *r = xmalloc(sizeof *r);
    *r = (rule){.kind = kind, .height = NEVER, .max = NO_LIMIT, .rest = NEVER_RULE, .closer = '"'};
    return APPEND(s->rules, r);
}

int32_t rules_add_parent(rule_set *s, rule_kind kind, const int32_t *children, int32_t n) {
    int32_t index = rules_add(s, kind);
    token_list_append(&rule_at(s, index)->children, children, n);
    return index;
}

int32_t rules_add_text(rule_set *s, const char *text) {
    int32_t index = rules_add(s, RULE_WORDS);
    rules_add_word(s, index, text, strlen(text), EMPTY_RULE);
    return index;
}

int32_t rules_marker_byte(const rule_set *s, int32_t token) {
    for (int32_t i = 0; i < s->marker_tokens.n; i++)
        if (s->marker_tokens.ids[i] == token)
            return FIRST_MARKER_BYTE + i;
    return -1;
}

uint8_t rules_add_marker(rule_set *s, int32_t token) {
    if (!token_list_has(&s->marker_tokens, token))
        token_list_push(&s->marker_tokens, token);
    assert(FIRST_MARKER_BYTE + s->marker_tokens.n <= 256);
    return (uint8_t)rules_marker_byte(s, token);
}

uint64_t hash_key_byte(const rule_set *s, uint64_t hash, uint8_t byte) {
    return hash_with(hash + s->seed, byte);
}

void rules_add_word(rule_set *s, int32_t index, const char *bytes, size_t len, int32_t target) {
    rule_word word = {.bytes = xmalloc(len + 1), .len = (int32_t)len, .target = target};
    for (size_t i = 0; i < len; i++) {
        word.bytes[i] = bytes[i];
        word.hash = hash_key_byte(s, word.hash, bytes[i]);
    }
    APPEND(rule_at(s, index)->words, word);
}

static int compare_words(const void *left, const void *right) {
    const rule_word *a = left, *b = right;
    int order = memcmp(a->bytes, b->bytes, min_int(a->len, b->len));
    return order ? order : a->len - b->len;
}

static int32_t height_of_array(const rule_set *s, const rule *r) {
    int32_t height = r->min > r->children.n ? rule_at(s, r->rest)->height : 0;
    for (int32_t i = 0; i < min_int(r->min, r->children.n); i++)
        height = max_int(height, rule_at(s, r->children.ids[i])->height);
    return r->min > r->max ? NEVER : height + 1;
}

static int32_t height_of(const rule_set *s, const rule *r) {
    bool is_object = r->kind == RULE_OBJECT || r->kind == RULE_ARGUMENTS;
    int32_t least = NEVER, greatest = 0;
    for (int32_t i = 0; i < r->children.n; i++) {
        if (is_object && r->next_required.ids[i] != i)
            continue;
        least = min_int(least, rule_at(s, r->children.ids[i])->height);
        greatest = max_int(greatest, rule_at(s, r->children.ids[i])->height);
    }
    switch (r->kind) {
    case RULE_UNION:
        return least;
    case RULE_WORDS:
        for (int32_t i = 0; i < r->words.n; i++)
            greatest = max_int(greatest, rule_at(s, r->words.at[i].target)->height);
        return r->words.n ? greatest : NEVER;
    case RULE_STRING:
    case RULE_RAW:
        return max_int(r->min, r->text->states.at[STATE_START].shortest) > min_int(r->max, NEVER - 1) ? NEVER
                                                                                                      : 0;
    case RULE_NUMBER:
        return numeral_range_is_empty(&r->range) ? NEVER : 0;
    case RULE_ARRAY:
        return height_of_array(s, r);
    default:
        return greatest + is_object;
    }
}

bool rule_set_finish(rule_set *s, effort *e) {
    for (int32_t i = 0; i < s->rules.n; i++)
        if (rule_at(s, i)->words.n > 1)
            qsort(rule_at(s, i)->words.at, rule_at(s, i)->words.n, sizeof(rule_word), compare_words);
    for (bool changed = true; changed;) {
        changed = false;
        for (int32_t i = s->rules.n - 1; i >= 0; i--) {
            rule *r = rule_at(s, i);
            if (!effort_spend(e, 8 + 2 * (r->children.n + r->words.n)))
                return false;
            int32_t height = height_of(s, r);
            if (height < r->height && height <= MAX_NESTING) {
                r->height = height;
                changed = true;
            }
        }
    }
    return true;
}
