#include "fake_guide.h"

#include "base/memory.h"
#include "fake_model.h"

#include <string.h>

typedef struct {
    token_guide base;
    int32_t n_free;
    uint64_t history;
} fake_guide;

static bool allows(const fake_guide *g, int32_t token) {
    return g->n_free > 0 || token == FAKE_EOS || (uint64_t)token % 2 == g->history % 2;
}

static int32_t count_free(const token_guide *g) {
    return ((const fake_guide *)g)->n_free;
}

static bool advance(token_guide *base, int32_t token) {
    fake_guide *g = (fake_guide *)base;
    bool is_allowed = allows(g, token);
    g->n_free = max_int(g->n_free - 1, 0);
    g->history = mix64(g->history + (uint64_t)token);
    return is_allowed;
}

static int32_t write_masks(token_guide *base, uint32_t *masks, const int32_t *drafts, int32_t n_drafts) {
    fake_guide ahead = *(fake_guide *)base;
    for (int32_t i = 0;; i++, masks += mask_words(FAKE_VOCAB)) {
        memset(masks, 0, (size_t)mask_words(FAKE_VOCAB) * sizeof *masks);
        for (int32_t token = 0; token < FAKE_VOCAB; token++)
            masks[token / 32] |= (uint32_t)allows(&ahead, token) << (token % 32);
        if (i == n_drafts || !advance(&ahead.base, drafts[i]))
            return i + 1;
    }
}

static void free_guide(token_guide *g) {
    free(g);
}

token_guide *fake_guide_new(int32_t n_free) {
    return xmemdup(&(fake_guide){{count_free, write_masks, advance, free_guide}, n_free, 0},
                   sizeof(fake_guide));
}
