#include "base/buffer.h"
#include "base/memory.h"
#include "models/bind_internal.h"

#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>

void bind_scope(binder *b, const char *format, ...) {
    va_list args;
    va_start(args, format);
    vsnprintf(b->scope, sizeof b->scope, format, args);
    va_end(args);
}

const char *bind_full_name(char *out, const binder *b, const char *name, const char *suffix) {
    snprintf(out, MAX_TENSOR_NAME, "%s%s%s", b->scope, name, suffix);
    return out;
}

const stored_tensor *bind_find(const binder *b, const char *name, const char *suffix) {
    char full[MAX_TENSOR_NAME];
    return b->checkpoint ? checkpoint_find(b->checkpoint, bind_full_name(full, b, name, suffix)) : NULL;
}

bool bind_has(const binder *b, const char *name) {
    return bind_find(b, name, "") != NULL;
}

void bind_skip(binder *b, const char *pattern) {
    if (b->checkpoint)
        checkpoint_skip(b->checkpoint, pattern);
}

enum { MOST_DIMS = 3 };

static bool has_shape(const stored_tensor *t, const int64_t *wanted, int n_wanted) {
    int n_found = 0;
    for (int i = 0; i < t->n_dims; i++)
        if (t->shape[i] != 1 && (n_found == n_wanted || t->shape[i] != wanted[n_found++]))
            return false;
    return n_found == n_wanted;
}

static char *describe_shape(const int64_t *shape, int n_dims) {
    buffer text = {0};
    buffer_puts(&text, "");
    for (int i = 0; i < n_dims; i++)
        buffer_printf(&text, "%s%" PRId64, i ? ", " : "", shape[i]);
    return text.data;
}

static bool check_shape(const stored_tensor *t, const int64_t shape[MOST_DIMS], kaon_error *err) {
    int64_t wanted[MOST_DIMS] = {1};
    int n_wanted = 0;
    for (int i = 0; i < MOST_DIMS; i++)
        if (shape[i] != 1)
            wanted[n_wanted++] = shape[i];
    if (has_shape(t, wanted, n_wanted))
        return true;
    char *found = describe_shape(t->shape, t->n_dims), *asked = describe_shape(wanted, max_int(n_wanted, 1));
    error_set(err, KAON_INVALID, "", "tensor %s has shape [%s], but the config asks for [%s]", t->name, found,
              asked);
    free(found);
    free(asked);
    return false;
}

const stored_tensor *bind_take(binder *b, const char *name, const char *suffix, int64_t count, int64_t rows,
                               int64_t cols) {
    if (b->failed)
        return NULL;
    char full[MAX_TENSOR_NAME];
    const stored_tensor *t = checkpoint_take(b->checkpoint, bind_full_name(full, b, name, suffix));
    b->failed = t ? !check_shape(t, (int64_t[]){count, rows, cols}, b->err)
                  : !refuse(b->err, "the checkpoint has no tensor %s", full);
    return b->failed ? NULL : t;
}

const stored_tensor *bind_take_wide(binder *b, const char *name, const char *suffix, int64_t count,
                                    int64_t rows, int64_t cols) {
    const stored_tensor *t = bind_take(b, name, suffix, count, rows, cols);
    if (t && dtype_bytes(t->type) < 2)
        b->failed = !refuse(b->err, "tensor %s is %s, and must be BF16, F16 or F32", t->name, t->type_name);
    return b->failed ? NULL : t;
}

/* Ranks differ in the bytes that they have bound, and must agree on what all of them hold. */
static void fill_dummy(binder *b, float *values, int64_t count, float mean, float spread) {
    uint64_t seed = b->place.n_ranks > 1 ? mix64(b->n_small_dummies++) : (uint64_t)b->counts.bytes;
    for (int64_t i = 0; i < count; i++)
        values[i] = mean + spread * (2 * unit_float(mix64(seed + (uint64_t)i)) - 1);
}

float *bind_own_floats(binder *b, const char *name, int32_t rows, int32_t cols, division by, float mean,
                       float spread) {
    char full[MAX_TENSOR_NAME];
    rank_sizes_note(&b->rank_sizes, b->place, by,
                    &(divided_dimension){bind_full_name(full, b, name, ""), "rows", rows, 1});
    shard own[MAX_RUNS];
    int n_shards = shards_of(own, b->place, by, rows);
    float *values = xcalloc((size_t)rows * (size_t)cols, sizeof *values), *next = values;
    const stored_tensor *t = b->checkpoint ? bind_take_wide(b, name, "", 1, rows, cols) : NULL;
    for (const shard *s = own; s < own + n_shards && b->device; s++) {
        int64_t first = (int64_t)s->first * cols, count = (int64_t)s->count * cols;
        if (t)
            dtype_to_float(next, (const char *)t->data + first * dtype_bytes(t->type), t->type, count);
        else if (!b->checkpoint)
            fill_dummy(b, next, count, mean, spread);
        next += count;
    }
    return values;
}

float *bind_floats(binder *b, const char *name, int32_t rows, int32_t cols, float mean, float spread) {
    return bind_own_floats(b, name, rows, cols, UNDIVIDED, mean, spread);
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
    int64_t bytes = b->place.n_ranks > 1 ? 0 : screen_bytes(b->kind, rows, cols);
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

selection bind_selection(binder *b, int32_t top_k) {
    int64_t column_bytes = b->sizes.max_rows * (int64_t)sizeof(int32_t);
    selection s = {.top_k = top_k};
    s.counts = bind_scratch(b, column_bytes);
    s.keys = bind_scratch(b, column_bytes * top_k);
    return s;
}

/* An estimate for planning. The CPU holds each form of an input in FP32, and the GPU one in BF16 and the
 * others in FP8. */
static int bytes_per_value(const binder *b, rows_kind kind) {
    const device_options *o = &b->sizes;
    if (b->kind == DEVICE_CPU)
        return 4 * (kind == ROWS_INPUT ? 1 + 2 * o->quantises_inputs + o->rounds_as_trained : 1);
    if (kind == ROWS_INPUT)
        return 3 + o->quantises_inputs;
    return kind == ROWS_LOGITS || kind == ROWS_SCORES ? 4 : 2;
}

activation *bind_rows(binder *b, rows_kind kind, int32_t max_rows, int32_t width) {
    int64_t bytes = (int64_t)max_rows * width * bytes_per_value(b, kind);
    b->counts.activation_bytes += bytes;
    if (b->failed || !b->device)
        return NULL;
    activation *rows = b->device->ops->new_activation(b->device, kind, max_rows, width);
    if (!rows)
        out_of_memory(b, bytes);
    return rows;
}
