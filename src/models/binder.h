/* Hands a model its weights by name and shape, from a checkpoint or as seeded dummies.
 *
 * The first failure sticks and later calls do nothing, so binding is straight-line code. Without a device the
 * binder only checks and counts: a model is bound once that way before anything is loaded. */
#pragma once
#include "models/online_quant.h"
#include "models/shards.h"
#include "ops/ops.h"

typedef enum {
    WEIGHT_TABLE,     /* only looked up */
    WEIGHT_HEAD,      /* multiplies the rows that get logits */
    WEIGHT_WIDE,      /* multiplies every row, and quantised checkpoints leave it alone */
    WEIGHT_JOINED,    /* the same, but its input is put together from pieces, and so is never quantised */
    WEIGHT_QUANTISED, /* multiplies every row, and is quantised if the config or an option says so */
    WEIGHT_ABSORBED,  /* the same, but inside attention, where it takes no quantised input */
    WEIGHT_ROUTED,    /* bind_experts' own */
} weight_role;

typedef enum {
    SUM_OF_ROWS,
    JOIN_OF_ROWS,
    JOIN_OF_OUTPUTS,
    JOIN_OF_DRAFTS,  /* once for each draft of a block, of a row for each sequence */
    JOIN_IN_CONTEXT, /* of rows, among the context ranks alone; a join or an all-to-all, which move as much */
    /* Of an indexer's 32-bit counts or winners, for the rows that see more than its top_k keys. It is among
     * the context ranks, or among all if those are 1. */
    JOIN_OF_SEARCHES,
    N_COLLECTIVE_KINDS
} collective_kind;

typedef struct {
    int32_t count;
    int64_t values; /* the widths of their results, added up */
} collective_count;

/* Of one rank. */
typedef struct {
    int64_t bytes, activation_bytes;
    int64_t body_bytes, body_fp8_values, body_wide_values;
    int64_t head_bytes, head_values;
    /* Of all routed experts, which are no part of the body. A row reads `chosen_share` of them. */
    int64_t expert_bytes, expert_fp8_values, expert_wide_values;
    double chosen_share;
    int32_t n_held_experts; /* of one layer */
    int32_t n_cache_scales;
    int64_t host_table_bytes;                         /* no part of `bytes` */
    collective_count collectives[N_COLLECTIVE_KINDS]; /* of one pass; none with one rank */
} weight_counts;

typedef struct {
    device *device; /* or NULL */
    device_kind kind;
    device_options sizes;
    checkpoint *checkpoint;     /* NULL for dummies */
    const json_t *quantisation; /* the config's, or NULL */
    online_quant *online;       /* or NULL */
    rank_place place;
    rank_sizes rank_sizes; /* to be checked before anything is loaded */
    uint64_t n_small_dummies;
    const int32_t *token_classes; /* on the host, for a model that has them; NULL for dummies */
    bool in_drafter;
    char scope[128]; /* what names are relative to */
    weight_counts counts;
    bool failed;
    kaon_error *err;
} binder;

/* Shapes are always the stored ones. What is bound is this rank's shard. */
typedef struct {
    const char *module; /* the tensor is MODULE.weight */
    int32_t rows;
    division by_rows;
} weight_part;

void bind_scope(binder *b, const char *format, ...) PRINTF_LIKE(2);
/* NULL if there is no such tensor, as with dummies. It does not count as used. */
const stored_tensor *bind_find(const binder *b, const char *name, const char *suffix);
bool bind_has(const binder *b, const char *name);
/* Lets tensors that match an fnmatch pattern, in any scope, go unused. */
void bind_skip(binder *b, const char *pattern);

/* The parts are stacked by rows. */
const matrix *bind_stacked(binder *b, weight_role role, const weight_part *parts, int n_parts, int32_t cols);
const matrix *bind_matrix(binder *b, weight_role role, const char *module, int32_t rows, int32_t cols);
const matrix *bind_by_rows(binder *b, weight_role role, const char *module, int32_t rows, int32_t cols,
                           division by);
/* Its products are to be summed over the ranks. */
const matrix *bind_by_columns(binder *b, weight_role role, const char *module, int32_t rows, int32_t cols,
                              division by);

/* Expert i's part is the module SET.i.MODULE, unless the checkpoint has all in one tensor SET.STACKED. */
typedef struct {
    const char *set, *stacked;
    int32_t count, n_chosen;
    /* NULL, or the parts of one more expert, which comes last and serves every row. */
    const weight_part *shared;
    division held, by_columns; /* of the set, which then has no shared one; of each expert */
} expert_names;

/* Whether the shared expert's parts would be loaded as the others' are, so that it can be one of them. */
bool bind_shared_is_alike(binder *b, const expert_names *names, const weight_part *parts, int n_parts);
const expert_matrices *bind_experts(binder *b, const expert_names *names, const weight_part *parts,
                                    int n_parts, int32_t cols);

/* A small tensor as host floats, to be freed. Dimensions of 1 are ignored; cols is 1 for a vector.
 * Dummies lie within `spread` of `mean`. */
float *bind_floats(binder *b, const char *name, int32_t rows, int32_t cols, float mean, float spread);
/* The same, but only this rank's rows. */
float *bind_own_floats(binder *b, const char *name, int32_t rows, int32_t cols, division by, float mean,
                       float spread);
/* Moves host floats to the device, and frees them. */
const float *bind_upload(binder *b, float *values, int64_t count);

typedef struct {
    float eps;
    bool zero_centred; /* the stored weight is 1 less than the factor */
} norm_style;

rms_norm bind_norm(binder *b, const char *name, int32_t width, norm_style style);
/* For a head of that shape, which was bound before. NULL if there is to be none. */
const screen *bind_screen(binder *b, const matrix *head, int32_t rows, int32_t cols);
/* Device memory of arbitrary contents, for ops to pass tables through. */
void *bind_scratch(binder *b, int64_t bytes);
selection bind_selection(binder *b, int32_t top_k);
activation *bind_rows(binder *b, rows_kind kind, int32_t max_rows, int32_t width);
