/* The part of a matrix that one scale covers. */
#pragma once

#include "weights/quantise.h"

enum { WHOLE_ROW = 1 << 30 }; /* more columns than any matrix has */

/* Both are powers of two. */
typedef struct {
    int32_t rows, cols;
} scale_block;

static inline scale_block scale_block_of(scaled_format format) {
    static const scale_block blocks[] = {[UNSCALED] = {1, 1},
                                         [SCALED_FP8_ROWS] = {1, WHOLE_ROW},
                                         [SCALED_FP8_BLOCKS] = {FP8_BLOCK, FP8_BLOCK},
                                         [SCALED_MXFP4] = {1, MX_GROUP},
                                         [SCALED_FP8_SMALL_BLOCKS] = {MX_GROUP, MX_GROUP}};
    return blocks[format];
}
