#include "text/grammar/hashing.h"

#include "base/memory.h"

#include <string.h>

struct hash_slot {
    uint64_t key;
    int32_t value;
    bool taken;
};

uint64_t hash_with_bytes(uint64_t hash, const void *bytes, size_t len) {
    for (size_t at = 0; at < len; at += 8) {
        uint64_t word = 0;
        memcpy(&word, (const char *)bytes + at, len - at < 8 ? len - at : 8);
        hash = hash_with(hash, word);
    }
    return hash_with(hash, len);
}

static struct hash_slot *find_slot(const hash_map *m, uint64_t key) {
    for (uint64_t i = mix64(key);; i++) {
        struct hash_slot *slot = &m->slots[i & (m->capacity - 1)];
        if (!slot->taken || slot->key == key)
            return slot;
    }
}

int32_t hash_map_get(const hash_map *m, uint64_t key) {
    const struct hash_slot *slot = m->capacity ? find_slot(m, key) : NULL;
    return slot && slot->taken ? slot->value : -1;
}

static void grow(hash_map *m) {
    hash_map old = *m;
    m->capacity = max_int(64, 2 * old.capacity);
    m->slots = xcalloc(m->capacity, sizeof *m->slots);
    for (int32_t i = 0; i < old.capacity; i++)
        if (old.slots[i].taken)
            *find_slot(m, old.slots[i].key) = old.slots[i];
    free(old.slots);
}

void hash_map_set(hash_map *m, uint64_t key, int32_t value) {
    if (2 * m->n >= m->capacity)
        grow(m);
    struct hash_slot *slot = find_slot(m, key);
    m->n += !slot->taken;
    *slot = (struct hash_slot){key, value, true};
}

void hash_map_free(hash_map *m) {
    free(m->slots);
    *m = (hash_map){0};
}
