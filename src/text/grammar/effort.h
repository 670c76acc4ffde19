/* Bounds the time and memory that one compilation takes. */
#pragma once
#include "base/error.h"

/* A unit is about a nanosecond, or a quarter of a byte. */
enum { EFFORT_LIMIT = 200 * 1000 * 1000 };

typedef struct {
    int64_t spent;
    kaon_error *err;
} effort;

static inline bool effort_spend(effort *e, int64_t units) {
    e->spent += units;
    return e->spent <= EFFORT_LIMIT || refuse(e->err, "it is too complex to enforce");
}
