/* drive_sublayers FOLDER DEVICE DTYPE OUTPUT_FILE BLOCK INPUT_FILE TOKEN...
 * Prefills the tokens in a model with hyper-connections. For each block, attention and experts in turn, it
 * writes as raw FP32 the block's results and then the streams with them added. Block number BLOCK, unless
 * that is -1, reads the raw FP32 rows of INPUT_FILE in place of the streams. */
#include "stepping.h"

enum { FIRST_TOKEN_ARG = 7 };

static const device_ops *real_ops;
static buffer written, input;
static int32_t blocks_until_input;

static void add_to_streams(device *d, const residual_streams *s, activation *update, int32_t n_rows) {
    real_ops->add_to_streams(d, s, update, n_rows);
    append_rows(&written, d, update, n_rows);
    append_rows(&written, d, s->values, n_rows);
}

static void read_streams(device *d, activation *out, unsigned feeds, const residual_streams *s,
                         activation *update, const stream_site *site, int32_t n_rows) {
    if (update)
        add_to_streams(d, s, update, n_rows);
    real_ops->read_streams(d, out, feeds, s, NULL, site, n_rows);
    if (blocks_until_input-- == 0 && input.len == sizeof(float) * (size_t)n_rows * (size_t)out->width)
        real_ops->write_rows(d, out, (const float *)input.data, n_rows);
}

static bool prefill(model_runner *r, char **tokens, int32_t n_tokens, kaon_error *err) {
    static device_ops watched;
    real_ops = r->device->ops;
    watched = *real_ops;
    watched.add_to_streams = add_to_streams;
    watched.read_streams = read_streams;
    r->device->ops = &watched;
    plan_words words = new_words(r);
    for (int i = 0; i <= n_tokens; i++)
        words.tokens[i] = i < n_tokens ? number(tokens[i]) : NO_TOKEN;
    step_result result;
    return run_step(r, &result, chunk_at(0, n_tokens, 1), &words, err);
}

int main(int argc, char **argv) {
    if (argc <= FIRST_TOKEN_ARG || argc > FIRST_TOKEN_ARG + MAX_TOKENS)
        return EXIT_FAILURE;
    kaon_options options;
    kaon_options_init(&options);
    options.device = argv[2];
    options.dtype = argv[3];
    options.prefill_tail = "off";
    options.max_num_seqs = options.threads = 1;
    blocks_until_input = number(argv[5]);
    kaon_error err;
    bool has_input = blocks_until_input < 0 || file_read(&input, argv[6], &err);
    model_runner *r = has_input ? open_runner(&options, argv[1], &err) : NULL;
    bool ok = r && prefill(r, argv + FIRST_TOKEN_ARG, argc - FIRST_TOKEN_ARG, &err);
    buffer_free(&input);
    return finish(ok, r, &written, argv[4], &err);
}
