/* Which prefills of a step have a row that is not finite. */
#include "harness.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

enum { N_ROWS = 6, N_SEQS = 3 };

/* A decode is left to its logits: a row of it may be a draft that falls. */
static void check_every(int step, int32_t width) {
    static const int32_t seq_of_row[N_ROWS] = {0, 1, 1, 2, 2, 2}, words[4] = {0};
    const float poisons[] = {NAN, INFINITY, -INFINITY};
    step_seq seqs[N_SEQS] = {{.n_rows = 1, .tokens_at = -1}, {.n_rows = 2}, {.n_rows = 3}};
    device *d = harness_open(N_ROWS, N_SEQS);
    batch b = harness_batch(d, seqs, N_SEQS, words, COUNT_OF(words));
    bool *is_tainted = d->ops->alloc_host(d, N_SEQS * sizeof(bool));
    for (int at = N_ROWS * width - 1; at >= 0; at -= step) {
        float *values = random_floats(1, (int64_t)N_ROWS * width, 0, 1e38f);
        values[at] = poisons[at % COUNT_OF(poisons)];
        memset(is_tainted, 0, N_SEQS * sizeof(bool));
        d->ops->find_tainted(d, is_tainted, new_rows(d, ROWS_PLAIN, N_ROWS, width, values), &b);
        harness_wait(d);
        for (int i = 0; i < N_SEQS; i++)
            assert_int_equal(is_tainted[i], i > 0 && i == seq_of_row[at / width]);
        free(values);
    }
    d->ops->close(d);
}

static void one_value_marks_only_its_own_prefill(void **state) {
    (void)state;
    check_every(1, 13);
    check_every(211, 2052);
}

int main(int argc, char **argv) {
    harness_init(argc, argv);
    const struct CMUnitTest tests[] = {cmocka_unit_test(one_value_marks_only_its_own_prefill)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
