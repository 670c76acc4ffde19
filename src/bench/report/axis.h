/* Round limits and ticks for positive values. */
#pragma once
#include "bench/report/wording.h"

enum { MAX_TICKS = 12 };

typedef struct {
    bool is_log;
    int n_ticks;
    double ticks[MAX_TICKS]; /* rising; the first and the last are the limits */
} axis;

/* Far beyond any measurement, and far enough inside a double that no tick overflows. */
bool axis_can_show(double value);
/* From zero to a little above `most`. */
axis axis_linear(double most);
axis axis_log(double least, double most);
/* 0 at the first tick and 1 at the last. */
double axis_position(const axis *a, double value);
phrase axis_tick_text(const axis *a, int tick);
