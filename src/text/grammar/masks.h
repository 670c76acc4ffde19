/* Finds the tokens that threads can take, and remembers the answers. Any thread may call. */
#pragma once
#include "text/grammar/matcher.h"
#include "text/token_guide.h"
#include "text/tokenizer.h"

typedef struct mask_maker mask_maker;

/* Borrows the tokenizer and the list. */
mask_maker *mask_maker_new(const tokenizer *t, int32_t vocab_size, const token_list *eos_tokens);
void mask_maker_free(mask_maker *k);

static inline void mask_allow(uint32_t *mask, int32_t token) {
    mask[token / 32] |= 1U << (token % 32);
}
static inline bool mask_allows(const uint32_t *mask, int32_t token) {
    return mask[token / 32] >> (token % 32) & 1;
}

/* Whether a token stands for its bytes. Those that do not are special, control or end tokens, or are
 * empty, or hold a byte that stands for a marker. */
bool mask_is_text(const mask_maker *k, int32_t token);
/* Whether some token is just this byte. */
bool mask_can_spell(const mask_maker *k, uint8_t byte);

/* Each adds text tokens to the mask. */
void mask_add_threads(mask_maker *k, uint32_t *mask, matcher *m, thread_span threads);
/* Those that stay inside the text. */
void mask_add_inside(mask_maker *k, uint32_t *mask, open_text text);

/* Does now, on this thread, what the first mask inside the text would have to. */
void mask_prepare(mask_maker *k, open_text text);
