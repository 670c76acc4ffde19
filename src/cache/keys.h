/* Names for the prefixes of a list of tokens. A collision would serve one user another's context, so each is
 * a BLAKE2b hash keyed by the one before, and the first by a secret of the process.
 *
 * lookahead  how many tokens past its end a prefix's caches depend on: 1 with a drafter, else 0 */
#pragma once
#include <stdbool.h>
#include <stdint.h>

typedef struct {
    uint64_t words[4];
} prefix_key;

typedef struct {
    prefix_key *keys; /* keys[i] names the first i pages, so keys[0] names the salt alone */
    int32_t n_pages, lookahead;
} key_chain;

/* `salt` may be NULL. */
key_chain key_chain_new(const char *salt, int32_t lookahead);
void key_chain_free(key_chain *chain);

/* Makes room for that many tokens, so that extending allocates nothing. */
void key_chain_reserve(key_chain *chain, int32_t max_tokens);
/* Names every page that the tokens determine. There must be room. */
void key_chain_extend(key_chain *chain, const int32_t *tokens, int32_t n_tokens);
/* The name of the state after `length` tokens. The chain must have the pages before it. */
prefix_key key_of_state(const key_chain *chain, const int32_t *tokens, int32_t length);

bool keys_equal(const prefix_key *a, const prefix_key *b);
/* How many leading pages are the same, or -1 if the salts differ. */
int32_t key_chains_common_pages(const key_chain *a, const key_chain *b);
