/* What the binder's files share. */
#pragma once
#include "models/binder.h"

enum { MAX_TENSOR_NAME = 256 };

/* binder.c */
/* Writes the scope, the name and the suffix to `out`, which holds MAX_TENSOR_NAME bytes, and returns it. */
const char *bind_full_name(char *out, const binder *b, const char *name, const char *suffix);
/* Marks the tensor as used. NULL, with the binder failed, if it is absent or has another shape. Dimensions of
 * 1 are ignored. */
const stored_tensor *bind_take(binder *b, const char *name, const char *suffix, int64_t count, int64_t rows,
                               int64_t cols);
/* bind_take for a tensor of BF16, F16 or F32. */
const stored_tensor *bind_take_wide(binder *b, const char *name, const char *suffix, int64_t count,
                                    int64_t rows, int64_t cols);

/* stored_formats.c */
/* MODULE's matrix, in the format that its dtype and its sibling tensors show. */
matrix_part take_stored_part(binder *b, const char *module, int32_t rows, int32_t cols);
/* `count` matrices in the one tensor `name`. */
matrix_part take_stored_stack(binder *b, const char *name, int32_t count, int32_t rows, int32_t cols);
