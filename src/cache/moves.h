/* The copies that the cache asks of a runner, as flat integers. */
#pragma once
#include <stdint.h>

/* Within the pool, in order with the steps. `from` may equal `to`; otherwise the two do not overlap. */
typedef struct {
    int32_t from, to, n_pages;
    int32_t n_records; /* if above 0, `to` is then a slot whose first n_records are folded into its state */
} pool_copy;

typedef enum { TO_HOST, FROM_HOST, N_DIRECTIONS } transfer_direction;

/* Between the pool and the host tier, whose pages are as large. It begins when all steps and copies queued
 * before it have run, and goes on beside later ones. Those of one direction run and end in order. */
typedef struct {
    transfer_direction direction;
    int32_t n_pages;
    const int32_t *pages, *host_pages; /* [n_pages] */
} host_transfer;

typedef enum { TRANSFER_RUNNING, TRANSFER_DONE, TRANSFER_FAILED } transfer_state;
