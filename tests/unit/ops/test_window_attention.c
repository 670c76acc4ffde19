/* window_attention, write_window and cut_stretches: against FP64, and on the CPU the same bits however a text
 * is run. */
#include "host_twin.h"
#include "window_rig.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

static void attends_by_definition_however_a_text_is_run(void **state) {
    (void)state;
    static const window_case cases[] = {
        {3, 512, 32, 64, 24, PACKED_FP8, PACKED_FP4_FINELY, true},
        {3, 96, 128, 32, 100, PACKED_F32, PACKED_F32, false},
        {70, 32, 5, 8, 3, PACKED_FP8, PACKED_FP4, false}, /* more heads than a task takes */
        {3, 64, 64, 64, 0, PACKED_F32, PACKED_F32, true},
        {4, 32, 1, 0, 2, PACKED_FP4, PACKED_FP8, true},
        {3, 64, 9, 2, 0, PACKED_FP4_FINELY, PACKED_F32, false},
    };
    for (int i = 0; i < COUNT_OF(cases); i++) {
        window_rig r = {.reference = window_reference_for(&cases[i])};
        play_window(&r, 10 + i, (way_to_run){.longest_chunk = TEXT_LENGTH, .threads = 1});
        play_window(&r, 20 + i, (way_to_run){.longest_chunk = 50, .threads = 2});
        /* With more threads than rows, a row's heads are parted. */
        play_window(&r, 30 + i, (way_to_run){.longest_chunk = 5, .threads = cases[i].n_heads > 16 ? 12 : 1});
        release_window(&r);
    }
}

static const window_case small_cases[] = {
    {3, 64, 8, 16, 6, PACKED_FP8, PACKED_FP4_FINELY, true},
    {3, 32, 13, 32, 0, PACKED_F32, PACKED_F32, false},
};

static void stretches_of_a_window_leave_exact_rings(void **state) {
    (void)state;
    for (int i = 0; i < COUNT_OF(small_cases); i++) {
        int32_t window = small_cases[i].window;
        window_rig r = {.reference = window_reference_for(&small_cases[i])};
        play_window(&r, 40 + i, (way_to_run){.longest_chunk = TEXT_LENGTH, .threads = 1});
        play_window(&r, 50 + i, (way_to_run){TEXT_LENGTH, .threads = 2, .tail = 2 * window});
        play_window(&r, 60 + i,
                    (way_to_run){.longest_chunk = 60, .threads = 1, .tail = window, .drafts = true});
        assert_true(r.n_cut_rows > 0 && r.n_rows_after_zeros == 0);
        release_window(&r);
    }
}

static void shorter_stretches_leave_zeros_for_what_they_lack(void **state) {
    (void)state;
    for (int i = 0; i < COUNT_OF(small_cases); i++) {
        window_rig r = {.reference = window_reference_for(&small_cases[i])};
        play_window(&r, 70 + i, (way_to_run){.longest_chunk = 40, .threads = 2, .tail = 3, .drafts = true});
        assert_true(r.n_rows_after_zeros > 0);
        release_window(&r);
    }
}

static void a_block_sees_the_window_before_it_and_all_its_rows(void **state) {
    (void)state;
    for (int i = 0; i < COUNT_OF(small_cases); i++) {
        window_rig r = {.reference = window_reference_for(&small_cases[i])};
        play_window(&r, 80 + i, (way_to_run){.longest_chunk = 7, .threads = 2, .drafts = true});
        assert_true(r.n_block_rows > 0);
        release_window(&r);
    }
}

static void cuda_attends_by_definition(void **state) {
    const window_case *c = *state;
    window_rig r = {.reference = window_reference_for(c)};
    play_window(&r, 10, (way_to_run){.longest_chunk = TEXT_LENGTH});
    play_window(&r, 20, (way_to_run){.longest_chunk = 40, .drafts = true});
    assert_true(r.n_block_rows > 0);
    release_window(&r);
}

static void cuda_attends_in_stretches(void **state) {
    const window_case *c = *state;
    window_rig r = {.reference = window_reference_for(c)};
    play_window(&r, 50, (way_to_run){.longest_chunk = TEXT_LENGTH, .tail = c->window});
    assert_true(r.n_cut_rows > 0 && r.n_rows_after_zeros == 0);
    play_window(&r, 70, (way_to_run){.longest_chunk = 40, .tail = 3, .drafts = true});
    assert_true(r.n_rows_after_zeros > 0);
    release_window(&r);
}

enum { KEY_WIDTH = 512, N_KEYS = 64, KEY_BYTES = KEY_WIDTH + KEY_WIDTH / PACKED_GROUP };

/* BF16 values. Groups lie from far below the least scale to far above 448, and many values are ties. */
static float *awkward_keys(void) {
    static const float tops[] = {1, 1.75f, 1.7578125f, 1.7421875f, 1.9921875f};
    float *keys = random_floats(1, (int64_t)N_KEYS * KEY_WIDTH, 0, 1);
    for (int i = 0; i < N_KEYS * KEY_WIDTH; i++) {
        int group = i / PACKED_GROUP;
        float value = i % PACKED_GROUP == group % PACKED_GROUP ? tops[group % COUNT_OF(tops)]
                                                               : ldexpf(keys[i], -(i % 19));
        keys[i] = ldexpf(value, group % 67 - 40) * (group % 101 ? 1.0f : 0.0f);
    }
    round_to_bf16(keys, N_KEYS * KEY_WIDTH);
    keys[100] = NAN;
    keys[200] = -INFINITY;
    return keys;
}

/* The codes under a scale of NaN mean nothing. */
static void clear_spoiled_codes(uint8_t *row) {
    for (size_t group = 0; group < KEY_WIDTH / PACKED_GROUP; group++)
        if (row[KEY_WIDTH + group] == 0xff)
            memset(row + group * PACKED_GROUP, 0, PACKED_GROUP);
}

/* The norm of a row of ones is its weight. */
static void a_ring_holds_the_bytes_of_pack_row(void **state) {
    (void)state;
    device *d = harness_open_with((device_options){.max_rows = 1, .rounds_as_trained = true});
    float *keys = awkward_keys(), *ones = random_floats(0, KEY_WIDTH, 1, 0);
    column_run in = {new_rows(d, ROWS_PRODUCT, 1, KEY_WIDTH, ones), 0, KEY_WIDTH};
    batch b = harness_batch(d, &(step_seq){.n_rows = 1, .tokens_at = -1}, 1, NULL, 0);
    b.pool = poisoned_pool(d, KEY_BYTES);
    window_layer layer = {
        .n_heads = 1, .width = KEY_WIDTH, .window = 1, .packing = PACKED_FP8, .n_ring_rows = 1};
    kaon_error err;
    assert_true(d->ops->prepare_window(d, &layer, &err));
    for (const float *key = keys; key < keys + (int64_t)N_KEYS * KEY_WIDTH; key += KEY_WIDTH) {
        uint8_t got[KEY_BYTES], want[KEY_BYTES];
        layer.key_norm.weight = to_device(d, key, KEY_WIDTH * sizeof *key);
        d->ops->write_window(d, &in, NULL, &layer, &b);
        from_device(d, got, b.pool, KEY_BYTES);
        pack_row(want, key, PACKED_FP8, KEY_WIDTH);
        clear_spoiled_codes(got);
        clear_spoiled_codes(want);
        assert_memory_equal(got, want, KEY_BYTES);
    }
    free(keys);
    free(ones);
    d->ops->close(d);
}

typedef struct {
    window_layer layer;
    const char *words;
} refusal;

static const pooled_layer narrow = {.width = 32}, unrounded = {.width = 512};

static void expect_refusals(const refusal *cases, int n_cases) {
    device *d = harness_open_with((device_options){.max_rows = 1, .rounds_as_trained = true});
    kaon_error err;
    for (int i = 0; i < n_cases; i++)
        expect_refusal(d->ops->prepare_window(d, &cases[i].layer, &err), &err, cases[i].words);
    d->ops->close(d);
}

static void cuda_refuses_shapes_that_it_cannot_run(void **state) {
    (void)state;
    static const refusal cases[] = {
        {{1, 256, 4, .n_ring_rows = 4}, "heads have 256 dimensions"},
        {{1, 512, 4, .n_ring_rows = 4, .rotation.dim = 66}, "up to 64"},
        {{65, 512, 4, .n_ring_rows = 4}, "has 65 heads"},
        {{1, 512, 5, .n_ring_rows = 4}, "4 rows, not 5"},
        {{1, 512, 4, .n_ring_rows = 4, .pooled = &narrow}, "pooled rows have 32"},
        {{1, 512, 4, .n_ring_rows = 4, .packing = PACKED_F32}, "only with the roundings"},
        {{1, 512, 4, .n_ring_rows = 4, .packing = PACKED_FP8, .pooled = &unrounded},
         "only with the roundings"},
    };
    expect_refusals(cases, COUNT_OF(cases));
}

static void refuses_shapes_that_it_cannot_run(void **state) {
    (void)state;
    static const refusal cases[] = {
        {{.n_heads = 1, .width = 40, .window = 4, .n_ring_rows = 4}, "heads have 40 dimensions"},
        {{.n_heads = 1, .width = 32, .window = 4, .n_ring_rows = 4, .rotation.dim = -2}, "have -2 rotary"},
        {{.n_heads = 1, .width = 1024, .window = 4, .n_ring_rows = 4, .rotation.dim = 514}, "up to 512"},
        {{.n_heads = 0, .width = 32, .window = 4, .n_ring_rows = 4}, "at least one head"},
        {{.n_heads = 1, .width = 32, .window = 0, .n_ring_rows = 4}, "4 rows, not 0"},
        {{.n_heads = 1, .width = 32, .window = 5, .n_ring_rows = 4}, "4 rows, not 5"},
        {{.n_heads = 1, .width = 64, .window = 4, .n_ring_rows = 4, .pooled = &narrow},
         "pooled rows have 32"},
    };
    expect_refusals(cases, COUNT_OF(cases));
}

#define GPU_CASE(test, n_heads, window, rotary_dim, top_k)                                                   \
    {                                                                                                        \
#test "_" #n_heads "_" #window "_" #top_k, test, .initial_state = &(window_case) {                   \
            n_heads, 512, window, rotary_dim, top_k, PACKED_FP8, PACKED_FP4_FINELY, true                     \
        }                                                                                                    \
    }

static int test_gpu(void) {
    const struct CMUnitTest tests[] = {
        GPU_CASE(cuda_attends_by_definition, 64, 128, 64, 512),
        GPU_CASE(cuda_attends_by_definition, 64, 128, 64, 0),
        GPU_CASE(cuda_attends_by_definition, 32, 128, 64, 512),
        GPU_CASE(cuda_attends_by_definition, 16, 128, 64, 512),
        GPU_CASE(cuda_attends_by_definition, 8, 128, 64, 512),
        GPU_CASE(cuda_attends_by_definition, 4, 32, 64, 24),
        GPU_CASE(cuda_attends_by_definition, 53, 3, 18, 70),
        GPU_CASE(cuda_attends_in_stretches, 64, 45, 64, 100),
        GPU_CASE(cuda_attends_in_stretches, 4, 32, 64, 24),
        cmocka_unit_test(a_ring_holds_the_bytes_of_pack_row),
        cmocka_unit_test(cuda_refuses_shapes_that_it_cannot_run),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}

int main(int argc, char **argv) {
    harness_init(argc, argv);
    if (tests_a_gpu())
        return test_gpu();
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(attends_by_definition_however_a_text_is_run),
        cmocka_unit_test(stretches_of_a_window_leave_exact_rings),
        cmocka_unit_test(shorter_stretches_leave_zeros_for_what_they_lack),
        cmocka_unit_test(a_block_sees_the_window_before_it_and_all_its_rows),
        cmocka_unit_test(a_ring_holds_the_bytes_of_pack_row),
        cmocka_unit_test(refuses_shapes_that_it_cannot_run),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
