/* Keeps the values that were used last, up to a number of bytes. The caller locks. */
#pragma once
#include <stddef.h>
#include <stdint.h>

typedef struct recent_values recent_values;

recent_values *recent_new(size_t max_bytes, void (*release)(void *value));
void recent_free(recent_values *r);
/* NULL if it is not there. The value lasts until the next recent_put. */
void *recent_get(recent_values *r, uint64_t key);
/* Takes the value, in place of any under the same key. */
void recent_put(recent_values *r, uint64_t key, void *value, size_t bytes);
