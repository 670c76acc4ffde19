/* One compilation or one rendering: its memory, its limits and its way out.
 * Everything lives in its arena, so a failure jumps straight to the entry point and leaks nothing. */
#pragma once
#include "text/jinja/jinja.h"

#include <setjmp.h>

enum {
    RUN_MAX_DEPTH = 600,     /* statements, expressions and nested values, counted together */
    RUN_BYTES_PER_STEP = 32, /* for copying and comparing, which are far faster than interpreting */
};

typedef struct arena_block arena_block;

typedef struct {
    arena_block *blocks;
    char *free_at;
    size_t free_bytes;

    buffer *text; /* the output. Strings under construction borrow its end, innermost last */
    size_t text_start;
    jinja_quotes *quotes; /* or NULL. Its marks reach only as far as the last quoted byte of text */

    int64_t steps, max_steps;
    size_t memory_bytes, max_memory_bytes, max_text_bytes;
    int depth;

    int line; /* of the template, for errors */
    kaon_error *err;
    jmp_buf way_out;
} run;

/* Sets the limits for an input of this size. */
void run_set_limits(run *r, size_t input_bytes);
/* Calls work, and returns false if that failed. */
bool run_protected(run *r, void (*work)(run *r, void *context), void *context);
void arena_free(arena_block *blocks);

/* Fails with the current line before the message. */
_Noreturn void run_fail(run *r, const char *format, ...) PRINTF_LIKE(2);
/* Fails with the error that is already in r->err. */
_Noreturn void run_abort(run *r);
_Noreturn void run_out_of_steps(run *r);

/* Not zeroed. */
void *run_alloc(run *r, size_t count, size_t size) __attribute__((returns_nonnull));

static inline void run_charge(run *r, size_t steps) {
    r->steps += (int64_t)steps;
    if (r->steps > r->max_steps)
        run_out_of_steps(r);
}

static inline void run_charge_bytes(run *r, size_t bytes) {
    run_charge(r, 1 + bytes / RUN_BYTES_PER_STEP);
}

/* Every recursion passes through here, which bounds the C stack. */
static inline void run_enter(run *r) {
    run_charge(r, 1);
    if (++r->depth > RUN_MAX_DEPTH)
        run_fail(r, "the template nests or recurses deeper than its limit of %d levels", RUN_MAX_DEPTH);
}

static inline void run_leave(run *r) {
    r->depth--;
}

/* These append to r->text. */
void run_write(run *r, const char *bytes, size_t len);
void run_puts(run *r, const char *text);
void run_printf(run *r, const char *format, ...) PRINTF_LIKE(2); /* for numbers and escapes: under 64 bytes */
