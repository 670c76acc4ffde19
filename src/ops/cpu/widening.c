/* Reads a run of a matrix's row as floats, with its scales applied. */
#include "ops/cpu/cpu.h"
#include "ops/cpu/mxfp4.h"

#include <string.h>

SPECIALISED void widen_run(float *out, const char *data, int32_t count, dtype type, float scale) {
    int32_t i = 0;
    for (; i + LANES <= count; i += LANES) {
        vec v = load_stored(data, i, type);
        if (type == DT_FP8)
            v = whole_fp8(v) * splat(scale);
        store(out + i, v);
    }
    if (i < count)
        dtype_to_float(out + i, data + (int64_t)i * stored_bytes(type), type, count - i);
    for (; i < count; i++)
        out[i] *= scale;
}

static void widen_groups(float *out, const char *data, const uint8_t *scales, int32_t count) {
    for (int32_t first = 0; first < count; first += MX_GROUP) {
        mx_group group = load_mx_group(data + first / 2, *scales++);
        UNROLLED for (int i = 0; i < MX_GROUP / LANES; i++) {
            int32_t column = first + i * LANES;
            if (column < count)
                store_up_to(out + column, count - column, mx_vector(&group, i));
        }
    }
}

void widen_weights(float *out, const cpu_part *part, int32_t row, int32_t column, int32_t count) {
    const char *data = part->data + row * part->row_bytes + bytes_of_columns(part->type, column);
    if (part->type == DT_BF16) {
        widen_run(out, data, count, DT_BF16, 1);
    } else if (part->type == DT_F16) {
        widen_run(out, data, count, DT_F16, 1);
    } else if (part->type == DT_F32) {
        memcpy(out, data, (size_t)count * sizeof *out);
    } else if (part->type == DT_MXFP4) {
        widen_groups(out, data, group_scale_at(part, row, column), count);
    } else {
        for (int32_t i = 0, run = 1 << part->column_shift; i < count; i += run)
            widen_run(out + i, data + i, min_int(run, count - i), DT_FP8, *scale_at(part, row, column + i));
    }
}
