/* The server under measurement: a child of ours, or someone else's. */
#pragma once
#include "bench/client.h"
#include "bench/sweep/child.h"

typedef struct {
    child process;
    bool is_ours;
    char *url;
    client *client;
} target;

/* Both start from a zeroed target and return once it is healthy. Close it whatever the result. */
bool target_start(target *t, const json_t *command, const char *log, double seconds, kaon_error *err);
bool target_join(target *t, const char *url, double seconds, kaon_error *err);
void target_close(target *t);

/* Fails if our server has ended, or the sweep was interrupted. */
bool target_check(target *t, kaon_error *err);
/* The JSON object at a path, or NULL if there is none. */
json_t *target_read(target *t, const char *path);
