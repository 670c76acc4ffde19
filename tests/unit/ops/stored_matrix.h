/* Seeded matrices as a checkpoint would store them, and the precision that a back end may use for them. */
#pragma once
#include "harness.h"

enum { MAX_TEST_PARTS = 3 };

typedef struct {
    int32_t cols;
    struct {
        dtype type;
        int32_t rows;
    } parts[MAX_TEST_PARTS]; /* those without rows are left out */
    bool bf16_scales;
    scaled_format online;
    bool reads_plain;
    bool uneven; /* sizes span many powers of two, and whole rows are 0 */
    bool has_small_blocks;
    bool as_trained; /* for a device that rounds so */
} matrix_shape;

typedef struct {
    const matrix *loaded;
    matrix_shape shape;
    bool rounds_to_bf16;
    char *storage[MAX_TEST_PARTS];
    float *scales[MAX_TEST_PARTS];
    float *rounded, *rounded_scales; /* [rows][cols]: the factors of each weight quantised online */
} stored_matrix;

/* A back end may read either the mapping or the file, which the caller closes. */
stored_tensor as_stored(dtype type, const void *data, int32_t rows, int32_t cols);
/* Whether the back end takes matrices of this shape at all. */
bool device_takes(const device *d, const matrix_shape *shape);
/* Weights have a variance near 1 / cols, and start at an odd address. */
stored_matrix stored_matrix_load(device *d, const matrix_shape *shape, uint64_t seed);
/* One row, as the back end is meant to hold it. */
void stored_matrix_row(float *out, const stored_matrix *m, int32_t row);
void stored_matrix_free(stored_matrix *m);
/* Quantises in place with the CPU's functions. Each weight is then its value times its entry in `scales`. */
void round_part(float *values, float *scales, scaled_format format, int32_t rows, int64_t cols);

/* How far a product's sum may be off, for each unit of the root of its terms' squares. */
double sum_limit(const device *d, const matrix *w);
/* The most that rounding to the given form may move a value, when the largest in its block has that size. */
double rounding_limit(const device *d, feed form, double value, double block_largest);
/* Fails unless each value is within rounding_limit plus `slack` times the row's root mean square. */
void assert_row_near(const device *d, feed form, const float *got, const float *want, int32_t width,
                     double slack);
