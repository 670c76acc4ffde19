#include "text/grammar/token_trie.h"

#include <string.h>

static int compare_tokens(const void *left, const void *right, void *t) {
    size_t a_len, b_len;
    const char *a = tokenizer_bytes(t, *(const int32_t *)left, &a_len);
    const char *b = tokenizer_bytes(t, *(const int32_t *)right, &b_len);
    int order = memcmp(a, b, a_len < b_len ? a_len : b_len);
    return order ? order : (int)a_len - (int)b_len;
}

void sort_tokens_by_bytes(const tokenizer *t, token_list *tokens) {
    if (tokens->n > 1)
        qsort_r(tokens->ids, tokens->n, sizeof *tokens->ids, compare_tokens, (void *)t);
}

token_trie token_trie_build(const tokenizer *t, const token_list *tokens) {
    token_trie trie = {0};
    int32_t path[MAX_TOKEN_BYTES];
    size_t depth = 0;
    for (int32_t i = 0; i < tokens->n; i++) {
        size_t len, shared = 0;
        const uint8_t *bytes = (const uint8_t *)tokenizer_bytes(t, tokens->ids[i], &len);
        /* The last byte is never shared, so two tokens with the same bytes each get a node. */
        while (shared < depth && shared + 1 < len && trie.at[path[shared]].byte == bytes[shared])
            shared++;
        while (depth > shared)
            trie.at[path[--depth]].skip = trie.n;
        for (; depth < len; depth++) {
            int32_t token = depth + 1 == len ? tokens->ids[i] : -1;
            path[depth] = APPEND(trie, (trie_node){.token = token, .depth = depth, .byte = bytes[depth]});
        }
    }
    while (depth > 0)
        trie.at[path[--depth]].skip = trie.n;
    return trie;
}
