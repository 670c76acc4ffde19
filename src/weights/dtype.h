/* The number formats of stored tensors. */
#pragma once
#include <stdbool.h>
#include <stdint.h>

/* FP8 is E4M3 without infinities. MXFP4 describes a matrix, never a tensor: it has no size and no conversion.
 */
typedef enum { DT_F32, DT_F16, DT_BF16, DT_FP8, DT_MXFP4, DT_OTHER } dtype;

enum { FP8_BLOCK = 128 }; /* an FP8 matrix has one scale for each square of this side */

const char *dtype_name(dtype type); /* as safetensors spells it */
int dtype_bytes(dtype type);
/* Stored data need not be aligned. */
void dtype_to_float(float *out, const void *data, dtype type, int64_t count);
/* Rounds to the nearest, ties to even. FP8 saturates at 448. */
void dtype_from_float(void *out, const float *values, dtype type, int64_t count);
