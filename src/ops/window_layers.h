/* The layers of a model that attends to a window of recent tokens and to chosen rows pooled from all, and
 * that carries several residual streams.
 *
 * What they keep in a slot are rings, with position p at p % their length. A ring is longer than what is read
 * of it by a decode's drafts, so rejected rows overwrite nothing that lives, and nothing is rolled back. Each
 * op that writes a ring also fills it, for its position, in the slot of each of the batch's checkpoints. */
#pragma once
#include "ops/layers.h"
#include "weights/packed_rows.h"

enum { N_STREAMS = 4, N_STREAM_LOGITS = N_STREAMS * (2 + N_STREAMS) };

/* Hyper-connections. A block reads the streams' sum under weights `p`, which the block before it chose. */
typedef struct {
    activation *values;  /* plain rows; stream i starts at column i * the model's width */
    activation *weights; /* scores: p, and the last read's pre, post and mixing matrix */
} residual_streams;

enum { N_STREAM_WEIGHTS = N_STREAMS + N_STREAM_LOGITS };

/* Where a block reads the streams. With m = `projection` x / rms(x), for x all streams side by side:
 *     pre = sigmoid(scales[0] m + bias) + eps        post = 2 sigmoid(scales[1] m + bias)
 * and the matrix is the softmax of each row of scales[2] m + bias, plus eps, whose columns and rows are then
 * divided by their sums + eps in turn, columns first and last, `n_rounds` times the columns. */
typedef struct {
    const float *projection; /* [N_STREAM_LOGITS][N_STREAMS * width]; NULL if no block's result follows */
    const float *bias;       /* [N_STREAM_LOGITS] */
    const float *scales;     /* [3] */
    float rms_eps, eps;
    int32_t n_rounds;
    rms_norm norm; /* of the sum; without a weight the sum is read as it is */
} stream_site;

/* The last `dim` dimensions of a row turn in pairs: 2i and 2i + 1 by (float)position * inv_freq[i]. */
typedef struct {
    int32_t dim;
    const float *inv_freq;
} end_rotation;

/* Each `ratio` tokens make one row, which is key and value at once, and one index key. Row j turns by the
 * position of its first token. A token sees the rows that end at or before it. A page has PAGE_TOKENS /
 * ratio.
 *
 * With a ratio above 1 an input row is [value | gate], and each channel of the latent is the tokens' values
 * under the softmax of their gates. With a ratio of 1 it is the value. */
typedef struct {
    int32_t ratio, width, key_width;
    rms_norm norm, key_norm;
    end_rotation rotation;
    row_packing packing, key_packing;
    int64_t page_offset, key_page_offset; /* multiples of 16 */
    int32_t n_pending_rows;               /* 0 with a ratio of 1 */
    int64_t pending_offset;               /* in the slot: a ring of input rows, in FP32 */
} pooled_layer;

/* A row scores a pooled row's key k as the sum over heads h of weight_h * relu(q_h . k) / sqrt(n_heads *
 * key_width), after each query has turned and been rounded as the keys are.
 *
 * The indexer that makes candidates also scores each block of `block_rows` pooled rows by its best one, and
 * keeps the newest block and the best others. One that reads candidates looks only inside those. Both lists
 * are selections: `blocks` of block numbers, and `chosen` of page * PAGE_TOKENS + the row's place in the
 * page.
 */
typedef struct {
    int32_t n_heads;
    enum { CANDIDATES_UNUSED, CANDIDATES_MADE, CANDIDATES_READ } candidates;
    int32_t block_rows, n_blocks;
    const pooled_layer *pooled;
} pooled_indexer;

/* A token's key, which is also its value, is the norm of its input row, turned and rounded. A head attends to
 * the keys of the last `window` positions, to the chosen pooled rows, and to its sink, which has no value.
 * The result is turned back by the row's position. */
typedef struct {
    int32_t n_heads, width, window;
    rms_norm key_norm;
    end_rotation rotation;
    const float *sinks; /* [n_heads] logits */
    /* Every row sees the `window` positions before its sequence's first row, and all its rows. */
    bool sees_block;
    const pooled_layer *pooled; /* or NULL */
    row_packing packing;
    int32_t n_ring_rows;
    int64_t ring_offset; /* in the slot */
} window_layer;

/* Upper layers may run on some stretches of a prefill alone. Each is a sequence of their batch. */
typedef struct {
    int32_t seq;              /* in the whole batch */
    int32_t first, n_rows;    /* among that sequence's rows; with rows left out before it, it sees no ring */
    int32_t ends_the_prefill; /* only then is its sequence's own ring written */
} row_stretch;

enum { MAX_NGRAM = 8, MAX_NGRAM_COLUMNS = 64 };

/* Tokens have classes, of which a ring of the latest is kept. Before a sequence's start stands `pad_class`.
 */
typedef struct {
    const int32_t *classes; /* [vocabulary] */
    int32_t pad_class;
    int32_t longest; /* n-gram */
    int32_t n_ring_rows;
    int64_t ring_offset; /* in the slot: int32 */
} ngram_history;

/* Rows of E4M3 with a power of two for each MX_GROUP. They stay in the host's memory or the file's mapping.
 * host_table.h reads them. */
typedef struct {
    int64_t n_rows;
    int32_t width;
} host_table;

/* Engram. The hash of the last n classes, newest first, is the xor of each times its multiplier. Column
 * (n - 2) * n_heads + head reads the table's row at the hash modulo its prime, plus the primes before it. */
typedef struct {
    int32_t n_heads, n_columns;
    int64_t multipliers[MAX_NGRAM];
    int64_t primes[MAX_NGRAM_COLUMNS];
    const host_table *table;
    /* [N_STREAMS][width] With N(u) = u / rms(u) and d = sum(N(stream) * this * N(its key)) / sqrt(width), a
     * stream gains the value times sigmoid(sqrt(max(|d|, 1e-6)), with d's sign). */
    const float *gate_weights;
    float rms_eps;
} engram_layer;
