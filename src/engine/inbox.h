/* Where other threads leave new requests and cancellations for the engine's thread. It knows every open
 * request. No callback runs under its lock. */
#pragma once
#include "engine/request.h"

typedef struct inbox inbox;

inbox *inbox_new(int64_t max_open);
void inbox_free(inbox *in);

/* Any thread. */

/* Returns the request's id, or 0 if the inbox is full or shut; the caller then still owns the request. */
uint64_t inbox_submit(inbox *in, open_request *r, bool is_held, kaon_error *err);
void inbox_post_held(inbox *in, const uint64_t *ids, int32_t n);
void inbox_cancel(inbox *in, uint64_t id);
/* Refuses later requests for this reason, and posts all open ones as cancelled. The first call counts. */
void inbox_shut(inbox *in, const kaon_error *reason);
int32_t inbox_count_open(inbox *in);
/* Asks for a reset of the prefix cache, and waits until it is done or the inbox is shut. */
void inbox_reset_cache(inbox *in, bool with_host_tier);

/* The engine's thread. */

typedef struct {
    int32_t n_posted;
    int32_t n_resets;
    bool resets_host_tier;
    bool shut;
} inbox_news;

/* Sleeps until there is some, for at most that long, which may be infinite. A reset is reported once. */
inbox_news inbox_poll(inbox *in, double seconds);
void inbox_finish_resets(inbox *in, int32_t n_resets);
/* The oldest posted request. It is new, unless it is cancelled. */
open_request *inbox_take(inbox *in, bool *cancelled);
/* The request is no longer open, and the caller may free it. */
void inbox_forget(inbox *in, open_request *r);
