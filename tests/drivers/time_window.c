/* Times one layer's window_attention and write_window on a GPU, at DeepSeek-V4.1's shape, with random rows.
 *
 * usage: drive_time_window CASE...
 *
 * A case is heads=HEADS,SEQUENCESxROWS, such as heads=64,16x6. Over 8 rows are a prefill. With `window` in
 * place of `heads` the layer has no pooled rows. Every row has a whole window, and a whole list if it has
 * one.
 *
 * The products of a few rows load their weights while the attention runs. So up to 64 rows it is also timed
 * between the two that a layer has there, by what it adds to them. */
#include "timing.h"

/* A decode goes round several layers, so that none finds its keys in the L2 cache of a large batch. */
enum { WIDTH = 512, ROTARY = 64, WINDOW = 128, TOP_K = 512, CONTEXT_PAGES = 64, MAX_LAYERS = 16 };
enum { QUERY_RANK = 1280, GROUP_HEADS = 8, GROUP_RANK = 1024, FEW_ROWS = 64, WEIGHT_COPIES = 4 };

typedef struct {
    int32_t n_heads, seq_rows, n_layers;
    device *d;
    window_layer layers[MAX_LAYERS];
    pooled_layer pooled[MAX_LAYERS];
    activation *low_query, *keys, *queries, *out, *low_out;
    const matrix *query_up[WEIGHT_COPIES], *out_down[WEIGHT_COPIES];
    selection chosen;
    batch b;
} bench;

static bool is_prefill(const bench *t) {
    return t->seq_rows > MAX_DECODE_ROWS;
}

static const float *random_weights(device *d, int32_t count) {
    return upload(d, random_values(count), count * (int64_t)sizeof(float));
}

/* Slots are pages, and the rings lie over the pooled rows of other pages than the lists name. */
static bool make_layers(bench *t, kaon_error *err) {
    window_layer layer = {t->n_heads,
                          WIDTH,
                          WINDOW,
                          .key_norm = {random_weights(t->d, WIDTH), 1e-6f},
                          .rotation = {ROTARY, random_weights(t->d, ROTARY / 2)},
                          .sinks = random_weights(t->d, t->n_heads),
                          .packing = PACKED_FP8,
                          .n_ring_rows = WINDOW + MAX_DRAFTS};
    int64_t ring_bytes =
        round_up_i64((int64_t)layer.n_ring_rows * packed_row_bytes(PACKED_FP8, WIDTH), CACHE_ALIGNMENT);
    for (int i = 0; i < t->n_layers; i++, layer.ring_offset += ring_bytes) {
        t->pooled[i] =
            (pooled_layer){1, WIDTH, .packing = PACKED_FP4_FINELY, .page_offset = layer.ring_offset};
        layer.pooled = t->chosen.top_k ? &t->pooled[i] : NULL;
        t->layers[i] = layer;
        if (!t->d->ops->prepare_window(t->d, &layer, err))
            return false;
    }
    t->b.page_bytes = layer.ring_offset;
    return t->d->ops->finish_loading(t->d, err);
}

/* Pages are all alike: full of packed keys in a slot, and of pooled rows elsewhere. */
static void fill_pages(const bench *t, int32_t first, int32_t count, row_packing packing) {
    int64_t page_bytes = t->b.page_bytes, layer_bytes = page_bytes / t->n_layers;
    int32_t row_bytes = packed_row_bytes(packing, WIDTH);
    int64_t n_rows = layer_bytes / row_bytes;
    float *values = random_values(n_rows * WIDTH);
    char *rows = xcalloc(1, (size_t)layer_bytes), *pages = t->b.pool + first * page_bytes;
    for (int64_t i = 0; i < n_rows; i++)
        pack_row(rows + i * row_bytes, values + i * WIDTH, packing, WIDTH);
    t->d->ops->copy(t->d, pages, rows, layer_bytes);
    for (int64_t filled = layer_bytes; filled < count * page_bytes; filled *= 2)
        t->d->ops->copy(t->d, pages + filled, pages, min_i64(filled, count * page_bytes - filled));
    free(values);
    free(rows);
}

static void make_batch(bench *t) {
    batch *b = &t->b;
    int32_t first_position = CONTEXT_PAGES * PAGE_TOKENS;
    b->n_decodes = is_prefill(t) ? 0 : b->n_seqs, b->decode_rows = is_prefill(t) ? 1 : t->seq_rows;
    step_seq *seqs = xcalloc((size_t)b->n_seqs, sizeof *seqs);
    int32_t *positions = xcalloc(2 * (size_t)b->n_rows, sizeof *positions), *row_seqs = positions + b->n_rows;
    for (int i = 0; i < b->n_seqs; i++)
        seqs[i] = (step_seq){i, i, i * t->seq_rows, t->seq_rows, .position = first_position};
    for (int i = 0; i < b->n_rows; i++)
        positions[i] = first_position + i % t->seq_rows, row_seqs[i] = i / t->seq_rows;
    b->seqs = upload(t->d, seqs, b->n_seqs * (int64_t)sizeof *seqs);
    b->positions = upload(t->d, positions, b->n_rows * (int64_t)(2 * sizeof *positions));
    b->row_seqs = b->positions + b->n_rows;
    b->n_pages = b->n_seqs * (1 + CONTEXT_PAGES);
    b->pool = reserve(t->d, b->n_pages * b->page_bytes);
    fill_pages(t, 0, b->n_seqs, PACKED_FP8);
    fill_pages(t, b->n_seqs, b->n_seqs * CONTEXT_PAGES, PACKED_FP4_FINELY);
}

/* Each row takes a random one of every `spread` pooled rows. */
static void choose_rows(bench *t) {
    int32_t n_rows = t->b.n_rows, spread = CONTEXT_PAGES * PAGE_TOKENS / TOP_K;
    int64_t n_words = (int64_t)n_rows * (1 + TOP_K);
    int32_t *counts = xcalloc((size_t)n_words, sizeof *counts), *list = counts + n_rows;
    for (int32_t row = 0; row < n_rows; row++) {
        int32_t first = (t->b.n_seqs + row / t->seq_rows * CONTEXT_PAGES) * PAGE_TOKENS;
        counts[row] = TOP_K;
        for (int32_t i = 0; i < TOP_K; i++, list++)
            *list = first + i * spread + (int32_t)(mix64((uint64_t)(list - counts)) % (uint64_t)spread);
    }
    t->chosen.counts = upload(t->d, counts, n_words * (int64_t)sizeof *counts);
    t->chosen.keys = t->chosen.counts + n_rows;
}

static const matrix *random_matrix(device *d, int32_t rows, int32_t cols, kaon_error *err) {
    return d->ops->load_matrix(d, &(matrix_part){DT_FP8, rows, .has_small_blocks = true}, 1, cols, err);
}

static bool make_products(bench *t, kaon_error *err) {
    int32_t low_width = t->n_heads / GROUP_HEADS * GROUP_RANK;
    t->low_query = t->d->ops->new_activation(t->d, ROWS_INPUT, t->b.n_rows, QUERY_RANK);
    t->low_out = t->d->ops->new_activation(t->d, ROWS_PRODUCT, t->b.n_rows, low_width);
    if (!t->low_query || !t->low_out)
        return refuse(err, "the GPU has no room for this case");
    float *values = random_values((int64_t)t->b.n_rows * QUERY_RANK);
    t->d->ops->write_rows(t->d, t->low_query, values, t->b.n_rows);
    free(values);
    for (int i = 0; i < WEIGHT_COPIES; i++) {
        t->query_up[i] = random_matrix(t->d, t->n_heads * WIDTH, QUERY_RANK, err);
        t->out_down[i] = random_matrix(t->d, low_width, GROUP_HEADS * WIDTH, err);
        if (!t->query_up[i] || !t->out_down[i])
            return false;
    }
    return true;
}

static bool prepare(bench *t, kaon_error *err) {
    t->queries = random_product(t->d, t->b.n_rows, t->n_heads * WIDTH, err);
    t->keys = random_product(t->d, t->b.n_rows, WIDTH, err);
    t->out = t->d->ops->new_activation(t->d, ROWS_INPUT, t->b.n_rows, t->n_heads * WIDTH);
    if (!t->queries || !t->keys || !t->out)
        return refuse(err, "the GPU has no room for this case");
    if ((t->b.n_rows <= FEW_ROWS && !make_products(t, err)) || !make_layers(t, err))
        return false;
    make_batch(t);
    choose_rows(t);
    return true;
}

enum { ATTENTION = 1, PRODUCTS = 2 };

static timed_graph capture(const bench *t, unsigned work) {
    device *d = t->d;
    column_run keys = {t->keys, 0, WIDTH};
    d->ops->begin_capture(d);
    for (int i = 0; i < t->n_layers; i++) {
        const window_layer *layer = &t->layers[i];
        if (work & PRODUCTS)
            d->ops->linear(d, t->queries, t->low_query, t->query_up[i % WEIGHT_COPIES], t->b.n_rows);
        if (work & ATTENTION) {
            d->ops->window_attention(d, t->out, FEED_FP8_GROUP, t->queries, &keys,
                                     layer->pooled ? &t->chosen : NULL, NULL, layer, &t->b);
            d->ops->write_window(d, &keys, NULL, layer, &t->b);
        }
        if (work & PRODUCTS)
            d->ops->linear_groups(d, t->low_out, t->out, t->out_down[i % WEIGHT_COPIES], t->b.n_rows);
    }
    return (timed_graph){d->ops->end_capture(d), t->n_layers, 8};
}

static bool print_added_time(const bench *t, kaon_error *err) {
    double with, without;
    if (!time_call(t->d, capture(t, ATTENTION | PRODUCTS), &with, err) ||
        !time_call(t->d, capture(t, PRODUCTS), &without, err))
        return false;
    printf(" adds %.1f us to the products' %.1f;", (with - without) * 1e6, without * 1e6);
    return true;
}

static bool measure(const bench *t, const char *name, kaon_error *err) {
    timed_graph alone = capture(t, ATTENTION);
    double seconds, flops = 4.0 * t->b.n_rows * t->n_heads * (WINDOW + t->chosen.top_k) * WIDTH;
    if (!time_call(t->d, alone, &seconds, err))
        return false;
    printf("%-20s %8.1f us, %3.0f TFLOP/s;", name, seconds * 1e6, flops / seconds * 1e-12);
    return (t->b.n_rows > FEW_ROWS || print_added_time(t, err)) && print_kernels(t->d, alone, err);
}

static bool read_case(bench *t, const char *given, kaon_error *err) {
    const char *text = given + strcspn(given, "=");
    t->chosen.top_k = is_named("heads", given, text) ? TOP_K : 0;
    bool is_known = t->chosen.top_k || is_named("window", given, text);
    t->n_heads = read_count(&text, '=');
    t->b.n_seqs = read_count(&text, ',');
    t->seq_rows = read_count(&text, 'x');
    if (!is_known || !t->n_heads || t->n_heads > 128 || t->n_heads % GROUP_HEADS || !t->b.n_seqs ||
        !t->seq_rows || *text || (int64_t)t->b.n_seqs * t->seq_rows > 1 << 14)
        return refuse(err, "'%s' is no case like heads=64,16x6 or window=8,1x4096", given);
    t->b.n_rows = t->b.n_seqs * t->seq_rows;
    t->n_layers = is_prefill(t) ? 1 : MAX_LAYERS;
    return true;
}

static bool time_case(const char *given, kaon_error *err) {
    bench t = {0};
    if (!read_case(&t, given, err))
        return false;
    device_options options = {.max_rows = t.b.n_rows, .max_seqs = t.b.n_seqs, .rounds_as_trained = true};
    t.d = device_open(DEVICE_CUDA, &options, err);
    bool ok = t.d && prepare(&t, err) && measure(&t, given, err);
    if (t.d)
        t.d->ops->close(t.d);
    return ok;
}

int main(int argc, char **argv) {
    return time_cases(argc, argv, time_case, "usage: drive_time_window heads=HEADS,SEQUENCESxROWS...");
}
