#include "turned_reference.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

/* Half a unit in FP32's last place. */
#define ROUNDOFF 0x1p-24

static const float *keep_on(device *d, float *values, int32_t count) {
    const float *kept = to_device(d, values, count * (int64_t)sizeof *values);
    free(values);
    return kept;
}

rms_norm seeded_norm(device *d, uint64_t seed, int32_t width) {
    return (rms_norm){keep_on(d, random_floats(seed, width, 1, 0.5f), width), 1e-3f};
}

end_rotation falling_rotation(device *d, int32_t dim) {
    float *inv_freq = calloc((size_t)dim + 1, sizeof *inv_freq);
    for (int32_t i = 0; i < dim / 2; i++)
        inv_freq[i] = powf(1000, -2.0f * (float)i / (float)dim);
    return (end_rotation){dim, keep_on(d, inv_freq, dim / 2)};
}

exact_row exact_row_of(const float *values, int32_t width, bool rounds_as_trained) {
    exact_row row = {.width = width, .rounds_as_trained = rounds_as_trained};
    for (int32_t i = 0; i < width; i++)
        row.values[i] = values[i];
    return row;
}

typedef struct {
    int fraction_bits, least_exponent;
    double largest;
} number_format;

static const number_format bf16 = {7, -126, INFINITY}, e4m3 = {3, -6, 448}, e2m1 = {1, 0, 6};

static double nearest_in(const number_format *format, double x) {
    double step = ldexp(1, max_int(ilogb(x), format->least_exponent) - format->fraction_bits);
    return fmax(-format->largest, fmin(format->largest, rint(x / step) * step));
}

double nearest_bf16(double x) {
    return nearest_in(&bf16, x);
}

static void round_value(exact_row *row, int32_t i, const number_format *format, double scale) {
    double x = row->values[i] / scale, doubt = row->doubts[i] / scale;
    row->values[i] = scale * nearest_in(format, x);
    row->doubts[i] = doubt ? scale * (nearest_in(format, x + doubt) - nearest_in(format, x - doubt)) : 0;
    row->is_unsettled |= row->doubts[i] > 0;
}

void exact_round(exact_row *row) {
    for (int32_t i = 0; row->rounds_as_trained && i < row->width; i++)
        round_value(row, i, &bf16, 1);
}

void exact_norm(exact_row *row, const rms_norm *norm) {
    double squares = (double)norm->eps * row->width, moved = 0;
    for (int32_t i = 0; i < row->width; i++) {
        squares += row->values[i] * row->values[i];
        moved += (fabs(row->values[i]) + row->doubts[i]) * row->doubts[i];
    }
    /* Six roundings, and the root of a sum of squares whose errors mostly cancel. */
    double share = 8 * ROUNDOFF + moved / squares;
    for (int32_t i = 0; i < row->width; i++) {
        double factor = norm->weight[i] / sqrt(squares / row->width);
        row->values[i] *= factor;
        row->doubts[i] = row->doubts[i] * fabs(factor) + share * fabs(row->values[i]);
    }
    exact_round(row);
}

void exact_turn(exact_row *row, const end_rotation *r, int32_t position) {
    for (int32_t pair = 0; pair < r->dim / 2; pair++) {
        int32_t i = row->width - r->dim + 2 * pair;
        double angle = (float)position * r->inv_freq[pair], c = cos(angle), s = sin(angle);
        double x = row->values[i], y = row->values[i + 1];
        /* The sine's own error, a product and the sum. */
        double x_doubt = row->doubts[i] + 4 * ROUNDOFF * fabs(x);
        double y_doubt = row->doubts[i + 1] + 4 * ROUNDOFF * fabs(y);
        row->values[i] = x * c - y * s;
        row->values[i + 1] = x * s + y * c;
        row->doubts[i] = x_doubt * fabs(c) + y_doubt * fabs(s);
        row->doubts[i + 1] = x_doubt * fabs(s) + y_doubt * fabs(c);
    }
    exact_round(row);
}

static double scale_for(row_packing packing, double largest) {
    if (packing == PACKED_FP4_FINELY)
        return nearest_in(&e4m3, fmax(largest, 6 * 0x1p-9) / 6);
    return exp2(ceil(log2(packing == PACKED_FP8 ? fmax(largest, 1e-4) / 448 : fmax(largest / 6, 0x1p-126))));
}

static void pack_group(exact_row *row, int32_t first, int32_t end, row_packing packing) {
    double least = 0, most = 0;
    for (int32_t i = first; i < end; i++) {
        least = fmax(least, fabs(row->values[i]) - row->doubts[i]);
        most = fmax(most, fabs(row->values[i]) + row->doubts[i]);
    }
    double scale = scale_for(packing, most);
    bool is_known = scale == scale_for(packing, least);
    row->is_unsettled |= !is_known;
    for (int32_t i = first; i < end; i++) {
        round_value(row, i, packing == PACKED_FP8 ? &e4m3 : &e2m1, scale);
        row->doubts[i] += is_known ? 0 : most / 2;
    }
}

void exact_pack(exact_row *row, row_packing packing) {
    int32_t group = packing == PACKED_FP4_FINELY ? 16 : 32;
    for (int32_t first = 0; packing != PACKED_F32 && first < row->width; first += group)
        pack_group(row, first, first + group, packing);
}

void judge_row(const float *got, const exact_row *want, const char *what, int32_t position) {
    for (int32_t i = 0; i < want->width; i++)
        if (!(fabs(got[i] - want->values[i]) <= want->doubts[i]))
            fail_msg("%s at %d has %.9g in column %d, not within %.3g of %.9g", what, position, got[i], i,
                     want->doubts[i], want->values[i]);
}

void judge_feed(device *d, activation *rows, activation *spare, int32_t n_rows) {
    d->ops->take_columns(d, spare, FEED_FP8, 0, &(column_run){rows, 0, rows->width}, NULL, n_rows);
    float *got = read_back(d, rows, FEED_FP8, n_rows), *want = read_back(d, spare, FEED_FP8, n_rows);
    for (int64_t i = 0; i < (int64_t)n_rows * rows->width; i++)
        if (got[i] != want[i] && !isnan(want[i]))
            fail_msg("row %d feeds %g, not %g", (int)(i / rows->width), got[i], want[i]);
    free(got);
    free(want);
}

void expect_refusal(bool was_accepted, const kaon_error *err, const char *words) {
    assert_false(was_accepted);
    if (!strstr(err->message, words))
        fail_msg("\"%s\" lacks \"%s\"", err->message, words);
}
