#include "thread_ranks.h"

#include "base/memory.h"

#include <limits.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

typedef struct {
    const char *sent;
    int64_t bytes;
    bool is_exchange;
} rank_call;

/* Where one group's ranks meet. The last to arrive copies for all. */
typedef struct {
    int n_arrived, n_until_failure;
    bool has_leaver;
    rank_traffic traffic;
    rank_call calls[MAX_THREAD_RANKS];
    char *received[MAX_THREAD_RANKS];
} meeting;

typedef struct {
    rank_group base;
    thread_ranks *all;
    meeting *place;
    bool has_failed;
} member;

typedef struct {
    member of_all, of_context;
    device *device;
    pthread_t thread;
    kaon_error refusal; /* to connect */
} thread_rank;

struct thread_ranks {
    int n_ranks, least_group;
    pthread_mutex_t lock;
    pthread_cond_t changed;
    bool are_out_of_step;
    rank_function *run;
    void *job;
    thread_rank ranks[MAX_THREAD_RANKS];
    meeting meetings[1 + MAX_THREAD_RANKS]; /* of all, and then of each context group */
};

static void deliver(thread_ranks *t, meeting *m, int n_ranks) {
    int64_t bytes = m->calls[0].bytes;
    bool is_exchange = m->calls[0].is_exchange;
    for (int i = 1; i < n_ranks; i++)
        t->are_out_of_step |= m->calls[i].bytes != bytes || m->calls[i].is_exchange != is_exchange;
    if (t->are_out_of_step)
        return;
    for (int to = 0; to < n_ranks; to++)
        for (int from = 0; from < n_ranks; from++)
            memcpy(m->received[to] + from * bytes, m->calls[from].sent + (is_exchange ? to * bytes : 0),
                   (size_t)bytes);
    m->n_arrived = 0;
    m->n_until_failure--;
    m->traffic.n_collectives++;
    m->traffic.bytes += bytes;
}

/* With the lock held. False if nothing was received. */
static bool meet(member *self, void *received, rank_call call) {
    thread_ranks *t = self->all;
    meeting *m = self->place;
    int n_before = m->traffic.n_collectives;
    if (m->n_until_failure == 0 || t->are_out_of_step)
        return false;
    m->calls[self->base.rank] = call;
    m->received[self->base.rank] = received;
    if (++m->n_arrived == self->base.n_ranks)
        deliver(t, m, self->base.n_ranks);
    while (m->traffic.n_collectives == n_before && !m->has_leaver && !t->are_out_of_step)
        pthread_cond_wait(&t->changed, &t->lock);
    t->are_out_of_step |= m->traffic.n_collectives == n_before;
    return m->traffic.n_collectives != n_before;
}

static void take_part(rank_group *g, void *received, rank_call call) {
    member *self = (member *)g;
    pthread_mutex_lock(&self->all->lock);
    self->has_failed = self->has_failed || !meet(self, received, call);
    pthread_cond_broadcast(&self->all->changed);
    pthread_mutex_unlock(&self->all->lock);
    if (self->has_failed)
        memset(received, 0, (size_t)(g->n_ranks * call.bytes));
}

static void gather(rank_group *g, void *all, const void *own, int64_t bytes) {
    take_part(g, all, (rank_call){own, bytes, false});
}

static void exchange(rank_group *g, void *received, const void *sent, int64_t bytes) {
    take_part(g, received, (rank_call){sent, bytes, true});
}

static bool is_whole(rank_group *g, kaon_error *err) {
    bool has_failed = ((member *)g)->has_failed;
    if (has_failed && err)
        error_set(err, KAON_FAILED, "", "the test has failed the group");
    return !has_failed;
}

static rank_group *join(member *self, thread_ranks *t, meeting *place, int rank, int n_ranks) {
    *self = (member){{rank, n_ranks, gather, exchange, is_whole}, t, place, false};
    return n_ranks >= t->least_group ? &self->base : NULL;
}

/* Streams that share one of the driver's queues hold each other up, and one rank's kernel may wait for
 * another's. */
__attribute__((constructor)) static void give_streams_their_own_queues(void) {
    setenv("CUDA_DEVICE_MAX_CONNECTIONS", "32", false);
}

static thread_ranks *open_ranks(int n_ranks, int n_context_ranks, int least_group, device_options options) {
    assert_true(n_ranks <= MAX_THREAD_RANKS && n_ranks % n_context_ranks == 0);
    thread_ranks *t = xcalloc(1, sizeof *t);
    *t = (thread_ranks){n_ranks, least_group, .lock = PTHREAD_MUTEX_INITIALIZER,
                        .changed = PTHREAD_COND_INITIALIZER};
    fail_ranks_after(t, INT_MAX);
    for (int i = 0; i < n_ranks; i++) {
        thread_rank *r = &t->ranks[i];
        options.ranks = join(&r->of_all, t, t->meetings, i, n_ranks);
        options.context_ranks = join(&r->of_context, t, &t->meetings[1 + i / n_context_ranks],
                                     i % n_context_ranks, n_context_ranks);
        r->device = harness_open_with(options);
    }
    return t;
}

thread_ranks *thread_ranks_open(int n_ranks, int n_context_ranks, device_options options) {
    return open_ranks(n_ranks, n_context_ranks, 2, options);
}

thread_ranks *thread_ranks_open_group_of_one(device_options options) {
    setenv("NCCL_SOCKET_IFNAME", "lo", true);
    return open_ranks(1, 1, 1, options);
}

void thread_ranks_close(thread_ranks *t) {
    for (int i = 0; i < t->n_ranks; i++)
        t->ranks[i].device->ops->close(t->ranks[i].device);
    free(t);
}

device *rank_device(const thread_ranks *t, int rank) {
    return t->ranks[rank].device;
}

static void *run_rank(void *context) {
    thread_rank *r = context;
    thread_ranks *t = r->of_all.all;
    t->run(t->job, r->device, r->of_all.base.rank);
    pthread_mutex_lock(&t->lock);
    r->of_all.place->has_leaver = r->of_context.place->has_leaver = true;
    pthread_cond_broadcast(&t->changed);
    pthread_mutex_unlock(&t->lock);
    return NULL;
}

static void run_threads(thread_ranks *t, rank_function *run, void *job) {
    t->run = run;
    t->job = job;
    for (meeting *m = t->meetings; m < t->meetings + COUNT_OF(t->meetings); m++)
        *m = (meeting){.n_until_failure = m->n_until_failure};
    for (int i = 0; i < t->n_ranks; i++)
        assert_int_equal(pthread_create(&t->ranks[i].thread, NULL, run_rank, &t->ranks[i]), 0);
    for (int i = 0; i < t->n_ranks; i++)
        pthread_join(t->ranks[i].thread, NULL);
    if (t->are_out_of_step)
        fail_msg("the ranks made different collectives");
}

static void connect_rank(void *job, device *d, int rank) {
    d->ops->connect_ranks(d, &((thread_ranks *)job)->ranks[rank].refusal);
}

/* Its collectives bring no failure nearer. */
static void connect_all(thread_ranks *t) {
    int n_until_failure[COUNT_OF(t->meetings)];
    for (int i = 0; i < COUNT_OF(t->meetings); i++)
        n_until_failure[i] = t->meetings[i].n_until_failure;
    fail_ranks_after(t, INT_MAX);
    run_threads(t, connect_rank, t);
    for (int i = 0; i < COUNT_OF(t->meetings); i++)
        t->meetings[i].n_until_failure = n_until_failure[i];
    for (const thread_rank *r = t->ranks; r < t->ranks + t->n_ranks; r++)
        if (r->refusal.status != KAON_OK && !r->of_all.has_failed && !r->of_context.has_failed)
            fail_msg("%s", r->refusal.message);
}

void run_on_ranks(thread_ranks *t, rank_function *run, void *job) {
    if (t->ranks[0].device->ops->connect_ranks)
        connect_all(t);
    run_threads(t, run, job);
}

void fail_ranks_after(thread_ranks *t, int n_collectives) {
    for (int i = 0; i < COUNT_OF(t->meetings); i++)
        t->meetings[i].n_until_failure = n_collectives;
}

rank_traffic last_traffic(const thread_ranks *t) {
    rank_traffic all = t->meetings[0].traffic, context = t->meetings[1].traffic;
    return (rank_traffic){all.n_collectives + context.n_collectives, all.bytes + context.bytes};
}
