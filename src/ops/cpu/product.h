/* One thread's share of a product. */
#pragma once
#include "ops/cpu/cpu.h"

enum {
    MAX_CHUNK = 1024, /* a widened panel and a tile's inputs share the first-level cache */
    WIDE_TILE = 3,    /* 12 sums, 3 inputs and a weight fill the registers */
    MAX_STREAM_TOKENS = 16,
};

typedef struct {
    activation *out, *in;
    activation *activated; /* NULL, or where the unit's result goes */
    const gated_unit *unit;
    const matrix *w;
    int32_t n_tokens, block_tokens, chunk, band, n_columns_out;
} product;

/* The matrix's rows from `first` to before `end`, times one block of tokens. */
void multiply_rows(const product *job, int32_t first, int32_t end, int32_t first_token);

/* linear.c */
/* Cuts the product into tasks for `sharers` threads, and returns how many. multiply_band runs one. */
int plan_product(product *job, int sharers);
task_function multiply_band;
