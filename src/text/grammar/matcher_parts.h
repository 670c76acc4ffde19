/* What the two halves of the matcher share. To feed a frame is to emit the threads that it becomes. */
#pragma once
#include "text/grammar/matcher.h"

void matcher_feed(matcher *m, frame f, int32_t symbol);
void matcher_emit(matcher *m, frame f);
/* Puts a frame on the stack, and gives a fresh one for `index` on top of it. */
frame matcher_descend(matcher *m, frame parent, int32_t index);
bool word_cursor_take(word_cursor *c, const rule *r, int32_t symbol);

static inline frame frame_below(const matcher *m, const frame *f) {
    int32_t below = f->below;
    while (m->stack.at[below].frame.kind == FRAME_USED_KEY)
        below = m->stack.at[below].frame.below;
    return m->stack.at[below].frame;
}

static inline bool rule_fits(const matcher *m, int32_t index, int depth) {
    return rule_at(m->rules, index)->height <= MAX_NESTING - depth;
}

/* matcher_lists.c */
void matcher_feed_list(matcher *m, frame f, const rule *r, int32_t symbol);
void matcher_feed_arguments(matcher *m, frame f, const rule *r, int32_t symbol);
void matcher_feed_key(matcher *m, frame f, const rule *r, int32_t symbol);
void matcher_feed_free_key(matcher *m, frame f, const rule *r, int32_t symbol);
