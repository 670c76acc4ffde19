#include "text/added_tokens.h"

#include "base/memory.h"
#include "text/unicode.h"

typedef struct added_node {
    int32_t first_child, next_sibling;
    char byte;
    bool ends_token;
    added_token token;
} node;

/* Parent 0 is the root. */
static int32_t find_child(const added_tokens *set, int32_t parent, char byte) {
    int32_t child = parent ? set->nodes[parent].first_child : set->roots[(unsigned char)byte];
    while (child && set->nodes[child].byte != byte)
        child = set->nodes[child].next_sibling;
    return child;
}

static int32_t add_child(added_tokens *set, int32_t parent, char byte) {
    int32_t child = ++set->n_nodes;
    if (child >= set->capacity) {
        set->capacity = 2 * child + 64;
        set->nodes = xrealloc(set->nodes, (size_t)set->capacity * sizeof *set->nodes);
    }
    int32_t *first = parent ? &set->nodes[parent].first_child : &set->roots[(unsigned char)byte];
    set->nodes[child] = (node){.next_sibling = *first, .byte = byte};
    *first = child;
    return child;
}

void added_tokens_insert(added_tokens *set, const char *text, size_t len, added_token token) {
    int32_t at = 0;
    for (size_t i = 0; i < len; i++) {
        int32_t child = find_child(set, at, text[i]);
        at = child ? child : add_child(set, at, text[i]);
    }
    set->nodes[at].ends_token = true;
    set->nodes[at].token = token;
}

void added_tokens_free(added_tokens *set) {
    free(set->nodes);
}

/* The longest token that the text starts with, or NULL. */
static const added_token *match(const added_tokens *set, const char *text, size_t len, size_t *matched) {
    const added_token *longest = NULL;
    int32_t at = 0;
    for (size_t i = 0; i < len; i++) {
        at = find_child(set, at, text[i]);
        if (!at)
            break;
        if (set->nodes[at].ends_token) {
            longest = &set->nodes[at].token;
            *matched = i + 1;
        }
    }
    return longest;
}

int32_t added_tokens_find(const added_tokens *set, const char *text, size_t len) {
    size_t matched = 0;
    const added_token *token = match(set, text, len, &matched);
    return token && matched == len ? token->id : -1;
}

size_t added_tokens_control_at(const added_tokens *set, const char *text, size_t len, int32_t *id) {
    size_t matched = 0;
    const added_token *token = match(set, text, len, &matched);
    if (!token || !token->is_control)
        return 0;
    *id = token->id;
    return matched;
}

static const added_token *match_unquoted(const added_tokens *set, const added_scan *scan, size_t start,
                                         size_t *matched) {
    const added_token *token = match(set, scan->text + start, scan->len - start, matched);
    if (!token || !token->is_control || !scan->quoted)
        return token;
    size_t unquoted = 0;
    while (unquoted < *matched && !scan->quoted[start + unquoted])
        unquoted++;
    *matched = 1;
    return match(set, scan->text + start, unquoted, matched);
}

static bool touches_word(const added_scan *scan, size_t start, size_t end) {
    return (start > 0 && unicode_is_word(utf8_previous(scan->text, &start))) ||
           (end < scan->len && unicode_is_word(utf8_next(scan->text, &end)));
}

static size_t skip_spaces_back(const added_scan *scan, size_t start) {
    for (size_t at = start; at > scan->taken && unicode_is_space(utf8_previous(scan->text, &at));)
        start = at;
    return start;
}

static size_t skip_spaces(const added_scan *scan, size_t end) {
    /* A token of white space may lie inside what the one before took. That run is not walked again. */
    end = end > scan->taken ? end : scan->taken;
    for (size_t at = end; at < scan->len && unicode_is_space(utf8_next(scan->text, &at));)
        end = at;
    return end;
}

static void take(added_scan *scan, int32_t id, size_t start, size_t end) {
    scan->plain = scan->text + scan->taken;
    scan->plain_len = start > scan->taken ? start - scan->taken : 0;
    scan->id = id;
    scan->taken = end;
}

void added_tokens_next(const added_tokens *set, added_scan *scan) {
    while (set->n_nodes && scan->searched < scan->len) {
        size_t start = scan->searched, matched = 1;
        const added_token *token = match_unquoted(set, scan, start, &matched);
        size_t end = scan->searched = start + matched;
        if (token && !(token->single_word && touches_word(scan, start, end))) {
            take(scan, token->id, token->lstrip ? skip_spaces_back(scan, start) : start,
                 token->rstrip ? skip_spaces(scan, end) : end);
            return;
        }
    }
    take(scan, -1, scan->len, scan->len);
}
