#include "fake_memory.h"

#include "base/memory.h"

#include <assert.h>
#include <string.h>
#include <sys/queue.h>

enum { RUBBISH = 0xa5 };

typedef struct late_transfer {
    int32_t n_pages, *pages, *host_pages;
    fake_page *at_start; /* [n_pages] what the source held then */
    int n_polls_left;
    STAILQ_ENTRY(late_transfer) link;
} late_transfer;

struct fake_memory {
    step_limits limits;
    fake_bus bus;
    uint64_t random;
    fake_page *pool, *host;
    STAILQ_HEAD(, late_transfer) transfers[N_DIRECTIONS];
};

static fake_page *rubbish_pages(int32_t n) {
    return memset(xcalloc((size_t)n, sizeof(fake_page)), RUBBISH, (size_t)n * sizeof(fake_page));
}

fake_memory *fake_memory_new(const step_limits *limits, fake_bus bus) {
    fake_memory *m = xmalloc(sizeof *m);
    *m = (fake_memory){*limits, bus, .pool = rubbish_pages(limits->n_pages),
                       .host = rubbish_pages(limits->n_host_pages)};
    for (int i = 0; i < N_DIRECTIONS; i++)
        STAILQ_INIT(&m->transfers[i]);
    return m;
}

static void drop_oldest(fake_memory *m, transfer_direction direction) {
    late_transfer *x = STAILQ_FIRST(&m->transfers[direction]);
    STAILQ_REMOVE_HEAD(&m->transfers[direction], link);
    free(x->pages);
    free(x->host_pages);
    free(x->at_start);
    free(x);
}

void fake_memory_free(fake_memory *m) {
    for (transfer_direction direction = 0; direction < N_DIRECTIONS; direction++)
        while (!STAILQ_EMPTY(&m->transfers[direction]))
            drop_oldest(m, direction);
    free(m->pool);
    free(m->host);
    free(m);
}

fake_page *fake_memory_page(const fake_memory *m, int32_t page) {
    assert(page >= 0 && page < m->limits.n_pages);
    return &m->pool[page];
}

int32_t fake_state_pages(const step_limits *limits) {
    return max_int(limits->slot_pages - limits->prefix_caching, 0);
}

uint64_t fake_load_state(const fake_memory *m, int32_t slot, int32_t n_records) {
    uint64_t state = 0;
    for (int32_t i = 0; i < fake_state_pages(&m->limits); i++)
        state += fake_memory_page(m, slot + i)->cells[0];
    for (int32_t i = 0; i < n_records; i++)
        state = mix64(state + fake_memory_page(m, slot)->cells[1 + i]);
    return state;
}

void fake_store_state(fake_memory *m, int32_t slot, uint64_t state) {
    for (int32_t i = fake_state_pages(&m->limits) - 1; i >= 0; i--) {
        uint64_t share = i ? mix64(state) : state;
        fake_memory_page(m, slot + i)->cells[0] = share;
        state -= share;
    }
}

void fake_store_record(fake_memory *m, int32_t slot, int32_t index, int32_t token) {
    assert(index < m->limits.max_records);
    fake_memory_page(m, slot)->cells[1 + index] = (uint64_t)token;
}

void fake_memory_copy(fake_memory *m, const pool_copy *copy) {
    assert(copy->from == copy->to || abs(copy->from - copy->to) >= copy->n_pages);
    for (int32_t i = 0; i < copy->n_pages; i++)
        *fake_memory_page(m, copy->to + i) = *fake_memory_page(m, copy->from + i);
    if (copy->n_records)
        fake_store_state(m, copy->to, fake_load_state(m, copy->to, copy->n_records));
}

static int draw(fake_memory *m, int n) {
    m->random = mix64(m->random);
    return (int)(m->random % (uint64_t)n);
}

static fake_page *page_in(const fake_memory *m, const late_transfer *x, int32_t index, bool in_host) {
    assert(x->host_pages[index] >= 0 && x->host_pages[index] < m->limits.n_host_pages);
    return in_host ? &m->host[x->host_pages[index]] : fake_memory_page(m, x->pages[index]);
}

void fake_memory_start(fake_memory *m, const host_transfer *transfer) {
    size_t bytes = (size_t)transfer->n_pages * sizeof(int32_t);
    late_transfer *x = xmalloc(sizeof *x);
    *x = (late_transfer){transfer->n_pages, xmemdup(transfer->pages, bytes),
                         xmemdup(transfer->host_pages, bytes), rubbish_pages(transfer->n_pages),
                         .n_polls_left = draw(m, m->bus.slowest_polls + 1)};
    for (int32_t i = 0; i < x->n_pages; i++)
        x->at_start[i] = *page_in(m, x, i, transfer->direction == FROM_HOST);
    STAILQ_INSERT_TAIL(&m->transfers[transfer->direction], x, link);
}

transfer_state fake_memory_poll(fake_memory *m, transfer_direction direction) {
    late_transfer *x = STAILQ_FIRST(&m->transfers[direction]);
    if (x->n_polls_left-- > 0)
        return TRANSFER_RUNNING;
    bool fails = draw(m, 100) < m->bus.failed_percent;
    for (int32_t i = 0; i < x->n_pages; i++) {
        fake_page *to = page_in(m, x, i, direction == TO_HOST);
        *to = draw(m, 2) ? x->at_start[i] : *page_in(m, x, i, direction == FROM_HOST);
        if (fails)
            memset(to, RUBBISH, sizeof *to);
    }
    drop_oldest(m, direction);
    return fails ? TRANSFER_FAILED : TRANSFER_DONE;
}

void fake_memory_disturb(fake_memory *m) {
    const late_transfer *x;
    STAILQ_FOREACH (x, &m->transfers[FROM_HOST], link)
        for (int32_t i = 0; i < x->n_pages; i++)
            memset(fake_memory_page(m, x->pages[i]), RUBBISH, sizeof(fake_page));
}
