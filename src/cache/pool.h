/* Who holds which part of the cache memory. The pool is cut into runs of slot_pages pages. A slot is a whole
 * run, so single pages fill the runs that are already broken before they break another. Low addresses go
 * first: on the CPU, memory that is never touched costs nothing. */
#pragma once
#include "base/error.h"

typedef struct page_pool page_pool;

/* The arguments mean what they do in step_limits. */
page_pool *pool_new(int32_t n_pages, int32_t slot_pages, int32_t n_slots);
void pool_free(page_pool *p);

/* How many pages pool_take_page could still give. */
int32_t pool_free_pages(const page_pool *p);
/* How many slots pool_take_slot could, in a pool that has slots. */
int32_t pool_free_slots(const page_pool *p);

/* There must be room. In a pool without slots, every slot is 0 and takes nothing. */
int32_t pool_take_slot(page_pool *p);
int32_t pool_take_page(page_pool *p);
/* Makes a slot of the emptiest broken run whose pages may all move, or returns -1. At least a slot's worth of
 * pages must be free. The slot's page i gets moved_to[i] in its place, or -1 if it was free. */
int32_t pool_vacate_slot(page_pool *p, bool (*may_move)(const void *context, int32_t page),
                         const void *context, int32_t *moved_to);
void pool_give_slot(page_pool *p, int32_t slot);
void pool_give_page(page_pool *p, int32_t page);

/* Checks the pool's books against all that its users hold: each page is free, or held exactly once. */
bool pool_audit(const page_pool *p, const int32_t *pages, int32_t n_pages, const int32_t *slots,
                int32_t n_slots, kaon_error *err);
