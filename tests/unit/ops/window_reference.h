/* Window attention by its definition, in FP64, over the texts of step_script.h. */
#pragma once
#include "step_script.h"
#include "turned_reference.h"

enum { KEY_COLUMN = 4, N_POOLED_ROWS = 2 * PAGE_TOKENS }; /* a key's input starts at KEY_COLUMN */

typedef struct {
    int32_t n_heads, width, window, rotary_dim;
    int32_t top_k; /* 0 without pooled rows */
    row_packing packing, pooled_packing;
    bool rounds_as_trained;
} window_case;

/* Its inputs are such that FP32 and FP64 round each key and query alike. */
typedef struct {
    const window_case *c;
    device *owner;                    /* of the layer's weights */
    window_layer layer;               /* without its pooled layer */
    float *key_inputs, *query_inputs; /* by text and position */
    double *keys, *queries;
    float *pooled;       /* [N_POOLED_ROWS][width], as its packing holds them */
    double weight_doubt; /* tensor cores cut off their sums */
    int32_t head_step;   /* each of a GPU's rows is judged anew, so of many heads only some are */
} window_reference;

/* What a row sees of its text: the positions from `first` to before `end`, and `chosen`. */
typedef struct {
    int32_t text, position, first, end;
    const bool *is_zero; /* by position: whose key was never made */
    int32_t n_chosen;
    const int32_t *chosen; /* among the pooled rows */
} window_view;

window_reference window_reference_for(const window_case *c);
void window_reference_free(window_reference *r);
void judge_window_row(const window_reference *r, const window_view *view, const float *got);
