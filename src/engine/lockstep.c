#include "engine/lockstep.h"

#include "base/memory.h"
#include "base/timed_waits.h"
#include "engine/orders.h"
#include "ranks/world.h"

#include <pthread.h>
#include <semaphore.h>
#include <stdatomic.h>
#include <string.h>

static const double LOSS_CHECK_SECONDS = 0.02;

typedef struct {
    int32_t n_seqs, n_outputs;
} step_size;

typedef struct {
    runner base;
    runner *own;
    rank_group *group;
    order order;
    step_size launched[STEPS_IN_FLIGHT];
    uint64_t n_launched, n_collected;
    transfer_state oldest[N_DIRECTIONS]; /* this rank's, kept until all ranks' have ended */

    /* A launch may compute for long. Rank 0 leaves it to a thread, so that it can fail requests meanwhile. */
    pthread_t launcher;
    sem_t has_order, has_launched;
    atomic_bool is_closing;
} lockstep;

static void launch_own(lockstep *s) {
    step_plan plan = order_read_plan(&s->order);
    s->launched[s->n_launched++ % STEPS_IN_FLIGHT] = (step_size){plan.n_seqs, plan.n_outputs};
    s->own->launch(s->own, &plan);
}

static uint64_t hash_picks(const step_result *result, step_size size) {
    uint64_t hash = 0;
    for (int32_t i = 0; i < size.n_seqs; i++)
        hash = mix64(hash ^ (uint32_t)result->n_kept[i]);
    for (int32_t i = 0; i < size.n_outputs; i++)
        hash = mix64(hash ^ (uint32_t)result->outputs[i].token);
    return hash;
}

/* Each rank feeds its own picks to its next step, so ranks that differed would quietly mix two replies. */
static bool collect_all(lockstep *s, step_result *result, kaon_error *err) {
    bool ok = s->own->collect(s->own, result, err);
    step_size size = s->launched[s->n_collected++ % STEPS_IN_FLIGHT];
    uint64_t own = ok ? hash_picks(result, size) | 1 : 0, all[MOST_RANKS];
    s->group->gather(s->group, all, &own, sizeof own);
    if (!s->group->is_whole(s->group, err))
        return false;
    for (int32_t rank = 0; rank < s->group->n_ranks; rank++)
        if (!all[rank])
            return world_agree(ok, err);
    for (int32_t rank = 1; rank < s->group->n_ranks; rank++)
        if (all[rank] != all[0])
            return refuse_as(err, KAON_FAILED, "", "ranks 0 and %d picked different tokens", rank);
    return true;
}

static transfer_state poll_own(lockstep *s, transfer_direction direction) {
    if (s->oldest[direction] == TRANSFER_RUNNING)
        s->oldest[direction] = s->own->poll_transfer(s->own, direction);
    return s->oldest[direction];
}

static transfer_state poll_all(lockstep *s, transfer_direction direction) {
    transfer_state own = poll_own(s, direction), all[MOST_RANKS], joint = TRANSFER_DONE;
    s->group->gather(s->group, all, &own, sizeof own);
    for (int32_t rank = 0; rank < s->group->n_ranks; rank++) {
        if (all[rank] == TRANSFER_RUNNING)
            return TRANSFER_RUNNING;
        if (all[rank] == TRANSFER_FAILED)
            joint = TRANSFER_FAILED;
    }
    s->oldest[direction] = TRANSFER_RUNNING;
    return joint;
}

/* False after a loss, when the launcher may still be using the order and the runner. */
static bool is_whole(const lockstep *s) {
    return s->group->is_whole(s->group, NULL);
}

static void send_bare(lockstep *s, order_kind kind, transfer_direction direction) {
    s->order.head = (order_head){.kind = kind, .direction = direction};
    order_broadcast(&s->order);
}

static void *run_launches(void *context) {
    lockstep *s = context;
    for (;;) {
        if (sem_wait(&s->has_order) != 0)
            continue;
        if (s->is_closing)
            return NULL;
        launch_own(s);
        sem_post(&s->has_launched);
    }
}

static void lead_launch(runner *base, const step_plan *plan) {
    lockstep *s = (lockstep *)base;
    if (!is_whole(s))
        return;
    order_write_plan(&s->order, plan);
    order_broadcast(&s->order);
    sem_post(&s->has_order);
    for (bool is_done = false; !is_done && is_whole(s);)
        is_done = take_post_within(&s->has_launched, LOSS_CHECK_SECONDS);
}

static bool lead_collect(runner *base, step_result *result, kaon_error *err) {
    lockstep *s = (lockstep *)base;
    if (!s->group->is_whole(s->group, err))
        return false;
    send_bare(s, ORDER_COLLECT, 0);
    if (collect_all(s, result, err))
        return true;
    world_fail(err);
    return false;
}

static void lead_copy(runner *base, const pool_copy *copies, int32_t n_copies) {
    lockstep *s = (lockstep *)base;
    if (!is_whole(s))
        return;
    order_write_copies(&s->order, copies, n_copies);
    order_broadcast(&s->order);
    s->own->copy(s->own, copies, n_copies);
}

static void lead_transfer(runner *base, const host_transfer *transfer) {
    lockstep *s = (lockstep *)base;
    if (!is_whole(s))
        return;
    order_write_transfer(&s->order, transfer);
    order_broadcast(&s->order);
    s->own->start_transfer(s->own, transfer);
}

/* The others are asked only once the answer depends on them. */
static transfer_state lead_poll(runner *base, transfer_direction direction) {
    lockstep *s = (lockstep *)base;
    if (!is_whole(s) || poll_own(s, direction) == TRANSFER_RUNNING)
        return TRANSFER_RUNNING;
    send_bare(s, ORDER_POLL, direction);
    return poll_all(s, direction);
}

static lockstep *lockstep_new(runner *own) {
    lockstep *s = xcalloc(1, sizeof *s);
    s->own = own;
    s->group = world_group();
    order_init(&s->order, &own->limits);
    return s;
}

static void lockstep_free(lockstep *s) {
    s->own->close(s->own);
    order_free(&s->order);
    free(s);
}

static void lead_close(runner *base) {
    lockstep *s = (lockstep *)base;
    s->is_closing = true;
    sem_post(&s->has_order);
    pthread_join(s->launcher, NULL);
    send_bare(s, ORDER_CLOSE, 0);
    lockstep_free(s);
}

runner *lockstep_lead(runner *own, kaon_error *err) {
    lockstep *s = lockstep_new(own);
    s->base = (runner){.limits = own->limits,
                       .device_name = own->device_name,
                       .runs_ahead = own->runs_ahead,
                       .launch = lead_launch,
                       .collect = lead_collect,
                       .close = lead_close,
                       .copy = lead_copy,
                       .start_transfer = lead_transfer,
                       .poll_transfer = lead_poll};
    sem_init(&s->has_order, 0, 0);
    sem_init(&s->has_launched, 0, 0);
    int failure = pthread_create(&s->launcher, NULL, run_launches, s);
    if (!failure)
        return &s->base;
    error_set(err, KAON_FAILED, "", "cannot start the thread that launches steps: %s", strerror(failure));
    send_bare(s, ORDER_CLOSE, 0);
    lockstep_free(s);
    return NULL;
}

static void obey(lockstep *s) {
    const order *o = &s->order;
    host_transfer transfer = order_read_transfer(o);
    switch (o->head.kind) {
    case ORDER_LAUNCH:
        launch_own(s);
        break;
    case ORDER_COLLECT: /* rank 0 reports a failure */
        collect_all(s, &(step_result){0}, &(kaon_error){0});
        break;
    case ORDER_COPY:
        s->own->copy(s->own, order_read_copies(o), o->head.n_copies);
        break;
    case ORDER_TRANSFER:
        s->own->start_transfer(s->own, &transfer);
        break;
    case ORDER_POLL:
        poll_all(s, o->head.direction);
        break;
    case ORDER_CLOSE:
        break;
    }
}

void lockstep_follow(runner *own) {
    lockstep *s = lockstep_new(own);
    for (order_broadcast(&s->order); is_whole(s) && s->order.head.kind != ORDER_CLOSE;
         order_broadcast(&s->order))
        obey(s);
    lockstep_free(s);
}
