#include "models/binder.h"

#include "base/buffer.h"
#include "base/memory.h"

#include <assert.h>
#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

enum { MAX_NAME = 256, MAX_STACKED = 4 };

void bind_scope(binder *b, const char *format, ...) {
    va_list args;
    va_start(args, format);
    vsnprintf(b->scope, sizeof b->scope, format, args);
    va_end(args);
}

static const char *full_name(char *out, const binder *b, const char *name, const char *suffix) {
    snprintf(out, MAX_NAME, "%s%s%s", b->scope, name, suffix);
    return out;
}

bool bind_has(const binder *b, const char *name) {
    char full[MAX_NAME];
    return b->checkpoint && checkpoint_find(b->checkpoint, full_name(full, b, name, ""));
}

void bind_skip(binder *b, const char *pattern) {
    if (b->checkpoint)
        checkpoint_skip(b->checkpoint, pattern);
}

static bool has_shape(const stored_tensor *t, int64_t rows, int64_t cols) {
    int64_t wanted[2], n_wanted = 0, n_found = 0;
    if (rows != 1)
        wanted[n_wanted++] = rows;
    if (cols != 1)
        wanted[n_wanted++] = cols;
    for (int i = 0; i < t->n_dims; i++)
        if (t->shape[i] != 1 && (n_found == n_wanted || t->shape[i] != wanted[n_found++]))
            return false;
    return n_found == n_wanted;
}

static bool check_tensor(const stored_tensor *t, int64_t rows, int64_t cols, bool may_be_fp8,
                         kaon_error *err) {
    if (t->type == DT_OTHER || (t->type == DT_FP8 && !may_be_fp8))
        return refuse(err, "tensor %s is %s, and must be BF16, F16%s", t->name, t->type_name,
                      may_be_fp8 ? ", F32 or F8_E4M3" : " or F32");
    if (has_shape(t, rows, cols))
        return true;
    buffer found = {0}, wanted = {0};
    buffer_puts(&found, "");
    for (int i = 0; i < t->n_dims; i++)
        buffer_printf(&found, "%s%" PRId64, i ? ", " : "", t->shape[i]);
    buffer_printf(&wanted, "%" PRId64, rows);
    if (cols != 1)
        buffer_printf(&wanted, ", %" PRId64, cols);
    error_set(err, KAON_INVALID, "", "tensor %s has shape [%s], but the config asks for [%s]", t->name,
              found.data, wanted.data);
    buffer_free(&found);
    buffer_free(&wanted);
    return false;
}

static const stored_tensor *take(binder *b, const char *name, const char *suffix, int64_t rows, int64_t cols,
                                 bool may_be_fp8) {
    if (b->failed)
        return NULL;
    char full[MAX_NAME];
    const stored_tensor *t = checkpoint_take(b->checkpoint, full_name(full, b, name, suffix));
    b->failed = t ? !check_tensor(t, rows, cols, may_be_fp8, b->err)
                  : !refuse(b->err, "the checkpoint has no tensor %s", full);
    return b->failed ? NULL : t;
}

static dtype dummy_type(const binder *b, weight_role role, const char *module) {
    if (!b->quantisation || role != WEIGHT_QUANTISED)
        return DT_BF16;
    char full[MAX_NAME];
    full_name(full, b, module, "");
    size_t i;
    const json_t *entry;
    json_array_foreach(json_object_get(b->quantisation, "modules_to_not_convert"), i, entry) {
        if (json_is_string(entry) && strcmp(json_string_value(entry), full) == 0)
            return DT_BF16;
    }
    return DT_FP8;
}

static matrix_part find_part(binder *b, weight_role role, weight_part wanted, int32_t cols) {
    matrix_part part = {.type = DT_BF16, .rows = wanted.rows};
    if (!b->checkpoint) {
        part.type = dummy_type(b, role, wanted.module);
        return part;
    }
    part.weight = take(b, wanted.module, ".weight", wanted.rows, cols, true);
    if (part.weight)
        part.type = part.weight->type;
    if (part.type == DT_FP8)
        part.scale = take(b, wanted.module, ".weight_scale_inv", ceil_div(wanted.rows, FP8_BLOCK),
                          ceil_div(cols, FP8_BLOCK), false);
    return part;
}

static void count_part(binder *b, weight_role role, const matrix_part *part, int32_t cols) {
    weight_counts *counts = &b->counts;
    int64_t values = (int64_t)part->rows * cols;
    /* The GPU holds every wide format as BF16. */
    int64_t bytes =
        values * (b->kind == DEVICE_CUDA ? min_int(dtype_bytes(part->type), 2) : dtype_bytes(part->type));
    counts->bytes += bytes;
    if (role == WEIGHT_TABLE)
        return;
    if (role == WEIGHT_HEAD) {
        counts->head_bytes += bytes;
        counts->head_values += values;
        return;
    }
    counts->body_bytes += bytes;
    *(part->type == DT_FP8 ? &counts->body_fp8_values : &counts->body_wide_values) += values;
}

const matrix *bind_stacked(binder *b, weight_role role, const weight_part *parts, int n_parts, int32_t cols) {
    assert(n_parts <= MAX_STACKED);
    matrix_part found[MAX_STACKED];
    for (int i = 0; i < n_parts; i++) {
        found[i] = find_part(b, role, parts[i], cols);
        count_part(b, role, &found[i], cols);
    }
    if (b->failed || !b->device)
        return NULL;
    const matrix *loaded = b->device->ops->load_matrix(b->device, found, n_parts, cols, b->err);
    if (!loaded)
        b->failed = !refuse_within(b->err, "%s%s", b->scope, parts[0].module);
    return loaded;
}

const matrix *bind_matrix(binder *b, weight_role role, const char *module, int32_t rows, int32_t cols) {
    return bind_stacked(b, role, &(weight_part){module, rows}, 1, cols);
}

float *bind_floats(binder *b, const char *name, int32_t rows, int32_t cols, float mean, float spread) {
    int64_t count = (int64_t)rows * cols;
    float *values = xcalloc((size_t)count, sizeof *values);
    const stored_tensor *t = b->checkpoint ? take(b, name, "", rows, cols, false) : NULL;
    if (t && b->device)
        dtype_to_float(values, t->data, t->type, count);
    for (int64_t i = 0; !b->checkpoint && b->device && i < count; i++)
        values[i] = mean + spread * (2 * unit_float(mix64((uint64_t)(b->counts.bytes + i))) - 1);
    return values;
}

static void out_of_memory(binder *b, int64_t bytes) {
    b->failed = !refuse_as(b->err, KAON_FAILED, "", "%s has no room for another %.2f GiB: %.2f GiB are free",
                           b->device->name, to_gib(bytes), to_gib(b->device->ops->free_bytes(b->device)));
}

const float *bind_upload(binder *b, float *values, int64_t count) {
    int64_t bytes = count * (int64_t)sizeof *values;
    float *uploaded = NULL;
    b->counts.bytes += bytes;
    if (b->device && !b->failed) {
        uploaded = b->device->ops->alloc(b->device, bytes);
        if (uploaded)
            b->device->ops->copy(b->device, uploaded, values, bytes);
        else
            out_of_memory(b, bytes);
    }
    free(values);
    return uploaded;
}

rms_norm bind_norm(binder *b, const char *name, int32_t width, norm_style style) {
    float *weight = bind_floats(b, name, width, 1, style.zero_centred ? 0 : 1, 0.1f);
    for (int i = 0; style.zero_centred && i < width; i++)
        weight[i] += 1;
    return (rms_norm){bind_upload(b, weight, width), style.eps};
}

const screen *bind_screen(binder *b, const matrix *head, int32_t rows, int32_t cols) {
    int64_t bytes = screen_bytes(b->kind, rows, cols);
    b->counts.activation_bytes += bytes;
    if (b->failed || !b->device || !bytes || head->input != FEED_PLAIN)
        return NULL;
    const screen *made = b->device->ops->new_screen(b->device, head);
    if (!made)
        out_of_memory(b, bytes);
    return made;
}

void *bind_scratch(binder *b, int64_t bytes) {
    b->counts.activation_bytes += bytes;
    if (b->failed || !b->device)
        return NULL;
    void *memory = b->device->ops->alloc(b->device, bytes);
    if (!memory)
        out_of_memory(b, bytes);
    return memory;
}

activation *bind_rows(binder *b, rows_kind kind, int32_t max_rows, int32_t width) {
    /* An estimate for planning: on the GPU an input is held in both BF16 and FP8. */
    int value_bytes = b->kind == DEVICE_CPU || kind == ROWS_LOGITS || kind == ROWS_SCORES ? 4
                      : kind == ROWS_INPUT                                                ? 3
                                                                                          : 2;
    int64_t bytes = (int64_t)max_rows * width * value_bytes;
    b->counts.activation_bytes += bytes;
    if (b->failed || !b->device)
        return NULL;
    activation *rows = b->device->ops->new_activation(b->device, kind, max_rows, width);
    if (!rows)
        out_of_memory(b, bytes);
    return rows;
}
