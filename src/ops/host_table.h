/* A table far larger than memory may be, of which a step reads a few scattered rows. */
#pragma once
#include "ops/ops.h"

/* Host memory that lives as long as the device, or NULL. */
typedef void *zeroed_allocator(device *d, int64_t bytes);

/* As the op load_host_table. */
host_table *table_open(device *d, zeroed_allocator *allocate, const stored_tensor *values,
                       const stored_tensor *scales, int64_t n_rows, int32_t width, kaon_error *err);
/* Any thread. Starts to read the row's pages from the file, unless they were asked for lately. */
void table_ask_for_row(const host_table *table, int64_t row);
/* Between fetches. Lets pages be asked for again, once so many have been that some may have left memory. */
void table_age_requests(const host_table *table);
/* The bytes of some groups of MX_GROUP values, which are counted from the table's start. */
void table_copy_groups(uint8_t *codes, uint8_t *scales, const host_table *table, int64_t first,
                       int32_t count);
/* Asks for all the rows, and then copies them. */
void table_gather(uint8_t *codes, uint8_t *scales, const host_table *table, const int32_t *rows,
                  int64_t n_rows);
