/* GLM's indexer on a device, for decodes in two ways, each with a pool of its own. Sequences read the same
 * old pages in different orders, and write to pages of their own. */
#pragma once
#include "key_lists.h"

enum { MAX_ROWS = 64, HEADS = 32, DIM = 128, RANK = 2048, TOP_K = 2048, OWN_PAGES = 2 };
enum { N_INPUTS = 3, COUNT_BYTES = (MAX_ROWS + 1) * sizeof(int32_t) };
enum { SEPARATE, AT_ONCE, N_WAYS };

typedef struct {
    const char *name;
    int32_t context;
    dtype matrix_type, cache_type;
    int32_t n_old_pages; /* a power of two; few make scores tie */
    int32_t row_step;    /* between the row counts that it runs */
    bool is_ragged;      /* contexts of all sizes, and padding */
    float head_weight, weight_spread;
    int32_t n_missing_heads;
} index_case;

typedef struct {
    char *pool;
    key_scores scores;
    selection chosen;
} results;

typedef struct {
    results on_device, on_host;
} way;

typedef struct {
    const index_case *c;
    device *d;
    index_layer layer;
    index_inputs inputs[N_INPUTS]; /* of MAX_ROWS rows, for steps to take in turn */
    int32_t n_steps;
    way ways[N_WAYS];
    int32_t n_pages, table_size, *tables;
    int64_t page_bytes;
} fixture;

activation *random_inputs(device *d, uint64_t seed, rows_kind kind, int32_t width, float mean, float spread);
device_options fixture_options(const index_case *c);
/* The caller frees its tables. */
fixture new_fixture(device *d, const index_case *c);
/* A decode that ends at `end` keys. Its old pages start at `first_page`, and go up by `page_step`. */
step_seq place_decode(const fixture *f, int32_t index, int32_t n_rows, int32_t end, int32_t first_page,
                      int32_t page_step);
/* The first decode ends at the full context. */
int32_t plan_decodes(step_seq *seqs, const fixture *f, int32_t n_rows, int32_t seq_rows);
batch make_batch(const fixture *f, step_seq *seqs, int32_t n_seqs);
/* The pool from `pool_start` on. */
void fetch_results(const fixture *f, const way *w, int64_t pool_start, int32_t n_rows);
void assert_same(const void *separate, const void *at_once, int64_t bytes, const char *what, int32_t n_rows);
