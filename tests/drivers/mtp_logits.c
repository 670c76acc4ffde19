/* drive_mtp_logits FOLDER DEVICE DTYPE OUTPUT_FILE CHUNK... < TOKEN_IDS
 * For each chunk size, prefills the ids afresh and writes the MTP head's logits at the last row of every
 * chunk, as raw FP32. The last id is only the token that follows. */
#include "stepping.h"

#include <stdio.h>

static int32_t read_tokens(int32_t *tokens, int32_t vocab_size) {
    int32_t n = 0;
    for (char word[16]; n < MAX_TOKENS && scanf("%15s", word) == 1;)
        tokens[n++] = (int32_t)(strtoul(word, NULL, 10) % (unsigned long)vocab_size);
    return n;
}

static bool run_all(model_runner *r, buffer *out, char **chunk_sizes, kaon_error *err) {
    plan_words words = new_words(r);
    int32_t n_rows = read_tokens(words.tokens, r->base.limits.vocab_size) - 1;
    for (; *chunk_sizes; chunk_sizes++) {
        int32_t size = max_int((int32_t)strtol(*chunk_sizes, NULL, 10), 1);
        for (int32_t position = 0; position < n_rows; position += size) {
            step_result result;
            if (!run_step(r, &result, chunk_at(position, min_int(size, n_rows - position), 1), &words, err))
                return false;
            append_rows(out, r->device, r->deployment.model->logits, 1);
        }
    }
    return true;
}

/* With one draft a step, the head's first pass is the last to write the logits. An output head that is
 * large enough for a screen would leave only estimates there. */
int main(int argc, char **argv) {
    if (argc < 6)
        return EXIT_FAILURE;
    kaon_options options;
    kaon_options_init(&options);
    options.device = argv[2];
    options.dtype = argv[3];
    options.method = "mtp";
    options.num_speculative_tokens = options.max_num_seqs = 1;
    kaon_error err;
    model_runner *r = open_runner(&options, argv[1], &err);
    buffer out = {0};
    return finish(r && run_all(r, &out, argv + 5, &err), r, &out, argv[4], &err);
}
