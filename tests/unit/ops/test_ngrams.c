/* The ring of token classes: however a text is run, each row must recall the classes that precede it. */
#include "harness.h"

#include <stdlib.h>
#include <string.h>

enum { VOCAB = 1000, PAD_CLASS = 77, N_SLOTS = 24, SLOT_BYTES = 2 * CACHE_ALIGNMENT, MOST_ROWS = 64 };
enum { POOL_BYTES = N_SLOTS * SLOT_BYTES, DECODE_ROWS = 6, PADDING = -1 };

typedef struct {
    device *d;
    ngram_history history;
    char *pool;
} fixture;

/* A slot runs one text. A decode's rows from `n_right` on hold other tokens: drafts that will be rejected. */
typedef struct {
    int32_t text, slot, position, n_rows, n_right;
} piece;

static int32_t class_of(int32_t token) {
    return 100 + token * 7 % 601;
}

static int32_t token_at(const piece *p, int32_t position) {
    bool is_wrong = p->n_right && position >= p->position + p->n_right;
    return (int32_t)(mix64(mix64((uint64_t)p->text * 2 + is_wrong) + (uint64_t)position) % VOCAB);
}

static fixture open_fixture(int32_t longest) {
    int32_t classes[VOCAB];
    for (int32_t token = 0; token < VOCAB; token++)
        classes[token] = class_of(token);
    device *d = harness_open(MOST_ROWS, 3);
    return (fixture){d,
                     {to_device(d, classes, sizeof classes), PAD_CLASS, longest, longest - 1 + DECODE_ROWS,
                      CACHE_ALIGNMENT},
                     poisoned_pool(d, POOL_BYTES)};
}

static void assert_recalled(const fixture *f, const int32_t *ngrams, const piece *p) {
    for (int32_t position = p->position; position < p->position + p->n_rows; position++)
        for (int32_t from = position; from > position - f->history.longest; from--)
            assert_int_equal(*ngrams++,
                             from < 0 || p->text == PADDING ? PAD_CLASS : class_of(token_at(p, from)));
}

static void run_step(const fixture *f, const piece *pieces, int32_t n_pieces,
                     const step_checkpoint *checkpoints, int32_t n_checkpoints) {
    step_seq seqs[3];
    int32_t tokens[MOST_ROWS], n_rows = 0, ngrams[MOST_ROWS * MAX_NGRAM];
    for (int32_t i = 0; i < n_pieces; i++) {
        const piece *p = &pieces[i];
        seqs[i] = (step_seq){.seat = p->text == PADDING ? -1 : i,
                             .slot = p->slot,
                             .position = p->position,
                             .n_rows = p->n_rows,
                             .tokens_at = p->n_right ? -1 : 0};
        for (int32_t row = 0; row < p->n_rows; row++)
            tokens[n_rows++] = token_at(p, p->position + row);
    }
    batch b = harness_batch(f->d, seqs, n_pieces, NULL, 0);
    b.tokens = to_device(f->d, tokens, n_rows * (int64_t)sizeof *tokens);
    b.pool = f->pool;
    b.page_bytes = SLOT_BYTES;
    b.host_checkpoints = checkpoints;
    b.n_checkpoints = n_checkpoints;
    int32_t *recalled = (int32_t *)poisoned_pool(f->d, sizeof ngrams);
    f->d->ops->recall_classes(f->d, recalled, &f->history, &b);
    from_device(f->d, ngrams, recalled, sizeof ngrams);
    for (int32_t i = 0; i < n_pieces; i++)
        assert_recalled(f, ngrams + (int64_t)seqs[i].first_row * f->history.longest, &pieces[i]);
    assert_int_equal(ngrams[(int64_t)n_rows * f->history.longest], -1);
}

static void chunks_and_rejected_drafts_leave_no_trace(void **state) {
    (void)state;
    for (int32_t longest = 2; longest <= MAX_NGRAM; longest++) {
        fixture f = open_fixture(longest);
        piece decode = {.text = 1, .slot = 1, .n_rows = 1}, prefill = {.text = 2, .slot = 2};
        run_step(&f, &decode, 1, NULL, 0);
        decode.position = 1;
        for (uint64_t step = 0; step < 100; step++) {
            decode.n_rows = 1 + (int32_t)(mix64(step) % DECODE_ROWS);
            decode.n_right = 1 + (int32_t)(mix64(~step) % (uint64_t)decode.n_rows);
            prefill.n_rows = step % 3 ? 1 + (int32_t)(step % 2) : 1 + (int32_t)(mix64(step) % 40);
            if (step % 10 == 9) /* another text takes the slot as it is */
                prefill = (piece){.text = prefill.text + 1, .slot = 2, .n_rows = prefill.n_rows};
            run_step(&f, (piece[]){decode, prefill}, 2, NULL, 0);
            decode.position += decode.n_right;
            prefill.position += prefill.n_rows;
        }
        f.d->ops->close(f.d);
    }
}

static void a_checkpoint_resumes_at_any_position(void **state) {
    (void)state;
    enum { N_ROWS = N_SLOTS - 2 };
    for (int32_t start = 0; start < 6; start++) {
        fixture f = open_fixture(4);
        if (start)
            run_step(&f, &(piece){.text = 1, .n_rows = start}, 1, NULL, 0);
        step_checkpoint checkpoints[N_ROWS];
        for (int32_t i = 0; i < N_ROWS; i++)
            checkpoints[i] = (step_checkpoint){.seq = 1, .position = start + 1 + i, .slot = 2 + i};
        piece pieces[] = {{.text = 2, .slot = 1, .n_rows = 5},
                          {.text = 1, .position = start, .n_rows = N_ROWS}};
        run_step(&f, pieces, 2, checkpoints, N_ROWS);
        for (const step_checkpoint *c = checkpoints; c < checkpoints + N_ROWS; c++)
            run_step(&f, &(piece){.text = 1, .slot = c->slot, .position = c->position, .n_rows = 2}, 1, NULL,
                     0);
        f.d->ops->close(f.d);
    }
}

static void only_a_sequences_own_ring_is_written(void **state) {
    (void)state;
    fixture f = open_fixture(4);
    piece pieces[] = {{PADDING, 0, 9, DECODE_ROWS, 1}, {.text = 1, .slot = 3, .n_rows = 30}};
    run_step(&f, pieces, 2, NULL, 0);
    int32_t *words = malloc(POOL_BYTES), first = (3 * SLOT_BYTES + CACHE_ALIGNMENT) / (int32_t)sizeof *words;
    from_device(f.d, words, f.pool, POOL_BYTES);
    for (int32_t i = 0; i < POOL_BYTES / (int32_t)sizeof *words; i++)
        assert_int_equal(words[i] != -1, i >= first && i < first + f.history.n_ring_rows);
    free(words);
    f.d->ops->close(f.d);
}

int main(int argc, char **argv) {
    harness_init(argc, argv);
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(chunks_and_rejected_drafts_leave_no_trace),
        cmocka_unit_test(a_checkpoint_resumes_at_any_position),
        cmocka_unit_test(only_a_sequences_own_ring_is_written),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
