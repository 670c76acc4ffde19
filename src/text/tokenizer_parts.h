/* What a tokenizer is made of, for its loader and its encoder. */
#pragma once
#include "text/added_tokens.h"
#include "text/bpe.h"
#include "text/pretokenizer.h"
#include "text/tokenizer.h"

/* In the order in which text passes through. */
struct tokenizer {
    added_tokens raw_tokens;
    bool nfc;
    added_tokens normalized_tokens;
    bool slices_text; /* as tiktoken_next_slice does */
    pretokenizer *pretokenizer;
    bpe *bpe;
    token_list before, after; /* what the post-processor puts around the text */

    vocabulary vocabulary;
    int32_t base_size;
};
