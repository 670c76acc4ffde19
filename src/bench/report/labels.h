/* Finds room for points' labels, clear of marks, lines and each other. */
#pragma once
#include <stdbool.h>

typedef struct {
    double left, top, right, bottom;
} box;

typedef struct {
    box bounds;
    double *taken; /* a grid of what covering each spot would cost */
} label_space;

label_space label_space_create(box bounds);
void label_space_free(label_space *space);
void label_space_add_mark(label_space *space, double x, double y);
void label_space_add_line(label_space *space, double x0, double y0, double x1, double y1);
/* Takes the clearest place around the point. False if every place would cover a mark or a label. */
bool label_space_place(label_space *space, double x, double y, double width, double height, box *place);
