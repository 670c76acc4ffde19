/* One request whose reply is a JSON value. */
#pragma once
#include "base/buffer.h"
#include "base/json.h"
#include "bench/client.h"

typedef struct {
    json_t *reply;              /* for the caller to release; NULL on any failure */
    int status;                 /* HTTP's, or 0 if no whole reply came */
    kaon_error failure;         /* set when there is no reply */
    void (*on_end)(void *user); /* optional; may send again */
    void *user;
    buffer body; /* private */
} json_call;

/* The request's callbacks are this module's to set. */
void json_call_send(json_call *call, client *c, client_request request);
/* Waits for the reply, and gives it if it is an object, or else NULL. `call` tells what happened. */
json_t *json_call_get_object(json_call *call, client *c, const char *path, double timeout_seconds);
