/* Sums and joins over the ranks. */
#include "base/memory.h"
#include "ops/cpu/cpu.h"

#include <assert.h>
#include <string.h>

/* Two copies of the rows, padded to equal pieces. */
static int64_t scratch_bytes(const rank_group *g, int32_t n_rows, int32_t width) {
    return 2 * round_up_i64((int64_t)n_rows * width, g->n_ranks) * (int64_t)sizeof(float);
}

bool cpu_prepare_collective(device *d, int32_t max_rows, int32_t width, kaon_error *err) {
    if (!d->options.ranks)
        return refuse(err, "the model is divided among ranks, and the device belongs to no group");
    int64_t bytes = scratch_bytes(d->options.ranks, max_rows, width);
    return cpu_reserve_scratch(d, bytes, 0) ||
           refuse_as(err, KAON_FAILED, "", "the ranks need %.2f GiB to exchange rows, and %.2f GiB is free",
                     to_gib(bytes), to_gib(memory_available_bytes()));
}

static float *pack_rows(device *d, const activation *rows, int32_t width, int32_t n_rows) {
    float *packed = (float *)as_cpu(d)->shared.data;
    for (int32_t row = 0; row < n_rows; row++)
        memcpy(packed + (int64_t)row * width, row_of(rows, row),
               (size_t)min_int(width, rows->width) * sizeof *packed);
    return packed;
}

/* The first of `pieces` becomes their sum. */
static void add_pieces(float *pieces, int32_t n_pieces, int64_t count) {
    for (const float *next = pieces + count; next < pieces + n_pieces * count; next += count)
#pragma omp simd
        for (int64_t i = 0; i < count; i++)
            pieces[i] += next[i];
}

/* Each rank adds up one piece of all, so it sends and receives about twice the rows at any number of ranks.
 * Which rank adds a value depends on the batch, but the order does not. */
void cpu_sum_ranks(device *d, activation *rows, int32_t n_rows) {
    rank_group *g = d->options.ranks;
    assert(scratch_bytes(g, n_rows, rows->width) <= as_cpu(d)->shared.bytes);
    int64_t n_values = (int64_t)n_rows * rows->width, piece = ceil_div_i64(n_values, g->n_ranks);
    float *packed = pack_rows(d, rows, rows->width, n_rows), *pieces = packed + piece * g->n_ranks;
    memset(packed + n_values, 0, (size_t)(piece * g->n_ranks - n_values) * sizeof *packed);
    g->exchange(g, pieces, packed, piece * (int64_t)sizeof *packed);
    add_pieces(pieces, g->n_ranks, piece);
    g->gather(g, packed, pieces, piece * (int64_t)sizeof *packed);
    for (int32_t row = 0; row < n_rows; row++) {
        memcpy(row_of(rows, row), packed + (int64_t)row * rows->width, (size_t)rows->width * sizeof *packed);
        cpu_feed_row(rows, FEED_PLAIN, row);
    }
    cpu_op_done(d, "sum_ranks");
}

void cpu_join_ranks(device *d, activation *out, activation *own, int32_t width, int32_t n_rows) {
    rank_group *g = d->options.ranks;
    assert(scratch_bytes(g, n_rows, g->n_ranks * width) <= as_cpu(d)->shared.bytes);
    int64_t n_values = (int64_t)n_rows * width;
    float *packed = pack_rows(d, own, width, n_rows), *all = packed + n_values;
    g->gather(g, all, packed, n_values * (int64_t)sizeof *packed);
    for (int32_t rank = 0, first = 0; rank < g->n_ranks && first < out->width; rank++, first += width)
        for (int32_t row = 0; row < n_rows; row++)
            memcpy(row_of(out, row) + first, all + rank * n_values + (int64_t)row * width,
                   (size_t)min_int(width, out->width - first) * sizeof *all);
    cpu_op_done(d, "join_ranks");
}
