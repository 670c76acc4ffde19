#include "ops/gpu_weights.h"

static scaled_format common_format(const matrix_part *parts, int64_t n_parts) {
    for (int64_t i = 1; i < n_parts; i++)
        if (loaded_format(&parts[i]) != loaded_format(parts))
            return UNSCALED;
    return loaded_format(parts);
}

static bool parts_start_at_multiples(const matrix_part *parts, int n_parts, int32_t step) {
    for (int i = 0; i + 1 < n_parts; i++)
        if (parts[i].rows % step)
            return false;
    return true;
}

/* Whether the rows that share a scale in a product also share one in their part. */
static bool blocks_line_up(const gpu_weights *w, const matrix_part *parts, int n_parts, bool are_experts) {
    if (!w->paired)
        return parts_start_at_multiples(parts, n_parts, are_experts ? FP8_BLOCK : STRIP_ROWS);
    return n_parts == 2 ? parts[0].rows == parts[1].rows : w->rows / 2 % STRIP_ROWS == 0;
}

static void measure(gpu_weights *w, int32_t count, int32_t cols) {
    bool is_padded = count || w->format != UNSCALED;
    w->padded_cols = is_padded ? round_up_i64(cols, FP8_BLOCK) : cols;
    w->padded_rows = w->paired   ? 2 * round_up_i64(ceil_div(w->rows, 2), FP8_BLOCK)
                     : is_padded ? round_up_i64(w->rows, FP8_BLOCK)
                                 : round_up_i64(w->rows, ALIGNED_ROWS);
    int64_t rows = w->padded_rows * max_int(count, 1);
    if (w->format == UNSCALED) {
        w->value_bytes = rows * w->padded_cols * dtype_bytes(DT_BF16);
        return;
    }
    w->value_bytes = scaled_value_bytes(w->format, rows, w->padded_cols);
    int64_t growth = w->format == SCALED_FP8_SMALL_BLOCKS ? dtype_bytes(DT_F32) : w->scales_per_tile;
    *(w->format == SCALED_MXFP4 ? &w->value_bytes : &w->scale_bytes) +=
        scaled_scale_bytes(w->format, rows, w->padded_cols) * growth;
}

static bool products_can_read(const gpu_weights *w, const matrix_part *parts, int n_parts, bool are_experts,
                              int32_t cols, bool quantises_inputs) {
    if (w->format == SCALED_MXFP4)
        return are_experts || !parts->reads_plain;
    if (w->format == SCALED_FP8_SMALL_BLOCKS)
        return !are_experts && !parts->reads_plain && parts_start_at_multiples(parts, n_parts, MX_GROUP);
    return cols % FP8_BLOCK == 0 && !parts->reads_plain &&
           (w->format == SCALED_FP8_ROWS ? quantises_inputs : blocks_line_up(w, parts, n_parts, are_experts));
}

gpu_weights gpu_weights_of(const matrix_part *parts, int32_t count, int n_parts, int32_t cols,
                           bool quantises_inputs) {
    gpu_weights w = {.format = common_format(parts, (int64_t)max_int(count, 1) * n_parts),
                     .paired = count && (n_parts == 2 || parts->is_pair),
                     .scales_per_tile = 1};
    for (int i = 0; i < n_parts; i++)
        w.rows += parts[i].rows;
    if (!products_can_read(&w, parts, n_parts, count, cols, quantises_inputs))
        w.format = UNSCALED;
    if (w.format == SCALED_FP8_BLOCKS && (count || !parts_start_at_multiples(parts, n_parts, FP8_BLOCK)))
        w.scales_per_tile = FP8_BLOCK / STRIP_ROWS;
    measure(&w, count, cols);
    return w;
}
