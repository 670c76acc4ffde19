/* The seam between models and back ends. One thread drives a device.
 *
 * Ops are queued in order and may run later. Their arguments depend only on the batch's counts; whatever else
 * varies sits in device memory, so a captured step can be replayed. Pointers in the structs below are device
 * pointers unless their names say host. */
#pragma once
#include "ops/ranks.h"
#include "ops/window_layers.h"

typedef struct device device;

/* The low bits of a seen entry count how often the token was generated. */
#define SEEN_IN_PROMPT 0x80000000u

/* What the device remembers of a sequence between steps. */
typedef struct {
    int32_t length; /* committed tokens */
    int32_t n_records;
    int32_t has_ended;
    int32_t tokens[MAX_DECODE_ROWS]; /* the next decode's rows: the newest token, then the drafts */
} seat;

/* Integer bookkeeping between the ops; step_rules.h defines each rule once for all back ends. */
typedef enum {
    RULE_BEGIN_STEP,
    RULE_ACCEPT,
    RULE_BEGIN_DRAFTS,
    RULE_TAKE_DRAFT,
    RULE_BEGIN_BLOCK,
    RULE_TAKE_BLOCK_DRAFT
} step_rule;

typedef struct {
    batch step;
    batch drafts; /* one row for each sequence of the step */
    seat *seats;
    uint32_t *seen; /* [max_seqs][vocab_size], kept up only for sequences with penalties */
    int32_t vocab_size, max_records;
    kaon_token *outputs;  /* [step.n_outputs] */
    int32_t *n_kept;      /* [step.n_seqs] */
    int32_t *next_drafts; /* [step.n_seqs][step.decode_rows - 1] the seats' drafts, for the host */
    int32_t *next_tokens; /* [step.n_rows] the token after each row */
    int32_t draft_index;  /* for RULE_TAKE_DRAFT */
    float forced_length;  /* 0, or the mean number of rows that a decode keeps whatever its drafts are */
    /* For a drafter of blocks: a row for each draft of each sequence. All but a block's first hold
     * mask_token. */
    batch block;
    int32_t mask_token;
    float *confidences; /* NULL, or like next_drafts: the chance that a draft stands if those before it do */
} step_tables;

typedef struct {
    char name[64];
    int32_t calls;
    double seconds;
} kernel_time;

/* A way to go faster that leaves results as they are. Auto uses it where it measured faster. */
typedef enum { TUNING_AUTO, TUNING_ON, TUNING_OFF } tuning;

typedef struct {
    int32_t threads; /* CPU; 0 for all that the process may use */
    int32_t max_rows, max_seqs, max_outputs;
    int32_t max_context;   /* no row stands at this position or later */
    bool quantises_inputs; /* ROWS_INPUT come in every FP8 form, for matrices quantised online */
    tuning fused_norms, expert_streams, one_launch_layers, one_launch_indexer;
    /* For a model whose roundings belong to it. Rows but logits and scores hold BF16 values, as do norms and
     * rotations on their way to a packed row, and a matrix with scales for each MX_GROUP reads
     * FEED_FP8_GROUP. */
    bool rounds_as_trained;
    /* All ranks, and those that deal out this one's latent caches. NULL for a group of one. */
    rank_group *ranks, *context_ranks;
    int32_t place_on_host;       /* picks the GPU */
    bool has_no_peers;           /* the groups only echo this rank, so nothing need leave the device */
    bool one_launch_collectives; /* one-launch kernels reach the other ranks' memory themselves */
    /* For tests, or 0: how many SMs the one-launch kernels count on, and how long they wait for a rank. */
    int32_t n_sms, peer_patience_ms;
} device_options;

typedef struct {
    void *to;
    const void *from;
    int64_t bytes;
} byte_copy;

typedef struct {
    activation *low_query;
    const matrix *query_up;
    activation *queries, *keys, *head_weights; /* products */
} index_inputs;

enum { COPY_LANES = 2 };

typedef struct {
    void (*close)(device *d); /* frees all that was allocated or loaded through the device */
    int64_t (*free_bytes)(device *d);
    /* Arbitrary contents, aligned to CACHE_ALIGNMENT. NULL when memory is short. */
    void *(*alloc)(device *d, int64_t bytes);
    void *(*alloc_host)(device *d, int64_t bytes); /* host memory that copies can use without waiting */
    /* Within the device, or either way between it and the host. With no other host memory than alloc_host's
     * it is queued like an op. */
    void (*copy)(device *d, void *to, const void *from, int64_t bytes);
    /* Marks the work queued so far, for one call of copy_beside. */
    void *(*new_mark)(device *d);
    /* The one op for other threads, of which each has a lane. It waits for the mark, copies between the
     * device and alloc_host's memory while later ops run, and returns when that is done. False if it failed.
     */
    bool (*copy_beside)(device *d, int lane, void *mark, const byte_copy *copies, int32_t n_copies);
    matrix *(*load_matrix)(device *d, const matrix_part *parts, int n_parts, int32_t cols, kaon_error *err);
    activation *(*new_activation)(device *d, rows_kind kind, int32_t max_rows, int32_t width);
    /* Refuse a layer that the back end cannot run, or reserve the scratch memory that it needs. */
    bool (*prepare_attention)(device *d, const attention_layer *layer, kaon_error *err);
    bool (*prepare_delta)(device *d, const delta_layer *layer, kaon_error *err);
    bool (*finish_loading)(device *d, kaon_error *err);

    /* For tests: rows as host floats, in every form or in the given one. They wait for the device. */
    void (*write_rows)(device *d, activation *rows, const float *values, int32_t n_rows);
    void (*read_rows)(device *d, float *values, activation *rows, feed form, int32_t n_rows);

    /* Fence 0 or 1 marks the work queued so far. Waiting fails if the device is lost. */
    void (*set_fence)(device *d, int fence);
    bool (*wait_fence)(device *d, int fence, kaon_error *err);
    /* NULL on a back end without graphs. Between begin and end, ops are recorded and not run. */
    void (*begin_capture)(device *d);
    void *(*end_capture)(device *d);
    void (*replay)(device *d, void *graph);
    /* Each moment between the two goes to the next kernel to finish. Returns how many times it wrote. */
    bool (*begin_profile)(device *d, kaon_error *err);
    int (*end_profile)(device *d, kernel_time *times, int max_times);

    void (*embed)(device *d, activation *out, const matrix *table, const int32_t *tokens, int32_t n_rows);
    /* residual += delta, unless that is NULL. Its norm goes to out's columns from out_column on. */
    void (*add_norm)(device *d, activation *out, unsigned feeds, int32_t out_column, activation *residual,
                     activation *delta, const rms_norm *n, int32_t n_rows);
    /* out[i] = in[rows[i]], in the plain form. */
    void (*gather)(device *d, activation *out, activation *in, const int32_t *rows, int32_t n_rows);
    void (*linear)(device *d, activation *out, activation *in, const matrix *w, int32_t n_rows);
    /* Two products of one input. NULL on a back end that gains nothing over two calls of linear. */
    void (*linear_pair)(device *d, activation *out, activation *second_out, activation *in, const matrix *w,
                        const matrix *second_w, int32_t n_rows);
    /* out = silu(gate) * up, where w's first half of rows makes gate. It may overwrite `scratch`, a product.
     */
    void (*linear_swiglu)(device *d, activation *out, unsigned feeds, activation *scratch, activation *in,
                          const matrix *w, int32_t n_rows);
    void (*attention)(device *d, activation *out, unsigned feeds, activation *qkv,
                      const attention_layer *layer, const batch *b);
    void (*delta_net)(device *d, activation *out, unsigned feeds, activation *qkvz, activation *gates,
                      const delta_layer *layer, const batch *b);
    /* Makes the slot's stored state the true one, as if a prefill had left it. */
    void (*delta_fold)(device *d, char *slot, const delta_layer *layer, int32_t n_records);
    /* Fills t->outputs from one row of logits each, which it may overwrite. Penalties count t->seen and the
     * drafts up to the row. Padding gets token 0. */
    void (*sample)(device *d, const step_tables *t, activation *logits);
    /* The lowest id among equals, and a valid one whatever the logits hold. */
    void (*argmax)(device *d, int32_t *tokens, activation *logits, int32_t n_rows);
    /* For a head that reads FEED_PLAIN, in whole blocks of FP8_BLOCK columns; NULL when memory is short. Both
     * are NULL on a back end for which screen_bytes is always 0. */
    const screen *(*new_screen)(device *d, const matrix *head);
    /* The tokens of linear and then argmax, but for the order of FP32 sums. It overwrites `scratch`, logits.
     */
    void (*best_tokens)(device *d, int32_t *tokens, activation *scratch, activation *in, const screen *s,
                        int32_t n_rows);
    void (*apply_rule)(device *d, step_rule rule, const step_tables *t);

    /* Copies the run, or its norm unless `n` is NULL, to out's columns from out_column on. Other forms than
     * the plain one need the run to fill `out`. */
    void (*take_columns)(device *d, activation *out, unsigned feeds, int32_t out_column, const column_run *in,
                         const rms_norm *n, int32_t n_rows);
    /* sum += extra, times the sigmoid of the one column of `gate` unless that is NULL. */
    void (*add_rows)(device *d, activation *sum, activation *extra, const column_run *gate, int32_t n_rows);
    /* out[row * stride] = sigmoid(the row's one column + *bias) */
    void (*write_sigmoids)(device *d, float *out, int32_t stride, activation *in, const float *bias,
                           int32_t n_rows);
    /* add_norm, but it takes the norm of the mix. */
    void (*mix_norm)(device *d, activation *out, unsigned feeds, activation *residual, activation *delta,
                     const residual_mix *mix, const rms_norm *n, int32_t n_rows);
    /* linear_swiglu for any unit. */
    void (*linear_gated)(device *d, activation *out, unsigned feeds, activation *scratch, activation *in,
                         const matrix *w, const gated_unit *unit, int32_t n_rows);

    /* `parts` is [count][n_parts]. */
    expert_matrices *(*load_experts)(device *d, const matrix_part *parts, int32_t count, int n_parts,
                                     int32_t cols, kaon_error *err);
    bool (*prepare_mixture)(device *d, const mixture_layer *layer, kaon_error *err);
    /* Column i is the logit of expert i. An ungated shared expert has none. */
    void (*route)(device *d, const routes *out, activation *logits, const mixture_layer *layer,
                  const batch *b);
    /* out, a product, gets the weighted sum of each row's experts, in their order. On a device that rounds as
     * trained it stays in FP32 until add_rows, except in a GPU's large prefills, for lack of room. */
    void (*run_experts)(device *d, activation *out, activation *in, const routes *chosen,
                        const mixture_layer *layer, int32_t n_rows);
    /* The bits of route and then run_experts, but it may leave `chosen` unwritten. NULL on a back end that
     * gains nothing over the two. */
    void (*route_and_run)(device *d, activation *out, activation *in, const routes *chosen,
                          activation *logits, const mixture_layer *layer, const batch *b);

    /* A branch holds the products of a layer's shared expert, and may run beside the ops that follow it, up
     * to the join. Neither writes what the other uses. All are NULL on a back end with one stream. */
    bool (*prepare_branch)(device *d, kaon_error *err);
    /* False if the device would gain nothing; then nothing is to be ended or joined. */
    bool (*begin_branch)(device *d, int32_t n_rows);
    void (*end_branch)(device *d);
    void (*join_branch)(device *d);

    /* The ops between the two may run as one launch, with the same results. Whether they do depends only on
     * the batch's counts, so it is settled before a step's first op. Both are NULL on a back end without. */
    void (*begin_one_launch)(device *d, const batch *b);
    void (*end_one_launch)(device *d);

    /* delta_net for a layer by channel. */
    void (*channel_delta)(device *d, activation *out, unsigned feeds, const channel_delta_inputs *in,
                          const delta_layer *layer, const batch *b);

    bool (*prepare_latent)(device *d, const latent_layer *layer, kaon_error *err);
    /* An input row is [latent | shared key], before their norm and rotation. */
    void (*write_latents)(device *d, activation *latents, const latent_layer *layer, const batch *b);
    /* Reads every key from the cache: all up to the row's own, or those `chosen` unless that is NULL. The
     * queries are the first columns. The output is multiplied by the sigmoid of `gate`, unless that is NULL.
     */
    void (*latent_attention)(device *d, activation *out, unsigned feeds, activation *queries,
                             const column_run *gate, const selection *chosen, const latent_layer *layer,
                             const batch *b);

    bool (*prepare_index)(device *d, const index_layer *layer, kaon_error *err);
    /* Writes the rows' keys to the cache, and then fills the selection. */
    void (*select_keys)(device *d, const selection *out, activation *queries, activation *keys,
                        activation *head_weights, const index_layer *layer, const batch *b);
    /* For tests: the steps of select_keys after the write, which give its results bit for bit. Both need a
     * prepared layer. */
    void (*score_keys)(device *d, const key_scores *out, activation *queries, activation *head_weights,
                       const index_layer *layer, const batch *b);
    void (*best_keys)(device *d, const selection *out, const key_scores *scores, const batch *b);
    /* The one-launch indexer; both are NULL on a back end without. The first says whether it can serve a
     * prepared layer, or why not. */
    bool (*admits_index)(device *d, const index_layer *layer, const matrix *query_up, int32_t top_k,
                         kaon_error *why);
    /* The bits of linear from low_query to `queries`, which it may leave unwritten, and then of select_keys.
     * For a batch that it does not serve it does nothing and returns false. For tests, `scores` gets those of
     * the rows that see more than top_k keys, unless it is NULL. */
    bool (*index_at_once)(device *d, const selection *out, const key_scores *scores, const index_inputs *in,
                          const index_layer *layer, const batch *b);

    /* Sets is_tainted[i], in host memory, for each prefill i with a value in `rows` that is not finite. */
    void (*find_tainted)(device *d, bool *is_tainted, activation *rows, const batch *b);

    /* All ranks call it together, after their prepare ops and before any collective. It may be repeated. NULL
     * on a back end that needs only the groups. */
    bool (*connect_ranks)(device *d, kaon_error *err);
    /* Every rank's rows become the sum of all ranks', added by rising rank unless NCCL adds them. */
    void (*sum_ranks)(device *d, activation *rows, int32_t n_rows);
    /* Rank i's first `width` columns go to out's from i * width on, as far as `out` reaches. */
    void (*join_ranks)(device *d, activation *out, activation *own, int32_t width, int32_t n_rows);
    /* embed from a table of the tokens from `first` on. Any other token gets zeros. */
    void (*embed_held)(device *d, activation *out, const matrix *table, int32_t first, const int32_t *tokens,
                       int32_t n_rows);
    /* Reserves what the first two need for such rows. */
    bool (*prepare_collective)(device *d, int32_t max_rows, int32_t width, kaon_error *err);

    /* `in` is several times as wide as w, and each run of its columns meets its own share of w's rows. A run
     * has a multiple of MX_GROUP columns. */
    void (*linear_groups)(device *d, activation *out, activation *in, const matrix *w, int32_t n_rows);

    /* For streams of `width`. This and prepare_engram are NULL on a back end that needs nothing. */
    bool (*prepare_streams)(device *d, int32_t width, kaon_error *err);
    /* Every stream becomes the row, and p = (1, 0, 0, 0). */
    void (*begin_streams)(device *d, const residual_streams *s, activation *in, int32_t n_rows);
    /* Stream k becomes post[k] * update + the sum over j of matrix[j][k] * stream j, and p becomes pre. */
    void (*add_to_streams)(device *d, const residual_streams *s, activation *update, int32_t n_rows);
    /* add_to_streams, unless `update` is NULL. Then `out` gets what the site reads, and `s` its weights. */
    void (*read_streams)(device *d, activation *out, unsigned feeds, const residual_streams *s,
                         activation *update, const stream_site *site, int32_t n_rows);
    /* To out's columns from out_column on, in the plain form. */
    void (*average_streams)(device *d, activation *out, int32_t out_column, const residual_streams *s,
                            int32_t n_rows);

    /* `values` and `scales` are NULL for seeded random ones. */
    host_table *(*load_host_table)(device *d, const stored_tensor *values, const stored_tensor *scales,
                                   int64_t n_rows, int32_t width, kaon_error *err);
    bool (*prepare_engram)(device *d, const engram_layer *layer, kaon_error *err);
    /* Fills ngrams[n_rows][longest] with each row's classes, newest first, and writes the ring. */
    void (*recall_classes)(device *d, int32_t *ngrams, const ngram_history *history, const batch *b);
    /* Fills table_rows[n_rows][n_columns], and starts to fetch those rows beside the ops that follow. */
    void (*fetch_engrams)(device *d, int32_t *table_rows, const int32_t *ngrams, const engram_layer *layer,
                          int32_t n_rows);
    /* The fetched rows, side by side. */
    void (*take_engrams)(device *d, activation *out, unsigned feeds, const int32_t *table_rows,
                         const engram_layer *layer, int32_t n_rows);
    /* An input row is a key for each stream, and then the value. */
    void (*add_engrams)(device *d, const residual_streams *s, activation *in, const engram_layer *layer,
                        int32_t n_rows);

    bool (*prepare_pooling)(device *d, const pooled_layer *layer, kaon_error *err);
    /* A row that ends a group writes its pooled row, and gets its latent in `out`: after the norm, before the
     * turn. Others get zeros. */
    void (*pool_rows)(device *d, activation *out, unsigned feeds, activation *in, const pooled_layer *layer,
                      const batch *b);
    /* The same rows write their index keys, which come before their norm. */
    void (*write_pooled_keys)(device *d, activation *keys, const pooled_layer *layer, const batch *b);
    bool (*prepare_pooled_index)(device *d, const pooled_indexer *layer, kaon_error *err);
    /* `blocks` is written or read, through its source_rows, as the layer says. */
    void (*select_pooled)(device *d, const selection *chosen, const selection *blocks, activation *queries,
                          activation *head_weights, const pooled_indexer *layer, const batch *b);
    bool (*prepare_window)(device *d, const window_layer *layer, kaon_error *err);
    /* It takes the batch's own keys from `keys`, and earlier ones from the ring. `chosen` is NULL without
     * pooled rows. `stretches` is NULL, or has one for each sequence. */
    void (*window_attention)(device *d, activation *out, unsigned feeds, activation *queries,
                             const column_run *keys, const selection *chosen, const row_stretch *stretches,
                             const window_layer *layer, const batch *b);
    /* It follows the attention, which reads what a prefill overwrites. */
    void (*write_window)(device *d, const column_run *keys, const row_stretch *stretches,
                         const window_layer *layer, const batch *b);
    /* Fills the tables of `out`, whose counts are set, with one sequence for each of the stretches, which are
     * in order. source_rows[out->n_rows] gets each row's place in `whole`. */
    void (*cut_stretches)(device *d, const batch *out, int32_t *source_rows, const row_stretch *stretches,
                          const batch *whole);
} device_ops;

typedef enum { DEVICE_CPU, DEVICE_CUDA } device_kind;

struct device {
    const device_ops *ops;
    device_kind kind;
    char name[96];
    uint64_t card; /* equal for devices that are one GPU; 0 for a CPU */
    int64_t total_bytes;
    device_options options;
};

/* "auto" takes a Hopper GPU, or says why not and takes the CPU. "cuda" fails with that reason.
 * `cpu_only` is NULL, or what is needed that the CUDA back end lacks. */
bool device_choose(device_kind *kind, const char *name, const char *cpu_only, kaon_error *err);
device *device_open(device_kind kind, const device_options *options, kaon_error *err);

/* The CPU folds records at every step, which keeps its sums in one order. CUDA rewrites a state seldom. */
PORTABLE int delta_max_records(device_kind kind, int decode_rows) {
    if (kind == DEVICE_CPU)
        return decode_rows;
    return decode_rows <= 2 ? 12 : 16;
}

/* What a head's screen takes, or 0 if it would not pay for its extra kernels. */
PORTABLE int64_t screen_bytes(device_kind kind, int32_t rows, int32_t cols) {
    int64_t n_values = (int64_t)rows * cols;
    bool fits = kind == DEVICE_CUDA && cols % FP8_BLOCK == 0 && cols <= MAX_SCREEN_COLS;
    return fits && n_values >= 64 << 20 ? n_values : 0;
}
