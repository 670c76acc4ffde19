/* Runs one list of op cases on any back end: a test program takes "cpu" (the default) or "cuda". */
#pragma once
#include "ops/step_rules.h"

#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>

#include <cmocka.h>

/* Tests named cuda_* or cpu_* run on that back end alone. A second argument is a pattern of tests to run. */
void harness_init(int argc, char **argv);
bool harness_on_cuda(void);
device *harness_open_with(device_options options);
device *harness_open(int32_t max_rows, int32_t max_seqs);
/* Whether the chosen back end has the op. If not, it says that the op's cases are left out. */
#define HARNESS_HAS(op) harness_has(offsetof(device_ops, op), #op)
bool harness_has(size_t op_offset, const char *name);
/* Waits for the device, and fails the test if it was lost. */
void harness_wait(device *d);
/* Waits likewise, and fails the test unless it was lost for this cause. */
void assert_lost(device *d, const char *cause);

/* Seeded, and uniform within `spread` of `mean`. The caller frees them. */
float *random_floats(uint64_t seed, int64_t count, float mean, float spread);
void round_through(float *values, dtype type, int64_t count);
/* The norm of the difference over the norm of `want`; infinite if `got` holds a NaN. */
double relative_error(const float *got, const float *want, int64_t count);

void *to_device(device *d, const void *host, int64_t bytes);
void from_device(device *d, void *host, const void *on_device, int64_t bytes);
/* Holds `values`, or NaN if that is NULL. On CUDA a product of few rows is held as partial sums. */
activation *new_rows(device *d, rows_kind kind, int32_t n_rows, int32_t width, const float *values);
/* The caller frees them. */
float *read_back(device *d, activation *rows, feed form, int32_t n_rows);
void assert_poisoned(const float *values, int32_t count);
/* The CPU's ops share their scratch memory, so each must expect anything there. */
void poison_scratch(device *d);
/* Full of 0xff bytes, which are NaN in every format. */
char *poisoned_pool(device *d, int64_t bytes);

/* Packs the sequences' rows and outputs, and uploads the tables as RULE_BEGIN_STEP would leave them, with
 * every token 0. Decodes (tokens_at < 0) come first and have their position and n_records set. `seqs` must
 * outlive the batch, and the caller sets its pool. */
batch harness_batch(device *d, step_seq *seqs, int32_t n_seqs, const int32_t *words, int32_t n_words);
