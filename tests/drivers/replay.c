/* drive_replay FOLDER OUTPUT_FILE < JSON
 * Takes a model on the CPU through given texts, and writes down its logits and its choices of experts and
 * keys.
 *
 * {"dtype": .., "kv_cache_dtype": .., "index_cache_dtype": .., "drafts": K, "runs": [RUN, ..]}
 * A run is {"tokens": [..], "prompt": N, "length": N, "chunk": N, "guesses": [..]}. The first `prompt` tokens
 * are prefilled in chunks, and the rest of `length` decoded as if they had been sampled. The draft for
 * position p is guesses[p].
 *
 * The file is a series of tables, each a table_header and then rows of 32-bit values. */
#include "stepping.h"

#include <stdio.h>

typedef enum { TABLE_LOGITS, TABLE_DRAFT_LOGITS, TABLE_EXPERTS, TABLE_KEYS } table_kind;

typedef struct {
    int32_t run, kind;
    int32_t index;    /* of the draft, or of the choice among the step's choices */
    int32_t position; /* of the first row; for a draft, of the last committed row */
    int32_t n_rows, width;
} table_header;

/* Ops take no context, so their wrappers find it here. */
static struct {
    model_runner *runner;
    const device_ops *plain;
    const json_t *run;
    int32_t run_index, n_choices, n_drafts;
    buffer out;
} tap;

static int32_t token_at(const char *list, int32_t position) {
    return (int32_t)json_integer_value(json_array_get(json_object_get(tap.run, list), (size_t)position));
}

static void write_header(table_header header) {
    header.run = tap.run_index;
    buffer_append(&tap.out, &header, sizeof header);
}

static void write_logits(device *d, table_header header, activation *logits) {
    header.width = logits->width;
    write_header(header);
    append_rows(&tap.out, d, logits, header.n_rows);
}

static void sample(device *d, const step_tables *t, activation *logits) {
    const batch *b = &t->step;
    write_logits(d, (table_header){.kind = TABLE_LOGITS, .position = b->positions[0], .n_rows = b->n_rows},
                 logits);
    tap.plain->sample(d, t, logits);
    for (int32_t row = 0; row < b->n_rows; row++)
        t->outputs[row].token = token_at("tokens", b->positions[row] + 1);
}

static void argmax(device *d, int32_t *tokens, activation *logits, int32_t n_rows) {
    const step_seq *seq = tap.runner->tables.drafts.seqs;
    int32_t index = tap.n_drafts++;
    /* A chunk that ends inside the prompt runs the head's first pass, and after that only padding. */
    if (index == 0 || seq->seat >= 0)
        write_logits(d, (table_header){0, TABLE_DRAFT_LOGITS, index, seq->position - index, n_rows, 0},
                     logits);
    tokens[0] = token_at("guesses", seq->position + 2);
}

static void write_choice(table_kind kind, const int32_t *values, int32_t width, const batch *b) {
    write_header((table_header){0, (int32_t)kind, tap.n_choices++, b->positions[0], b->n_rows, width});
    buffer_append(&tap.out, values, sizeof *values * (size_t)b->n_rows * (size_t)width);
}

static void route(device *d, const routes *out, activation *logits, const mixture_layer *layer,
                  const batch *b) {
    tap.plain->route(d, out, logits, layer, b);
    write_choice(TABLE_EXPERTS, out->experts, layer->n_chosen, b);
}

/* Keys are written as positions. A short list is filled up with its first. */
static void select_keys(device *d, const selection *out, activation *queries, activation *keys,
                        activation *head_weights, const index_layer *layer, const batch *b) {
    tap.plain->select_keys(d, out, queries, keys, head_weights, layer, b);
    int32_t *positions = xcalloc((size_t)b->n_rows * (size_t)out->top_k, sizeof *positions);
    for (int64_t row = 0; row < b->n_rows; row++)
        for (int32_t i = 0; i < out->top_k; i++) {
            int32_t key = out->keys[row * out->top_k + (i < out->counts[row] ? i : 0)];
            positions[row * out->top_k + i] =
                mirror_page(tap.runner, key / PAGE_TOKENS) * PAGE_TOKENS + key % PAGE_TOKENS;
        }
    write_choice(TABLE_KEYS, positions, out->top_k, b);
    free(positions);
}

static bool replay_run(kaon_error *err) {
    int32_t n_tokens = (int32_t)json_integer_value(json_object_get(tap.run, "length"));
    int32_t n_prompt = (int32_t)json_integer_value(json_object_get(tap.run, "prompt"));
    int32_t chunk = (int32_t)json_integer_value(json_object_get(tap.run, "chunk"));
    if (chunk < 1 || n_prompt < 1 || n_prompt > n_tokens || n_tokens > MAX_TOKENS)
        return refuse(err, "a run needs a chunk size, and a prompt among at most %d tokens", MAX_TOKENS);
    plan_words words = new_words(tap.runner);
    for (int32_t i = 0; i <= n_prompt; i++)
        words.tokens[i] = i < n_prompt ? token_at("tokens", i) : NO_TOKEN;
    step_result result;
    for (int32_t position = 0; position < n_tokens; position += result.n_kept[0]) {
        int32_t n_rows =
            position < n_prompt ? min_int(chunk, n_prompt - position) : 1 + tap.runner->base.limits.n_drafts;
        step_seq seq = chunk_at(position, n_rows, n_rows);
        seq.tokens_at = position < n_prompt ? seq.tokens_at : -1;
        tap.n_choices = tap.n_drafts = 0;
        if (!run_step(tap.runner, &result, seq, &words, err))
            return false;
    }
    return true;
}

static bool replay_all(model_runner *r, const json_t *runs, kaon_error *err) {
    static device_ops tapped;
    tap.runner = r;
    tap.plain = tap.runner->device->ops;
    tapped = *tap.plain;
    tapped.sample = sample;
    tapped.argmax = argmax;
    if (r->base.limits.n_drafts == 0) {
        tapped.route = route;
        tapped.select_keys = select_keys;
    }
    tap.runner->device->ops = &tapped;
    for (; (tap.run = json_array_get(runs, (size_t)tap.run_index)); tap.run_index++)
        if (!replay_run(err))
            return false;
    return true;
}

static model_runner *open_job(const char *folder, const json_t *job, kaon_error *err) {
    kaon_options options;
    kaon_options_init(&options);
    options.device = "cpu";
    options.threads = 1;
    options.dtype = json_string_value(json_object_get(job, "dtype"));
    options.kv_cache_dtype = json_string_value(json_object_get(job, "kv_cache_dtype"));
    options.index_cache_dtype = json_string_value(json_object_get(job, "index_cache_dtype"));
    options.num_speculative_tokens = (int32_t)json_integer_value(json_object_get(job, "drafts"));
    options.method = options.num_speculative_tokens ? "mtp" : NULL;
    /* As many rows of a step may get logits as there are seats. */
    options.max_num_seqs = MAX_TOKENS;
    return open_runner(&options, folder, err);
}

int main(int argc, char **argv) {
    json_t *job = argc == 3 ? json_loadf(stdin, 0, NULL) : NULL;
    if (!job)
        return EXIT_FAILURE;
    kaon_error err;
    model_runner *r = open_job(argv[1], job, &err);
    bool ok = r && replay_all(r, json_object_get(job, "runs"), &err);
    int status = finish(ok, r, &tap.out, argv[2], &err);
    json_decref(job);
    return status;
}
