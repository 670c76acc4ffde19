/* drive_guided_blocks FOLDER DEVICE N_PROMPT CHUNK OUTPUT_FILE GUIDE_FILE TOKEN...
 * Takes a model with hyper-connections and its own draft through the prompt, in chunks, and then through
 * decodes that are made to pick the other tokens. It writes the rows between the blocks as tables: four
 * integers (kind, number within the step and kind, rows, width), and then FP32 values.
 *
 * GUIDE_FILE is empty, or what another run wrote. Each table is then replaced by the guide's once it is
 * written, so that every block starts from the guide's values and errors do not add up. */
#include "stepping.h"

#include <string.h>

enum { FIRST_TOKEN_ARG = 7, N_DRAFTS = 5 };

typedef enum { RESULT, STREAMS, WEIGHTS, INPUT, WITH_ENGRAM, LOGITS, DRAFT_LOGITS, N_KINDS } table_kind;

static const device_ops *real_ops;
static buffer written, guide;
static int32_t counts[N_KINDS];
static bool has_strayed;

static void follow(device *d, table_kind kind, activation *rows, int32_t n_rows) {
    const int32_t header[] = {kind, counts[kind]++, n_rows, rows->width};
    size_t start = written.len;
    buffer_append(&written, header, sizeof header);
    append_rows(&written, d, rows, n_rows);
    if (!guide.len)
        return;
    has_strayed |= written.len > guide.len || memcmp(guide.data + start, header, sizeof header) != 0;
    if (!has_strayed)
        real_ops->write_rows(d, rows, (const float *)(guide.data + start + sizeof header), n_rows);
}

static void add_to_streams(device *d, const residual_streams *s, activation *update, int32_t n_rows) {
    follow(d, RESULT, update, n_rows);
    real_ops->add_to_streams(d, s, update, n_rows);
    follow(d, STREAMS, s->values, n_rows);
}

static void read_streams(device *d, activation *out, unsigned feeds, const residual_streams *s,
                         activation *update, const stream_site *site, int32_t n_rows) {
    if (update)
        follow(d, RESULT, update, n_rows);
    real_ops->read_streams(d, out, feeds | FEED_PLAIN, s, update, site, n_rows);
    follow(d, STREAMS, s->values, n_rows);
    follow(d, WEIGHTS, s->weights, n_rows);
    follow(d, INPUT, out, n_rows);
}

static void add_engrams(device *d, const residual_streams *s, activation *in, const engram_layer *layer,
                        int32_t n_rows) {
    real_ops->add_engrams(d, s, in, layer, n_rows);
    follow(d, WITH_ENGRAM, s->values, n_rows);
}

static void sample(device *d, const step_tables *t, activation *logits) {
    follow(d, LOGITS, logits, t->step.n_outputs);
    real_ops->sample(d, t, logits);
}

static void argmax(device *d, int32_t *tokens, activation *logits, int32_t n_rows) {
    follow(d, DRAFT_LOGITS, logits, n_rows);
    real_ops->argmax(d, tokens, logits, n_rows);
}

static void watch(model_runner *r) {
    static device_ops watched;
    real_ops = r->device->ops;
    watched = *real_ops;
    watched.add_to_streams = add_to_streams;
    watched.read_streams = read_streams;
    watched.add_engrams = add_engrams;
    watched.sample = sample;
    watched.argmax = argmax;
    r->device->ops = &watched;
    r->n_graphs = 0; /* they would pass the watch by */
}

static bool run_text(model_runner *r, char **tokens, int32_t n_tokens, int32_t n_prompt, int32_t chunk,
                     kaon_error *err) {
    plan_words words = new_words(r);
    for (int i = 0; i <= n_prompt; i++)
        words.tokens[i] = i < n_prompt ? number(tokens[i]) : NO_TOKEN;
    for (int32_t position = 0; position + 1 < n_tokens;) {
        bool decodes = position >= n_prompt;
        int32_t n_rows = decodes ? 1 + r->base.limits.n_drafts : min_int(chunk, n_prompt - position);
        step_seq seq = chunk_at(position, n_rows, decodes ? n_rows : position + n_rows == n_prompt);
        seq.tokens_at = decodes ? -1 : seq.tokens_at;
        seq.sampling.bias_at = offsetof(plan_words, bias) / sizeof(int32_t);
        seq.sampling.n_bias = 1;
        words.bias = (kaon_logit_bias){number(tokens[max_int(position + 1, n_prompt)]), 1000};
        memset(counts, 0, sizeof counts);
        step_result result;
        if (!run_step(r, &result, seq, &words, err))
            return false;
        position += decodes ? result.n_kept[0] : n_rows;
    }
    return !has_strayed || refuse(err, "this run's tables are not the guide's");
}

int main(int argc, char **argv) {
    int32_t n_tokens = argc - FIRST_TOKEN_ARG;
    if (n_tokens < 2 || n_tokens > MAX_TOKENS - 2 * MAX_DECODE_ROWS || number(argv[3]) >= n_tokens)
        return EXIT_FAILURE;
    kaon_options options;
    kaon_options_init(&options);
    options.device = argv[2];
    options.method = "dspark";
    options.num_speculative_tokens = N_DRAFTS;
    options.max_num_seqs = options.threads = 1;
    kaon_error err;
    model_runner *r =
        !*argv[6] || file_read(&guide, argv[6], &err) ? open_runner(&options, argv[1], &err) : NULL;
    if (r)
        watch(r);
    bool ok = r && run_text(r, argv + FIRST_TOKEN_ARG, n_tokens, number(argv[3]), number(argv[4]), &err);
    buffer_free(&guide);
    return finish(ok, r, &written, argv[5], &err);
}
