/* A model is three functions: declare caches, bind weights, forward. It knows no back end and no scheduler.
 */
#pragma once
#include "models/cache_costs.h"
#include "models/collectives.h"

/* Layers claim their share of a page or a slot by growing its size. Both are one rank's. */
typedef struct {
    rank_place place;
    dtype kv_type, index_type;
    int32_t decode_rows, max_records;
    int64_t page_bytes, slot_bytes;
    bool has_latents; /* the caches that context ranks can deal out */
    /* Index keys do not fill whole units of CACHE_ALIGNMENT, so the first indexer claims one run for all. */
    int32_t n_indexers;   /* that are still to be declared */
    int64_t index_offset; /* of the next one, or 0 before the run is claimed */
    cache_costs costs;
} cache_layout;

/* Returns their offset. */
static inline int64_t claim_slot_bytes(cache_layout *layout, int64_t bytes) {
    int64_t offset = layout->slot_bytes;
    layout->slot_bytes += round_up_i64(bytes, CACHE_ALIGNMENT);
    return offset;
}

/* Which of a prefill's rows the upper layers run on: all, those that results depend on, or one window. */
typedef enum { TAIL_OFF, TAIL_EXACT, TAIL_SHORT } prefill_tail;

/* For floors: the part of a model that runs on all rows of a prefill, while the rest runs on tails. */
typedef struct {
    int32_t tail_length; /* 0 without tails */
    weight_counts weights;
    cache_costs costs;
} lower_layers;

typedef struct model model;
typedef struct drafter drafter;

typedef struct {
    void (*declare_caches)(model *m, cache_layout *layout);
    void (*bind)(model *m, binder *b);
    /* Runs the batch, and leaves in m->logits a row for each of its outputs. */
    void (*forward)(model *m, device *d, const batch *b);
    /* Folds the slot's first n_records into its states. */
    void (*fold_records)(model *m, device *d, char *slot, int32_t n_records);
    void (*free)(model *m);
    /* The family's own multi-token-prediction head, if it has one. One that is kept apart need not be in the
     * config. */
    drafter *(*create_mtp)(model *m, bool is_apart, kaon_error *err);
    /* A block drafter, from the config of its own checkpoint, or NULL for one in the model's. */
    drafter *(*create_dspark)(model *m, const json_t *config, kaon_error *err);
} model_ops;

struct model {
    const model_ops *ops;
    const char *family;
    int32_t vocab_size, max_positions;
    const char *draft_prefix; /* of the tensors that only a drafter uses, or NULL */
    bool has_shared_experts, has_one_launch_layers;
    bool has_trained_roundings; /* they fix the formats of its caches too */
    int32_t n_token_classes;    /* 0 unless it hashes n-grams, for which the binder must have the classes */
    int32_t own_block_drafts;   /* 0 unless its checkpoint holds a block drafter */
    bool may_cut_prefills;      /* its upper layers need only a chunk's last rows */
    int32_t short_tail_rows;
    prefill_tail tail; /* set before binding */
    lower_layers lower;
    activation *logits;
    bool *is_tainted; /* NULL, or where forward marks the prefills whose rows are not finite */
};

/* A NaN stays in its row's residual stream, so the last place that the row reaches is enough. */
static inline void check_prefills(const model *m, device *d, activation *rows, const batch *b) {
    if (m->is_tainted && b->n_seqs > b->n_decodes)
        d->ops->find_tainted(d, m->is_tainted, rows, b);
}

/* A drafter is made for one target, from which it takes the hidden rows that it needs: the last layer's, or
 * several layers'. It makes all of a step's drafts in one call, whether one by one or as a block. */
struct drafter {
    void (*declare_caches)(drafter *dr, cache_layout *layout);
    void (*bind)(drafter *dr, binder *b);
    /* Runs after RULE_ACCEPT: brings its caches up to the step's rows, then fills each seat's drafts. */
    void (*draft)(drafter *dr, device *d, const step_tables *t, int32_t n_drafts);
    void (*free)(drafter *dr);
    bool drafts_a_block; /* in one pass, where others take one for each draft */
    bool selects_once;   /* only its first pass runs an indexer */
    bool has_confidence; /* it can fill t->confidences */
};

static inline void two_products(device *d, activation *out, activation *second_out, activation *in,
                                const matrix *w, const matrix *second_w, int32_t n_rows) {
    if (d->ops->linear_pair) {
        d->ops->linear_pair(d, out, second_out, in, w, second_w, n_rows);
        return;
    }
    d->ops->linear(d, out, in, w, n_rows);
    d->ops->linear(d, second_out, in, second_w, n_rows);
}

/* Reads config.json's contents, and refuses a family or a setting that we cannot honour. */
model *model_create(const json_t *config, kaon_error *err);
/* NULL for an unquantised checkpoint. */
const json_t *model_quantisation(const json_t *config);
