#include "fake_runner.h"

#include "base/memory.h"
#include "ops/step_rules.h"

#include <assert.h>
#include <string.h>

enum { N_RESULTS = 2 };

typedef struct {
    runner base;
    fake_options options;
    uint64_t *cells; /* [n_pages][PAGE_TOKENS] */
    int *claimed_in; /* [n_pages] the last step that used the page */
    int *seated_in;  /* [max_seqs] likewise */
    step_tables tables;
    kaon_token *outputs[N_RESULTS];
    int32_t *n_kept[N_RESULTS];
    int n_launched, n_collected;
} fake_runner;

static void claim(fake_runner *f, int32_t page) {
    assert(page >= 0 && page < f->base.limits.n_pages);
    assert(f->claimed_in[page] != f->n_launched);
    f->claimed_in[page] = f->n_launched;
}

/* No two sequences of a step may share anything. This also shows a page table that is too short. */
static void claim_memory(fake_runner *f, const step_seq *seq) {
    const step_limits *limits = &f->base.limits;
    assert(seq->seat >= 0 && seq->seat < limits->max_seqs && f->seated_in[seq->seat] != f->n_launched);
    f->seated_in[seq->seat] = f->n_launched;
    assert(limits->slot_pages ? seq->slot % limits->slot_pages == 0 : seq->slot == 0);
    for (int32_t i = 0; i < limits->slot_pages; i++)
        claim(f, seq->slot + i);
    for (int32_t i = 0; i < ceil_div(seq->position + seq->n_rows + limits->n_drafts, PAGE_TOKENS); i++)
        claim(f, f->tables.step.words[seq->pages_at + i]);
}

static void check_plan(const step_limits *limits, const step_plan *plan) {
    assert(plan->n_seqs > 0 && plan->n_seqs <= limits->max_seqs && plan->n_rows <= limits->max_rows);
    assert(plan->n_outputs <= limits->max_outputs && plan->n_words <= limits->max_words);
    int32_t n_rows = 0, n_outputs = 0;
    for (int32_t i = 0; i < plan->n_seqs; i++) {
        const step_seq *seq = &plan->seqs[i];
        assert(seq->first_row == n_rows && seq->first_output == n_outputs);
        assert(seq->n_rows > 0 && seq->n_outputs <= seq->n_rows && is_decode(seq) == (i < plan->n_decodes));
        assert(!is_decode(seq) || (seq->n_rows == 1 + limits->n_drafts && seq->n_outputs == seq->n_rows));
        n_rows += seq->n_rows;
        n_outputs += seq->n_outputs;
    }
    assert(n_rows == plan->n_rows && n_outputs == plan->n_outputs);
}

static uint64_t *cell_at(const fake_runner *f, const step_seq *seq, int32_t position) {
    int32_t page = f->tables.step.words[seq->pages_at + position / PAGE_TOKENS];
    return &f->cells[(int64_t)page * PAGE_TOKENS + position % PAGE_TOKENS];
}

static uint64_t *slot_cell(const fake_runner *f, const step_seq *seq, int32_t page) {
    return &f->cells[(int64_t)(seq->slot + page) * PAGE_TOKENS];
}

/* Without slots the state is rebuilt from the pages, so that one model serves both kinds of pool. */
static fake_context load_context(const fake_runner *f, const step_seq *seq) {
    fake_context c = {0};
    int32_t slot_pages = f->base.limits.slot_pages;
    for (int32_t position = 0; position < seq->position; position++) {
        uint64_t cell = *cell_at(f, seq, position);
        fake_read_cell(&c, cell);
        if (!slot_pages)
            c.state = mix64(c.state + (cell & 0xffff));
    }
    for (int32_t page = 0; seq->position > 0 && page < slot_pages; page++)
        c.state += *slot_cell(f, seq, page);
    memcpy(c.seen, seen_by(&f->tables, seq), sizeof c.seen);
    return c;
}

/* The state is the sum over the slot's pages, so that each of them matters. */
static void store_state(const fake_runner *f, const step_seq *seq, uint64_t state) {
    for (int32_t page = f->base.limits.slot_pages - 1; page >= 0; page--) {
        *slot_cell(f, seq, page) = page ? mix64(state) : state;
        state -= *slot_cell(f, seq, page);
    }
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
        f->tables.outputs[seq->first_output + output] =
            next == NO_TOKEN ? fake_pick(&c, &sampler) : fake_score(&c, next);
    }
}

static void draft(fake_runner *f, const step_seq *seq, fake_context c) {
    seat *to = &f->tables.seats[seq->seat];
    fake_sampler sampler = sampler_of(&f->tables.step, seq);
    memcpy(c.seen, seen_by(&f->tables, seq), sizeof c.seen);
    for (int i = 0; i < f->base.limits.n_drafts; i++) {
        *cell_at(f, seq, c.length) = mix64(c.state);
        fake_advance(&c, to->tokens[i]);
        int32_t token = max_int(fake_pick(&c, &sampler).token, 0);
        bool spoil = (int)(mix64(c.state + (uint64_t)f->n_launched) % 100) < f->options.spoiled_percent;
        to->tokens[i + 1] = spoil ? 'z' : token;
        c.seen[token]++;
    }
}

static void apply(const fake_runner *f, step_rule rule, int index) {
    for (int phase = 0; phase < RULE_PHASES; phase++)
        rule_apply(rule, &f->tables, index, phase, 0, 1);
}

static void run_sequence(fake_runner *f, int index) {
    const batch *b = &f->tables.step;
    const step_seq *seq = &b->seqs[index];
    apply(f, RULE_BEGIN_STEP, index);
    claim_memory(f, seq);
    fake_context c = load_context(f, seq);
    forward(f, seq, c);
    apply(f, RULE_ACCEPT, index);
    for (int32_t i = 0; i < (is_decode(seq) ? f->tables.n_kept[index] : seq->n_rows); i++)
        fake_advance(&c, b->tokens[seq->first_row + i]);
    store_state(f, seq, c.state);
    if (picks_token(b, seq))
        draft(f, seq, c);
}

static void launch(runner *r, const step_plan *plan) {
    fake_runner *f = (fake_runner *)r;
    assert(f->n_launched - f->n_collected < (r->runs_ahead ? N_RESULTS : 1));
    check_plan(&r->limits, plan);
    f->tables.outputs = f->outputs[f->n_launched % N_RESULTS];
    f->tables.n_kept = f->n_kept[f->n_launched % N_RESULTS];
    f->n_launched++;
    memcpy(f->tables.step.seqs, plan->seqs, (size_t)plan->n_seqs * sizeof *plan->seqs);
    /* A copy of the exact size, so that the sanitizers see a read past its end. */
    int32_t *words = xmemdup(plan->words, (size_t)plan->n_words * sizeof *words);
    f->tables.step.words = words;
    for (int i = 0; i < plan->n_seqs; i++)
        run_sequence(f, i);
    free(words);
}

static bool collect(runner *r, step_result *result, kaon_error *err) {
    fake_runner *f = (fake_runner *)r;
    assert(f->n_collected < f->n_launched);
    if (f->options.gate) {
        pthread_mutex_lock(f->options.gate);
        pthread_mutex_unlock(f->options.gate);
    }
    *result =
        (step_result){f->outputs[f->n_collected % N_RESULTS], f->n_kept[f->n_collected % N_RESULTS], NULL};
    return ++f->n_collected != f->options.lost_at_step ||
           refuse_as(err, KAON_FAILED, "", "the device fell off");
}

static void close_runner(runner *r) {
    fake_runner *f = (fake_runner *)r;
    assert(f->n_collected == (f->options.lost_at_step ? f->options.lost_at_step : f->n_launched));
    const step_tables *t = &f->tables;
    void *blocks[] = {f->cells,         f->claimed_in,       f->seated_in,   f->outputs[0],
                      f->outputs[1],    f->n_kept[0],        f->n_kept[1],   t->seats,
                      t->seen,          t->next_tokens,      t->next_drafts, t->step.positions,
                      t->step.row_seqs, t->step.output_rows, t->step.seqs,   t->step.tokens};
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
    int32_t seat_words =
        ceil_div(l.max_model_len, PAGE_TOKENS) + 2 * KAON_MAX_LOGIT_BIAS + 2 * KAON_MAX_STOPS + 8;
    l.max_words = l.max_words ? l.max_words : l.max_rows + l.max_model_len + l.max_seqs * seat_words;
    f->base = (runner){.limits = l,
                       .runs_ahead = options->runs_ahead,
                       .launch = launch,
                       .collect = collect,
                       .close = close_runner};
    f->options = *options;
    f->cells = garbage((int64_t)l.n_pages * PAGE_TOKENS, sizeof *f->cells);
    f->claimed_in = garbage(l.n_pages, sizeof(int));
    f->seated_in = garbage(l.max_seqs, sizeof(int));
    for (int i = 0; i < N_RESULTS; i++) {
        f->outputs[i] = garbage(l.max_outputs, sizeof(kaon_token));
        f->n_kept[i] = garbage(l.max_seqs, sizeof(int32_t));
    }
    f->tables = (step_tables){
        .step = {.seqs = garbage(l.max_seqs, sizeof(step_seq)),
                 .tokens = garbage(l.max_rows, sizeof(int32_t)),
                 .positions = garbage(l.max_rows, sizeof(int32_t)),
                 .row_seqs = garbage(l.max_rows, sizeof(int32_t)),
                 .output_rows = garbage(l.max_outputs, sizeof(int32_t))},
        .seats = garbage(l.max_seqs, sizeof(seat)),
        .seen = garbage((int64_t)l.max_seqs * FAKE_VOCAB, sizeof(uint32_t)),
        .next_drafts = garbage((int64_t)l.max_seqs * MAX_DRAFTS, sizeof(int32_t)),
        .next_tokens = garbage(l.max_rows, sizeof(int32_t)),
        .vocab_size = FAKE_VOCAB,
        .max_records = 2 * MAX_DECODE_ROWS,
    };
    return &f->base;
}
