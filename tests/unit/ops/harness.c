#include "harness.h"

#include "ops/cpu/cpu.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static device_kind chosen_kind;

void harness_init(int argc, char **argv) {
    kaon_error err;
    if (!device_choose(&chosen_kind, argc > 1 ? argv[1] : "cpu", NULL, &err)) {
        fprintf(stderr, "%s\n", err.message);
        exit(1);
    }
    cmocka_set_skip_filter(chosen_kind == DEVICE_CUDA ? "cpu_*" : "cuda_*");
    if (argc > 2)
        cmocka_set_test_filter(argv[2]);
}

bool harness_on_cuda(void) {
    return chosen_kind == DEVICE_CUDA;
}

device *harness_open_with(device_options options) {
    kaon_error err;
    device *d = device_open(chosen_kind, &options, &err);
    if (!d)
        fail_msg("%s", err.message);
    return d;
}

device *harness_open(int32_t max_rows, int32_t max_seqs) {
    return harness_open_with(
        (device_options){.max_rows = max_rows, .max_seqs = max_seqs, .max_outputs = max_rows});
}

bool harness_has(size_t op_offset, const char *name) {
    device *d = harness_open(1, 1);
    void (*op)(void);
    memcpy(&op, (const char *)d->ops + op_offset, sizeof op);
    if (!op)
        printf("%s lacks %s, so its cases are left out\n", d->name, name);
    d->ops->close(d);
    return op != NULL;
}

void harness_wait(device *d) {
    kaon_error err;
    d->ops->set_fence(d, 0);
    if (!d->ops->wait_fence(d, 0, &err))
        fail_msg("%s", err.message);
}

void assert_lost(device *d, const char *cause) {
    kaon_error err;
    d->ops->set_fence(d, 0);
    assert_false(d->ops->wait_fence(d, 0, &err));
    assert_non_null(strstr(err.message, cause));
}

float *random_floats(uint64_t seed, int64_t count, float mean, float spread) {
    float *values = malloc((size_t)count * sizeof *values);
    for (int64_t i = 0; i < count; i++)
        values[i] = mean + spread * (2 * unit_float(mix64(mix64(seed) + (uint64_t)i)) - 1);
    return values;
}

void round_through(float *values, dtype type, int64_t count) {
    void *narrow = malloc((size_t)count * (size_t)dtype_bytes(type));
    dtype_from_float(narrow, values, type, count);
    dtype_to_float(values, narrow, type, count);
    free(narrow);
}

double relative_error(const float *got, const float *want, int64_t count) {
    double difference = 0, size = 0;
    for (int64_t i = 0; i < count; i++) {
        difference += ((double)got[i] - want[i]) * ((double)got[i] - want[i]);
        size += (double)want[i] * want[i];
    }
    return isnan(difference) ? INFINITY : sqrt(difference / fmax(size, 1e-300));
}

void *to_device(device *d, const void *host, int64_t bytes) {
    void *copy = d->ops->alloc(d, max_i64(bytes, 1));
    assert_non_null(copy);
    if (bytes)
        d->ops->copy(d, copy, host, bytes);
    harness_wait(d);
    return copy;
}

void from_device(device *d, void *host, const void *on_device, int64_t bytes) {
    d->ops->copy(d, host, on_device, bytes);
    harness_wait(d);
}

activation *new_rows(device *d, rows_kind kind, int32_t n_rows, int32_t width, const float *values) {
    activation *rows = d->ops->new_activation(d, kind, n_rows, width);
    assert_non_null(rows);
    float *poison = values ? NULL : random_floats(0, (int64_t)n_rows * width, NAN, 0);
    d->ops->write_rows(d, rows, values ? values : poison, n_rows);
    free(poison);
    return rows;
}

float *read_back(device *d, activation *rows, feed form, int32_t n_rows) {
    float *values = malloc(sizeof(float) * (size_t)n_rows * (size_t)rows->width);
    d->ops->read_rows(d, values, rows, form, n_rows);
    harness_wait(d);
    return values;
}

void assert_poisoned(const float *values, int32_t count) {
    for (int32_t i = 0; i < count; i++)
        assert_true(isnan(values[i]));
}

void poison_scratch(device *d) {
    const cpu_device *cpu = d->kind == DEVICE_CPU ? as_cpu(d) : NULL;
    if (cpu && cpu->shared.data)
        memset(cpu->shared.data, 0xff, (size_t)cpu->shared.bytes);
    if (cpu && cpu->per_thread.data)
        memset(cpu->per_thread.data, 0xff, (size_t)(cpu->per_thread.bytes * d->options.threads));
}

char *poisoned_pool(device *d, int64_t bytes) {
    void *poison = memset(malloc((size_t)bytes), 0xff, (size_t)bytes);
    char *pool = to_device(d, poison, bytes);
    free(poison);
    return pool;
}

batch harness_batch(device *d, step_seq *seqs, int32_t n_seqs, const int32_t *words, int32_t n_words) {
    batch b = {.n_seqs = n_seqs, .decode_rows = 1, .host_seqs = seqs};
    for (step_seq *seq = seqs; seq < seqs + n_seqs; seq++) {
        if (is_decode(seq)) {
            b.n_decodes++;
            seq->n_outputs = seq->n_rows;
            b.decode_rows = max_int(b.decode_rows, seq->n_rows);
        }
        seq->first_row = b.n_rows;
        seq->first_output = b.n_outputs;
        b.n_rows += seq->n_rows;
        b.n_outputs += seq->n_outputs;
    }
    int32_t *tokens = calloc((size_t)b.n_rows * 4 + 1, sizeof *tokens);
    int32_t *positions = tokens + b.n_rows, *row_seqs = positions + b.n_rows,
            *output_rows = row_seqs + b.n_rows;
    for (int s = 0; s < n_seqs; s++) {
        for (int i = 0; i < seqs[s].n_rows; i++) {
            positions[seqs[s].first_row + i] = seqs[s].position + i;
            row_seqs[seqs[s].first_row + i] = s;
        }
        for (int i = 0; i < seqs[s].n_outputs; i++)
            output_rows[seqs[s].first_output + i] =
                seqs[s].first_row + seqs[s].n_rows - seqs[s].n_outputs + i;
    }
    b.seqs = to_device(d, seqs, n_seqs * (int64_t)sizeof *seqs);
    b.words = to_device(d, words, n_words * (int64_t)sizeof *words);
    b.tokens = to_device(d, tokens, (int64_t)b.n_rows * 4 * (int64_t)sizeof *tokens);
    b.positions = b.tokens + b.n_rows;
    b.row_seqs = b.positions + b.n_rows;
    b.output_rows = b.row_seqs + b.n_rows;
    free(tokens);
    return b;
}
