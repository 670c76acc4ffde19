/* drive_mtp_logits FOLDER DEVICE DTYPE OUTPUT_FILE CHUNK... < TOKEN_IDS
 * For each chunk size, prefills the ids afresh and writes the MTP head's logits at the last row of every
 * chunk, as raw FP32. The last id is only the token that follows. */
#include "base/file.h"
#include "base/log.h"
#include "base/memory.h"
#include "engine/model_runner.h"

#include <stdio.h>

enum { MAX_TOKENS = 512, N_PAGES = MAX_TOKENS / PAGE_TOKENS + 1 };

/* The plan's words are the same for every chunk. */
typedef struct {
    int32_t pages[N_PAGES], tokens[MAX_TOKENS];
} plan_words;

/* With one draft a step, the head's first pass is the last to write the logits. An output head that is
 * large enough for a screen would leave only estimates there. */
static runner *open_runner(const char *folder, const char *device_name, const char *type, kaon_error *err) {
    kaon_options options;
    kaon_options_init(&options);
    options.device = device_name;
    options.dtype = type;
    options.method = "mtp";
    options.num_speculative_tokens = options.max_num_seqs = 1;
    options.max_model_len = options.max_num_batched_tokens = MAX_TOKENS;
    options.kv_cache_tokens = (int64_t)N_PAGES * PAGE_TOKENS;
    json_t *config = checkpoint_read_config(folder, NULL, err);
    runner *r = config ? model_runner_open(&options, folder, config, err) : NULL;
    json_decref(config);
    return r;
}

static int32_t read_tokens(int32_t *tokens, int32_t vocab_size) {
    int32_t n = 0;
    for (char word[16]; n < MAX_TOKENS && scanf("%15s", word) == 1;)
        tokens[n++] = (int32_t)(strtoul(word, NULL, 10) % (unsigned long)vocab_size);
    return n;
}

static bool run_chunk(model_runner *r, buffer *out, plan_words *words, int32_t position, int32_t n_rows,
                      kaon_error *err) {
    step_seq seq = {.n_rows = n_rows,
                    .position = position,
                    .tokens_at = N_PAGES + position,
                    .n_outputs = 1,
                    .sampling = {.top_p = 1, .repetition_penalty = 1, .top_logprobs = -1}};
    step_plan plan = {1, 0, n_rows, 1, N_PAGES + MAX_TOKENS, &seq, (int32_t *)words, NULL, 0};
    step_result result;
    r->base.launch(&r->base, &plan);
    if (!r->base.collect(&r->base, &result, err))
        return false;
    activation *logits = r->deployment.model->logits;
    float *row = xcalloc((size_t)logits->width, sizeof *row);
    r->device->ops->read_rows(r->device, row, logits, FEED_PLAIN, 1);
    buffer_append(out, row, sizeof *row * (size_t)r->base.limits.vocab_size);
    free(row);
    return true;
}

static bool run_all(model_runner *r, buffer *out, char **chunk_sizes, kaon_error *err) {
    plan_words words = {0};
    int32_t n_rows = read_tokens(words.tokens, r->base.limits.vocab_size) - 1;
    for (int i = 0; i < N_PAGES; i++)
        words.pages[i] = r->base.limits.n_pages - 1 - i;
    for (; *chunk_sizes; chunk_sizes++) {
        int32_t size = max_int((int32_t)strtol(*chunk_sizes, NULL, 10), 1);
        for (int32_t position = 0; position < n_rows; position += size)
            if (!run_chunk(r, out, &words, position, min_int(size, n_rows - position), err))
                return false;
    }
    return true;
}

int main(int argc, char **argv) {
    if (argc < 6)
        return EXIT_FAILURE;
    kaon_error err;
    runner *r = open_runner(argv[1], argv[2], argv[3], &err);
    buffer out = {0};
    bool ok =
        r && run_all((model_runner *)r, &out, argv + 5, &err) && file_write(argv[4], out.data, out.len, &err);
    buffer_free(&out);
    if (r)
        r->close(r);
    if (!ok)
        log_error("%s", err.message);
    return ok ? EXIT_SUCCESS : EXIT_FAILURE;
}
