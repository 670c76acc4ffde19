/* A compiled grammar: a graph of rules, each of which stands for a set of texts. It never changes once built.
 */
#pragma once
#include "base/buffer.h"
#include "text/grammar/automaton.h"
#include "text/grammar/numerals.h"

enum {
    MAX_NESTING = 64,         /* of arrays and objects */
    MAX_ALTERNATIVES = 128,   /* of one value, and readings of one text */
    MAX_UNORDERED = 64,       /* properties that may come in any order */
    FIRST_MARKER_BYTE = 0xf5, /* UTF-8 has none from here on, so they stand for the markers' own tokens */
    NO_LIMIT = INT32_MAX,
    NO_RULE = -1,
    EMPTY_RULE = 0, /* only the empty text */
    NEVER_RULE = 1, /* no text */
};

typedef enum {
    RULE_SEQUENCE, /* the children in turn */
    RULE_UNION,    /* one of the children */
    RULE_WORDS,    /* one of the words, and then the rule that it names */
    RULE_STRING,   /* text between quotes */
    RULE_RAW,      /* text that a closing tag must follow */
    RULE_NUMBER,
    RULE_ARRAY,     /* the children are its first items */
    RULE_OBJECT,    /* the children are its properties' values, and the words their keys */
    RULE_ARGUMENTS, /* an object without punctuation, whose keys are tags */
} rule_kind;

typedef struct {
    char *bytes;
    int32_t len;
    int32_t target; /* a rule, or for a key the index of its property */
    uint64_t hash;  /* by hash_key_byte */
} rule_word;

typedef struct {
    rule_kind kind;
    int32_t height; /* the least nesting that it needs, or NEVER */
    token_list children;
    GROWING(rule_word) words; /* sorted */
    int32_t min, max;         /* items, or characters of a string or of a further key */
    int32_t rest;             /* the value of further items or properties */
    const automaton *text;    /* of a string, or of further keys */
    token_list next_required; /* [properties + 1] the first required one from here on, or their number */
    bool ordered;             /* properties come in their order */
    bool may_be_raw;          /* a union with a RULE_RAW among its children */
    uint8_t opener, closer;   /* the first and last bytes of a key, or the first after raw text */
    numeral_range range;
} rule;

typedef struct {
    GROWING(rule *) rules;
    GROWING(automaton *) automata;
    token_list marker_tokens; /* by their bytes, less FIRST_MARKER_BYTE */
    uint64_t seed;            /* secret, so that no input can be made to collide */
    uint64_t id;
} rule_set;

static inline rule *rule_at(const rule_set *s, int32_t index) {
    return s->rules.at[index];
}

void rule_set_init(rule_set *s, uint64_t seed, uint64_t id);
void rule_set_free(rule_set *s);
/* Ends the building: sorts the words and finds the heights. */
bool rule_set_finish(rule_set *s, effort *e);
/* Takes the automaton. NULL stays NULL. */
const automaton *rule_set_keep(rule_set *s, automaton *a);

int32_t rules_add(rule_set *s, rule_kind kind);
int32_t rules_add_parent(rule_set *s, rule_kind kind, const int32_t *children, int32_t n);
#define RULES_OF(...) (int32_t[]){__VA_ARGS__}, (int32_t)(sizeof((int32_t[]){__VA_ARGS__}) / sizeof(int32_t))
int32_t rules_add_text(rule_set *s, const char *text);
void rules_add_word(rule_set *s, int32_t index, const char *bytes, size_t len, int32_t target);
/* Returns the byte that stands for the token. */
uint8_t rules_add_marker(rule_set *s, int32_t token);
/* The same for a token that may have been added; else -1. */
int32_t rules_marker_byte(const rule_set *s, int32_t token);

uint64_t hash_key_byte(const rule_set *s, uint64_t hash, uint8_t byte);
