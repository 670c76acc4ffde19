/* Hashes of 64 bits, and a map that takes them as keys. */
#pragma once
#include "base/numbers.h"

#include <stddef.h>

static inline uint64_t hash_with(uint64_t hash, uint64_t value) {
    return mix64(hash ^ value);
}
uint64_t hash_with_bytes(uint64_t hash, const void *bytes, size_t len);

/* A zeroed one is empty and ready. */
typedef struct {
    struct hash_slot *slots;
    int32_t n, capacity;
} hash_map;

/* -1 if the key is absent. */
int32_t hash_map_get(const hash_map *m, uint64_t key);
/* `value` must not be negative. */
void hash_map_set(hash_map *m, uint64_t key, int32_t value);
void hash_map_free(hash_map *m);
