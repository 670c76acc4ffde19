#include "ranks/world.h"

#include "base/log.h"
#include "base/memory.h"
#include "ranks/echo.h"
#include "ranks/group.h"
#include "ranks/watch.h"

#include <assert.h>
#include <limits.h>
#include <sched.h>
#include <signal.h>
#include <sodium.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

typedef struct {
    char name[HOST_NAME_MAX + 1];
    cpu_set_t cores;
} rank_host;

typedef struct {
    int64_t value;
    bool has_failed;
    kaon_error error;
} vote;

static struct {
    world_place place;
    wire wire;
    own_ranks own;
    watch watch;
    wired_group all, run, voters;
    rank_group played_all, played_run;
    rank_host hosts[MOST_RANKS];
    vote votes[MOST_RANKS], verdict;
} world;

static bool is_alone(void) {
    return world.place.n_ranks == 0;
}

static void quieten(int32_t rank) {
    log_set_level(LOG_WARNING);
    log_set_rank(rank);
}

void world_quieten_follower(void) {
    launcher_place given;
    if (launcher_find(&given) && given.rank > 0)
        quieten(given.rank);
}

static void become_follower(int32_t rank) {
    quieten(rank);
    char name[32];
    snprintf(name, sizeof name, "kaon-rank-%d", rank);
    pthread_setname_np(pthread_self(), name);
    /* Rank 0 ends the others, once it has answered its clients. */
    signal(SIGINT, SIG_IGN);
    signal(SIGTERM, SIG_IGN);
    /* Writing to a dead rank must not make this one look like the cause. */
    signal(SIGPIPE, SIG_IGN);
}

static void find_neighbours(void) {
    rank_host own = {0};
    gethostname(own.name, sizeof own.name - 1);
    if (sched_getaffinity(0, sizeof own.cores, &own.cores) != 0)
        memset(&own.cores, 0xff, sizeof own.cores);
    world.voters.base.gather(&world.voters.base, world.hosts, &own, sizeof own);
    world_place *place = &world.place;
    *place = (world_place){world.wire.rank, world.wire.n_ranks, 1, 1, 0};
    for (int32_t rank = 0; rank < place->n_ranks; rank++) {
        if (rank == place->rank || strcmp(world.hosts[rank].name, own.name) != 0)
            continue;
        cpu_set_t shared;
        CPU_AND(&shared, &own.cores, &world.hosts[rank].cores);
        place->n_on_host++;
        place->n_on_same_cores += CPU_COUNT(&shared) > 0;
        place->place_on_host += rank < place->rank;
    }
}

bool world_join(int32_t n_wanted, kaon_error *err) {
    launcher_place given;
    bool is_launched = launcher_find(&given);
    wire *w = &world.wire;
    w->rank = is_launched ? given.rank : 0;
    w->n_ranks = is_launched ? given.n_ranks : n_wanted;
    if (w->n_ranks <= 1)
        return true;
    if (w->n_ranks > MOST_RANKS)
        return refuse(err, "there are %d ranks, and Kaon runs on at most %d", w->n_ranks, MOST_RANKS);
    if (!mpi_library_load(&w->mpi, err) ||
        !(is_launched || own_ranks_start(&world.own, &w->rank, w->n_ranks, err)))
        return false;
    if (w->rank > 0)
        become_follower(w->rank);
    if (!watch_start(&world.watch, w, is_launched ? NULL : &world.own, err))
        return false;
    group_init(&world.all, w, CHANNEL_STEPS, w->n_ranks);
    group_init(&world.voters, w, CHANNEL_VOTES, w->n_ranks);
    find_neighbours();
    mpi_library_quieten();
    return true;
}

void world_play_one_of(int32_t n_ranks) {
    world.played_all = echo_group(n_ranks);
}

bool world_is_played(void) {
    return world.played_all.n_ranks > 1;
}

void world_leave(void) {
    if (!is_alone())
        watch_stop(&world.watch);
}

world_place world_get_place(void) {
    return is_alone() ? (world_place){0, 1, 1, 1, 0} : world.place;
}

rank_group *world_group(void) {
    return world_is_played() ? &world.played_all : is_alone() ? NULL : &world.all.base;
}

rank_group *world_subgroup(int32_t n_ranks) {
    if (!world_group() || n_ranks == 1)
        return NULL;
    if (world_is_played()) {
        world.played_run = echo_group(n_ranks);
        return &world.played_run;
    }
    if (!world.run.wire)
        group_init(&world.run, &world.wire, CHANNEL_STEPS, n_ranks);
    assert(world.run.base.n_ranks == n_ranks && world.place.n_ranks % n_ranks == 0);
    return &world.run.base;
}

void world_broadcast(void *data, int64_t bytes) {
    if (!is_alone())
        group_broadcast(&world.all, data, bytes);
}

void world_fail(const kaon_error *cause) {
    wire_fail(&world.wire, cause);
}

void world_on_loss(loss_listener *listener, void *user) {
    if (!is_alone())
        watch_set_listener(&world.watch, listener, user);
}

static void name_rank(kaon_error *err, int32_t rank) {
    const char *host = world.hosts[rank].name;
    if (strcmp(host, world.hosts[0].name) != 0)
        error_prefix(err, "rank %d on %s", rank, host);
    else if (rank > 0)
        error_prefix(err, "rank %d", rank);
}

static bool cast(const vote *own, kaon_error *err) {
    vote *verdict = &world.verdict;
    if (!verdict->has_failed) {
        world.voters.base.gather(&world.voters.base, world.votes, own, sizeof *own);
        verdict->has_failed = !wire_is_whole(&world.wire, &verdict->error);
    }
    for (int32_t rank = 0; rank < world.place.n_ranks && !verdict->has_failed; rank++) {
        *verdict = world.votes[rank];
        if (verdict->has_failed)
            name_rank(&verdict->error, rank);
    }
    if (verdict->has_failed)
        *err = verdict->error;
    return !verdict->has_failed;
}

bool world_agree(bool ok, kaon_error *err) {
    return is_alone() ? ok : cast(&(vote){.has_failed = !ok, .error = ok ? (kaon_error){0} : *err}, err);
}

bool world_take_least(int64_t *value, kaon_error *err) {
    if (!is_alone() && !cast(&(vote){.value = *value}, err))
        return false;
    for (int32_t rank = 0; rank < world.place.n_ranks; rank++)
        if (world.votes[rank].value < *value)
            *value = world.votes[rank].value;
    return true;
}

bool world_count_same(uint64_t value, int32_t *count, kaon_error *err) {
    if (!is_alone() && !cast(&(vote){.value = (int64_t)value}, err))
        return false;
    *count = 1;
    for (int32_t rank = 0; rank < world.place.n_ranks; rank++)
        *count += rank != world.place.rank && world.votes[rank].value == (int64_t)value;
    return true;
}

bool world_check_same(const char *text, const char *what, kaon_error *err) {
    if (is_alone())
        return true;
    unsigned char hash[crypto_generichash_BYTES_MIN];
    crypto_generichash(hash, sizeof hash, (const unsigned char *)text, strlen(text), NULL, 0);
    vote own = {0};
    memcpy(&own.value, hash, sizeof own.value);
    if (!cast(&own, err))
        return false;
    for (int32_t rank = 1; rank < world.place.n_ranks; rank++)
        if (world.votes[rank].value != world.votes[0].value)
            return refuse(err, "ranks 0 and %d differ in %s", rank, what);
    return true;
}

bool world_begin_downloads(kaon_error *err) {
    return world_get_place().place_on_host == 0 || world_agree(true, err);
}

bool world_end_downloads(kaon_error *err) {
    return world_get_place().place_on_host > 0 || world_agree(true, err);
}
