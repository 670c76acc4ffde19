/* Arrays that double as they fill. */
#pragma once
#include "base/memory.h"

#define GROWING(type)                                                                                        \
    struct {                                                                                                 \
        type *at;                                                                                            \
        int32_t n, capacity;                                                                                 \
    }

static inline void *with_room(void *items, int32_t n, int32_t *capacity, size_t size) {
    if (n < *capacity)
        return items;
    *capacity = n ? 2 * n : 8;
    return xrealloc(items, *capacity * size);
}

/* Gives the new item's index. The item must not be read from the array itself. */
#define APPEND(array, ...)                                                                                   \
    ((array).at = with_room((array).at, (array).n, &(array).capacity, sizeof *(array).at),                   \
     (array).at[(array).n] = (__VA_ARGS__), (array).n++)
