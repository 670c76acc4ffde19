/* The fake runner's pool and host tier. Transfers end late and may fail, and until then they do the worst
 * that a real one could: a page is read at the very start or the very end, and is rubbish in between. */
#pragma once
#include "cache/moves.h"
#include "ops/plan.h"

/* In a slot, the state is the sum of its pages' first cells, and the first page's other cells are records. */
typedef struct {
    uint64_t cells[PAGE_TOKENS];
    int32_t next_tokens[PAGE_TOKENS]; /* the drafter's cache, which depends on the token after each row */
} fake_page;

typedef struct {
    int slowest_polls;  /* a transfer takes up to this many */
    int failed_percent; /* of the transfers */
} fake_bus;

typedef struct fake_memory fake_memory;

fake_memory *fake_memory_new(const step_limits *limits, fake_bus bus);
void fake_memory_free(fake_memory *m);
fake_page *fake_memory_page(const fake_memory *m, int32_t page);

/* How many of a slot's pages hold state. */
int32_t fake_state_pages(const step_limits *limits);
uint64_t fake_load_state(const fake_memory *m, int32_t slot, int32_t n_records);
void fake_store_state(fake_memory *m, int32_t slot, uint64_t state);
void fake_store_record(fake_memory *m, int32_t slot, int32_t index, int32_t token);

void fake_memory_copy(fake_memory *m, const pool_copy *copy);
void fake_memory_start(fake_memory *m, const host_transfer *transfer);
transfer_state fake_memory_poll(fake_memory *m, transfer_direction direction);
/* Has the loads under way write rubbish to their pages. */
void fake_memory_disturb(fake_memory *m);
