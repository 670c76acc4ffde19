#include "engine/host_tier.h"

#include "base/memory.h"

#include <assert.h>
#include <pthread.h>
#include <string.h>

static_assert((int)N_DIRECTIONS <= (int)COPY_LANES, "a load must not wait behind saves");

typedef struct job job;

struct job {
    job *next;
    transfer_state state;
    void *mark;
    int32_t n_copies;
    byte_copy copies[];
};

typedef struct {
    device *device;
    int lane;
    pthread_t thread;
    pthread_mutex_t lock;
    pthread_cond_t changed;
    /* One list, of the jobs whose end has not been reported. Those from `unfinished` on are still to do. */
    job *oldest, *unfinished, *newest;
    bool closing;
} copier;

struct host_tier {
    char *pool, *memory;
    int64_t page_bytes;
    int32_t n_host_pages;
    int n_copiers;
    copier copiers[N_DIRECTIONS];
};

static void *run_copier(void *context) {
    copier *c = context;
    pthread_mutex_lock(&c->lock);
    while (c->unfinished || !c->closing) {
        job *j = c->unfinished;
        if (!j) {
            pthread_cond_wait(&c->changed, &c->lock);
            continue;
        }
        pthread_mutex_unlock(&c->lock);
        bool copied = c->device->ops->copy_beside(c->device, c->lane, j->mark, j->copies, j->n_copies);
        pthread_mutex_lock(&c->lock);
        j->state = copied ? TRANSFER_DONE : TRANSFER_FAILED;
        c->unfinished = j->next;
    }
    pthread_mutex_unlock(&c->lock);
    return NULL;
}

static bool start_copiers(host_tier *tier, device *d, kaon_error *err) {
    for (; tier->n_copiers < N_DIRECTIONS; tier->n_copiers++) {
        copier *c = &tier->copiers[tier->n_copiers];
        *c = (copier){.device = d,
                      .lane = tier->n_copiers,
                      .lock = PTHREAD_MUTEX_INITIALIZER,
                      .changed = PTHREAD_COND_INITIALIZER};
        int failure = pthread_create(&c->thread, NULL, run_copier, c);
        if (failure)
            return refuse_as(err, KAON_FAILED, "", "cannot start the host tier's threads: %s",
                             strerror(failure));
    }
    return true;
}

static bool take_memory(host_tier *tier, device *d, kaon_error *err) {
    int64_t bytes = tier->n_host_pages * tier->page_bytes;
    tier->memory = d->ops->alloc_host(d, bytes);
    return tier->memory ||
           refuse_as(err, KAON_FAILED, "kv_offloading_size",
                     "cannot get %.2f GiB of host memory for the host tier, with %.2f GiB available: lower "
                     "--kv-offloading-size",
                     to_gib(bytes), to_gib(memory_available_bytes()));
}

host_tier *host_tier_open(device *d, char *pool, int64_t page_bytes, int32_t n_host_pages, kaon_error *err) {
    host_tier *tier = xcalloc(1, sizeof *tier);
    tier->pool = pool;
    tier->page_bytes = page_bytes;
    tier->n_host_pages = n_host_pages;
    if (take_memory(tier, d, err) && start_copiers(tier, d, err))
        return tier;
    host_tier_close(tier);
    return NULL;
}

static void stop_copier(copier *c) {
    pthread_mutex_lock(&c->lock);
    c->closing = true;
    pthread_cond_signal(&c->changed);
    pthread_mutex_unlock(&c->lock);
    pthread_join(c->thread, NULL);
    for (job *j = c->oldest, *next; j; j = next) {
        next = j->next;
        free(j);
    }
}

void host_tier_close(host_tier *tier) {
    for (int i = 0; tier && i < tier->n_copiers; i++)
        stop_copier(&tier->copiers[i]);
    free(tier);
}

/* Pages that are neighbours on both sides, in either order, become one copy. */
static void add_page(job *j, char *to, const char *from, int64_t bytes) {
    byte_copy *last = j->n_copies ? &j->copies[j->n_copies - 1] : NULL;
    if (last && (char *)last->to + last->bytes == to && (const char *)last->from + last->bytes == from)
        last->bytes += bytes;
    else if (last && to + bytes == last->to && from + bytes == last->from)
        *last = (byte_copy){to, from, last->bytes + bytes};
    else
        j->copies[j->n_copies++] = (byte_copy){to, from, bytes};
}

static job *new_job(const host_tier *tier, const host_transfer *transfer) {
    job *j = xcalloc(1, sizeof *j + (size_t)transfer->n_pages * sizeof *j->copies);
    j->state = TRANSFER_RUNNING;
    for (int32_t i = 0; i < transfer->n_pages; i++) {
        assert(transfer->host_pages[i] >= 0 && transfer->host_pages[i] < tier->n_host_pages);
        char *page = tier->pool + transfer->pages[i] * tier->page_bytes;
        char *host_page = tier->memory + transfer->host_pages[i] * tier->page_bytes;
        bool saves = transfer->direction == TO_HOST;
        add_page(j, saves ? host_page : page, saves ? page : host_page, tier->page_bytes);
    }
    return j;
}

void host_tier_start(host_tier *tier, const host_transfer *transfer) {
    copier *c = &tier->copiers[transfer->direction];
    job *j = new_job(tier, transfer);
    j->mark = c->device->ops->new_mark(c->device);
    pthread_mutex_lock(&c->lock);
    *(c->oldest ? &c->newest->next : &c->oldest) = j;
    c->newest = j;
    if (!c->unfinished)
        c->unfinished = j;
    pthread_cond_signal(&c->changed);
    pthread_mutex_unlock(&c->lock);
}

transfer_state host_tier_poll(host_tier *tier, transfer_direction direction) {
    copier *c = &tier->copiers[direction];
    pthread_mutex_lock(&c->lock);
    job *j = c->oldest;
    transfer_state state = j ? j->state : TRANSFER_RUNNING;
    if (state != TRANSFER_RUNNING) {
        c->oldest = j->next;
        free(j);
    }
    pthread_mutex_unlock(&c->lock);
    return state;
}
