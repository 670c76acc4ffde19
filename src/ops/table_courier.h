/* A thread that gathers rows of host tables when a GPU asks. The two talk through host memory that both see,
 * as a graph's host node would take longer to start than a layer takes to run. */
#pragma once
#include "ops/window_layers.h"

/* The GPU writes the rows and their number, and then a new value of `asked`. Once the courier has filled in
 * their bytes, it sets `answered` to that. */
typedef struct {
    uint32_t asked, answered;
    int32_t n_rows;
} table_order;

typedef struct {
    const host_table *table;
    table_order *order;
    int32_t *rows;
    uint8_t *codes, *scales;
} table_mailbox;

typedef struct table_courier table_courier;

/* It polls, and so keeps a core busy while orders come. */
table_courier *courier_start(const table_mailbox *box, kaon_error *err);
void courier_stop(table_courier *c);
