/* Finds, counts and loads matrices, alone or as a layer's experts. */
#include "base/memory.h"
#include "models/bind_internal.h"
#include "models/quantisation_config.h"

#include <assert.h>
#include <stdio.h>

static matrix_part dummy_part(binder *b, weight_role role, const char *module, int32_t rows, int32_t cols) {
    matrix_part part = {.type = DT_BF16, .rows = rows};
    char full[MAX_TENSOR_NAME];
    if (role >= WEIGHT_QUANTISED)
        part.type = quantisation_dummy_type(b->quantisation, bind_full_name(full, b, module, ""),
                                            role == WEIGHT_ROUTED, b->in_drafter);
    if (part.type == DT_MXFP4 && cols % MX_GROUP != 0 && !b->failed)
        b->failed = !refuse(b->err, "%s%s has %d columns, and MXFP4 needs a multiple of %d", b->scope, module,
                            cols, MX_GROUP);
    return part;
}

static void count_part(binder *b, weight_role role, const matrix_part *part, int32_t cols) {
    weight_counts *c = &b->counts;
    scaled_format format = loaded_format(part);
    int64_t values = (int64_t)part->rows * cols;
    /* The GPU holds every wide format as BF16. */
    int64_t bytes = format == UNSCALED && b->kind == DEVICE_CUDA ? 2 * values : loaded_bytes(part, cols);
    bool is_fp8 = format == SCALED_FP8_ROWS || format == SCALED_FP8_BLOCKS;
    c->bytes += bytes;
    if (role == WEIGHT_HEAD) {
        c->head_bytes += bytes;
        c->head_values += values;
    } else if (role == WEIGHT_ROUTED) {
        c->expert_bytes += bytes;
        *(is_fp8 ? &c->expert_fp8_values : &c->expert_wide_values) += values;
    } else if (role != WEIGHT_TABLE) {
        c->body_bytes += bytes;
        *(is_fp8 ? &c->body_fp8_values : &c->body_wide_values) += values;
    }
    c->n_cpu_only += part->type == DT_MXFP4 || part->online != UNSCALED;
}

/* Whether the parts are to go to a device. */
static bool may_load(binder *b, weight_role role, const char *module) {
    if (b->failed || !b->device)
        return false;
    if (b->kind == DEVICE_CUDA && (b->counts.n_cpu_only || role == WEIGHT_ROUTED))
        b->failed = !refuse(b->err,
                            "%s%s: experts, MXFP4 and online quantisation run only on the CPU: add "
                            "--device cpu",
                            b->scope, module);
    return !b->failed;
}

const matrix *bind_stacked(binder *b, weight_role role, const weight_part *parts, int n_parts, int32_t cols) {
    matrix_part *found = xcalloc((size_t)n_parts, sizeof *found);
    for (int i = 0; i < n_parts; i++) {
        found[i] = b->checkpoint ? take_stored_part(b, parts[i].module, parts[i].rows, cols)
                                 : dummy_part(b, role, parts[i].module, parts[i].rows, cols);
        found[i].reads_plain = role == WEIGHT_ABSORBED;
        count_part(b, role, &found[i], cols);
    }
    const matrix *loaded = NULL;
    if (may_load(b, role, parts[0].module) &&
        !(loaded = b->device->ops->load_matrix(b->device, found, n_parts, cols, b->err)))
        b->failed = !refuse_within(b->err, "%s%s", b->scope, parts[0].module);
    free(found);
    return loaded;
}

const matrix *bind_matrix(binder *b, weight_role role, const char *module, int32_t rows, int32_t cols) {
    return bind_stacked(b, role, &(weight_part){module, rows}, 1, cols);
}

typedef struct {
    matrix_part *parts;    /* [experts][n_parts] */
    stored_tensor *slices; /* of a stack: a weight and a scale for each part */
    int n_parts;
} found_experts;

static void find_one_by_one(found_experts *f, binder *b, const expert_names *names, const weight_part *parts,
                            int32_t cols) {
    matrix_part dummy = b->checkpoint ? (matrix_part){0} : dummy_part(b, WEIGHT_ROUTED, names->set, 0, cols);
    for (int i = 0; i < names->count * f->n_parts && !b->failed; i++) {
        const weight_part *wanted = &parts[i % f->n_parts];
        char module[MAX_TENSOR_NAME];
        snprintf(module, sizeof module, "%s.%d.%s", names->set, i / f->n_parts, wanted->module);
        dummy.rows = wanted->rows;
        f->parts[i] = b->checkpoint ? take_stored_part(b, module, wanted->rows, cols) : dummy;
    }
}

static const stored_tensor *slice(stored_tensor *out, const stored_tensor *whole, int64_t first_row,
                                  int64_t rows, int64_t cols) {
    int64_t row_bytes = cols * dtype_bytes(whole->type);
    *out = *whole;
    out->n_dims = 2;
    out->shape[0] = rows;
    out->shape[1] = cols;
    out->data = (const char *)whole->data + first_row * row_bytes;
    out->file_offset += first_row * row_bytes;
    out->bytes = rows * row_bytes;
    return out;
}

static void find_in_stack(found_experts *f, binder *b, const char *name, int32_t count,
                          const weight_part *parts, int32_t cols) {
    int32_t rows = 0;
    for (int i = 0; i < f->n_parts; i++)
        rows += parts[i].rows;
    matrix_part stack = take_stored_stack(b, name, count, rows, cols);
    if (b->failed)
        return;
    /* A block of FP8 may lie across two parts. */
    if (stack.scale)
        f->n_parts = 1;
    int64_t n_found = (int64_t)count * f->n_parts, scale_rows = ceil_div(rows, FP8_BLOCK);
    f->slices = xcalloc(2 * (size_t)n_found, sizeof *f->slices);
    for (int64_t i = 0, row = 0; i < n_found; row += f->parts[i++].rows) {
        matrix_part *part = &f->parts[i];
        *part = stack;
        part->rows = stack.scale ? rows : parts[i % f->n_parts].rows;
        part->weight = slice(&f->slices[2 * i], stack.weight, row, part->rows, cols);
        if (stack.scale)
            part->scale = slice(&f->slices[2 * i + 1], stack.scale, i * scale_rows, scale_rows,
                                ceil_div(cols, FP8_BLOCK));
    }
}

static void count_experts(binder *b, const found_experts *f, const expert_names *names, int32_t cols) {
    weight_counts *c = &b->counts;
    int64_t before = c->expert_bytes;
    for (int i = 0; i < names->count * f->n_parts; i++)
        count_part(b, WEIGHT_ROUTED, &f->parts[i], cols);
    /* The mean of the layers' shares, by bytes. */
    c->chosen_share += ((double)names->n_chosen / names->count - c->chosen_share) *
                       ((double)(c->expert_bytes - before) / (double)c->expert_bytes);
}

const expert_matrices *bind_experts(binder *b, const expert_names *names, const weight_part *parts,
                                    int n_parts, int32_t cols) {
    assert(names->count > 0 && n_parts > 0);
    if (b->failed)
        return NULL;
    found_experts f = {.parts = xcalloc((size_t)names->count * (size_t)n_parts, sizeof *f.parts),
                       .n_parts = n_parts};
    char stack[MAX_TENSOR_NAME];
    snprintf(stack, sizeof stack, "%s.%s", names->set, names->stacked ? names->stacked : "");
    if (names->stacked && bind_has(b, stack))
        find_in_stack(&f, b, stack, names->count, parts, cols);
    else
        find_one_by_one(&f, b, names, parts, cols);
    if (!b->failed)
        count_experts(b, &f, names, cols);
    const expert_matrices *loaded = NULL;
    if (may_load(b, WEIGHT_ROUTED, names->set) &&
        !(loaded = b->device->ops->load_experts(b->device, f.parts, names->count, f.n_parts, cols, b->err)))
        b->failed = !refuse_within(b->err, "%s%s", b->scope, names->set);
    free(f.parts);
    free(f.slices);
    return loaded;
}
