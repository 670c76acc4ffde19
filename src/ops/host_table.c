/* Host tables stay in the file's mapping. A dummy one has no bytes at all: its rows are hashed when read. */
#include "ops/host_table.h"

#include "base/memory.h"

#include <assert.h>
#include <stdatomic.h>
#include <string.h>
#include <sys/mman.h>

enum { SMALL_PAGE = 4096, HUGE_PAGE = 2 << 20, WORD_BITS = 64, UNIT_SCALE = 127 };

/* Pages are trusted to stay in memory until a tensor's requests have filled one part in this many of it. */
enum { MEMORY_PARTS = 8 };

enum { GATHER_THREADS = 4, ROWS_FOR_THREADS = 4096 };

/* A request is a system call even for a page that is in memory, so each page has a bit that spares the next.
 */
typedef struct {
    _Atomic int64_t n_asked;
    _Atomic uint64_t bits[];
} page_requests;

typedef struct {
    const uint8_t *data;
    int32_t row_bytes;
    int64_t n_words, most_asked;
    page_requests *requests;
} mapped_rows;

typedef struct {
    host_table base;
    mapped_rows values, scales; /* zeroed in a dummy */
} mapped_table;

/* Reading ahead would fetch many pages for each that is used. The huge pages at the tensor's two ends are
 * left to its neighbours, which want them. */
static void expect_scattered_reads(const stored_tensor *t) {
    int64_t lead = (int64_t)(-(uintptr_t)t->data % HUGE_PAGE);
    int64_t bytes = (t->bytes - lead) / HUGE_PAGE * HUGE_PAGE;
    if (bytes <= 0)
        return;
    madvise((char *)t->data + lead, (size_t)bytes, MADV_RANDOM);
    madvise((char *)t->data + lead, (size_t)bytes, MADV_NOHUGEPAGE);
}

static bool map_rows(device *d, zeroed_allocator *allocate, mapped_rows *rows, const stored_tensor *t,
                     int32_t row_bytes) {
    *rows = (mapped_rows){.data = t->data,
                          .row_bytes = row_bytes,
                          .n_words = ceil_div_i64(t->bytes / SMALL_PAGE + 2, WORD_BITS),
                          .most_asked = memory_available_bytes() / MEMORY_PARTS / SMALL_PAGE};
    rows->requests = allocate(d, (int64_t)sizeof(page_requests) + rows->n_words * WORD_BITS / 8);
    expect_scattered_reads(t);
    return rows->requests != NULL;
}

host_table *table_open(device *d, zeroed_allocator *allocate, const stored_tensor *values,
                       const stored_tensor *scales, int64_t n_rows, int32_t width, kaon_error *err) {
    assert(width % MX_GROUP == 0);
    mapped_table *table = allocate(d, sizeof *table);
    if (!table || (values && (!map_rows(d, allocate, &table->values, values, width) ||
                              !map_rows(d, allocate, &table->scales, scales, width / MX_GROUP)))) {
        error_set(err, KAON_FAILED, "",
                  "too little memory to keep track of a table's pages: %.2f GiB is free",
                  to_gib(memory_available_bytes()));
        return NULL;
    }
    table->base = (host_table){n_rows, width};
    return &table->base;
}

/* False if the page was noted before. */
static bool note_request(page_requests *requests, int64_t page) {
    _Atomic uint64_t *word = &requests->bits[page / WORD_BITS];
    uint64_t bit = 1ULL << page % WORD_BITS;
    if (atomic_load(word) & bit || atomic_fetch_or(word, bit) & bit)
        return false;
    atomic_fetch_add(&requests->n_asked, 1);
    return true;
}

static void ask_for_pages(const mapped_rows *rows, int64_t row) {
    int64_t lead = (int64_t)((uintptr_t)rows->data % SMALL_PAGE), start = lead + row * rows->row_bytes;
    for (int64_t page = start / SMALL_PAGE; page * SMALL_PAGE < start + rows->row_bytes; page++)
        if (note_request(rows->requests, page))
            madvise((char *)rows->data - lead + page * SMALL_PAGE, SMALL_PAGE, MADV_WILLNEED);
}

void table_ask_for_row(const host_table *table, int64_t row) {
    const mapped_table *own = (const mapped_table *)table;
    if (!own->values.data)
        return;
    ask_for_pages(&own->values, row);
    ask_for_pages(&own->scales, row);
}

static void age_requests(const mapped_rows *rows) {
    if (!rows->data || rows->requests->n_asked <= rows->most_asked)
        return;
    rows->requests->n_asked = 0;
    for (int64_t i = 0; i < rows->n_words; i++)
        atomic_store_explicit(&rows->requests->bits[i], 0, memory_order_relaxed);
}

void table_age_requests(const host_table *table) {
    const mapped_table *own = (const mapped_table *)table;
    age_requests(&own->values);
    age_requests(&own->scales);
}

/* Without the exponent's top bit, every byte is a number below 2. */
static void random_group(uint8_t *codes, uint64_t seed) {
    uint64_t words[MX_GROUP / sizeof(uint64_t)];
    for (int i = 0; i < COUNT_OF(words); i++)
        words[i] = mix64(mix64(seed) + (uint64_t)i) & 0xbfbfbfbfbfbfbfbfULL;
    memcpy(codes, words, sizeof words);
}

void table_copy_groups(uint8_t *codes, uint8_t *scales, const host_table *table, int64_t first,
                       int32_t count) {
    const mapped_table *own = (const mapped_table *)table;
    assert(first >= 0 && first + count <= table->n_rows * (table->width / MX_GROUP));
    if (own->values.data) {
        memcpy(codes, own->values.data + first * MX_GROUP, (size_t)count * MX_GROUP);
        memcpy(scales, own->scales.data + first, (size_t)count);
        return;
    }
    memset(scales, UNIT_SCALE, (size_t)count);
    for (int64_t i = 0; i < count; i++)
        random_group(codes + i * MX_GROUP, mix64((uint64_t)table->n_rows) + (uint64_t)(first + i));
}

void table_gather(uint8_t *codes, uint8_t *scales, const host_table *table, const int32_t *rows,
                  int64_t n_rows) {
    int32_t n_groups = table->width / MX_GROUP;
    table_age_requests(table);
#pragma omp parallel num_threads(GATHER_THREADS) if (n_rows > ROWS_FOR_THREADS)
    {
#pragma omp for nowait
        for (int64_t i = 0; i < n_rows; i++)
            table_ask_for_row(table, rows[i]);
#pragma omp for
        for (int64_t i = 0; i < n_rows; i++)
            table_copy_groups(codes + i * table->width, scales + i * n_groups, table,
                              (int64_t)rows[i] * n_groups, n_groups);
    }
}
