/* Sends many chat requests, some at a time, and tries each again while its failure may pass. */
#pragma once
#include "base/json.h"
#include "bench/client.h"

/* The members are borrowed from the reply. */
typedef struct {
    const json_t *content, *reasoning; /* strings, or NULL */
    const char *finish_reason;         /* or NULL */
    json_t *usage;                     /* or NULL */
    int32_t n_retries;
} chat_reply;

typedef struct {
    int32_t n_requests, concurrency, max_retries;
    json_t *(*build)(void *user, int32_t index); /* a request's body, which the batch releases */
    void (*take)(void *user, int32_t index, const chat_reply *reply);
    void *user;
} chat_batch;

/* Succeeds only if every request got a reply. It ends at the first that fails for good, whose index it sets.
 */
bool chat_batch_run(const chat_batch *batch, client *c, int32_t *failed_index, kaon_error *err);
