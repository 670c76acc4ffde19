/* Kimi's tokenizer: a tiktoken.model, whose control tokens tokenizer_config.json names. */
#pragma once
#include "text/tokenizer.h"

/* Fills a zeroed tokenizer. */
bool tiktoken_load(tokenizer *t, const char *folder, kaon_error *err);

/* Where the reference cuts text before it splits it. A zeroed one stands at the start. */
typedef struct {
    size_t start, end;
    int32_t n_chars; /* since the last cut that the text's length made */
} tiktoken_slice;

/* Moves to the next slice of valid UTF-8 text. False at the end. */
bool tiktoken_next_slice(tiktoken_slice *slice, const char *text, size_t len);
