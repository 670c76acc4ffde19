/* The arithmetic of rows that are normed, turned and packed, in FP64 and with number formats of its own. Each
 * value carries how far FP32 may lie from it. A rounding removes that doubt, unless it may go either way. */
#pragma once
#include "harness.h"

enum { MAX_EXACT_WIDTH = 512 };

typedef struct {
    int32_t width;
    bool rounds_as_trained;
    bool is_unsettled; /* some rounding may have gone either way */
    double values[MAX_EXACT_WIDTH], doubts[MAX_EXACT_WIDTH];
} exact_row;

/* Seeded weights and frequencies, which the device frees. They are in the host's memory too. */
rms_norm seeded_norm(device *d, uint64_t seed, int32_t width);
end_rotation falling_rotation(device *d, int32_t dim);

double nearest_bf16(double x);
exact_row exact_row_of(const float *values, int32_t width, bool rounds_as_trained);
/* To BF16, if the row rounds as trained. The next two end with it. */
void exact_round(exact_row *row);
void exact_norm(exact_row *row, const rms_norm *norm);
void exact_turn(exact_row *row, const end_rotation *r, int32_t position);
void exact_pack(exact_row *row, row_packing packing);

void judge_row(const float *got, const exact_row *want, const char *what, int32_t position);
/* With FEED_FP8, `rows` must be what any op makes of its plain form. */
void judge_feed(device *d, activation *rows, activation *spare, int32_t n_rows);
/* Fails unless the op refused, with these words in its message. */
void expect_refusal(bool was_accepted, const kaon_error *err, const char *words);
