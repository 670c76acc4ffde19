/* The host tier's memory, and a thread for each direction that copies pages between it and the pool.
 * The thread that drives the device calls these; only host_tier_close waits. */
#pragma once
#include "cache/moves.h"
#include "ops/ops.h"

typedef struct host_tier host_tier;

host_tier *host_tier_open(device *d, char *pool, int64_t page_bytes, int32_t n_host_pages, kaon_error *err);
/* Finishes the transfers that were started. The memory is the device's, which must still be open. */
void host_tier_close(host_tier *tier);

void host_tier_start(host_tier *tier, const host_transfer *transfer);
transfer_state host_tier_poll(host_tier *tier, transfer_direction direction);
