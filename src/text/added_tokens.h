/* Tokens that are cut out of the text whole, before it is split and merged. A zeroed set is empty. */
#pragma once
#include "base/buffer.h"

typedef struct {
    int32_t id;
    bool is_control;     /* markup, which quoted text cannot make, as opposed to one more word */
    bool single_word;    /* only where no word character touches it */
    bool lstrip, rstrip; /* takes the white space on that side with it */
} added_token;

typedef struct {
    struct added_node *nodes; /* a trie over bytes; node 0 means none */
    int32_t n_nodes, capacity;
    int32_t roots[256];
} added_tokens;

/* The text must not be empty. */
void added_tokens_insert(added_tokens *set, const char *text, size_t len, added_token token);
void added_tokens_free(added_tokens *set);

/* The id of exactly this text, or -1. */
int32_t added_tokens_find(const added_tokens *set, const char *text, size_t len);

/* The length of the control token that the text starts with, or 0. */
size_t added_tokens_control_at(const added_tokens *set, const char *text, size_t len, int32_t *id);

/* A walk over one text, of valid UTF-8. Start with only text, len and perhaps quoted set. */
typedef struct {
    const char *text;
    const char *quoted; /* [len] not 0 where a byte may be no part of a control token; or NULL */
    size_t len;
    size_t searched, taken;
    const char *plain; /* the result: ordinary text, perhaps none, ... */
    size_t plain_len;
    int32_t id; /* ... and the token after it, or -1 at the end of the text */
} added_scan;

/* Finds the leftmost token, and the longest there. */
void added_tokens_next(const added_tokens *set, added_scan *scan);
