#include "bench/report/axis.h"

#include <math.h>

/* Room for the outermost point's mark and label. */
static const double HEADROOM = 1.05;

bool axis_can_show(double value) {
    return value >= 1e-12 && value <= 1e12;
}

/* Step 0 is 1, and the next are 2, 5, 10, 20 and so on. */
static double round_number(int step) {
    static const double digits[] = {1, 2, 5};
    int decade = (int)floor(step / 3.0);
    return digits[step - 3 * decade] * pow(10, decade);
}

static int first_step_from(double value) {
    int step = 3 * (int)floor(log10(value));
    while (round_number(step) < value)
        step++;
    return step;
}

axis axis_linear(double most) {
    enum { MOST_INTERVALS = 7 };
    double interval = round_number(first_step_from(most * HEADROOM / MOST_INTERVALS));
    axis a = {.n_ticks = (int)ceil(most * HEADROOM / interval) + 1};
    for (int i = 0; i < a.n_ticks; i++)
        a.ticks[i] = i * interval;
    return a;
}

axis axis_log(double least, double most) {
    enum { MOST_INTERVALS = 8 };
    int first = first_step_from(least / HEADROOM) - 1, last = first_step_from(most * HEADROOM), stride = 1;
    if (last - first > MOST_INTERVALS) {
        first = 3 * (int)floor(first / 3.0);
        stride = 3 * (int)ceil((last - first) / (3.0 * MOST_INTERVALS));
    }
    axis a = {.is_log = true};
    for (int step = first; step < last + stride; step += stride)
        a.ticks[a.n_ticks++] = round_number(step);
    return a;
}

double axis_position(const axis *a, double value) {
    double low = a->ticks[0], high = a->ticks[a->n_ticks - 1];
    return a->is_log ? log(value / low) / log(high / low) : value / high;
}

phrase axis_tick_text(const axis *a, int tick) {
    double value = a->ticks[tick];
    bool in_thousands = value >= 1000 && (a->is_log || a->ticks[1] >= 500);
    if (value >= 1e9 || !in_thousands)
        return phrase_of("%g", value);
    return value >= 1e6 ? phrase_of("%gM", value / 1e6) : phrase_of("%gk", value / 1e3);
}
