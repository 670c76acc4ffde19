/* Tokens by their bytes, laid out in the order in which a walk visits them. */
#pragma once
#include "text/grammar/growing.h"
#include "text/tokenizer.h"

enum { MAX_TOKEN_BYTES = 255 };

typedef struct {
    int32_t token; /* that ends here, or -1 */
    int32_t skip;  /* the first node that is not below this one */
    uint8_t depth; /* how many bytes come before this one */
    uint8_t byte;
} trie_node;

typedef GROWING(trie_node) token_trie;

void sort_tokens_by_bytes(const tokenizer *t, token_list *tokens);
/* The tokens are sorted, and have from 1 to MAX_TOKEN_BYTES bytes. The caller frees the nodes. */
token_trie token_trie_build(const tokenizer *t, const token_list *tokens);
