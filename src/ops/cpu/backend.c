/* The CPU as a device: its memory, its profile and its table of ops. */
#include "base/clock.h"
#include "base/cores.h"
#include "base/memory.h"
#include "ops/backends.h"
#include "ops/cpu/cpu.h"
#include "ops/step_rules.h"

#include <assert.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

enum { LAZY_BYTES = 1 << 20, SLAB_BYTES = 1 << 18 };

struct allocation {
    allocation *next;
    void *data;
    int64_t bytes;
};

/* Large blocks are committed only as they are touched, and most of the pool never is. */
static void *zeroed_block(int64_t bytes) {
    if (bytes < LAZY_BYTES) {
        void *data = NULL;
        return posix_memalign(&data, CACHE_ALIGNMENT, (size_t)bytes) ? NULL : memset(data, 0, (size_t)bytes);
    }
    if (bytes > memory_available_bytes())
        return NULL;
    void *data =
        mmap(NULL, (size_t)bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (data == MAP_FAILED)
        return NULL;
    madvise(data, (size_t)bytes, MADV_HUGEPAGE);
    return data;
}

void *cpu_alloc_zeroed(device *d, int64_t bytes) {
    allocation made = {.next = as_cpu(d)->allocations, .bytes = max_i64(bytes, 1)};
    made.data = zeroed_block(made.bytes);
    if (made.data)
        as_cpu(d)->allocations = xmemdup(&made, sizeof made);
    return made.data;
}

void *cpu_alloc_packed(device *d, int64_t bytes) {
    scratch_space *slab = &as_cpu(d)->slab;
    bytes = round_up_i64(max_i64(bytes, 1), CACHE_LINE);
    if (bytes > SLAB_BYTES / 16)
        return cpu_alloc_zeroed(d, bytes);
    if (bytes > slab->bytes) {
        char *data = cpu_alloc_zeroed(d, SLAB_BYTES);
        if (!data)
            return NULL;
        *slab = (scratch_space){data, SLAB_BYTES};
    }
    slab->bytes -= bytes;
    return slab->data + slab->bytes;
}

static void close_device(device *d) {
    team_stop(as_cpu(d)->team);
    for (allocation *a = as_cpu(d)->allocations, *next; a; a = next) {
        next = a->next;
        if (a->bytes < LAZY_BYTES)
            free(a->data);
        else
            munmap(a->data, (size_t)a->bytes);
        free(a);
    }
    free(d);
}

static bool grow_scratch(device *d, scratch_space *space, int64_t bytes, int n_copies) {
    if (bytes <= space->bytes)
        return true;
    bytes = round_up_i64(bytes, CACHE_LINE);
    char *data = cpu_alloc_zeroed(d, bytes * n_copies);
    if (data)
        *space = (scratch_space){data, bytes};
    return data != NULL;
}

bool cpu_reserve_scratch(device *d, int64_t shared_bytes, int64_t thread_bytes) {
    return grow_scratch(d, &as_cpu(d)->shared, shared_bytes, 1) &&
           grow_scratch(d, &as_cpu(d)->per_thread, thread_bytes, d->options.threads);
}

static int64_t free_bytes(device *d) {
    (void)d;
    return memory_available_bytes();
}

static void copy(device *d, void *to, const void *from, int64_t bytes) {
    (void)d;
    if (bytes > 0)
        memcpy(to, from, (size_t)bytes);
}

static void *new_mark(device *d) {
    (void)d;
    return NULL;
}

static bool copy_beside(device *d, int lane, void *mark, const byte_copy *copies, int32_t n_copies) {
    (void)lane, (void)mark;
    for (const byte_copy *c = copies; c < copies + n_copies; c++)
        copy(d, c->to, c->from, c->bytes);
    return true;
}

static activation *new_rows(device *d, rows_kind kind, int32_t max_rows, int32_t width) {
    int64_t stride = row_stride(width);
    cpu_rows *rows = cpu_alloc_zeroed(d, sizeof *rows);
    float *values = cpu_alloc_zeroed(d, max_rows * stride * (int64_t)sizeof *values);
    if (!rows || !values || (kind == ROWS_LOGITS && !cpu_reserve_scratch(d, 0, sampler_thread_bytes(width))))
        return NULL;
    *rows = (cpu_rows){.base = {kind, max_rows, width}, .stride = stride, .values = values};
    rows->holds_bf16 = d->options.rounds_as_trained && kind != ROWS_LOGITS && kind != ROWS_SCORES;
    return &rows->base;
}

static activation *new_activation(device *d, rows_kind kind, int32_t max_rows, int32_t width) {
    cpu_rows *rows = (cpu_rows *)new_rows(d, kind, max_rows, width);
    if (!rows || kind != ROWS_INPUT)
        return (activation *)rows;
    if (d->options.rounds_as_trained && !(rows->by_group = new_rows(d, kind, max_rows, width)))
        return NULL;
    if (d->options.quantises_inputs && (!(rows->by_block = new_rows(d, kind, max_rows, width)) ||
                                        !(rows->by_row = new_rows(d, kind, max_rows, width))))
        return NULL;
    return (activation *)rows;
}

static void write_rows(device *d, activation *rows, const float *values, int32_t n_rows) {
    for (int64_t row = 0; row < n_rows; row++)
        copy(d, row_of(rows, (int32_t)row), values + row * rows->width,
             rows->width * (int64_t)sizeof *values);
    if (rows->kind == ROWS_INPUT)
        cpu_feed_rows(d, rows, FEED_FP8 | FEED_FP8_ROW | FEED_FP8_GROUP, n_rows);
}

static void read_rows(device *d, float *values, activation *rows, feed form, int32_t n_rows) {
    for (int64_t row = 0; row < n_rows; row++)
        copy(d, values + row * rows->width, row_of(cpu_form(rows, form), (int32_t)row),
             rows->width * (int64_t)sizeof *values);
}

static bool finish_loading(device *d, kaon_error *err) {
    (void)d, (void)err;
    return true;
}

/* An op has finished when it returns, so fences have nothing to mark. */
static void set_fence(device *d, int fence) {
    (void)d, (void)fence;
}

static bool wait_fence(device *d, int fence, kaon_error *err) {
    (void)fence;
    rank_group *all = d->options.ranks, *context = d->options.context_ranks;
    return (!all || all->is_whole(all, err)) && (!context || context->is_whole(context, err));
}

static bool begin_profile(device *d, kaon_error *err) {
    (void)err;
    cpu_device *cpu = as_cpu(d);
    cpu->profiling = true;
    cpu->n_times = 0;
    cpu->profiled_until = clock_seconds();
    return true;
}

void cpu_op_done(device *d, const char *name) {
    cpu_device *cpu = as_cpu(d);
    if (!cpu->profiling)
        return;
    kernel_time *entry = cpu->times;
    while (entry < cpu->times + cpu->n_times && strcmp(entry->name, name) != 0)
        entry++;
    if (entry == cpu->times + cpu->n_times) {
        assert(cpu->n_times < MAX_PROFILED_OPS);
        cpu->n_times++;
        *entry = (kernel_time){0};
        snprintf(entry->name, sizeof entry->name, "%s", name);
    }
    double now = clock_seconds();
    entry->calls++;
    entry->seconds += now - cpu->profiled_until;
    cpu->profiled_until = now;
}

static int end_profile(device *d, kernel_time *times, int max_times) {
    cpu_device *cpu = as_cpu(d);
    int count = min_int(cpu->n_times, max_times);
    cpu->profiling = false;
    copy(d, times, cpu->times, count * (int64_t)sizeof *times);
    return count;
}

static void apply_rule(device *d, step_rule rule, const step_tables *t) {
    for (int index = 0; index < t->step.n_seqs; index++) {
        for (int phase = 0; phase < RULE_PHASES; phase++)
            rule_apply(rule, t, index, phase, 0, 1);
        rule_apply_to_block(rule, t, index);
    }
    cpu_op_done(d, "apply_rule");
}

static const device_ops cpu_ops = {
    .close = close_device,
    .free_bytes = free_bytes,
    .alloc = cpu_alloc_zeroed,
    .alloc_host = cpu_alloc_zeroed,
    .copy = copy,
    .new_mark = new_mark,
    .copy_beside = copy_beside,
    .load_matrix = cpu_load_matrix,
    .new_activation = new_activation,
    .prepare_attention = cpu_prepare_attention,
    .prepare_delta = cpu_prepare_delta,
    .finish_loading = finish_loading,
    .write_rows = write_rows,
    .read_rows = read_rows,
    .set_fence = set_fence,
    .wait_fence = wait_fence,
    .begin_profile = begin_profile,
    .end_profile = end_profile,
    .embed = cpu_embed,
    .embed_held = cpu_embed_held,
    .add_norm = cpu_add_norm,
    .gather = cpu_gather,
    .find_tainted = cpu_find_tainted,
    .linear = cpu_linear,
    .linear_groups = cpu_linear_groups,
    .linear_swiglu = cpu_linear_swiglu,
    .attention = cpu_attention,
    .delta_net = cpu_delta_net,
    .channel_delta = cpu_channel_delta,
    .prepare_latent = cpu_prepare_latent,
    .write_latents = cpu_write_latents,
    .latent_attention = cpu_latent_attention,
    .delta_fold = cpu_delta_fold,
    .prepare_index = cpu_prepare_index,
    .select_keys = cpu_select_keys,
    .score_keys = cpu_score_keys,
    .best_keys = cpu_best_keys,
    .prepare_pooling = cpu_prepare_pooling,
    .pool_rows = cpu_pool_rows,
    .write_pooled_keys = cpu_write_pooled_keys,
    .prepare_pooled_index = cpu_prepare_pooled_index,
    .select_pooled = cpu_select_pooled,
    .prepare_window = cpu_prepare_window,
    .window_attention = cpu_window_attention,
    .write_window = cpu_write_window,
    .cut_stretches = cpu_cut_stretches,
    .prepare_collective = cpu_prepare_collective,
    .sum_ranks = cpu_sum_ranks,
    .join_ranks = cpu_join_ranks,
    .sample = cpu_sample,
    .argmax = cpu_argmax,
    .apply_rule = apply_rule,
    .take_columns = cpu_take_columns,
    .add_rows = cpu_add_rows,
    .write_sigmoids = cpu_write_sigmoids,
    .mix_norm = cpu_mix_norm,
    .linear_gated = cpu_linear_gated,
    .begin_streams = cpu_begin_streams,
    .add_to_streams = cpu_add_to_streams,
    .read_streams = cpu_read_streams,
    .average_streams = cpu_average_streams,
    .load_host_table = cpu_load_host_table,
    .recall_classes = cpu_recall_classes,
    .fetch_engrams = cpu_fetch_engrams,
    .take_engrams = cpu_take_engrams,
    .add_engrams = cpu_add_engrams,
    .load_experts = cpu_load_experts,
    .prepare_mixture = cpu_prepare_mixture,
    .route = cpu_route,
    .run_experts = cpu_run_experts,
};

device *cpu_device_open(const device_options *options, kaon_error *err) {
    enum { MAX_THREADS = 1024 };
    if (options->threads < 0 || options->threads > MAX_THREADS) {
        error_set(err, KAON_INVALID, "threads", "--threads must be from 0 to %d, not %d", MAX_THREADS,
                  options->threads);
        return NULL;
    }
    cpu_device *cpu = xcalloc(1, sizeof *cpu);
    device *d = &cpu->base;
    *d = (device){.ops = &cpu_ops, .kind = DEVICE_CPU, .options = *options};
    d->total_bytes = (int64_t)sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE);
    if (d->options.threads == 0)
        d->options.threads = usable_cores();
    snprintf(d->name, sizeof d->name, "CPU (AVX2, %d thread%s)", d->options.threads,
             d->options.threads == 1 ? "" : "s");
    cpu->team = team_start(d->options.threads, err);
    if (!cpu->team) {
        free(cpu);
        return NULL;
    }
    return d;
}
