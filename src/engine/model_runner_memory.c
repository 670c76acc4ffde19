/* Divides a device's memory, once: a step allocates nothing, and its buffers never move. */
#include "engine/model_runner.h"

#include "engine/floor.h"
#include "engine/placement.h"
#include "ranks/world.h"

/* For the driver's context, and for graphs and library kernels that are loaded after the pool is made. */
static const int64_t GPU_CONTEXT_BYTES = 600 << 20, GPU_SPARE_BYTES = 768 << 20;

int64_t model_runner_pool_budget(const deployment *p, int64_t total_bytes, int64_t free_at_start,
                                 int64_t free_now, int32_t n_on_card) {
    /* The CPU's pool is committed only as it is used, and shares the machine with mapped weights and the
     * user. */
    if (p->kind == DEVICE_CPU) {
        int64_t left = placement_memory_share(&p->place, free_at_start) - deployment_fixed_bytes(p) -
                       p->cache.host_bytes;
        return p->kv_cache_tokens ? left : left / 2;
    }
    int64_t used = free_at_start - free_now + n_on_card * GPU_CONTEXT_BYTES;
    int64_t allowed = (int64_t)(p->memory_share * (double)total_bytes);
    return min_i64(allowed - used, free_now - n_on_card * GPU_SPARE_BYTES) / n_on_card;
}

typedef struct {
    device *device;
    int64_t refused_bytes;
} allocator;

static void *take_from(allocator *a, void *(*alloc)(device *, int64_t), int64_t count, size_t size) {
    void *block = alloc(a->device, count * (int64_t)size);
    if (!block)
        a->refused_bytes = count * (int64_t)size;
    return block;
}

static void *take(allocator *a, int64_t count, size_t size) {
    return take_from(a, a->device->ops->alloc, count, size);
}

static void allocate_rows(allocator *a, batch *b, int32_t max_rows, int32_t max_outputs) {
    b->tokens = take(a, max_rows, sizeof(int32_t));
    b->positions = take(a, max_rows, sizeof(int32_t));
    b->row_seqs = take(a, max_rows, sizeof(int32_t));
    b->output_rows = take(a, max_outputs, sizeof(int32_t));
}

static void allocate_tables(allocator *a, model_runner *r) {
    const deployment *p = &r->deployment;
    const step_limits *l = &p->limits;
    step_tables *t = &r->tables;
    t->vocab_size = l->vocab_size;
    t->max_records = p->layout.max_records;
    t->forced_length = l->forced_length;
    t->seats = take(a, l->max_seqs, sizeof(seat));
    t->seen = take(a, (int64_t)l->max_seqs * l->vocab_size, sizeof(uint32_t));
    t->next_tokens = take(a, l->max_rows, sizeof(int32_t));
    t->drafts.seqs = take(a, l->max_seqs, sizeof(step_seq));
    allocate_rows(a, &t->step, l->max_rows, l->max_outputs);
    allocate_rows(a, &t->drafts, l->max_seqs, l->max_seqs);
}

static void allocate_transfers(allocator *a, model_runner *r) {
    const step_limits *l = &r->deployment.limits;
    size_t plan_bytes = (size_t)l->max_seqs * sizeof(step_seq) + (size_t)l->max_words * sizeof(int32_t);
    size_t result_bytes =
        (size_t)l->max_seqs * (1 + (size_t)l->n_drafts * (1 + l->schedules_drafts)) * sizeof(int32_t) +
        (size_t)l->max_outputs * sizeof(kaon_token);
    r->tables.step.seqs = take(a, 1, plan_bytes);
    r->tables.n_kept = take(a, 1, result_bytes);
    for (int turn = 0; turn < STEPS_IN_FLIGHT; turn++) {
        r->host_plans[turn] = take_from(a, a->device->ops->alloc_host, 1, plan_bytes);
        r->host_results[turn] = take_from(a, a->device->ops->alloc_host, 1, result_bytes);
        if (l->checks_prefills)
            r->is_tainted[turn] = take_from(a, a->device->ops->alloc_host, l->max_seqs, sizeof(bool));
    }
}

bool model_runner_allocate(model_runner *r, int64_t free_at_start, kaon_error *err) {
    deployment *p = &r->deployment;
    device *d = r->device;
    step_tables *t = &r->tables;
    allocator a = {d, 0};
    allocate_tables(&a, r);
    /* Rank 0's plans name the pages of all ranks, so each takes what the poorest can. */
    int64_t budget =
        model_runner_pool_budget(p, d->total_bytes, free_at_start, d->ops->free_bytes(d), r->n_on_card);
    if (!world_take_least(&budget, err) || !deployment_fit(p, budget, err))
        return false;
    p->limits.checks_prefills = d->ops->find_tainted != NULL;
    allocate_transfers(&a, r);
    char *pool = take(&a, p->limits.n_pages, (size_t)p->layout.page_bytes);
    if (a.refused_bytes)
        return refuse_as(err, KAON_FAILED, "", "too little memory: %s refused %.2f GiB with %.2f GiB free",
                         d->name, to_gib(a.refused_bytes), to_gib(d->ops->free_bytes(d)));
    if (p->limits.schedules_drafts)
        p->limits.costs = floor_step_costs(p, d->name);
    r->base.limits = p->limits;
    t->next_drafts = t->n_kept + p->limits.max_seqs;
    int64_t n_drafts = (int64_t)p->limits.max_seqs * p->limits.n_drafts;
    t->confidences = p->limits.schedules_drafts ? (float *)(t->next_drafts + n_drafts) : NULL;
    t->outputs = (kaon_token *)(t->next_drafts + n_drafts * (1 + p->limits.schedules_drafts));
    t->step.decode_rows = p->layout.decode_rows;
    t->drafts.decode_rows = 1;
    t->step.words = t->drafts.words = (const int32_t *)(t->step.seqs + p->limits.max_seqs);
    t->step.pool = t->drafts.pool = pool;
    t->step.page_bytes = t->drafts.page_bytes = p->layout.page_bytes;
    t->step.n_pages = t->drafts.n_pages = p->limits.n_pages;
    return true;
}
