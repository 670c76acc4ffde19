/* drive_dspark_block FOLDER DRAFT_FOLDER DTYPE N_DRAFTS CHUNK OUTPUT_FILE TOKEN...
 * Prefills all tokens but the last, which the target is made to pick. Writes the block that is then drafted,
 * as raw FP32: its logits, its logits without the Markov head's, its tokens and their confidences. */
#include "base/file.h"
#include "base/log.h"
#include "base/memory.h"
#include "engine/model_runner.h"

enum { MAX_TOKENS = 256, N_PAGES = MAX_TOKENS / PAGE_TOKENS + 1, FIRST_TOKEN_ARG = 7 };

typedef struct {
    int32_t pages[N_PAGES], tokens[MAX_TOKENS];
    kaon_logit_bias last;
} plan_words;

static const device_ops *real_ops;
static buffer written;

static void write_rows(device *d, activation *logits, int32_t n_rows) {
    size_t bytes = sizeof(float) * (size_t)n_rows * (size_t)logits->width;
    float *values = xmalloc(bytes);
    d->ops->read_rows(d, values, logits, FEED_PLAIN, n_rows);
    buffer_append(&written, values, bytes);
    free(values);
}

static void watch_argmax(device *d, int32_t *tokens, activation *logits, int32_t n_rows) {
    write_rows(d, logits, n_rows);
    real_ops->argmax(d, tokens, logits, n_rows);
}

static int32_t number(const char *word) {
    return (int32_t)strtol(word, NULL, 10);
}

static bool prefill(runner *r, step_result *result, char **tokens, int32_t n_rows, int32_t chunk,
                    kaon_error *err) {
    plan_words words = {.last = {number(tokens[n_rows]), 1000}};
    for (int i = 0; i < N_PAGES; i++)
        words.pages[i] = r->limits.n_pages - 1 - i;
    for (int i = 0; i <= n_rows; i++)
        words.tokens[i] = i < n_rows ? number(tokens[i]) : NO_TOKEN;
    step_seq seq = {.sampling = greedy_sampling};
    seq.sampling.bias_at = N_PAGES + MAX_TOKENS;
    seq.sampling.n_bias = 1;
    for (; seq.position < n_rows; seq.position += chunk) {
        seq.n_rows = min_int(chunk, n_rows - seq.position);
        seq.n_outputs = seq.position + chunk >= n_rows;
        seq.tokens_at = N_PAGES + seq.position;
        r->launch(r, &(step_plan){.n_seqs = 1,
                                  .n_rows = seq.n_rows,
                                  .n_outputs = seq.n_outputs,
                                  .n_words = sizeof words / sizeof(int32_t),
                                  .seqs = &seq,
                                  .words = (int32_t *)&words});
        if (!r->collect(r, result, err))
            return false;
    }
    return true;
}

static bool draft_block(model_runner *r, int argc, char **argv, kaon_error *err) {
    static device_ops watched;
    real_ops = r->device->ops;
    watched = *real_ops;
    watched.argmax = watch_argmax;
    r->device->ops = &watched;
    step_result result = {0};
    int32_t n_drafts = r->base.limits.n_drafts;
    if (!prefill(&r->base, &result, argv + FIRST_TOKEN_ARG, argc - FIRST_TOKEN_ARG - 1, number(argv[5]),
                 err) ||
        !result.drafts)
        return false;
    write_rows(r->device, r->deployment.model->logits, n_drafts);
    for (int i = 0; i < n_drafts; i++)
        buffer_append(&written, &(float){(float)result.drafts[i]}, sizeof(float));
    buffer_append(&written, result.confidences, sizeof(float) * (size_t)n_drafts);
    return file_write(argv[6], written.data, written.len, err);
}

int main(int argc, char **argv) {
    if (argc < FIRST_TOKEN_ARG + 2 || argc > FIRST_TOKEN_ARG + MAX_TOKENS)
        return EXIT_FAILURE;
    kaon_options options;
    kaon_options_init(&options);
    options.method = "dspark";
    options.dspark_config = "{\"confidence_schedule\": true}";
    options.draft_model = argv[2];
    options.dtype = argv[3];
    options.num_speculative_tokens = number(argv[4]);
    options.max_num_seqs = options.threads = 1;
    options.max_model_len = MAX_TOKENS;
    options.kv_cache_tokens = (int64_t)N_PAGES * PAGE_TOKENS;
    kaon_error err;
    json_t *config = checkpoint_read_config(argv[1], NULL, &err);
    runner *r = config ? model_runner_open(&options, argv[1], config, &err) : NULL;
    bool ok = r && draft_block((model_runner *)r, argc, argv, &err);
    if (r)
        r->close(r);
    if (!ok)
        log_error("%s", err.message);
    json_decref(config);
    buffer_free(&written);
    return ok ? EXIT_SUCCESS : EXIT_FAILURE;
}
