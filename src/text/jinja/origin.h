/* Where each byte of a string came from: the template, or a quote from the variables.
 * A string of both kinds has a mark for each byte, 2^origin bytes after it, so its slices have theirs too. */
#pragma once
#include "text/jinja/value.h"

enum { ORIGIN_TEMPLATE, ORIGIN_QUOTED, ORIGIN_MIXED /* and every higher number */ };

uint8_t origin_of_both(value left, value right);
/* Room for a string or a list of so many bytes, with its marks if the origin is mixed. Its len is 0. */
value origin_alloc(run *r, size_t bytes, uint8_t origin);
/* Copies bytes and their marks into such room. */
void origin_copy(value room, size_t at, value from, size_t bytes);

/* Appends a string to the output. run_write is only for what the template itself says. */
void write_text(run *r, value s);
/* What was written since `mark` stands for the byte of s at `at`. */
void origin_inherit(run *r, size_t mark, value s, size_t at);
/* Takes the marks of what was written since `mark` off the output. The caller fills in the text. */
value origin_take(run *r, size_t mark);
/* Gives the output as many marks as it has bytes. */
void origin_finish(run *r);

/* True for a trusted value, an array of starts and ends for a string that is trusted in part, or NULL. */
const json_t *origin_trust(const run *r, const json_t *json);
value origin_with_trusted(run *r, value s, const json_t *spans);

/* Whether a match of the template's own text is void, since a control token in it is only quoted. */
bool origin_hides(run *r, value found, value wanted);
