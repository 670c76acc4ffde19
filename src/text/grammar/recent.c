#include "text/grammar/recent.h"

#include "base/memory.h"

#include <sys/queue.h>

enum { N_BUCKETS = 1 << 13, MAX_ENTRIES = 4 * N_BUCKETS };

typedef struct recent_entry {
    uint64_t key;
    void *value;
    size_t bytes;
    LIST_ENTRY(recent_entry) in_bucket;
    TAILQ_ENTRY(recent_entry) by_age;
} recent_entry;

struct recent_values {
    LIST_HEAD(, recent_entry) buckets[N_BUCKETS];
    TAILQ_HEAD(, recent_entry) oldest_first;
    size_t bytes, max_bytes;
    void (*release)(void *value);
};

recent_values *recent_new(size_t max_bytes, void (*release)(void *value)) {
    recent_values *r = xcalloc(1, sizeof *r);
    TAILQ_INIT(&r->oldest_first);
    r->max_bytes = max_bytes;
    r->release = release;
    return r;
}

static void drop(recent_values *r, recent_entry *entry) {
    LIST_REMOVE(entry, in_bucket);
    TAILQ_REMOVE(&r->oldest_first, entry, by_age);
    r->bytes -= entry->bytes;
    r->release(entry->value);
    free(entry);
}

static void shrink_to(recent_values *r, size_t bytes) {
    for (recent_entry *entry = TAILQ_FIRST(&r->oldest_first), *next; entry && r->bytes > bytes;
         entry = next) {
        next = TAILQ_NEXT(entry, by_age);
        drop(r, entry);
    }
}

void recent_free(recent_values *r) {
    shrink_to(r, 0);
    free(r);
}

static recent_entry *find(recent_values *r, uint64_t key) {
    recent_entry *entry;
    LIST_FOREACH (entry, &r->buckets[key % N_BUCKETS], in_bucket)
        if (entry->key == key)
            break;
    return entry;
}

void *recent_get(recent_values *r, uint64_t key) {
    recent_entry *entry = find(r, key);
    if (!entry)
        return NULL;
    TAILQ_REMOVE(&r->oldest_first, entry, by_age);
    TAILQ_INSERT_TAIL(&r->oldest_first, entry, by_age);
    return entry->value;
}

void recent_put(recent_values *r, uint64_t key, void *value, size_t bytes) {
    /* Each takes at least a share of the room, which keeps the buckets short. */
    bytes += sizeof(recent_entry) + r->max_bytes / MAX_ENTRIES;
    shrink_to(r, bytes < r->max_bytes ? r->max_bytes - bytes : 0);
    recent_entry *entry = find(r, key);
    if (entry)
        drop(r, entry);
    entry = xmalloc(sizeof *entry);
    *entry = (recent_entry){.key = key, .value = value, .bytes = bytes};
    LIST_INSERT_HEAD(&r->buckets[key % N_BUCKETS], entry, in_bucket);
    TAILQ_INSERT_TAIL(&r->oldest_first, entry, by_age);
    r->bytes += bytes;
}
