/* The likeliest token against sums in FP64, on heads that are made to mislead a screen's estimates. A back
 * end without screens runs the op's definition. */
#include "stored_matrix.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { VOCAB = 2500, COLS = 1152, MAX_ROWS = 70, WINNER = 1777, RIVAL = 31 };

typedef struct {
    float *head, *input; /* [VOCAB][COLS], [MAX_ROWS][COLS] */
    int32_t tokens[MAX_ROWS];
} contest;

static contest random_contest(void) {
    return (contest){random_floats(1, (int64_t)VOCAB * COLS, 0, 0.05f),
                     random_floats(2, (int64_t)MAX_ROWS * COLS, 0, 2),
                     {0}};
}

static float *row_at(float *rows, int32_t row) {
    return rows + (int64_t)row * COLS;
}

static void run(contest *c, int32_t n_rows) {
    round_through(c->head, DT_BF16, (int64_t)VOCAB * COLS);
    round_through(c->input, DT_BF16, (int64_t)MAX_ROWS * COLS);
    device *d = harness_open(MAX_ROWS, 1);
    stored_tensor stored = as_stored(DT_F32, c->head, VOCAB, COLS);
    kaon_error err;
    const matrix *head = d->ops->load_matrix(
        d, &(matrix_part){.type = DT_F32, .rows = VOCAB, .weight = &stored}, 1, COLS, &err);
    const screen *s = d->ops->new_screen ? d->ops->new_screen(d, head) : NULL;
    assert_true(d->ops->finish_loading(d, &err));
    activation *in = new_rows(d, ROWS_INPUT, n_rows, COLS, c->input);
    activation *logits = new_rows(d, ROWS_LOGITS, n_rows, VOCAB, NULL);
    int32_t *tokens = (int32_t *)poisoned_pool(d, sizeof c->tokens);
    /* The second call shows whatever the first leaves behind. */
    for (int i = 0; s && i < 2; i++)
        d->ops->best_tokens(d, tokens, logits, in, s, n_rows);
    if (!s) {
        d->ops->linear(d, logits, in, head, n_rows);
        d->ops->argmax(d, tokens, logits, n_rows);
    }
    from_device(d, c->tokens, tokens, sizeof c->tokens);
    assert_true(n_rows == MAX_ROWS || c->tokens[n_rows] == -1);
    d->ops->close(d);
    close(stored.fd);
}

static double logit_of(const contest *c, int32_t row, int32_t token) {
    const float *x = row_at(c->input, row), *w = row_at(c->head, token);
    double sum = 0;
    for (int i = 0; i < COLS; i++)
        sum += (double)x[i] * w[i];
    return sum;
}

/* Logits spread by about 1, and FP32 sums differ from these by less than the slack. */
static void expect_the_largest(contest *c, int32_t n_rows) {
    run(c, n_rows);
    for (int32_t row = 0; row < n_rows; row++) {
        assert_in_range(c->tokens[row], 0, VOCAB - 1);
        double chosen = logit_of(c, row, c->tokens[row]);
        for (int32_t token = 0; token < VOCAB; token++)
            if (logit_of(c, row, token) > chosen + 2e-5)
                fail_msg("row %d of %d: token %d beats %d", row, n_rows, token, c->tokens[row]);
    }
}

static void contest_free(contest *c) {
    free(c->head);
    free(c->input);
}

static void every_row_count_finds_the_largest(void **state) {
    (void)state;
    contest c = random_contest();
    const int32_t row_counts[] = {1, 4, 9, 17, 64, MAX_ROWS};
    for (int i = 0; i < COUNT_OF(row_counts); i++)
        expect_the_largest(&c, row_counts[i]);
    contest_free(&c);
}

/* One large weight makes each row's steps far coarser than what tells the rows apart. */
static void rows_that_round_alike_are_told_apart(void **state) {
    (void)state;
    contest c = random_contest();
    for (int32_t token = 0; token < VOCAB; token++)
        row_at(c.head, token)[7] = 40;
    for (int32_t row = 0; row < MAX_ROWS; row++)
        row_at(c.input, row)[7] = 0;
    expect_the_largest(&c, 16);
    contest_free(&c);
}

/* The winner's whole lead lies in what rounding drops, of its weights or of the input, and is within 4 % of
 * all that the bound allows. */
static void a_lead_that_rounding_hides_is_found(void **state) {
    (void)state;
    for (int hidden_in_input = 0; hidden_in_input < 2; hidden_in_input++) {
        contest c = random_contest();
        memset(c.head, 0, sizeof(float) * VOCAB * COLS);
        float *coarse = hidden_in_input ? c.input : row_at(c.head, WINNER);
        float *signs = hidden_in_input ? row_at(c.head, WINNER) : c.input;
        for (int i = 0; i < COLS; i++) {
            signs[i] = i % FP8_BLOCK == 0 ? 0 : i % 3 ? 1 : -1;
            coarse[i] = i % FP8_BLOCK == 0 ? 127 : 0.484375f * signs[i];
        }
        int column = !hidden_in_input;
        row_at(c.head, RIVAL)[column] = 0.97f * (float)logit_of(&c, 0, WINNER) / c.input[column];
        run(&c, 1);
        assert_int_equal(c.tokens[0], WINNER);
        contest_free(&c);
    }
}

static void ties_go_to_the_lowest_id_and_nan_to_a_valid_one(void **state) {
    (void)state;
    contest c = random_contest();
    const int32_t twins[] = {VOCAB - 1, RIVAL, WINNER};
    for (int i = 0; i < COUNT_OF(twins); i++)
        memcpy(row_at(c.head, twins[i]), c.input, sizeof(float) * COLS);
    memset(row_at(c.input, 1), 0, sizeof(float) * COLS);
    row_at(c.input, 2)[5] = NAN;
    row_at(c.input, 3)[5] = INFINITY;
    run(&c, 4);
    assert_int_equal(c.tokens[0], RIVAL);
    assert_int_equal(c.tokens[1], 0);
    assert_in_range(c.tokens[2], 0, VOCAB - 1);
    assert_in_range(c.tokens[3], 0, VOCAB - 1);
    contest_free(&c);
}

int main(int argc, char **argv) {
    harness_init(argc, argv);
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_row_count_finds_the_largest),
        cmocka_unit_test(rows_that_round_alike_are_told_apart),
        cmocka_unit_test(a_lead_that_rounding_hides_is_found),
        cmocka_unit_test(ties_go_to_the_lowest_id_and_nan_to_a_valid_one),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
