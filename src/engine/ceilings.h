/* The most that one rank's device and its links can do. */
#pragma once
#include <math.h>
#include <stdint.h>

typedef struct {
    double bytes_per_second; /* of one rank, each way */
    double latency_seconds;  /* of one collective */
} rank_link;

#define FREE_LINK ((rank_link){INFINITY, 0})

typedef struct {
    const char *name;
    int64_t memory_bytes;
    double read_bytes_per_second;
    double fp8_flops, bf16_flops; /* infinite for a CPU, whose floor counts bytes alone */
    int32_t ranks_per_host;
    rank_link link, network; /* within a host, and between hosts */
} ceilings;

enum { N_KNOWN_GPUS = 2 };

/* The cards' own figures are measured. Those of their links are NVIDIA's. */
extern const ceilings known_gpus[N_KNOWN_GPUS];

/* The card that `name` mentions ("h100", "NVIDIA H200"), or NULL. */
const ceilings *gpu_ceilings(const char *name);
/* Ranks on a CPU, whose collectives count as free. */
ceilings unlinked_ceilings(const char *name, double read_bytes_per_second, double flops);
/* Measures this machine's read rate, which takes a fraction of a second, and divides it among the ranks.
 * `threads` is each one's, or 0. */
ceilings cpu_ceilings(int32_t threads, int32_t n_ranks);
