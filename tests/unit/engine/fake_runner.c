#include "fake_runner.h"

#include "base/memory.h"
#include "ops/step_rules.h"

#include <assert.h>
#include <string.h>

enum { N_RESULTS = 2 };

typedef struct {
    runner base;
    fake_options options;
    fake_memory *memory;
    int *written_in, *read_in; /* [n_pages] the last step that did that to the page */
    int *seated_in;            /* [max_seqs] likewise */
    step_tables tables;
    kaon_token *outputs[N_RESULTS];
    int32_t *n_kept[N_RESULTS], *drafts[N_RESULTS];
    float *confidences[N_RESULTS];
    bool *is_tainted[N_RESULTS];
    int n_launched, n_collected;
} fake_runner;

static void claim(fake_runner *f, int32_t page, bool writes) {
    assert(page >= 0 && page < f->base.limits.n_pages);
    assert(f->written_in[page] != f->n_launched && !(writes && f->read_in[page] == f->n_launched));
    (writes ? f->written_in : f->read_in)[page] = f->n_launched;
}

static void claim_slot(fake_runner *f, int32_t slot) {
    const step_limits *limits = &f->base.limits;
    assert(limits->slot_pages ? slot % limits->slot_pages == 0 : slot == 0);
    for (int32_t i = 0; i < limits->slot_pages; i++)
        claim(f, slot + i, true);
}

/* Sequences of a step may share only what none of them writes. This also shows a page table that is too
 * short.
 */
static void claim_memory(fake_runner *f, const step_seq *seq) {
    const step_limits *limits = &f->base.limits;
    assert(seq->seat < limits->max_seqs && f->seated_in[seq->seat] != f->n_launched);
    f->seated_in[seq->seat] = f->n_launched;
    claim_slot(f, seq->slot);
    for (int32_t i = 0; i < ceil_div(seq->position + seq->n_rows + limits->n_drafts, PAGE_TOKENS); i++)
        claim(f, f->tables.step.words[seq->pages_at + i], i >= seq->position / PAGE_TOKENS);
}

static void check_plan(const step_limits *limits, const step_plan *plan) {
    assert(plan->n_seqs > 0 && plan->n_seqs <= limits->max_seqs && plan->n_rows <= limits->max_rows);
    assert(plan->n_outputs <= limits->max_outputs && plan->n_words <= limits->max_words);
    int32_t n_rows = 0, n_outputs = 0;
    for (int32_t i = 0; i < plan->n_seqs; i++) {
        const step_seq *seq = &plan->seqs[i];
        assert(seq->first_row == n_rows && seq->first_output == n_outputs);
        assert(seq->n_rows > 0 && seq->n_outputs <= seq->n_rows && is_decode(seq) == (i < plan->n_decodes));
        assert(!is_decode(seq) || (seq->n_rows <= 1 + limits->n_drafts && seq->n_outputs == seq->n_rows));
        assert(!is_decode(seq) || limits->schedules_drafts || seq->n_rows == 1 + limits->n_drafts);
        n_rows += seq->n_rows;
        n_outputs += seq->n_outputs;
    }
    assert(n_rows == plan->n_rows && n_outputs == plan->n_outputs);
    for (const step_checkpoint *c = plan->checkpoints; c < plan->checkpoints + plan->n_checkpoints; c++) {
        const step_seq *seq = &plan->seqs[c->seq];
        assert(!is_decode(seq) && c->position > seq->position && c->position <= seq->position + seq->n_rows);
        assert(c == plan->checkpoints || c[-1].seq < c->seq || c[-1].position < c->position);
    }
}

static fake_page *page_at(const fake_runner *f, const step_seq *seq, int32_t position) {
    return fake_memory_page(f->memory, f->tables.step.words[seq->pages_at + position / PAGE_TOKENS]);
}

static uint64_t *cell_at(const fake_runner *f, const step_seq *seq, int32_t position) {
    return &page_at(f, seq, position)->cells[position % PAGE_TOKENS];
}

static int32_t *next_token_at(const fake_runner *f, const step_seq *seq, int32_t position) {
    return &page_at(f, seq, position)->next_tokens[position % PAGE_TOKENS];
}

/* A wrong drafter's cache would cost only speed, so no output would show it. */
static void check_drafter_cache(const fake_runner *f, const step_seq *seq) {
    for (int32_t i = 1; f->base.limits.n_drafts && i <= seq->position; i++) {
        int32_t token = i < seq->position ? (int32_t)(*cell_at(f, seq, i) & 0xffff)
                                          : f->tables.step.tokens[seq->first_row];
        assert(*next_token_at(f, seq, i - 1) == token);
    }
}

/* Without slots the state is rebuilt from the pages, so that one model serves both kinds of pool. */
static fake_context load_context(const fake_runner *f, const step_seq *seq) {
    fake_context c = {0};
    for (int32_t position = 0; position < seq->position; position++) {
        uint64_t cell = *cell_at(f, seq, position);
        fake_read_cell(&c, cell);
        c.state = f->base.limits.slot_pages ? 0 : mix64(c.state + (cell & 0xffff));
    }
    if (f->base.limits.slot_pages && seq->position > 0)
        c.state = fake_load_state(f->memory, seq->slot, seq->n_records);
    memcpy(c.seen, seen_by(&f->tables, seq), sizeof c.seen);
    return c;
}

/* As the real op does: a decode writes records, and a prefill the state and its checkpoints. */
static void store_state(fake_runner *f, int index, fake_context c) {
    const batch *b = &f->tables.step;
    const step_seq *seq = &b->seqs[index];
    int first_record = delta_first_record(seq->n_records, seq->n_rows, f->tables.max_records);
    if (is_decode(seq) && first_record == 0)
        fake_store_state(f->memory, seq->slot, c.state);
    for (int32_t i = 0; i < seq->n_rows; i++) {
        fake_advance(&c, b->tokens[seq->first_row + i]);
        if (is_decode(seq))
            fake_store_record(f->memory, seq->slot, first_record + i, b->tokens[seq->first_row + i]);
        for (int32_t k = 0; k < b->n_checkpoints; k++)
            if (b->host_checkpoints[k].seq == index && b->host_checkpoints[k].position == c.length)
                fake_store_state(f->memory, b->host_checkpoints[k].slot, c.state);
    }
    if (!is_decode(seq))
        fake_store_state(f->memory, seq->slot, c.state);
}

static fake_sampler sampler_of(const batch *b, const step_seq *seq) {
    return (fake_sampler){.sampling = seq->sampling,
                          .bias = (const kaon_logit_bias *)(b->words + seq->sampling.bias_at),
                          .banned = b->words + seq->sampling.banned_at};
}

static void forward(fake_runner *f, const step_seq *seq, fake_context c) {
    const batch *b = &f->tables.step;
    fake_sampler sampler = sampler_of(b, seq);
    for (int32_t i = 0; i < seq->n_rows; i++) {
        int32_t row = seq->first_row + i, token = b->tokens[row], next = known_next_token(b, seq, row);
        assert(token >= 0 && token < FAKE_VOCAB);
        *cell_at(f, seq, b->positions[row]) = fake_cell(token, b->positions[row]);
        fake_advance(&c, token);
        c.seen[token] += is_decode(seq) && i > 0;
        int32_t output = i - (seq->n_rows - seq->n_outputs);
        if (output < 0)
            continue;
        assert(next == NO_TOKEN || seq->sampling.top_logprobs >= 0);
        int32_t pick = is_decode(seq) ? i : 0;
        const uint32_t *masks = (const uint32_t *)b->words + seq->sampling.masks_at;
        sampler.mask = pick < seq->sampling.n_masks ? masks + (int64_t)pick * mask_words(FAKE_VOCAB) : NULL;
        f->tables.outputs[seq->first_output + output] =
            next == NO_TOKEN ? fake_pick(&c, &sampler) : fake_score(&c, next);
    }
}

static void draft(fake_runner *f, int index, fake_context c) {
    const step_seq *seq = &f->tables.step.seqs[index];
    seat *to = &f->tables.seats[seq->seat];
    fake_sampler sampler = sampler_of(&f->tables.step, seq);
    memcpy(c.seen, seen_by(&f->tables, seq), sizeof c.seen);
    for (int i = 0; i < f->base.limits.n_drafts; i++) {
        *cell_at(f, seq, c.length) = mix64(c.state);
        *next_token_at(f, seq, c.length) = NO_TOKEN;
        fake_advance(&c, to->tokens[i]);
        int32_t token = max_int(fake_pick(&c, &sampler).token, 0);
        bool spoil = (int)(mix64(c.state + (uint64_t)f->n_launched) % 100) < f->options.spoiled_percent;
        f->tables.next_drafts[index * f->base.limits.n_drafts + i] = to->tokens[i + 1] = spoil ? 'z' : token;
        f->tables.confidences[index * f->base.limits.n_drafts + i] = unit_float(mix64(~c.state));
        c.seen[token]++;
    }
}

static void apply(const fake_runner *f, step_rule rule, int index) {
    for (int phase = 0; phase < RULE_PHASES; phase++)
        rule_apply(rule, &f->tables, index, phase, 0, 1);
}

static bool spreads_nan(const fake_runner *f, const step_seq *seq) {
    for (int32_t i = 0; f->options.spreads_nans && !is_decode(seq) && i < seq->n_rows; i++)
        if (f->tables.step.tokens[seq->first_row + i] == FAKE_POISON)
            return true;
    return false;
}

static void run_sequence(fake_runner *f, int index) {
    const batch *b = &f->tables.step;
    const step_seq *seq = &b->seqs[index];
    apply(f, RULE_BEGIN_STEP, index);
    if (seq->seat < 0) {
        apply(f, RULE_ACCEPT, index);
        f->is_tainted[(f->n_launched - 1) % N_RESULTS][index] = false;
        return;
    }
    claim_memory(f, seq);
    check_drafter_cache(f, seq);
    fake_context c = load_context(f, seq);
    bool spreads = spreads_nan(f, seq);
    c.poisoned |= spreads;
    c.state += spreads; /* so the chunk's checkpoints are wrong too */
    forward(f, seq, c);
    for (int32_t i = 0; spreads && i < seq->n_rows; i++)
        *cell_at(f, seq, seq->position + i) |= FAKE_TAINTED_CELL;
    if (f->base.limits.slot_pages)
        store_state(f, index, c);
    apply(f, RULE_ACCEPT, index);
    for (int32_t row = seq->first_row; row < seq->first_row + seq->n_rows; row++)
        *next_token_at(f, seq, b->positions[row]) = f->tables.next_tokens[row];
    for (int32_t i = 0; i < (is_decode(seq) ? f->tables.n_kept[index] : seq->n_rows); i++)
        fake_advance(&c, b->tokens[seq->first_row + i]);
    f->is_tainted[(f->n_launched - 1) % N_RESULTS][index] = !is_decode(seq) && c.poisoned;
    if (picks_token(b, seq))
        draft(f, index, c);
}

static void finish_checkpoint(fake_runner *f, const step_checkpoint *c) {
    claim_slot(f, c->slot);
    assert((c->tail_page < 0) == (c->position % PAGE_TOKENS == 0));
    if (c->tail_page >= 0)
        fake_memory_copy(f->memory,
                         &(pool_copy){c->tail_page, c->slot + f->base.limits.slot_pages - 1, 1, 0});
}

static void launch(runner *r, const step_plan *plan) {
    fake_runner *f = (fake_runner *)r;
    assert(f->n_launched - f->n_collected < (r->runs_ahead ? N_RESULTS : 1));
    check_plan(&r->limits, plan);
    f->tables.outputs = f->outputs[f->n_launched % N_RESULTS];
    f->tables.n_kept = f->n_kept[f->n_launched % N_RESULTS];
    f->tables.next_drafts = f->drafts[f->n_launched % N_RESULTS];
    f->tables.confidences = f->confidences[f->n_launched % N_RESULTS];
    f->tables.step.host_checkpoints = plan->checkpoints;
    f->tables.step.n_checkpoints = plan->n_checkpoints;
    f->n_launched++;
    fake_memory_disturb(f->memory);
    memcpy(f->tables.step.seqs, plan->seqs, (size_t)plan->n_seqs * sizeof *plan->seqs);
    /* A copy of the exact size, so that the sanitizers see a read past its end. */
    int32_t *words = xmemdup(plan->words, (size_t)plan->n_words * sizeof *words);
    f->tables.step.words = words;
    for (int i = 0; i < plan->n_seqs; i++)
        run_sequence(f, i);
    for (int32_t i = 0; i < plan->n_checkpoints; i++)
        finish_checkpoint(f, &plan->checkpoints[i]);
    free(words);
}

static void copy(runner *r, const pool_copy *copies, int32_t n_copies) {
    fake_memory_disturb(((fake_runner *)r)->memory);
    for (int32_t i = 0; i < n_copies; i++)
        fake_memory_copy(((fake_runner *)r)->memory, &copies[i]);
}

static void start_transfer(runner *r, const host_transfer *transfer) {
    fake_memory_start(((fake_runner *)r)->memory, transfer);
}

static transfer_state poll_transfer(runner *r, transfer_direction direction) {
    return fake_memory_poll(((fake_runner *)r)->memory, direction);
}

static bool collect(runner *r, step_result *result, kaon_error *err) {
    fake_runner *f = (fake_runner *)r;
    assert(f->n_collected < f->n_launched);
    if (f->options.gate) {
        pthread_mutex_lock(f->options.gate);
        pthread_mutex_unlock(f->options.gate);
    }
    int turn = f->n_collected % N_RESULTS;
    *result = (step_result){f->outputs[turn], f->n_kept[turn], f->drafts[turn],
                            r->limits.schedules_drafts ? f->confidences[turn] : NULL, f->is_tainted[turn]};
    return ++f->n_collected != f->options.lost_at_step ||
           refuse_as(err, KAON_FAILED, "", "the device fell off");
}

static void close_runner(runner *r) {
    fake_runner *f = (fake_runner *)r;
    assert(f->n_collected == (f->options.lost_at_step ? f->options.lost_at_step : f->n_launched));
    const step_tables *t = &f->tables;
    void *blocks[] = {
        f->written_in,   f->read_in,     f->seated_in,      f->outputs[0],     f->outputs[1],
        f->n_kept[0],    f->n_kept[1],   f->drafts[0],      f->drafts[1],      t->seats,
        t->seen,         t->next_tokens, t->step.positions, t->step.row_seqs,  t->step.output_rows,
        t->step.seqs,    t->step.tokens, f->confidences[0], f->confidences[1], f->is_tainted[0],
        f->is_tainted[1]};
    fake_memory_free(f->memory);
    for (int i = 0; i < COUNT_OF(blocks); i++)
        free(blocks[i]);
    free(f);
}

static void *garbage(int64_t count, size_t size) {
    return memset(xmalloc((size_t)count * size), 0xa5, (size_t)count * size);
}

runner *fake_runner_new(const fake_options *options) {
    fake_runner *f = xcalloc(1, sizeof *f);
    step_limits l = options->limits;
    l.vocab_size = FAKE_VOCAB;
    l.max_records = 2 * MAX_DECODE_ROWS;
    for (int i = 0; i < COST_POINTS; i++) {
        l.costs.of_seqs[i] = 4;
        l.costs.of_rows[i] = (float)(1 << i);
    }
    int32_t seat_words = ceil_div(l.max_model_len, PAGE_TOKENS) + 2 * KAON_MAX_LOGIT_BIAS +
                         2 * KAON_MAX_STOPS + 8 + MAX_DECODE_ROWS * mask_words(FAKE_VOCAB);
    l.max_words = l.max_words ? l.max_words : l.max_rows + l.max_model_len + l.max_seqs * seat_words;
    f->base = (runner){.limits = l,
                       .runs_ahead = options->runs_ahead,
                       .launch = launch,
                       .collect = collect,
                       .close = close_runner,
                       .copy = copy,
                       .start_transfer = start_transfer,
                       .poll_transfer = poll_transfer};
    f->options = *options;
    f->memory = fake_memory_new(&l, options->bus);
    f->written_in = garbage(l.n_pages, sizeof(int));
    f->read_in = garbage(l.n_pages, sizeof(int));
    f->seated_in = garbage(l.max_seqs, sizeof(int));
    for (int i = 0; i < N_RESULTS; i++) {
        f->outputs[i] = garbage(l.max_outputs, sizeof(kaon_token));
        f->n_kept[i] = garbage(l.max_seqs, sizeof(int32_t));
        f->is_tainted[i] = xcalloc(l.max_seqs, sizeof(bool));
        f->drafts[i] = garbage((int64_t)l.max_seqs * MAX_DRAFTS, sizeof(int32_t));
        f->confidences[i] = garbage((int64_t)l.max_seqs * MAX_DRAFTS, sizeof(float));
    }
    f->tables = (step_tables){
        .step = {.seqs = garbage(l.max_seqs, sizeof(step_seq)),
                 .tokens = garbage(l.max_rows, sizeof(int32_t)),
                 .positions = garbage(l.max_rows, sizeof(int32_t)),
                 .row_seqs = garbage(l.max_rows, sizeof(int32_t)),
                 .output_rows = garbage(l.max_outputs, sizeof(int32_t))},
        .seats = garbage(l.max_seqs, sizeof(seat)),
        .seen = garbage((int64_t)l.max_seqs * FAKE_VOCAB, sizeof(uint32_t)),
        .next_tokens = garbage(l.max_rows, sizeof(int32_t)),
        .vocab_size = FAKE_VOCAB,
        .max_records = l.max_records,
    };
    return &f->base;
}
