#include "cache/keys.h"

#include "base/memory.h"
#include "ops/plan.h"

#include <pthread.h>
#include <sodium.h>
#include <string.h>

static prefix_key secret;

static void draw_secret(void) {
    randombytes_buf(&secret, sizeof secret);
}

static prefix_key hash_under(const prefix_key *key, const void *bytes, size_t len) {
    prefix_key out;
    crypto_generichash((unsigned char *)&out, sizeof out, bytes, len, (const unsigned char *)key,
                       sizeof *key);
    return out;
}

key_chain key_chain_new(const char *salt, int32_t lookahead) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, draw_secret);
    prefix_key root = hash_under(&secret, salt ? salt : "", salt ? strlen(salt) : 0);
    return (key_chain){.keys = xmemdup(&root, sizeof root), .lookahead = lookahead};
}

void key_chain_free(key_chain *chain) {
    free(chain->keys);
}

void key_chain_reserve(key_chain *chain, int32_t max_tokens) {
    chain->keys = xrealloc(chain->keys, (size_t)(max_tokens / PAGE_TOKENS + 1) * sizeof *chain->keys);
}

/* A state's tail is shorter than a page, so the two kinds of name never hash the same bytes. */
static prefix_key hash_after(const key_chain *chain, int32_t n_pages, const int32_t *tokens, int32_t n_more) {
    return hash_under(&chain->keys[n_pages], tokens + (int64_t)n_pages * PAGE_TOKENS,
                      (size_t)(n_more + chain->lookahead) * sizeof *tokens);
}

void key_chain_extend(key_chain *chain, const int32_t *tokens, int32_t n_tokens) {
    for (; chain->n_pages < (n_tokens - chain->lookahead) / PAGE_TOKENS; chain->n_pages++)
        chain->keys[chain->n_pages + 1] = hash_after(chain, chain->n_pages, tokens, PAGE_TOKENS);
}

prefix_key key_of_state(const key_chain *chain, const int32_t *tokens, int32_t length) {
    return hash_after(chain, length / PAGE_TOKENS, tokens, length % PAGE_TOKENS);
}

bool keys_equal(const prefix_key *a, const prefix_key *b) {
    return memcmp(a, b, sizeof *a) == 0;
}

int32_t key_chains_common_pages(const key_chain *a, const key_chain *b) {
    int32_t same = -1, different = min_int(a->n_pages, b->n_pages) + 1;
    while (different - same > 1) {
        int32_t middle = (same + different) / 2;
        if (keys_equal(&a->keys[middle], &b->keys[middle]))
            same = middle;
        else
            different = middle;
    }
    return same;
}
