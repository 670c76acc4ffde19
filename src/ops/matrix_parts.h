/* What all back ends read from the parts of a matrix. */
#pragma once
#include "ops/ops.h"

static inline int32_t stored_width(const matrix_part *part, int32_t cols) {
    return part->stored_cols ? part->stored_cols : cols;
}

/* Whether its input is FEED_FP8_GROUP. */
bool reads_groups(const device *d, const matrix_part *part);
/* The binder sees to the forms of online quantisation. */
bool agree_on_groups(const device *d, const matrix_part *parts, int n_parts, kaon_error *err);
