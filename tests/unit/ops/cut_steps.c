#include "cut_steps.h"

#include "host_twin.h"

#include <string.h>

/* The `tail` rows before `end`, which join the last stretch if they touch it. */
static void add_tail(cut_step *cut, int32_t seq, int32_t end, int32_t tail) {
    int32_t first = max_int(0, end - tail);
    row_stretch *last = &cut->stretches[max_int(0, cut->b.n_seqs - 1)];
    if (cut->b.n_seqs == 0 || last->seq != seq || last->first + last->n_rows < first)
        *(last = &cut->stretches[cut->b.n_seqs++]) = (row_stretch){.seq = seq, .first = first};
    cut->b.n_rows += end - last->first - last->n_rows;
    last->n_rows = end - last->first;
}

static void plan_stretches(cut_step *cut, const batch *whole, int32_t tail) {
    for (int32_t s = 0, i = 0; s < whole->n_seqs; s++) {
        const step_seq *seq = &whole->seqs[s];
        for (; i < whole->n_checkpoints && whole->host_checkpoints[i].seq == s; i++) {
            cut->checkpoints[i] = whole->host_checkpoints[i];
            add_tail(cut, s, cut->checkpoints[i].position - seq->position, tail);
            cut->checkpoints[i].seq = cut->b.n_seqs - 1;
        }
        add_tail(cut, s, seq->n_rows, is_decode(seq) ? seq->n_rows : tail);
        cut->stretches[cut->b.n_seqs - 1].ends_the_prefill = true;
    }
}

static void judge_tables(const cut_step *cut, const batch *whole) {
    for (int32_t s = 0, row = 0; s < cut->b.n_seqs; s++) {
        const row_stretch *stretch = &cut->stretches[s];
        step_seq want = whole->seqs[stretch->seq];
        int32_t source = want.first_row + stretch->first;
        want.position += stretch->first;
        want.tokens_at += stretch->first;
        want.first_row = row;
        want.n_rows = stretch->n_rows;
        assert_memory_equal(&cut->seqs[s], &want, offsetof(step_seq, sampling));
        for (int32_t i = 0; i < stretch->n_rows; i++, row++) {
            assert_int_equal(cut->source_rows[row], source + i);
            assert_int_equal(cut->tokens[row], whole->tokens[source + i]);
            assert_int_equal(cut->positions[row], want.position + i);
            assert_int_equal(cut->row_seqs[row], s);
        }
    }
}

static void point_at_tables(batch *b, cut_step *tables) {
    b->seqs = tables->seqs;
    b->tokens = tables->tokens;
    b->positions = tables->positions;
    b->row_seqs = tables->row_seqs;
}

/* On copies in the device's memory. */
static void run_op(cut_step *cut, device *d, const batch *whole) {
    cut_step *tables = to_device(d, cut, sizeof *cut);
    batch in = batch_on(d, whole, 0, NULL), out = cut->b;
    in.tokens = to_device(d, whole->tokens, whole->n_rows * (int64_t)sizeof *in.tokens);
    point_at_tables(&out, tables);
    d->ops->cut_stretches(d, &out, tables->source_rows, tables->stretches, &in);
    from_device(d, cut, tables, sizeof *cut);
}

void cut_tails(cut_step *cut, device *d, const batch *whole, int32_t tail) {
    memset(cut, 0xff, sizeof *cut);
    cut->b = *whole;
    cut->b.n_seqs = cut->b.n_rows = 0;
    cut->b.host_checkpoints = cut->checkpoints;
    point_at_tables(&cut->b, cut);
    plan_stretches(cut, whole, tail);
    for (int32_t row = 0; row < whole->n_rows; row++)
        whole->tokens[row] = 1000 + row;
    run_op(cut, d, whole);
    judge_tables(cut, whole);
}
