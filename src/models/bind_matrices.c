/* Finds, counts and loads matrices, alone or as a layer's experts. */
#include "base/memory.h"
#include "models/bind_internal.h"
#include "models/quantisation_config.h"
#include "ops/gpu_weights.h"
#include "weights/scale_blocks.h"

#include <assert.h>
#include <stdio.h>

/* The parts of one matrix, or of all experts of a set. They read one input. */
typedef struct {
    binder *b;
    weight_role role;
    int32_t stored_cols, first_col, cols; /* the last two are this rank's */
    division by_columns;
    matrix_part *parts;
    int n_parts;
    char first_module[MAX_TENSOR_NAME];
    bool quantises_input; /* some part became FP8 at load */
    /* The first part in another format than the first one's. */
    char odd_module[MAX_TENSOR_NAME];
    int odd_part;
    int n_shared_parts; /* the last of a set of experts, which count as the body's */
} part_list;

static part_list new_list(binder *b, weight_role role, int64_t n_modules, int32_t cols, division by_columns) {
    shard own = shard_of(b->place, by_columns, cols);
    return (part_list){.b = b,
                       .role = role,
                       .stored_cols = cols,
                       .first_col = own.first,
                       .cols = own.count,
                       .by_columns = by_columns,
                       .parts = xcalloc((size_t)n_modules * MAX_RUNS, sizeof(matrix_part))};
}

static bool may_be_quantised(weight_role role) {
    return role == WEIGHT_QUANTISED || role == WEIGHT_ABSORBED || role == WEIGHT_ROUTED;
}

static bool is_fp8(scaled_format format) {
    return format == SCALED_FP8_ROWS || format == SCALED_FP8_BLOCKS || format == SCALED_FP8_SMALL_BLOCKS;
}

static dtype dummy_type(const binder *b, weight_role role, const char *module) {
    char full[MAX_TENSOR_NAME];
    if (!may_be_quantised(role))
        return DT_BF16;
    return quantisation_dummy_type(b->quantisation, bind_full_name(full, b, module, ""),
                                   role == WEIGHT_ROUTED, b->in_drafter);
}

static void apply_online_rules(part_list *list, matrix_part *part, const char *full_name) {
    binder *b = list->b;
    scaled_format wanted;
    if (!b->online || !may_be_quantised(list->role) || part->type == DT_MXFP4)
        return;
    b->failed = !online_quant_choose(b->online, full_name, &wanted, b->err);
    if (b->failed || wanted == UNSCALED || wanted == stored_format(part))
        return;
    part->online = wanted;
    list->quantises_input |= is_fp8(wanted);
}

/* A row may be cut anywhere, since each rank finds the scale of its own piece. */
static scale_block uncut_block(scaled_format format) {
    return scale_block_of(format == SCALED_FP8_ROWS ? UNSCALED : format);
}

/* A shard must hold whole scales as stored, and as loaded for those to be the ones that one rank makes. */
static void note_divisions(const part_list *list, const matrix_part *part, const char *full_name,
                           division by_rows) {
    binder *b = list->b;
    scale_block stored = uncut_block(stored_format(part)), loaded = uncut_block(loaded_format(part));
    divided_dimension rows = {full_name, "rows", part->rows, max_int(stored.rows, loaded.rows)};
    divided_dimension cols = {full_name, "columns", list->stored_cols, max_int(stored.cols, loaded.cols)};
    rank_sizes_note(&b->rank_sizes, b->place, by_rows, &rows);
    rank_sizes_note(&b->rank_sizes, b->place, list->by_columns, &cols);
}

static void add_shards(part_list *list, matrix_part part, const char *full_name, division by_rows) {
    shard own[MAX_RUNS];
    int n_shards = shards_of(own, list->b->place, by_rows, part.rows);
    int64_t bytes_before = 0, bytes_after = 0;
    part.is_pair &= n_shards == 1;
    part.first_stored_col = list->first_col;
    part.stored_cols = list->cols < list->stored_cols ? list->stored_cols : 0;
    for (const shard *s = own; s < own + n_shards; s++) {
        part.first_stored_row = s->first;
        part.rows = s->count;
        list->parts[list->n_parts++] = part;
        matrix_part stored = part;
        stored.online = UNSCALED;
        bytes_before += loaded_bytes(&stored, list->cols);
        bytes_after += loaded_bytes(&part, list->cols);
    }
    if (part.online != UNSCALED)
        online_quant_record(list->b->online, full_name, part.online, bytes_before, bytes_after);
}

/* `part` is the whole stored one. */
static void add_part(part_list *list, matrix_part part, const char *module, division by_rows) {
    binder *b = list->b;
    if (b->failed)
        return;
    char full[MAX_TENSOR_NAME];
    bind_full_name(full, b, module, "");
    /* Embeddings and screens read rows, which packing would scatter. */
    bool is_read_by_row = list->role == WEIGHT_TABLE || list->role == WEIGHT_HEAD;
    bool is_packed = part.type == DT_MXFP4 || stored_format(&part) == SCALED_FP8_SMALL_BLOCKS;
    part.reads_plain =
        list->role == WEIGHT_ABSORBED || list->role == WEIGHT_JOINED || (is_read_by_row && is_packed);
    apply_online_rules(list, &part, full);
    if (loaded_format(&part) == SCALED_MXFP4 && list->stored_cols % MX_GROUP != 0)
        b->failed =
            !refuse(b->err, "%s has %d columns, and MXFP4 needs a multiple of %d%s", full, list->stored_cols,
                    MX_GROUP, part.online ? ": put it in exclude_layer, or give it an FP8 format" : "");
    if (list->n_parts == 0) {
        snprintf(list->first_module, sizeof list->first_module, "%s", full);
    } else if (!list->odd_part && loaded_format(&part) != loaded_format(list->parts)) {
        snprintf(list->odd_module, sizeof list->odd_module, "%s", full);
        list->odd_part = list->n_parts;
    }
    note_divisions(list, &part, full, by_rows);
    add_shards(list, part, full, by_rows);
}

static void add_module(part_list *list, const weight_part *named, dtype if_dummy) {
    binder *b = list->b;
    add_part(list,
             b->checkpoint
                 ? take_stored_part(b, named->module, named->rows, list->stored_cols)
                 : (matrix_part){.type = if_dummy,
                                 .rows = named->rows,
                                 .has_small_blocks = quantisation_has_small_blocks(b->quantisation)},
             named->module, named->by_rows);
}

static const char *format_name(const matrix_part *part) {
    return loaded_format(part) == UNSCALED ? dtype_name(part->type) : scaled_name(loaded_format(part));
}

static bool agree_on_input(part_list *list) {
    if (!list->quantises_input)
        return true;
    if (list->odd_part)
        return refuse_field(list->b->err, "online_quant_config",
                            "--online_quant_config leaves %s in %s and %s in %s, but they are multiplied "
                            "together and need one format if either is FP8",
                            list->first_module, format_name(list->parts), list->odd_module,
                            format_name(&list->parts[list->odd_part]));
    for (matrix_part *part = list->parts; part < list->parts + list->n_parts; part++)
        part->online = loaded_format(part);
    return true;
}

static void count_weights(weight_counts *c, weight_role role, scaled_format format, int64_t values,
                          int64_t bytes) {
    c->bytes += bytes;
    if (role == WEIGHT_HEAD) {
        c->head_bytes += bytes;
        c->head_values += values;
    } else if (role == WEIGHT_ROUTED) {
        c->expert_bytes += bytes;
        *(is_fp8(format) ? &c->expert_fp8_values : &c->expert_wide_values) += values;
    } else if (role != WEIGHT_TABLE) {
        c->body_bytes += bytes;
        *(is_fp8(format) ? &c->body_fp8_values : &c->body_wide_values) += values;
    }
}

/* A dense matrix's stored block scales are left out: they add 0.02 %. */
static bool counts_scales(const part_list *list, const matrix_part *part) {
    return stored_format(part) != SCALED_FP8_BLOCKS || part->online != UNSCALED ||
           list->role == WEIGHT_ROUTED;
}

static weight_role role_of_part(const part_list *list, int64_t part) {
    return part < list->n_parts - list->n_shared_parts ? list->role : WEIGHT_QUANTISED;
}

static void count_for_cpu(const part_list *list) {
    for (const matrix_part *part = list->parts; part < list->parts + list->n_parts; part++) {
        int64_t values = (int64_t)part->rows * list->cols;
        count_weights(&list->b->counts, role_of_part(list, part - list->parts), loaded_format(part), values,
                      counts_scales(list, part) ? loaded_bytes(part, list->cols) : values);
    }
}

static void count_for_gpu(const part_list *list, int32_t n_experts) {
    int32_t n_matrices = max_int(n_experts, 1);
    gpu_weights w = gpu_weights_of(list->parts, n_experts, list->n_parts / n_matrices, list->cols,
                                   list->b->sizes.quantises_inputs);
    int64_t bytes = w.value_bytes + (counts_scales(list, list->parts) ? w.scale_bytes : 0);
    for (int part = 0; part < list->n_parts; part += list->n_parts / n_matrices)
        count_weights(&list->b->counts, role_of_part(list, part), w.format, (int64_t)w.rows * list->cols,
                      bytes / n_matrices);
}

/* Checks and counts the parts. True if they are then to go to a device. */
static bool finish_list(part_list *list, int32_t n_experts) {
    binder *b = list->b;
    b->failed = b->failed || !agree_on_input(list);
    if (b->failed)
        return false;
    if (b->kind == DEVICE_CUDA)
        count_for_gpu(list, n_experts);
    else
        count_for_cpu(list);
    return b->device;
}

static const matrix *bind_parts(binder *b, weight_role role, const weight_part *parts, int n_parts,
                                int32_t cols, division by_columns) {
    part_list list = new_list(b, role, n_parts, cols, by_columns);
    for (int i = 0; i < n_parts; i++)
        add_module(&list, &parts[i], dummy_type(b, role, parts[i].module));
    const matrix *loaded = NULL;
    if (finish_list(&list, 0) &&
        !(loaded = b->device->ops->load_matrix(b->device, list.parts, list.n_parts, list.cols, b->err)))
        b->failed = !refuse_within(b->err, "%s", list.first_module);
    free(list.parts);
    return loaded;
}

const matrix *bind_stacked(binder *b, weight_role role, const weight_part *parts, int n_parts, int32_t cols) {
    return bind_parts(b, role, parts, n_parts, cols, UNDIVIDED);
}

const matrix *bind_matrix(binder *b, weight_role role, const char *module, int32_t rows, int32_t cols) {
    return bind_by_rows(b, role, module, rows, cols, UNDIVIDED);
}

const matrix *bind_by_rows(binder *b, weight_role role, const char *module, int32_t rows, int32_t cols,
                           division by) {
    return bind_stacked(b, role, &(weight_part){module, rows, by}, 1, cols);
}

const matrix *bind_by_columns(binder *b, weight_role role, const char *module, int32_t rows, int32_t cols,
                              division by) {
    return bind_parts(b, role, &(weight_part){module, rows, UNDIVIDED}, 1, cols, by);
}

/* The other ranks' experts are checked too, so that all ranks take or refuse a checkpoint alike. */
static void add_experts_one_by_one(part_list *list, const expert_names *names, shard held,
                                   const weight_part *parts, int n_parts) {
    dtype if_dummy = dummy_type(list->b, WEIGHT_ROUTED, names->set);
    for (int i = 0; i < names->count * n_parts && !list->b->failed; i++) {
        char module[MAX_TENSOR_NAME];
        const weight_part *part = &parts[i % n_parts];
        int32_t expert = i / n_parts;
        snprintf(module, sizeof module, "%s.%d.%s", names->set, expert, part->module);
        if (expert >= held.first && expert < held.first + held.count)
            add_module(list, &(weight_part){module, part->rows, part->by_rows}, if_dummy);
        else if (list->b->checkpoint)
            take_stored_part(list->b, module, part->rows, list->stored_cols);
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

/* The division of parts that are stored as one. */
static division in_runs(const weight_part *parts, int n_parts) {
    division by = parts->by_rows;
    assert(n_parts <= MAX_RUNS);
    for (int i = 0; i < n_parts; i++)
        by.runs[i] = parts[i].rows;
    return by;
}

/* Returns the slices that the parts point to, to be freed. */
static stored_tensor *add_stacked_experts(part_list *list, const char *name, int32_t count, shard held,
                                          const weight_part *parts, int n_parts) {
    int32_t rows = 0, cols = list->stored_cols;
    for (int i = 0; i < n_parts; i++)
        rows += parts[i].rows;
    const matrix_part stack = take_stored_stack(list->b, name, count, rows, cols);
    if (list->b->failed)
        return NULL;
    /* A stored block of FP8 may lie across two parts. */
    int64_t n_slices = (int64_t)held.count * (stack.scale ? 1 : n_parts),
            scale_rows = ceil_div(rows, FP8_BLOCK);
    stored_tensor *slices = xcalloc(2 * (size_t)n_slices, sizeof *slices);
    for (int64_t i = 0, row = (int64_t)held.first * rows; i < n_slices; i++) {
        matrix_part part = {.type = stack.type, .rows = stack.scale ? rows : parts[i % n_parts].rows};
        part.is_pair = stack.scale && n_parts == 2;
        part.weight = slice(&slices[2 * i], stack.weight, row, part.rows, cols);
        if (stack.scale)
            part.scale = slice(&slices[2 * i + 1], stack.scale, (held.first + i) * scale_rows, scale_rows,
                               ceil_div(cols, FP8_BLOCK));
        add_part(list, part, name, stack.scale ? in_runs(parts, n_parts) : parts[i % n_parts].by_rows);
        row += part.rows;
    }
    return slices;
}

/* Whether the checkpoint has all experts in one tensor, whose name goes to `stack`. */
static bool find_stack(char *stack, const binder *b, const expert_names *names) {
    snprintf(stack, MAX_TENSOR_NAME, "%s.%s", names->set, names->stacked ? names->stacked : "");
    return names->stacked && bind_has(b, stack);
}

/* The formats that a module would be stored and loaded in. It is not taken. */
static matrix_part foresee_part(binder *b, const char *module, const char *suffix, dtype if_dummy) {
    const stored_tensor *weight = bind_find(b, module, suffix);
    matrix_part part = {.type = weight ? weight->type : b->checkpoint ? DT_OTHER : if_dummy};
    char full[MAX_TENSOR_NAME];
    if (b->online && !b->failed)
        b->failed =
            !online_quant_choose(b->online, bind_full_name(full, b, module, ""), &part.online, b->err);
    return part;
}

bool bind_shared_is_alike(binder *b, const expert_names *names, const weight_part *parts, int n_parts) {
    char module[MAX_TENSOR_NAME];
    bool is_stacked = find_stack(module, b, names);
    for (int i = 0; i < n_parts; i++) {
        if (!is_stacked)
            snprintf(module, sizeof module, "%s.0.%s", names->set, parts[i].module);
        const char *own = names->shared[i].module;
        matrix_part routed =
            foresee_part(b, module, is_stacked ? "" : ".weight", dummy_type(b, WEIGHT_ROUTED, names->set));
        matrix_part shared = foresee_part(b, own, ".weight", dummy_type(b, WEIGHT_QUANTISED, own));
        /* A stack of FP8 is not cut into parts. */
        if (parts[i].rows != names->shared[i].rows || routed.type != shared.type ||
            routed.online != shared.online || (is_stacked && routed.type == DT_FP8))
            return false;
    }
    return true;
}

static shard hold_experts(binder *b, const expert_names *names) {
    char full[MAX_TENSOR_NAME];
    rank_sizes_note(
        &b->rank_sizes, b->place, names->held,
        &(divided_dimension){bind_full_name(full, b, names->set, ""), "experts", names->count, 1});
    return shard_of(b->place, names->held, names->count);
}

const expert_matrices *bind_experts(binder *b, const expert_names *names, const weight_part *parts,
                                    int n_parts, int32_t cols) {
    assert(names->count > 0 && n_parts > 0);
    part_list list =
        new_list(b, WEIGHT_ROUTED, ((int64_t)names->count + 1) * n_parts, cols, names->by_columns);
    shard held = hold_experts(b, names);
    stored_tensor *slices = NULL;
    char stack[MAX_TENSOR_NAME];
    if (find_stack(stack, b, names))
        slices = add_stacked_experts(&list, stack, names->count, held, parts, n_parts);
    else
        add_experts_one_by_one(&list, names, held, parts, n_parts);
    list.n_shared_parts = names->shared ? n_parts : 0;
    for (const weight_part *part = names->shared; part && part < names->shared + n_parts; part++)
        add_module(&list, part, dummy_type(b, WEIGHT_QUANTISED, part->module));
    int32_t count = held.count + (names->shared != NULL);

    weight_counts *c = &b->counts;
    int64_t earlier_bytes = c->expert_bytes;
    c->n_held_experts = held.count;
    const expert_matrices *loaded = NULL;
    if (finish_list(&list, count) &&
        !(loaded = b->device->ops->load_experts(b->device, list.parts, count, list.n_parts / count, list.cols,
                                                b->err)))
        b->failed = !refuse_within(b->err, "%s%s", b->scope, names->set);
    /* The mean of the sets' shares, by bytes. */
    if (!b->failed)
        c->chosen_share += ((double)names->n_chosen / names->count - c->chosen_share) *
                           ((double)(c->expert_bytes - earlier_bytes) / (double)c->expert_bytes);
    free(list.parts);
    free(slices);
    return loaded;
}
