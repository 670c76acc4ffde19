/* A cache of index keys, and select_pooled over it: on the CPU, on several ranks or on a GPU. */
#pragma once
#include "score_patterns.h"
#include "thread_ranks.h"
#include "turned_reference.h"

enum { N_TABLES = 2, KEY_OFFSET = 48, MOST_GPU_ROWS = 2400 };

typedef struct {
    int32_t ratio, n_heads, key_width, rotary_dim;
    row_packing packing;
    bool rounds_as_trained;
    int32_t top_k, block_rows, n_blocks;
    int32_t length, threads;
} pooled_case;

/* Two page tables, whose pages alternate and fall, each with keys of its own. */
typedef struct {
    const pooled_case *c;
    device *d;   /* rank 0's, on the CPU */
    device *gpu; /* NULL, or where the op runs, on copies */
    char *gpu_pool;
    pooled_layer gpu_pooled;
    thread_ranks *ranks;
    int n_ranks;
    pooled_layer pooled;
    pooled_indexer layers[3]; /* by their use of candidates */
    int32_t n_keys, n_pages;  /* of a table */
    int32_t *words;
    float *keys; /* [N_TABLES][n_keys][key_width] */
    char *pool;
    int64_t page_bytes;
    bool has_exact_scores; /* each is the first value of its key, or that negated */
    uint64_t n_draws;
} pooled_rig;

void open_rig(pooled_rig *r, const pooled_case *c);
void open_rig_of_ranks(pooled_rig *r, const pooled_case *c, int n_ranks);
void open_rig_on_gpu(pooled_rig *r, const pooled_case *c);
void close_rig(pooled_rig *r);

int32_t place_of(const pooled_rig *r, int32_t pages_at, int32_t key);
/* The rig takes the keys, and leaves in them what the cache holds. */
void store_keys(pooled_rig *r, float *keys);
void store_pattern(pooled_rig *r, score_pattern kind, int32_t nan_period);
void draw_query(pooled_rig *r, float *queries, float *head_weights);
batch batch_of(const pooled_rig *r, step_seq *seqs, int32_t n_seqs);

/* Batches and lists are the host's. The first runs on the rig's GPU if it has one. */
selection run_select(pooled_rig *r, const selection *blocks, const pooled_indexer *layer, const batch *b,
                     const float *queries, const float *head_weights);
selection select_on_cpu(pooled_rig *r, const selection *blocks, const pooled_indexer *layer, const batch *b,
                        const float *queries, const float *head_weights);
void expect_same_lists(const selection *got, const selection *want, int32_t n_rows);
