#include "index_fixture.h"

#include <stdlib.h>
#include <string.h>

static float *floats_on(device *d, uint64_t seed, int32_t count, float mean, float spread) {
    float *values = random_floats(seed, count, mean, spread);
    float *copy = to_device(d, values, count * (int64_t)sizeof *values);
    free(values);
    return copy;
}

/* Any finite values, of either sign, within eight binades. */
static void fill_page(char *page, dtype type, uint64_t seed) {
    uint64_t keep = type == DT_FP8 ? 0xbfbfbfbfbfbfbfbf : 0x83ff83ff83ff83ff;
    uint64_t set = type == DT_FP8 ? 0 : 0x3c003c003c003c00;
    int64_t key_bytes = (int64_t)PAGE_TOKENS * DIM * dtype_bytes(type);
    for (int64_t at = 0; at < key_bytes; at += sizeof seed) {
        uint64_t bits = (mix64((seed << 16) + (uint64_t)at) & keep) | set;
        memcpy(page + at, &bits, sizeof bits);
    }
    for (int64_t token = 0; type == DT_FP8 && token < PAGE_TOKENS; token++)
        memcpy(page + key_bytes + token * 4, &(float){mix64(seed + (uint64_t)token) % 4 ? 1 : 0.5f}, 4);
}

static void *host_room(device *d, int64_t bytes) {
    void *room = d->ops->alloc_host(d, bytes);
    assert_non_null(room);
    return room;
}

static void make_ways(fixture *f) {
    device *d = f->d;
    int64_t pool_bytes = f->n_pages * f->page_bytes, stride = round_up(f->c->context, 4);
    int64_t score_bytes = MAX_ROWS * stride * (int64_t)sizeof(float);
    for (way *w = f->ways; w < f->ways + N_WAYS; w++) {
        w->on_host = (results){
            host_room(d, pool_bytes),
            {host_room(d, score_bytes), stride},
            {TOP_K, .counts = host_room(d, COUNT_BYTES), .keys = host_room(d, (int64_t)COUNT_BYTES * TOP_K)}};
        for (int64_t page = 0; w == f->ways && page < f->n_pages; page++)
            fill_page(w->on_host.pool + page * f->page_bytes, f->c->cache_type, (uint64_t)page);
        w->on_device = (results){to_device(d, f->ways->on_host.pool, pool_bytes),
                                 {(float *)poisoned_pool(d, score_bytes), stride},
                                 new_selection(d, MAX_ROWS, TOP_K)};
    }
}

activation *random_inputs(device *d, uint64_t seed, rows_kind kind, int32_t width, float mean, float spread) {
    float *values = random_floats(seed * RANK + (uint64_t)width, (int64_t)MAX_ROWS * width, mean, spread);
    activation *rows = new_rows(d, kind, MAX_ROWS, width, values);
    free(values);
    return rows;
}

static void make_inputs(fixture *f, const matrix *query_up) {
    device *d = f->d;
    for (uint64_t i = 0; i < N_INPUTS; i++)
        f->inputs[i] =
            (index_inputs){.low_query = random_inputs(d, i, ROWS_INPUT, RANK, 0, 1),
                           .query_up = query_up,
                           .queries = new_rows(d, ROWS_PRODUCT, MAX_ROWS, f->layer.n_heads * DIM, NULL),
                           .keys = random_inputs(d, i, ROWS_PRODUCT, DIM, 0.2f, 1),
                           .head_weights = random_inputs(d, i, ROWS_PRODUCT, f->layer.n_heads,
                                                         f->c->head_weight, f->c->weight_spread)};
}

device_options fixture_options(const index_case *c) {
    return (device_options){.max_rows = MAX_ROWS, .max_seqs = MAX_ROWS, .max_context = c->context};
}

fixture new_fixture(device *d, const index_case *c) {
    fixture f = {.c = c, .d = d, .n_pages = c->n_old_pages + MAX_ROWS * OWN_PAGES};
    f.layer = (index_layer){.n_heads = HEADS - c->n_missing_heads,
                            .head_dim = DIM,
                            .rotary_dim = 64,
                            .key_weight = floats_on(d, 1, DIM, 1, 0.5f),
                            .key_bias = floats_on(d, 2, DIM, 0, 0.5f),
                            .eps = 1e-6f,
                            .inv_freq = floats_on(d, 3, 32, 0.5f, 0.5f),
                            .rotary_scale = 1,
                            .cache_type = c->cache_type};
    kaon_error err;
    const matrix *query_up = d->ops->load_matrix(
        d, &(matrix_part){.type = c->matrix_type, .rows = f.layer.n_heads * DIM}, 1, RANK, &err);
    if (!query_up || !d->ops->prepare_index(d, &f.layer, &err) ||
        !d->ops->admits_index(d, &f.layer, query_up, TOP_K, &err))
        fail_msg("%s", err.message);
    f.page_bytes = round_up_i64(index_page_bytes(DIM, dtype_bytes(c->cache_type)), CACHE_ALIGNMENT);
    f.table_size = ceil_div(c->context, PAGE_TOKENS);
    f.tables = calloc((size_t)f.table_size * MAX_ROWS, sizeof *f.tables);
    make_ways(&f);
    make_inputs(&f, query_up);
    return f;
}

step_seq place_decode(const fixture *f, int32_t index, int32_t n_rows, int32_t end, int32_t first_page,
                      int32_t page_step) {
    step_seq seq = {.seat = index,
                    .n_rows = n_rows,
                    .position = end - n_rows,
                    .pages_at = index * f->table_size,
                    .tokens_at = -1};
    int32_t *table = f->tables + seq.pages_at, first_own = seq.position / PAGE_TOKENS;
    for (int32_t page = 0; page < ceil_div(end, PAGE_TOKENS); page++)
        table[page] = page < first_own ? (first_page + page * page_step) % f->c->n_old_pages
                                       : f->c->n_old_pages + index * OWN_PAGES + page - first_own;
    return seq;
}

int32_t plan_decodes(step_seq *seqs, const fixture *f, int32_t n_rows, int32_t seq_rows) {
    int32_t n_seqs = 0;
    for (int32_t row = 0; row < n_rows; row += seq_rows, n_seqs++) {
        uint64_t draw = mix64((uint64_t)n_rows * MAX_ROWS + (uint64_t)row);
        int32_t own_rows = min_int(seq_rows, n_rows - row), end = f->c->context - 13 * n_seqs;
        if (f->c->is_ragged)
            end = draw % 3 ? max_int(end >> (draw >> 8) % 12, own_rows) : min_int(TOP_K + 2, end);
        seqs[n_seqs] = place_decode(f, n_seqs, own_rows, end, row, 2 * n_seqs + 1);
        if (f->c->is_ragged && draw % 5 == 0)
            seqs[n_seqs].seat = -1;
    }
    return n_seqs;
}

batch make_batch(const fixture *f, step_seq *seqs, int32_t n_seqs) {
    batch b = harness_batch(f->d, seqs, n_seqs, f->tables, n_seqs * f->table_size);
    b.pool = f->ways[AT_ONCE].on_device.pool;
    b.page_bytes = f->page_bytes;
    b.n_pages = f->n_pages;
    return b;
}

void fetch_results(const fixture *f, const way *w, int64_t pool_start, int32_t n_rows) {
    device *d = f->d;
    const results *from = &w->on_device, *to = &w->on_host;
    d->ops->copy(d, to->pool + pool_start, from->pool + pool_start, f->n_pages * f->page_bytes - pool_start);
    d->ops->copy(d, to->scores.values, from->scores.values,
                 n_rows * to->scores.stride * (int64_t)sizeof(float));
    d->ops->copy(d, to->chosen.counts, from->chosen.counts, COUNT_BYTES);
    d->ops->copy(d, to->chosen.keys, from->chosen.keys, (int64_t)COUNT_BYTES * TOP_K);
}

void assert_same(const void *separate, const void *at_once, int64_t bytes, const char *what, int32_t n_rows) {
    const char *want = separate, *got = at_once;
    if (memcmp(want, got, (size_t)bytes) == 0)
        return;
    int64_t at = 0;
    while (want[at] == got[at])
        at++;
    fail_msg("with %d rows, %s differ at byte %lld", n_rows, what, (long long)at);
}
