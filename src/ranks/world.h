/* The ranks that this process works with. Like MPI, a process has one world, and joins it once.
 * Until then it is alone, and the calls below answer for a world of one. */
#pragma once
#include "base/error.h"
#include "ops/ranks.h"

typedef struct {
    int32_t rank, n_ranks;
    int32_t n_on_host, n_on_same_cores; /* each counts this rank */
    int32_t place_on_host;              /* how many of them are lower */
} world_place;

/* Joins the ranks of mpirun or srun, however many those are. Without a launcher it starts `n_wanted` ranks,
 * if that is above 1, and returns in each of them. The process must have only one thread so far.
 *
 * From then on a dead or stalled rank ends every process, with a message and a status of 1. Only rank 0 heeds
 * SIGINT and SIGTERM. */
bool world_join(int32_t n_wanted, kaon_error *err);
/* In place of world_join, for timing one rank's work: this process stays alone, and its groups are of
 * `n_ranks` whose others all say what it says. */
void world_play_one_of(int32_t n_ranks);
bool world_is_played(void);
/* Waits for all ranks. */
void world_leave(void);
/* Under a launcher, a follower's log has only warnings and errors from here on. world_join does this too. */
void world_quieten_follower(void);

world_place world_get_place(void);
/* NULL for a group of one. The second is the run of so many ranks that holds this one; all calls give one
 * size.
 */
rank_group *world_group(void);
rank_group *world_subgroup(int32_t n_ranks);
/* From rank 0 to the others, in order with those groups' calls. After a loss they get zeros. */
void world_broadcast(void *data, int64_t bytes);

/* Counts as a loss. */
void world_fail(const kaon_error *cause);
/* For rank 0 of a server, which has requests to fail before it ends. The listener runs on another thread, and
 * a SIGTERM follows it. NULL removes it. */
void world_on_loss(void (*listener)(void *user, const kaon_error *cause), void *user);

/* Votes. Each waits for a vote of every rank, and they pair up whatever their kind: so a rank that fails may
 * skip to its last one. From then on all are false everywhere, with the error of the lowest rank that failed.
 */
bool world_agree(bool ok, kaon_error *err);
bool world_take_least(int64_t *value, kaon_error *err);
/* How many ranks have this value, with this one. */
bool world_count_same(uint64_t value, int32_t *count, kaon_error *err);
/* `what` completes "ranks 0 and 1 differ in". */
bool world_check_same(const char *text, const char *what, kaon_error *err);
/* A host's first rank does what lies between these two before its others do, so that it alone downloads. */
bool world_begin_downloads(kaon_error *err);
bool world_end_downloads(kaon_error *err);
