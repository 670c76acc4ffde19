/* pool_rows and write_pooled_keys: against FP64, and the same bits however a text is run. */
#include "host_twin.h"
#include "step_script.h"
#include "turned_reference.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

typedef struct {
    int32_t ratio, width, key_width, rotary_dim;
    row_packing packing, key_packing;
    bool rounds_as_trained;
    float gate_spread;
} pooling_case;

typedef struct {
    const pooling_case *c;
    float *inputs, *key_inputs; /* by text */
    first_results results;
    device *d;
    pooled_layer layer, device_layer; /* the first is in the host's memory */
    char *device_pool;                /* a GPU's copy */
    activation *in, *keys, *latents, *spare;
} pooling_rig;

static int32_t input_width(const pooling_case *c) {
    return c->ratio == 1 ? c->width : 2 * c->width;
}

static exact_row pooled_by_definition(const pooling_case *c, const float *inputs) {
    exact_row row = exact_row_of(inputs, c->width, c->rounds_as_trained);
    for (int32_t i = 0; c->ratio > 1 && i < c->width; i++) {
        double sum = 0, size = 0, total = 0;
        for (const float *in = inputs + i; in < inputs + c->ratio * 2 * c->width; in += 2 * c->width) {
            double weight = exp((double)in[c->width]);
            sum += weight * *in;
            size += weight * fabsf(*in);
            total += weight;
        }
        row.values[i] = sum / total;
        /* A weight errs by the rounding of its exponent. The sums and the division add theirs. */
        row.doubts[i] = (4 * c->gate_spread + c->ratio + 6) * 0x1p-24 * size / total;
    }
    exact_round(&row);
    return row;
}

typedef struct {
    float latent[MAX_EXACT_WIDTH], row[MAX_EXACT_WIDTH], key[MAX_EXACT_WIDTH];
} pooled_result;

static void judge_group(const pooling_rig *r, const pooled_result *got, int32_t text, int32_t last) {
    const pooled_layer *layer = &r->layer;
    int32_t first = last + 1 - layer->ratio, start = text * TEXT_LENGTH;
    exact_row want = pooled_by_definition(r->c, r->inputs + (start + first) * input_width(r->c));
    exact_norm(&want, &layer->norm);
    judge_row(got->latent, &want, "the latent", last);
    exact_turn(&want, &layer->rotation, first);
    exact_pack(&want, layer->packing);
    judge_row(got->row, &want, "the pooled row", last);

    const float *key = r->key_inputs + (start + last) * layer->key_width;
    want = exact_row_of(key, layer->key_width, r->c->rounds_as_trained);
    exact_norm(&want, &layer->key_norm);
    exact_turn(&want, &layer->rotation, first);
    exact_pack(&want, layer->key_packing);
    judge_row(got->key, &want, "the index key", last);
}

static void read_cached(pooled_result *out, const pooled_layer *layer, const batch *b, int32_t row) {
    int32_t position = b->positions[row], place = position % PAGE_TOKENS / layer->ratio;
    const char *page =
        b->pool + b->words[b->seqs[b->row_seqs[row]].pages_at + position / PAGE_TOKENS] * b->page_bytes;
    unpack_row(out->row, page + layer->page_offset + place * packed_row_bytes(layer->packing, layer->width),
               layer->packing, layer->width);
    page += layer->key_page_offset + place * packed_row_bytes(layer->key_packing, layer->key_width);
    unpack_row(out->key, page, layer->key_packing, layer->key_width);
}

static void run_ops(pooling_rig *r, const batch *b, unsigned feeds) {
    r->d->ops->pool_rows(r->d, r->latents, feeds, r->in, &r->device_layer, b);
    r->d->ops->write_pooled_keys(r->d, r->keys, &r->device_layer, b);
}

static void run_on_gpu(pooling_rig *r, const batch *b, int32_t n_words) {
    device *d = r->d;
    int64_t bytes = b->n_pages * b->page_bytes;
    if (!r->device_pool)
        r->device_pool = poisoned_pool(d, bytes);
    d->ops->copy(d, r->device_pool, b->pool, bytes);
    batch step = batch_on(d, b, n_words, r->device_pool);
    run_ops(r, &step, FEED_PLAIN | FEED_FP8_GROUP);
    from_device(d, b->pool, r->device_pool, bytes);
    float *want = read_back(d, r->latents, FEED_PLAIN, b->n_rows),
          *got = read_back(d, r->latents, FEED_FP8_GROUP, b->n_rows);
    round_through_packing(want, want, PACKED_FP8, b->n_rows * r->layer.width);
    for (int32_t i = 0; i < b->n_rows * r->layer.width; i++)
        assert_true(got[i] == want[i] || isnan(want[i]));
    free(want);
    free(got);
}

static void run_step(void *context, const batch *b, const int32_t *texts) {
    pooling_rig *r = context;
    device *d = r->d;
    write_text_rows(d, r->in, r->inputs, b, texts);
    write_text_rows(d, r->keys, r->key_inputs, b, texts);
    if (d->kind == DEVICE_CUDA) {
        run_on_gpu(r, b, SCRIPT_SLOTS * TEXT_LENGTH / PAGE_TOKENS);
    } else {
        run_ops(r, b, FEED_PLAIN | FEED_FP8);
        judge_feed(d, r->latents, r->spare, b->n_rows);
    }
    float *latents = read_back(d, r->latents, FEED_PLAIN, b->n_rows);
    for (int32_t row = 0, width = r->layer.width; row < b->n_rows; row++) {
        pooled_result got = {0};
        int32_t position = b->positions[row];
        memcpy(got.latent, latents + row * width, (size_t)width * sizeof *latents);
        if (texts[row] == PADDING || (position + 1) % r->layer.ratio) {
            judge_row(got.latent, &(exact_row){.width = width}, "a row that ends no group", position);
        } else if (texts[row] != SPOILED) {
            read_cached(&got, &r->layer, b, row);
            if (note_result(&r->results, texts[row], position, &got, sizeof got))
                judge_group(r, &got, texts[row], position);
        }
    }
    free(latents);
}

static int64_t page_share(int32_t ratio, row_packing packing, int32_t width) {
    return PAGE_TOKENS / ratio * packed_row_bytes(packing, width);
}

static pooled_layer layer_for(device *d, const pooling_case *c) {
    return (pooled_layer){.ratio = c->ratio,
                          .width = c->width,
                          .key_width = c->key_width,
                          .norm = seeded_norm(d, 1, c->width),
                          .key_norm = seeded_norm(d, 2, c->key_width),
                          .rotation = falling_rotation(d, c->rotary_dim),
                          .packing = c->packing,
                          .key_packing = c->key_packing,
                          .page_offset = 48,
                          .key_page_offset =
                              round_up_i64(64 + page_share(c->ratio, c->packing, c->width), 16),
                          .n_pending_rows = c->ratio == 1 ? 0 : c->ratio - 1 + SCRIPT_DECODE_ROWS,
                          .pending_offset = 80};
}

static void open_rig(pooling_rig *r, device *host, int32_t threads) {
    const pooling_case *c = r->c;
    device *d = r->d = harness_open_with((device_options){.threads = threads,
                                                          .max_rows = SCRIPT_ROWS,
                                                          .quantises_inputs = true,
                                                          .rounds_as_trained = c->rounds_as_trained});
    kaon_error err;
    r->layer = layer_for(host, c);
    r->device_layer = layer_for(d, c);
    r->device_pool = NULL;
    assert_true(d->ops->prepare_pooling(d, &r->device_layer, &err));
    r->in = new_rows(d, ROWS_SCORES, SCRIPT_ROWS, input_width(c), NULL);
    r->keys = new_rows(d, ROWS_SCORES, SCRIPT_ROWS, c->key_width, NULL);
    r->latents = new_rows(d, ROWS_INPUT, SCRIPT_ROWS, c->width, NULL);
    r->spare = new_rows(d, ROWS_INPUT, SCRIPT_ROWS, c->width, NULL);
}

static void play(pooling_rig *r, uint64_t seed, int32_t longest_chunk, int32_t threads) {
    const pooling_case *c = r->c;
    device *host = open_cpu((device_options){.threads = 1});
    open_rig(r, host, threads);
    byte_span ring = {r->layer.pending_offset, r->layer.n_pending_rows * input_width(c) * 4};
    byte_span rows = {r->layer.page_offset, page_share(c->ratio, c->packing, c->width)};
    byte_span keys = {r->layer.key_page_offset, page_share(c->ratio, c->key_packing, c->key_width)};
    play_script(host, &(step_script){seed, longest_chunk, ring, {rows, keys}, run_step, r});
    r->d->ops->close(r->d);
    host->ops->close(host);
}

static void play_cases(const pooling_case *cases, int count) {
    for (int i = 0; i < count; i++) {
        const pooling_case *c = &cases[i];
        int32_t n_inputs = N_TEXTS * TEXT_LENGTH * input_width(c);
        pooling_rig r = {.c = c,
                         .inputs = random_floats(3, n_inputs, 0, 1),
                         .key_inputs = random_floats(4, N_TEXTS * TEXT_LENGTH * c->key_width, 0, 2)};
        for (int32_t k = 0; k < n_inputs; k++)
            r.inputs[k] *= k % input_width(c) < c->width ? 1 : c->gate_spread;
        play(&r, 10 + i, TEXT_LENGTH, 1);
        play(&r, 20 + i, 50, 3);
        play(&r, 30 + i, 5, 2);
        forget_results(&r.results);
        free(r.inputs);
        free(r.key_inputs);
    }
}

static void pools_by_definition_however_a_text_is_run(void **state) {
    (void)state;
    static const pooling_case cases[] = {
        {2, 512, 128, 64, PACKED_FP4_FINELY, PACKED_FP4, true, 3},
        {1, 512, 128, 64, PACKED_FP4_FINELY, PACKED_FP4, true, 0},
        {2, 96, 32, 32, PACKED_F32, PACKED_F32, false, 3},
        {2, 96, 64, 62, PACKED_F32, PACKED_F32, true, 3},
        {1, 32, 64, 0, PACKED_F32, PACKED_FP8, false, 0},
        {4, 64, 96, 16, PACKED_FP8, PACKED_FP4_FINELY, true, 200}, /* e^gate overflows FP32 */
        {PAGE_TOKENS, 32, 32, 2, PACKED_FP4, PACKED_F32, false, 3},
    };
    play_cases(cases, COUNT_OF(cases));
}

typedef struct {
    pooled_layer layer;
    const char *words;
} refused_case;

static void expect_refusals(const refused_case *cases, int count) {
    device *d = harness_open_with((device_options){.max_rows = 1, .rounds_as_trained = true});
    kaon_error err;
    for (int i = 0; i < count; i++)
        expect_refusal(d->ops->prepare_pooling(d, &cases[i].layer, &err), &err, cases[i].words);
    d->ops->close(d);
}

static void refuses_shapes_that_it_cannot_run(void **state) {
    (void)state;
    static const refused_case cases[] = {
        {{.ratio = 0, .width = 32, .key_width = 32}, "cannot pool 0 tokens"},
        {{.ratio = 3, .width = 32, .key_width = 32, .n_pending_rows = 9}, "cannot pool 3 tokens"},
        {{.ratio = 4, .width = 32, .key_width = 32, .n_pending_rows = 3}, "ring of as many rows, and has 3"},
        {{.ratio = 1, .width = 48, .key_width = 32}, "pooled rows have 48 dimensions"},
        {{.ratio = 1, .width = 4096, .key_width = 32}, "pooled rows have 4096 dimensions"},
        {{.ratio = 1, .width = 32, .key_width = 0}, "index keys have 0 dimensions"},
        {{.ratio = 1, .width = 64, .key_width = 32, .rotation.dim = 64}, "index keys have 64 rotary"},
        {{.ratio = 1, .width = 64, .key_width = 32, .rotation.dim = 7}, "pooled rows have 7 rotary"},
    };
    expect_refusals(cases, COUNT_OF(cases));
}

static void cuda_pools_by_definition_however_a_text_is_run(void **state) {
    (void)state;
    static const pooling_case cases[] = {
        {2, 512, 128, 64, PACKED_FP4_FINELY, PACKED_FP4, true, 3},
        {1, 512, 128, 64, PACKED_FP4_FINELY, PACKED_FP4, true, 0},
        {2, 384, 128, 4, PACKED_FP4_FINELY, PACKED_FP4, true, 200}, /* e^gate overflows FP32 */
        {1, 128, 128, 128, PACKED_FP4_FINELY, PACKED_FP4, true, 0},
    };
    play_cases(cases, COUNT_OF(cases));
}

static void expect_packed(const char *got, const float *values, row_packing packing, int32_t width) {
    char want[MAX_EXACT_WIDTH];
    pack_row(want, values, packing, width);
    assert_memory_equal(got, want, (size_t)packed_row_bytes(packing, width));
}

/* With one norm, one input and no turn, both a row and its key are the latent, packed. The norm's weights
 * take it from zero and subnormal sizes to where scales saturate. */
static void cuda_packs_as_pack_row_does(void **state) {
    (void)state;
    enum { WIDTH = 128, PAGE_BYTES = 3 * CACHE_ALIGNMENT };
    static const pooling_case c = {1, WIDTH, WIDTH, 0, PACKED_FP4_FINELY, PACKED_FP4, true, 0};
    device *host = open_cpu((device_options){.threads = 1});
    pooling_rig r = {.c = &c};
    open_rig(&r, host, 1);
    step_seq seq = {.n_rows = PAGE_TOKENS};
    batch b = harness_batch(host, &seq, 1, (int32_t[]){0}, 1);
    b.pool = poisoned_pool(host, b.page_bytes = PAGE_BYTES);
    b.n_pages = 1;
    for (int exponent = -136; exponent < 124; exponent++) {
        float *inputs = random_floats((uint64_t)exponent, PAGE_TOKENS * WIDTH, 0, 1), weights[WIDTH];
        round_through(inputs, DT_BF16, (int64_t)PAGE_TOKENS * WIDTH); /* only pooling would round them */
        for (int i = 0; i < WIDTH; i++) {
            int group = i / PACKED_GROUP;
            weights[i] = ldexpf(1 + (float)group / 4, exponent);
        }
        r.device_layer.norm.weight = r.device_layer.key_norm.weight = to_device(r.d, weights, sizeof weights);
        r.d->ops->write_rows(r.d, r.in, inputs, PAGE_TOKENS);
        r.d->ops->write_rows(r.d, r.keys, inputs, PAGE_TOKENS);
        run_on_gpu(&r, &b, 1);
        float *latents = read_back(r.d, r.latents, FEED_PLAIN, PAGE_TOKENS);
        for (int row = 0; row < PAGE_TOKENS; row++) {
            expect_packed(b.pool + r.layer.page_offset + row * packed_row_bytes(c.packing, WIDTH),
                          latents + row * WIDTH, c.packing, WIDTH);
            expect_packed(b.pool + r.layer.key_page_offset + row * packed_row_bytes(c.key_packing, WIDTH),
                          latents + row * WIDTH, c.key_packing, WIDTH);
        }
        free(latents);
        free(inputs);
    }
    r.d->ops->close(r.d);
    host->ops->close(host);
}

static void cuda_refuses_shapes_that_it_cannot_run(void **state) {
    (void)state;
    static const refused_case cases[] = {
        {{.ratio = 4, .width = 128, .key_width = 128, .n_pending_rows = 9}, "cannot pool 4 tokens"},
        {{.ratio = 2, .width = 128, .key_width = 128, .n_pending_rows = 1}, "ring of 2 rows, and has 1"},
        {{.ratio = 1, .width = 96, .key_width = 128}, "pooled rows have 96 dimensions"},
        {{.ratio = 1, .width = 4096, .key_width = 128}, "pooled rows have 4096 dimensions"},
        {{.ratio = 1, .width = 128, .key_width = 64}, "index keys have 64 dimensions"},
        {{.ratio = 1, .width = 128, .key_width = 128, .rotation.dim = 62}, "have 62 rotary"},
        {{.ratio = 1, .width = 128, .key_width = 128, .packing = PACKED_F32}, "only in FP4"},
    };
    expect_refusals(cases, COUNT_OF(cases));
}

int main(int argc, char **argv) {
    harness_init(argc, argv);
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(pools_by_definition_however_a_text_is_run),
        cmocka_unit_test(refuses_shapes_that_it_cannot_run),
    };
    const struct CMUnitTest gpu_tests[] = {
        cmocka_unit_test(cuda_pools_by_definition_however_a_text_is_run),
        cmocka_unit_test(cuda_packs_as_pack_row_does),
        cmocka_unit_test(cuda_refuses_shapes_that_it_cannot_run),
    };
    return tests_a_gpu() ? cmocka_run_group_tests(gpu_tests, NULL, NULL)
                         : cmocka_run_group_tests(tests, NULL, NULL);
}
