/* Ranks as threads of one process, each with a device whose options name its groups. On CUDA they share a
 * card, so their collectives go through host memory. */
#pragma once
#include "harness.h"

enum { MAX_THREAD_RANKS = 8 };

typedef struct thread_ranks thread_ranks;

/* Each run of `n_context_ranks` is a context group. */
thread_ranks *thread_ranks_open(int n_ranks, int n_context_ranks, device_options options);
/* One rank that has both groups nonetheless. It has the card to itself, and so takes NCCL. */
thread_ranks *thread_ranks_open_group_of_one(device_options options);
void thread_ranks_close(thread_ranks *t);
/* Between runs, the test's own thread may use it for anything but collectives. */
device *rank_device(const thread_ranks *t, int rank);

/* It must not assert, which cmocka allows only on the test's own thread. */
typedef void rank_function(void *job, device *d, int rank);
/* Connects the ranks, and runs them side by side. The test fails, and does not hang, unless they make the
 * same collectives. */
void run_on_ranks(thread_ranks *t, rank_function *run, void *job);

/* Each group fails once it has made so many more collectives. */
void fail_ranks_after(thread_ranks *t, int n_collectives);

typedef struct {
    int n_collectives;
    int64_t bytes; /* the sum of their `bytes` */
} rank_traffic;

/* Of rank 0's groups, in the last run. */
rank_traffic last_traffic(const thread_ranks *t);
