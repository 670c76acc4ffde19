/* The pool, and what is worth keeping in it when no sequence uses it: pages and checkpoints under the names
 * of their prefixes, on the device and in the host tier. It only keeps books; a runner makes the copies.
 *
 * entry       a page or a checkpoint. Its parent is the page before it
 * checkpoint  a slot with the state after some token, and in its last page that token's unfinished page
 * hold        keeps an entry, and all the pages before it, on the device
 * unchecked   filed, but the result of the prefill that writes it has yet to come
 *
 * The device runs its work in order. So an entry is filed once the step that writes it is planned, and memory
 * may be reused once its last use is planned. Only transfers, which run beside that work, pin it. On a GPU a
 * NaN also reaches the earlier rows of its chunk, so only its writer may use an unchecked entry. */
#pragma once
#include "base/buffer.h"
#include "cache/counts.h"
#include "cache/keys.h"
#include "cache/moves.h"
#include "ops/plan.h"

typedef struct cache cache;
typedef struct cache_entry cache_entry;

/* Page first + i is now at moved_to[i], for each i below slot_pages that was in use. */
typedef void page_mover(void *user, int32_t first, const int32_t *moved_to);

cache *cache_new(const step_limits *limits, page_mover *on_move, void *user);
void cache_free(cache *c);
/* Its user counts the requests and their hits. */
cache_counts *cache_get_counts(cache *c);
cache_counts cache_read_counts(const cache *c);

/* Memory. Entries that nobody holds count as free, and go when their room is needed. */

bool cache_fits(const cache *c, int32_t n_slots, int32_t n_pages);
double cache_usage(const cache *c);
/* -1 if there is none to be had now. It may move any page to free a run. Without slots, it is 0. */
int32_t cache_take_slot(cache *c);
/* They must fit. */
void cache_take_pages(cache *c, int32_t *pages, int32_t n_pages);
void cache_give_slot(cache *c, int32_t slot);
void cache_give_page(cache *c, int32_t page);

/* Finding. */

typedef struct {
    const key_chain *chain;
    const int32_t *tokens;
    int32_t length; /* tokens[length] must be known too, if the chain looks ahead */
} prefix;

typedef struct {
    cache_entry *end; /* the longest prefix that every cache can resume from, or NULL */
    int32_t length;
    int32_t device_length; /* the longest that needs no load */
    int32_t kv_length;     /* the longest that has its pages */
    cache_entry *resident; /* the last of `end` and the pages before it that is on the device, or NULL */
    int32_t n_absent_pages;
    bool is_arriving;  /* a load that is under way brings part of it */
    bool is_unchecked; /* in part, or some of kv_length is: look again after the next result */
} cache_hit;

cache_hit cache_find(const cache *c, prefix p);

/* NULL is fine. */
void cache_hold(cache *c, cache_entry *e);
void cache_release(cache *c, cache_entry *e);

/* Writes the page table up to a hit on the device. Returns its last page's entry, with a hold on it. */
cache_entry *cache_share_pages(cache *c, cache_entry *end, int32_t *pages);
/* Whether the caller's hold is the only one on this checkpoint, so that cache_resume may take its slot. */
bool cache_may_take_over(const cache_entry *checkpoint);
/* Ends a hold on a checkpoint, and queues copies of its state to `slot` and of its unfinished page to
 * `tail_page`. With a slot of -1 the checkpoint gives up its own. Returns the slot. */
int32_t cache_resume(cache *c, cache_entry *checkpoint, int32_t slot, int32_t tail_page);

/* Adding. */

/* Who files an entry, and the newest step that prefills for it. Steps count from 1. */
typedef struct {
    uint64_t writer, step;
} cache_origin;

/* Files *page after *last, whose hold moves on to it. If the cache has that page already, *page is given back
 * and replaced. False if it cannot be filed now; the caller then keeps it. */
bool cache_add_page(cache *c, cache_entry **last, const key_chain *chain, int32_t *page, cache_origin origin);

typedef struct {
    prefix prefix; /* at least a page long */
    cache_origin origin;
    int32_t slot, n_records;
    int32_t tail_page; /* to be copied to the slot's last page, or -1 */
    float likelihood;  /* that it will be resumed from, beside a prompt's last checkpoint at 1 */
    bool awaits_check; /* it goes to the host tier only with cache_save_checkpoint */
} new_checkpoint;

/* Takes the slot in any case. `last` is the caller's hold on the pages, which may go further. */
void cache_add_checkpoint(cache *c, cache_entry *last, const new_checkpoint *made);
/* Starts copying an entry and its pages to the host tier, if there is one and it has room. */
void cache_save(cache *c, cache_entry *e);
/* Likewise for the checkpoint that ends this prefix, if that is still there. */
void cache_save_checkpoint(cache *c, prefix p);
/* Counts the checkpoint that this prefix would resume from as used now. */
void cache_touch(cache *c, prefix p);

/* With a step's result: first for each prefill whose rows were not finite, then for the step. */
void cache_forget_unchecked(cache *c, uint64_t writer);
void cache_mark_checked(cache *c, uint64_t step);
/* That check does not see every row. A finite output proves the pages before it sound; after one that is not,
 * all that is unproven along the prefix is forgotten. */
void cache_prove(cache *c, prefix p);
void cache_forget_unproven(cache *c, prefix p);
void cache_reset(cache *c, bool keep_host_tier);

/* Copies. */

/* Starts loading what the device lacks of a hit, whose `resident` is held. Its absent pages, and a slot for a
 * checkpoint, must fit. False if that slot cannot be had now. */
bool cache_load(cache *c, const cache_hit *hit);
/* Changes whenever a load ends or is given up. */
uint64_t cache_load_epoch(const cache *c);

/* Whether transfers that are expected to end keep some memory from being evicted. */
bool cache_pins_memory(const cache *c);

/* The copies queued since the last call. They are valid until the cache next changes. */
const pool_copy *cache_take_copies(cache *c, int32_t *n_copies);
/* The next transfer to start, or NULL. The copies, and for a save the newest plan, must have been launched.
 */
const host_transfer *cache_next_transfer(cache *c, transfer_direction direction);
/* Whether one has been started that has not ended. */
bool cache_awaits_transfer(const cache *c, transfer_direction direction);
/* For the oldest that was started. What a failed one carried is recomputed when it is next needed. */
void cache_end_transfer(cache *c, transfer_direction direction, bool succeeded);
/* Stops relying on the transfers under way, as if they had failed. Each must still be ended. */
void cache_abandon_transfers(cache *c, transfer_direction direction);

/* What the cache's user has: the pages and slots that it took and has not filed, and its holds. */
typedef struct {
    token_list pages, slots;
    cache_entry **holds;
    int32_t n_holds;
} cache_claims;

/* Checks all the books. It appends to the lists. */
bool cache_audit(const cache *c, cache_claims *claims, kaon_error *err);
