/* The "pre_tokenizer" of a tokenizer.json: cuts text into the pieces that merges stay inside. */
#pragma once
#include "base/json.h"

typedef struct pretokenizer pretokenizer;

typedef void (*piece_sink)(void *user, const char *piece, size_t len);

pretokenizer *pretokenizer_load(const json_t *config, kaon_error *err);
/* Cuts at the matches of one pattern. */
pretokenizer *pretokenizer_of_pattern(const char *regex, kaon_error *err);
void pretokenizer_free(pretokenizer *p);

/* Hands the pieces of valid UTF-8 text to the sink, in order. None is empty. */
bool pretokenizer_split(const pretokenizer *p, const char *text, size_t len, piece_sink sink, void *user,
                        kaon_error *err);
