#include "ops/table_courier.h"

#include "base/clock.h"
#include "base/memory.h"
#include "ops/host_table.h"

#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <string.h>

/* Longer than a decode step. After it the thread naps, which a prefill's first layer hides. */
static const double WATCHFUL_SECONDS = 0.1, NAP_SECONDS = 0.001;

struct table_courier {
    table_mailbox box;
    pthread_t thread;
    atomic_bool stops;
};

static void *serve(void *courier) {
    table_courier *c = courier;
    const table_mailbox *box = &c->box;
    for (double watches_until = 0; !c->stops;) {
        uint32_t asked = __atomic_load_n(&box->order->asked, __ATOMIC_ACQUIRE);
        if (asked != box->order->answered) {
            table_gather(box->codes, box->scales, box->table, box->rows, box->order->n_rows);
            __atomic_store_n(&box->order->answered, asked, __ATOMIC_RELEASE);
            watches_until = clock_seconds() + WATCHFUL_SECONDS;
        } else if (clock_seconds() < watches_until) {
            sched_yield();
        } else {
            clock_sleep(NAP_SECONDS);
        }
    }
    return NULL;
}

table_courier *courier_start(const table_mailbox *box, kaon_error *err) {
    table_courier *c = xcalloc(1, sizeof *c);
    c->box = *box;
    int failure = pthread_create(&c->thread, NULL, serve, c);
    if (!failure)
        return c;
    error_set(err, KAON_FAILED, "", "cannot start a thread to fetch a table's rows: %s", strerror(failure));
    free(c);
    return NULL;
}

void courier_stop(table_courier *c) {
    c->stops = true;
    pthread_join(c->thread, NULL);
    free(c);
}
