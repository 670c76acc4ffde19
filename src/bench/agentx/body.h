/* Turns a recorded turn into a chat request whose messages have exactly the recorded number of tokens. */
#pragma once
#include "bench/agentx/schedule.h"
#include "text/tokenizer.h"

enum { FILLER_WORD_BYTES = 15 };

typedef struct {
    char text[FILLER_WORD_BYTES]; /* a space and letters */
    uint8_t len;
} filler_word;

/* What the requests of a run share. */
typedef struct {
    filler_word *words; /* each is one token with its space and without, so trimming changes no count */
    int32_t n_words;
    char *model;   /* quoted */
    uint64_t seed; /* of the text */
    uint64_t run;  /* of the markers, which must differ from an earlier run's */
} body_style;

bool body_style_init(body_style *style, const tokenizer *t, const char *model, uint64_t seed, uint64_t run,
                     kaon_error *err);
void body_style_free(body_style *style);
/* The 48 bits that set a play apart. */
uint64_t body_marker(const body_style *style, int32_t play);

typedef struct body_writer body_writer;

body_writer *body_writer_new(const body_style *style, const dispatch *d);
/* Appends a slice that takes well under a millisecond, and says whether the JSON is whole. */
bool body_writer_step(body_writer *w, buffer *out);
void body_writer_free(body_writer *w);
