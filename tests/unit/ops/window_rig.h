/* Plays a script of steps through the ops of window attention, and judges every row. */
#pragma once
#include "window_reference.h"

typedef struct {
    int32_t longest_chunk, threads;
    int32_t tail; /* the rows of a stretch, before each checkpoint and a chunk's end; 0 to run all */
    bool drafts;  /* a block follows each step */
} way_to_run;

typedef struct {
    window_reference reference;
    first_results results;
    way_to_run way;
    device *host, *d; /* The script is played on the first. The second runs the ops; a GPU gets copies */
    char *gpu_pool;
    window_layer layer;
    pooled_layer pooled;
    activation *keys, *queries, *out, *spare;
    selection chosen;
    bool is_zero[SCRIPT_SLOTS][TEXT_LENGTH]; /* keys that a slot's ring never got */
    int32_t n_cut_rows, n_rows_after_zeros, n_block_rows;
} window_rig;

void play_window(window_rig *r, uint64_t seed, way_to_run way);
void release_window(window_rig *r);
