/* Reads text against rules. A thread is one reading of the text so far: a stack of frames, of which only the
 * top is its own. A thread is made only if its text can still be completed, so any of them may be dropped. */
#pragma once
#include "text/grammar/rules.h"

/* The other symbols are bytes. */
enum { SYMBOL_END = 256 };

typedef enum {
    FRAME_RULE,
    FRAME_BOTTOM,   /* the reply is complete */
    FRAME_KEY,      /* a listed key of the object below */
    FRAME_FREE_KEY, /* any other key of it */
    FRAME_USED_KEY, /* lies under its object, which must not use it again */
} frame_kind;

/* The words from `low` up to `high` begin with the `n_read` bytes so far. */
typedef struct {
    int32_t low, high, n_read;
} word_cursor;

typedef struct {
    union {
        uint64_t raw[3]; /* first, so that all the bytes start as zeros */
        int32_t n_done;  /* children of a sequence */
        word_cursor cursor;
        numeral_reader number;
        struct {
            int32_t state, n_chars;
            uint64_t key_hash;
        } text;
        struct {
            uint64_t written; /* a bit for each property, if they are not ordered */
            int32_t next;     /* the index of the next item, or of the first property that may still come */
            int32_t value;    /* the rule that follows the colon */
            int32_t n_free_keys;
            uint8_t phase, n_spaces;
        } list;
    };
    int32_t rule;
    uint8_t kind, depth;
    int32_t below; /* in the matcher's stack; it goes on when this frame has ended */
} frame;

typedef struct {
    frame frame;
    uint64_t hash; /* of it and all below it */
} stacked_frame;

/* Both arrays only grow while it reads, so to go back is to restore their lengths. */
typedef struct {
    const rule_set *rules;
    GROWING(stacked_frame) stack;
    GROWING(frame) threads;
    int32_t thread_limit;
    int32_t n_kept; /* frames that were in use when the others were last dropped */
    int64_t work;
} matcher;

typedef struct {
    int32_t first, end;
} thread_span;

static inline bool has_threads(thread_span span) {
    return span.end > span.first;
}

void matcher_init(matcher *m, const rule_set *rules);
void matcher_free(matcher *m);

/* Each appends the threads that it gives. */
thread_span matcher_start(matcher *m, int32_t root);
thread_span matcher_step(matcher *m, thread_span from, int32_t symbol);
/* Reads one token's symbol if that is not negative, and else its bytes. It gives a thread if any of `from`
 * alone would. */
thread_span matcher_read(matcher *m, thread_span from, int32_t symbol, const char *bytes, size_t len);

/* Forgets everything but these threads. */
thread_span matcher_keep_only(matcher *m, thread_span span);

/* Equal for threads that take the same texts from here on. */
uint64_t matcher_hash(const matcher *m, const frame *thread);

/* What a thread in the middle of a string or a free key is reading. */
typedef struct {
    const automaton *automaton; /* NULL for other threads */
    int32_t state;
    int32_t spare_chars; /* how many it may take beyond the fewest that it needs */
    char closer;         /* the first byte after the text */
    const char *follows; /* the bytes that can come after the closer */
} open_text;

open_text rule_open_text(const rule *r, int32_t state);
open_text matcher_open_text(const matcher *m, const frame *thread);
/* A thread that takes the same texts of up to `horizon` bytes, and is the same for many lengths of a string.
 */
frame matcher_blur_length(const matcher *m, frame thread, int32_t horizon);
