/* A step: upload the plan, run the model, sample, accept, draft, download the tokens. */
#include "base/memory.h"
#include "engine/model_runner.h"
#include "ranks/world.h"

#include <assert.h>
#include <string.h>

enum { WARM_UP_ROWS = 1024 };

const step_sampling greedy_sampling = {.top_p = 1, .repetition_penalty = 1, .top_logprobs = -1};

static void set_counts(model_runner *r, const step_plan *plan) {
    batch *step = &r->tables.step, *drafts = &r->tables.drafts;
    step->n_seqs = plan->n_seqs;
    step->n_decodes = plan->n_decodes;
    step->n_rows = plan->n_rows;
    step->n_outputs = plan->n_outputs;
    step->host_seqs = plan->seqs;
    step->host_checkpoints = plan->checkpoints;
    step->n_checkpoints = plan->n_checkpoints;
    drafts->n_seqs = drafts->n_decodes = drafts->n_rows = drafts->n_outputs = plan->n_seqs;
}

static void run_step(model_runner *r) {
    device *d = r->device;
    const deployment *p = &r->deployment;
    d->ops->apply_rule(d, RULE_BEGIN_STEP, &r->tables);
    p->model->ops->forward(p->model, d, &r->tables.step);
    if (r->tables.step.n_outputs)
        d->ops->sample(d, &r->tables, p->model->logits);
    d->ops->apply_rule(d, RULE_ACCEPT, &r->tables);
    if (p->drafter)
        p->drafter->draft(p->drafter, d, &r->tables, p->limits.n_drafts);
}

static void pad_decodes(step_plan *plan, int32_t n_seqs, int32_t decode_rows) {
    for (int i = plan->n_seqs; i < n_seqs; i++)
        plan->seqs[i] = (step_seq){.seat = -1,
                                   .first_row = i * decode_rows,
                                   .n_rows = decode_rows,
                                   .tokens_at = -1,
                                   .first_output = i * decode_rows,
                                   .n_outputs = decode_rows,
                                   .sampling = greedy_sampling};
    plan->n_seqs = plan->n_decodes = n_seqs;
    plan->n_rows = plan->n_outputs = n_seqs * decode_rows;
}

static const decode_graph *find_graph(const model_runner *r, const step_plan *plan) {
    bool is_uniform =
        plan->n_decodes == plan->n_seqs && plan->n_rows == plan->n_seqs * r->tables.step.decode_rows;
    for (int i = 0; is_uniform && i < r->n_graphs; i++)
        if (r->graphs[i].n_seqs >= plan->n_seqs)
            return &r->graphs[i];
    return NULL;
}

void model_runner_copy(runner *base, const pool_copy *copies, int32_t n_copies) {
    model_runner *r = (model_runner *)base;
    device *d = r->device;
    model *m = r->deployment.model;
    const batch *b = &r->tables.step;
    for (const pool_copy *c = copies; c < copies + n_copies; c++) {
        assert(min_int(c->from, c->to) >= 0 && max_int(c->from, c->to) + c->n_pages <= b->n_pages);
        char *to = b->pool + c->to * b->page_bytes;
        if (c->from != c->to)
            d->ops->copy(d, to, b->pool + c->from * b->page_bytes, c->n_pages * b->page_bytes);
        if (c->n_records > 0)
            m->ops->fold_records(m, d, to, c->n_records);
    }
}

static void copy_tail_pages(runner *base, const step_plan *plan) {
    for (int32_t i = 0; i < plan->n_checkpoints; i++) {
        const step_checkpoint *c = &plan->checkpoints[i];
        pool_copy tail = {.from = c->tail_page, .to = c->slot + base->limits.slot_pages - 1, .n_pages = 1};
        if (c->tail_page >= 0)
            model_runner_copy(base, &tail, 1);
    }
}

void model_runner_launch(runner *base, const step_plan *plan) {
    model_runner *r = (model_runner *)base;
    device *d = r->device;
    const step_limits *l = &base->limits;
    assert(r->n_launched - r->n_collected < STEPS_IN_FLIGHT && plan->n_seqs > 0 &&
           plan->n_seqs <= l->max_seqs);
    assert(plan->n_rows <= l->max_rows && plan->n_outputs <= l->max_outputs && plan->n_words <= l->max_words);
    int turn = (int)(r->n_launched++ % STEPS_IN_FLIGHT);
    step_plan staged = *plan;
    staged.seqs = memcpy(r->host_plans[turn], plan->seqs, (size_t)plan->n_seqs * sizeof *plan->seqs);
    staged.words =
        memcpy(staged.seqs + l->max_seqs, plan->words, (size_t)plan->n_words * sizeof *plan->words);
    const decode_graph *graph = find_graph(r, plan);
    if (graph)
        pad_decodes(&staged, graph->n_seqs, 1 + l->n_drafts);

    d->ops->copy(d, r->tables.step.seqs, staged.seqs,
                 (char *)(staged.words + plan->n_words) - (char *)staged.seqs);
    set_counts(r, &staged);
    if (l->checks_prefills)
        r->deployment.model->is_tainted = memset(r->is_tainted[turn], 0, (size_t)plan->n_seqs * sizeof(bool));
    if (graph)
        d->ops->replay(d, graph->graph);
    else
        run_step(r);
    d->ops->copy(d, r->host_results[turn], r->tables.n_kept,
                 (char *)(r->tables.outputs + plan->n_outputs) - (char *)r->tables.n_kept);
    d->ops->set_fence(d, turn);
    copy_tail_pages(base, plan);
}

bool model_runner_collect(runner *base, step_result *result, kaon_error *err) {
    model_runner *r = (model_runner *)base;
    assert(r->n_collected < r->n_launched);
    int turn = (int)(r->n_collected++ % STEPS_IN_FLIGHT);
    const step_tables *t = &r->tables;
    const int32_t *words = r->host_results[turn];
    *result = (step_result){
        .n_kept = words,
        .drafts = words + (t->next_drafts - t->n_kept),
        .confidences =
            t->confidences ? (const float *)(words + ((int32_t *)t->confidences - t->n_kept)) : NULL,
        .outputs = (const kaon_token *)(words + ((int32_t *)t->outputs - t->n_kept)),
        .is_tainted = r->is_tainted[turn],
    };
    rank_group *ranks = r->device->options.ranks;
    if (r->device->ops->wait_fence(r->device, turn, err))
        return !ranks || ranks->is_whole(ranks, err);
    /* The other GPUs may be waiting for this one, and their ranks would never come to ask why. */
    world_fail(err);
    return false;
}

static bool run_and_wait(model_runner *r, const step_plan *plan, kaon_error *err) {
    step_result result;
    model_runner_launch(&r->base, plan);
    return model_runner_collect(&r->base, &result, err);
}

/* No request has come yet, so the first seat, slot and pages are free. */
static bool warm_up_prefill(model_runner *r, kaon_error *err) {
    const step_limits *l = &r->base.limits;
    int32_t n_rows = min_int(WARM_UP_ROWS, min_int(l->max_rows, l->max_model_len - 1));
    int32_t n_pages = ceil_div(n_rows + l->n_drafts, PAGE_TOKENS);
    int32_t *words = xcalloc((size_t)n_rows + 1 + (size_t)n_pages, sizeof *words);
    words[n_rows] = NO_TOKEN;
    for (int i = 0; i < n_pages; i++)
        words[n_rows + 1 + i] = l->slot_pages + i;
    step_seq seq = {.n_rows = n_rows, .pages_at = n_rows + 1, .n_outputs = 1, .sampling = greedy_sampling};
    step_plan plan = {1, 0, n_rows, 1, n_rows + 1 + n_pages, &seq, words, NULL, 0};
    bool ok = n_rows == 0 || run_and_wait(r, &plan, err);
    free(words);
    return ok;
}

/* Padding costs little below 64 rows, where products are bound by the weights, and at most a quarter above.
 */
static int32_t next_bucket(int32_t n_seqs) {
    return n_seqs + (n_seqs < 8     ? n_seqs
                     : n_seqs < 64  ? 8
                     : n_seqs < 128 ? 16
                     : n_seqs < 256 ? 32
                                    : n_seqs / 4);
}

bool model_runner_prepare(model_runner *r, kaon_error *err) {
    device *d = r->device;
    const step_limits *l = &r->base.limits;
    if (!d->ops->begin_capture)
        return true;
    step_plan padding = {.seqs = xcalloc((size_t)l->max_seqs, sizeof(step_seq)), .words = (int32_t[]){0}};
    pad_decodes(&padding, 1, 1 + l->n_drafts);
    bool ok = warm_up_prefill(r, err) && run_and_wait(r, &padding, err);
    for (int32_t bucket = 1; ok && padding.n_seqs < l->max_seqs + (r->n_graphs == 0);
         bucket = next_bucket(bucket)) {
        pad_decodes(&padding, min_int(bucket, l->max_seqs), 1 + l->n_drafts);
        set_counts(r, &padding);
        d->ops->begin_capture(d);
        run_step(r);
        r->graphs[r->n_graphs++] = (decode_graph){padding.n_seqs, d->ops->end_capture(d)};
    }
    ok = ok && run_and_wait(r, &padding, err);
    free(padding.seqs);
    return ok;
}
