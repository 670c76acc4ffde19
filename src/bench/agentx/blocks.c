#include "bench/agentx/blocks.h"

#include "base/memory.h"
#include "base/numbers.h"

struct key_slot {
    uint64_t key;
    int32_t value;
    bool used;
};

static struct key_slot *probe(const key_map *map, uint64_t key) {
    size_t at = mix64(key) & (map->capacity - 1);
    while (map->slots[at].used && map->slots[at].key != key)
        at = (at + 1) & (map->capacity - 1);
    return &map->slots[at];
}

static void grow(key_map *map) {
    key_map old = *map;
    map->capacity = old.capacity ? 2 * old.capacity : 64;
    map->slots = xcalloc(map->capacity, sizeof *map->slots);
    for (size_t i = 0; i < old.capacity; i++)
        if (old.slots[i].used)
            *probe(map, old.slots[i].key) = old.slots[i];
    free(old.slots);
}

int32_t *key_map_find(key_map *map, uint64_t key) {
    if (2 * map->n >= map->capacity)
        grow(map);
    struct key_slot *slot = probe(map, key);
    map->n += !slot->used;
    slot->key = key;
    slot->used = true;
    return &slot->value;
}

void key_map_free(key_map *map) {
    free(map->slots);
    *map = (key_map){0};
}

uint64_t hash_text(const char *text) {
    uint64_t hash = 0;
    for (; *text; text++)
        hash = mix64(hash ^ (unsigned char)*text);
    return hash;
}

void block_tree_init(block_tree *tree) {
    *tree = (block_tree){.nodes = xcalloc(1, sizeof *tree->nodes), .n_nodes = 1, .capacity = 1};
}

int32_t block_tree_extend(block_tree *tree, int32_t node, int64_t id) {
    int32_t *child = key_map_find(&tree->children, mix64((uint64_t)node) ^ (uint64_t)id);
    if (*child)
        return *child;
    if (tree->n_nodes == tree->capacity) {
        tree->capacity *= 2;
        tree->nodes = xrealloc(tree->nodes, tree->capacity * sizeof *tree->nodes);
    }
    *child = tree->n_nodes++;
    tree->nodes[*child] = (block_node){.id = id, .parent = node, .depth = tree->nodes[node].depth + 1};
    return *child;
}

int32_t *block_tree_path(const block_tree *tree, int32_t tip) {
    int32_t *path = xcalloc((size_t)tree->nodes[tip].depth + 1, sizeof *path);
    for (int32_t node = tip; node; node = tree->nodes[node].parent)
        path[tree->nodes[node].depth] = node;
    return path;
}

void block_tree_free(block_tree *tree) {
    free(tree->nodes);
    key_map_free(&tree->children);
}
