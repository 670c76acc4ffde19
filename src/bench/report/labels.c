#include "bench/report/labels.h"

#include "base/memory.h"
#include "base/numbers.h"

#include <math.h>

enum { MARK_RADIUS = 5, LINE_COST = 1, SOLID_COST = 10000 };

static int grid_width(const label_space *space) {
    return (int)space->bounds.right + 1;
}

label_space label_space_create(box bounds) {
    label_space space = {.bounds = bounds};
    space.taken = xcalloc((size_t)grid_width(&space) * ((size_t)bounds.bottom + 1), sizeof *space.taken);
    return space;
}

void label_space_free(label_space *space) {
    free(space->taken);
}

/* Returns what the box covered, and then adds `cost` to each of its spots. */
static double cover(label_space *space, box b, double cost) {
    double covered = 0;
    for (int y = (int)fmax(b.top, 0); y <= (int)fmin(b.bottom, space->bounds.bottom); y++)
        for (int x = (int)fmax(b.left, 0); x <= (int)fmin(b.right, space->bounds.right); x++) {
            covered += space->taken[y * grid_width(space) + x];
            space->taken[y * grid_width(space) + x] += cost;
        }
    return covered;
}

void label_space_add_mark(label_space *space, double x, double y) {
    cover(space, (box){x - MARK_RADIUS, y - MARK_RADIUS, x + MARK_RADIUS, y + MARK_RADIUS}, SOLID_COST);
}

void label_space_add_line(label_space *space, double x0, double y0, double x1, double y1) {
    int n_steps = (int)hypot(x1 - x0, y1 - y0) + 1;
    for (int i = 0; i < n_steps; i++) {
        double x = x0 + (x1 - x0) * i / n_steps, y = y0 + (y1 - y0) * i / n_steps;
        cover(space, (box){x, y, x, y}, LINE_COST);
    }
}

static bool is_inside(box inner, box outer) {
    return inner.left >= outer.left && inner.right <= outer.right && inner.top >= outer.top &&
           inner.bottom <= outer.bottom;
}

bool label_space_place(label_space *space, double x, double y, double width, double height, box *place) {
    static const int directions[][2] = {{0, -1}, {1, 0}, {-1, 0}, {0, 1}, {1, -1}, {-1, -1}, {1, 1}, {-1, 1}};
    double least = SOLID_COST;
    for (int i = 0; i < COUNT_OF(directions); i++) {
        int dx = directions[i][0], dy = directions[i][1];
        double gap_x = dy ? 3 : MARK_RADIUS + 2, gap_y = MARK_RADIUS + 1;
        double left = x + dx * (gap_x + width / 2) - width / 2,
               top = y + dy * (gap_y + height / 2) - height / 2;
        box b = {left, top, left + width, top + height};
        double cost = is_inside(b, space->bounds) ? cover(space, b, 0) : SOLID_COST;
        if (cost < least) {
            least = cost;
            *place = b;
        }
    }
    if (least < SOLID_COST)
        cover(space, *place, SOLID_COST);
    return least < SOLID_COST;
}
