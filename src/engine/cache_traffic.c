#include "engine/cache_traffic.h"

/* A million tokens of KV cross the bus in a second or two. */
static const double STALL_SECONDS = 30;

static void start_transfers(cache_traffic *t, transfer_direction direction) {
    for (const host_transfer *transfer; (transfer = cache_next_transfer(t->cache, direction));)
        t->runner->start_transfer(t->runner, transfer);
}

/* A load need not wait for the step. A save must, since the step may write what it reads. */
void traffic_launch(cache_traffic *t, const step_plan *plan) {
    int32_t n_copies;
    const pool_copy *copies = cache_take_copies(t->cache, &n_copies);
    if (n_copies)
        t->runner->copy(t->runner, copies, n_copies);
    start_transfers(t, FROM_HOST);
    if (plan)
        t->runner->launch(t->runner, plan);
    start_transfers(t, TO_HOST);
}

static void poll_direction(cache_traffic *t, transfer_direction direction, double now) {
    double *last_progress = &t->last_progress[direction];
    while (cache_awaits_transfer(t->cache, direction)) {
        transfer_state state = t->runner->poll_transfer(t->runner, direction);
        if (state == TRANSFER_RUNNING)
            break;
        cache_end_transfer(t->cache, direction, state == TRANSFER_DONE);
        *last_progress = 0;
    }
    if (!cache_awaits_transfer(t->cache, direction))
        return;
    if (*last_progress == 0)
        *last_progress = now;
    if (now - *last_progress > STALL_SECONDS) {
        cache_abandon_transfers(t->cache, direction);
        *last_progress = now;
    }
}

void traffic_poll(cache_traffic *t, double now) {
    poll_direction(t, TO_HOST, now);
    poll_direction(t, FROM_HOST, now);
}
