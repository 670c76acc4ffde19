/* Tables of the published size, in address space alone: what is read of them, and what the kernel is told. */
#include "harness.h"

#include "ops/host_table.h"

#include <math.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

enum { TABLE_ROWS = 384006168, WIDTH = 256, N_GROUPS = WIDTH / MX_GROUP, PAGE = 4096, HUGE_PAGE = 2 << 20 };
enum { N_ROWS = 40, LONGEST = 3, N_HEADS = 2, N_COLUMNS = 4, N_READ = N_ROWS * N_COLUMNS, MOST_CALLS = 4096 };

static struct {
    const char *start;
    size_t bytes;
    int advice;
} calls[MOST_CALLS];
static _Atomic int64_t n_calls;

/* It stands in for libc's, since what the kernel does with advice depends on the machine. */
int madvise(void *addr, size_t len, int advice) {
    int64_t i = n_calls++;
    if (i < MOST_CALLS) {
        calls[i].start = addr;
        calls[i].bytes = len;
        calls[i].advice = advice;
    }
    return 0;
}

static bool was_advised(const void *byte, int advice) {
    for (int64_t i = 0; i < n_calls && i < MOST_CALLS; i++)
        if (calls[i].advice == advice && (uintptr_t)byte - (uintptr_t)calls[i].start < calls[i].bytes)
            return true;
    return false;
}

/* Reading any of it crashes. It starts off a page's edge, so some rows lie on two. */
enum { LEAD = PAGE - 100 };

static stored_tensor reserve_tensor(int64_t bytes) {
    char *mapping = mmap(NULL, (size_t)(LEAD + bytes), PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    assert_true(mapping != MAP_FAILED);
    return (stored_tensor){.data = mapping + LEAD, .bytes = bytes};
}

static void release_tensor(const stored_tensor *t) {
    munmap((char *)t->data - LEAD, (size_t)(LEAD + t->bytes));
}

static uint8_t *open_row(const stored_tensor *t, int64_t row, int64_t row_bytes) {
    uint8_t *start = (uint8_t *)t->data + row * row_bytes;
    size_t lead = (uintptr_t)start % PAGE;
    assert_int_equal(mprotect(start - lead, lead + (size_t)row_bytes, PROT_READ | PROT_WRITE), 0);
    return start;
}

typedef struct {
    device *d;
    stored_tensor values, scales;
    engram_layer layer;
    int32_t ngrams[N_ROWS][LONGEST], table_rows[N_READ];
    int32_t *rows_on_device;
} fixture;

static void load_table(fixture *f, bool is_dummy, int64_t n_rows, int32_t width) {
    kaon_error err;
    f->layer.table = f->d->ops->load_host_table(f->d, is_dummy ? NULL : &f->values,
                                                is_dummy ? NULL : &f->scales, n_rows, width, &err);
    assert_non_null(f->layer.table);
    assert_true(!f->d->ops->prepare_engram || f->d->ops->prepare_engram(f->d, &f->layer, &err));
    f->rows_on_device = to_device(f->d, f->table_rows, sizeof f->table_rows);
}

static fixture open_fixture(bool is_dummy) {
    fixture f = {.d = harness_open_with((device_options){.threads = 3, .max_rows = N_ROWS + 1}),
                 .values = reserve_tensor((int64_t)TABLE_ROWS * WIDTH),
                 .scales = reserve_tensor((int64_t)TABLE_ROWS * N_GROUPS),
                 .layer = {.n_heads = N_HEADS,
                           .n_columns = N_COLUMNS,
                           .multipliers = {76632096046245, 4839876093313, 35959672319349},
                           .primes = {1, 200000033, TABLE_ROWS - 200000035, 1}}};
    n_calls = 0;
    load_table(&f, is_dummy, TABLE_ROWS, WIDTH);
    for (int i = 0; i < N_ROWS * LONGEST; i++)
        f.ngrams[i / LONGEST][i % LONGEST] = (int32_t)(mix64((uint64_t)i) % 99092);
    return f;
}

static void close_fixture(fixture *f) {
    f->d->ops->close(f->d);
    release_tensor(&f->values);
    release_tensor(&f->scales);
}

static void fetch(fixture *f) {
    f->d->ops->fetch_engrams(f->d, f->rows_on_device, to_device(f->d, f->ngrams, sizeof f->ngrams), &f->layer,
                             N_ROWS);
    from_device(f->d, f->table_rows, f->rows_on_device, sizeof f->table_rows);
}

static float *take(const fixture *f) {
    activation *out = new_rows(f->d, ROWS_INPUT, N_ROWS + 1, N_COLUMNS * WIDTH, NULL);
    f->d->ops->take_engrams(f->d, out, FEED_PLAIN, f->rows_on_device, &f->layer, N_ROWS);
    float *got = read_back(f->d, out, FEED_PLAIN, N_ROWS + 1);
    assert_poisoned(got + (int64_t)N_READ * WIDTH, N_COLUMNS * WIDTH);
    return got;
}

static void ngrams_hash_to_their_columns_ranges(void **state) {
    (void)state;
    fixture f = open_fixture(true);
    fetch(&f);
    const int64_t *m = f.layer.multipliers, *p = f.layer.primes;
    for (int64_t row = 0; row < N_ROWS; row++) {
        const int32_t *c = f.ngrams[row];
        int64_t pair = c[0] * m[0] ^ c[1] * m[1], triple = pair ^ c[2] * m[2];
        int32_t want[] = {0, (int32_t)(1 + pair % p[1]), (int32_t)(1 + p[1] + triple % p[2]), TABLE_ROWS - 1};
        assert_memory_equal(f.table_rows + row * N_COLUMNS, want, sizeof want);
    }
    close_fixture(&f);
}

static double exact_e4m3(uint8_t byte) {
    int exponent = byte >> 3 & 15, mantissa = byte & 7;
    double size = exponent ? ldexp(8 + mantissa, exponent - 10) : ldexp(mantissa, -9);
    return (byte & 0x7f) == 0x7f ? NAN : byte & 0x80 ? -size : size;
}

static void rows_are_read_exactly_at_any_offset(void **state) {
    (void)state;
    /* A fetch may read at once, so a dummy's tells which rows to fill. */
    fixture f = open_fixture(true);
    fetch(&f);
    load_table(&f, false, TABLE_ROWS, WIDTH);
    float *want = malloc(sizeof(float) * N_READ * WIDTH);
    for (int64_t i = 0; i < N_READ; i++) {
        int64_t row = f.table_rows[i];
        uint8_t *codes = open_row(&f.values, row, WIDTH), *scales = open_row(&f.scales, row, N_GROUPS);
        for (int column = 0; column < WIDTH; column++) {
            codes[column] = (uint8_t)(row + column);
            scales[column / MX_GROUP] = (uint8_t)(100 + (row + column / MX_GROUP) % 40);
            want[i * WIDTH + column] =
                (float)ldexp(exact_e4m3(codes[column]), scales[column / MX_GROUP] - 127);
        }
    }
    fetch(&f);
    float *got = take(&f);
    for (int i = 0; i < N_READ * WIDTH; i++)
        assert_true(got[i] == want[i] || (isnan(got[i]) && isnan(want[i])));
    free(got);
    free(want);
    close_fixture(&f);
}

static void assert_scattered_inside(const stored_tensor *t) {
    const char *start = t->data, *end = start + t->bytes;
    static const int advices[] = {MADV_RANDOM, MADV_NOHUGEPAGE};
    for (const int *advice = advices; advice < advices + COUNT_OF(advices); advice++) {
        assert_true(was_advised(start + HUGE_PAGE, *advice) && was_advised(end - HUGE_PAGE, *advice));
        assert_false(was_advised(start, *advice) || was_advised(end - 1, *advice));
    }
}

static void assert_row_asked_for(const stored_tensor *t, int64_t row, int64_t row_bytes) {
    const char *start = (const char *)t->data + row * row_bytes;
    assert_true(was_advised(start, MADV_WILLNEED) && was_advised(start + row_bytes - 1, MADV_WILLNEED));
}

static void cpu_fetch_asks_once_for_each_page_and_reads_none(void **state) {
    (void)state;
    fixture f = open_fixture(false);
    assert_scattered_inside(&f.values);
    assert_scattered_inside(&f.scales);
    n_calls = 0;
    fetch(&f);
    for (int i = 0; i < N_READ; i++) {
        assert_row_asked_for(&f.values, f.table_rows[i], WIDTH);
        assert_row_asked_for(&f.scales, f.table_rows[i], N_GROUPS);
    }
    for (int64_t i = 0; i < n_calls; i++) {
        assert_true((uintptr_t)calls[i].start % PAGE == 0 && calls[i].bytes == PAGE);
        for (int64_t j = 0; j < i; j++)
            assert_ptr_not_equal(calls[i].start, calls[j].start);
    }
    n_calls = 0;
    fetch(&f);
    assert_int_equal(n_calls, 0);
    close_fixture(&f);
}

static void cpu_pages_are_asked_for_again_once_they_may_be_gone(void **state) {
    (void)state;
    fixture f = {.d = harness_open(1, 1), .layer = {.n_heads = 1, .n_columns = 1, .primes = {1}}};
    int64_t n_rows = f.d->total_bytes / 8 / PAGE + 1;
    f.values = reserve_tensor(n_rows * PAGE);
    f.scales = reserve_tensor(n_rows * PAGE / MX_GROUP);
    load_table(&f, false, n_rows, PAGE);
    for (int64_t row = 0; row < n_rows; row++)
        table_ask_for_row(f.layer.table, row);
    n_calls = 0;
    fetch(&f);
    assert_row_asked_for(&f.values, 0, PAGE);
    close_fixture(&f);
}

static void a_dummy_has_lasting_rows_and_no_memory(void **state) {
    (void)state;
    fixture f = open_fixture(true);
    n_calls = 0;
    fetch(&f);
    assert_int_equal(n_calls, 0);
    float *got = take(&f);
    for (int64_t i = 0; i < N_READ; i++) {
        for (int64_t j = 0; j < i; j++) {
            double difference = relative_error(got + i * WIDTH, got + j * WIDTH, WIDTH);
            assert_true(f.table_rows[i] == f.table_rows[j] ? difference == 0
                                                           : difference > 1 && difference < 2);
        }
    }
    free(got);
    close_fixture(&f);
}

int main(int argc, char **argv) {
    harness_init(argc, argv);
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(ngrams_hash_to_their_columns_ranges),
        cmocka_unit_test(rows_are_read_exactly_at_any_offset),
        cmocka_unit_test(cpu_fetch_asks_once_for_each_page_and_reads_none),
        cmocka_unit_test(cpu_pages_are_asked_for_again_once_they_may_be_gone),
        cmocka_unit_test(a_dummy_has_lasting_rows_and_no_memory),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
