/* Host memory that the GPU reaches directly. */
#pragma once
#include <stdint.h>

typedef struct {
    char *data;
    int64_t bytes;
} pinned_memory;

/* NULL when memory is short, or may not be pinned. */
pinned_memory *pinned_new(int64_t bytes);
void pinned_free(pinned_memory *memory);
