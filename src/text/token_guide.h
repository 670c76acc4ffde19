/* Limits which tokens a reply may continue with. One thread at a time uses a guide. */
#pragma once
#include "base/numbers.h"

#include <stdbool.h>

typedef struct token_guide token_guide;

/* In a mask, bit t % 32 of word t / 32 is set if token t may come. */
PORTABLE int32_t mask_words(int32_t vocab_size) {
    return ceil_div(vocab_size, 32);
}

struct token_guide {
    /* How many more tokens surely need no mask, whatever they are. While they last, steps run ahead. */
    int32_t (*count_free)(const token_guide *g);
    /* Writes a mask for the next token, and one for the token after each draft as if the drafts stood. It
     * stops after a mask that forbids its draft, and returns how many it wrote. No mask is empty. The guide
     * stays where it was. */
    int32_t (*write_masks)(token_guide *g, uint32_t *masks, const int32_t *drafts, int32_t n_drafts);
    /* Moves past a token. False if it was not allowed. */
    bool (*advance)(token_guide *g, int32_t token);
    void (*free)(token_guide *g);
};
