/* The prompts of one trace as a tree of block ids, so that a prefix is stored once. */
#pragma once
#include "base/error.h"

/* Hashed keys to positive numbers. A zeroed one is empty and ready. */
typedef struct {
    struct key_slot *slots;
    size_t n, capacity;
} key_map;

/* The place of the key's number, which is 0 for a new key. It moves at the next call. */
int32_t *key_map_find(key_map *map, uint64_t key);
void key_map_free(key_map *map);
uint64_t hash_text(const char *text);

/* A prompt is the path from node 0, the empty prompt, to some node. */
typedef struct {
    int64_t id;
    int32_t parent, depth;
    int32_t last_use; /* scratch for finding agents */
} block_node;

typedef struct {
    block_node *nodes;
    int32_t n_nodes, capacity;
    key_map children; /* needed only while the tree grows */
} block_tree;

void block_tree_init(block_tree *tree);
int32_t block_tree_extend(block_tree *tree, int32_t node, int64_t id);
/* [depth + 1] the nodes from the root to the tip. The caller frees them. */
int32_t *block_tree_path(const block_tree *tree, int32_t tip);
void block_tree_free(block_tree *tree);
