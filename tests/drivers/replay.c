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
#include "base/file.h"
#include "base/log.h"
#include "base/memory.h"
#include "engine/model_runner.h"

#include <stdio.h>

enum { MAX_TOKENS = 512, N_PAGES = MAX_TOKENS / PAGE_TOKENS + 1 };

typedef enum { TABLE_LOGITS, TABLE_DRAFT_LOGITS, TABLE_EXPERTS, TABLE_KEYS } table_kind;

typedef struct {
    int32_t run, kind;
    int32_t index;    /* of the draft, or of the choice among the step's choices */
    int32_t position; /* of the first row; for a draft, of the last committed row */
    int32_t n_rows, width;
} table_header;

typedef struct {
    int32_t pages[N_PAGES], tokens[MAX_TOKENS + 1];
} plan_words;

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

static void write_table(table_header header, const void *values) {
    header.run = tap.run_index;
    buffer_append(&tap.out, &header, sizeof header);
    buffer_append(&tap.out, values, sizeof(int32_t) * (size_t)header.n_rows * (size_t)header.width);
}

static void write_logits(device *d, table_header header, activation *logits) {
    header.width = logits->width;
    float *values = xcalloc((size_t)header.n_rows * (size_t)header.width, sizeof *values);
    d->ops->read_rows(d, values, logits, FEED_PLAIN, header.n_rows);
    write_table(header, values);
    free(values);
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
    write_table((table_header){0, (int32_t)kind, tap.n_choices++, b->positions[0], b->n_rows, width}, values);
}

static void route(device *d, const routes *out, activation *logits, const mixture_layer *layer,
                  const batch *b) {
    tap.plain->route(d, out, logits, layer, b);
    write_choice(TABLE_EXPERTS, out->experts, layer->n_chosen, b);
}

/* The run's pages are the pool's last, in falling order. This also maps them back. */
static int32_t mirror_page(int32_t page) {
    return tap.runner->base.limits.n_pages - 1 - page;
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
                mirror_page(key / PAGE_TOKENS) * PAGE_TOKENS + key % PAGE_TOKENS;
        }
    write_choice(TABLE_KEYS, positions, out->top_k, b);
    free(positions);
}

/* Returns how many rows stand, or 0 on failure. */
static int32_t run_step(step_seq seq, plan_words *words, kaon_error *err) {
    runner *r = &tap.runner->base;
    seq.n_outputs = seq.n_rows;
    seq.sampling = greedy_sampling;
    step_plan plan = {.n_seqs = 1,
                      .n_decodes = seq.tokens_at < 0,
                      .n_rows = seq.n_rows,
                      .n_outputs = seq.n_rows,
                      .n_words = sizeof *words / sizeof(int32_t),
                      .seqs = &seq,
                      .words = (int32_t *)words};
    step_result result;
    tap.n_choices = tap.n_drafts = 0;
    r->launch(r, &plan);
    return r->collect(r, &result, err) ? result.n_kept[0] : 0;
}

static bool replay_run(kaon_error *err) {
    int32_t n_tokens = (int32_t)json_integer_value(json_object_get(tap.run, "length"));
    int32_t n_prompt = (int32_t)json_integer_value(json_object_get(tap.run, "prompt"));
    int32_t chunk = (int32_t)json_integer_value(json_object_get(tap.run, "chunk"));
    if (chunk < 1 || n_prompt < 1 || n_prompt > n_tokens || n_tokens > MAX_TOKENS)
        return refuse(err, "a run needs a chunk size, and a prompt among at most %d tokens", MAX_TOKENS);
    plan_words words = {0};
    for (int32_t i = 0; i < N_PAGES; i++)
        words.pages[i] = mirror_page(i);
    for (int32_t i = 0; i <= n_prompt; i++)
        words.tokens[i] = i < n_prompt ? token_at("tokens", i) : NO_TOKEN;
    for (int32_t position = 0, n_kept; position < n_tokens; position += n_kept) {
        step_seq decode = {.n_rows = 1 + tap.runner->base.limits.n_drafts, .tokens_at = -1};
        step_seq prefill = {.n_rows = min_int(chunk, n_prompt - position),
                            .position = position,
                            .tokens_at = N_PAGES + position};
        n_kept = run_step(position < n_prompt ? prefill : decode, &words, err);
        if (n_kept == 0)
            return false;
    }
    return true;
}

static bool replay_all(runner *r, const json_t *runs, kaon_error *err) {
    static device_ops tapped;
    tap.runner = (model_runner *)r;
    tap.plain = tap.runner->device->ops;
    tapped = *tap.plain;
    tapped.sample = sample;
    tapped.argmax = argmax;
    if (r->limits.n_drafts == 0) {
        tapped.route = route;
        tapped.select_keys = select_keys;
    }
    tap.runner->device->ops = &tapped;
    for (; (tap.run = json_array_get(runs, (size_t)tap.run_index)); tap.run_index++)
        if (!replay_run(err))
            return false;
    return true;
}

static runner *open_runner(const char *folder, const json_t *job, kaon_error *err) {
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
    options.max_model_len = options.max_num_batched_tokens = options.max_num_seqs = MAX_TOKENS;
    options.kv_cache_tokens = (int64_t)N_PAGES * PAGE_TOKENS;
    json_t *config = checkpoint_read_config(folder, NULL, err);
    runner *r = config ? model_runner_open(&options, folder, config, err) : NULL;
    json_decref(config);
    return r;
}

int main(int argc, char **argv) {
    json_t *job = argc == 3 ? json_loadf(stdin, 0, NULL) : NULL;
    if (!job)
        return EXIT_FAILURE;
    kaon_error err;
    runner *r = open_runner(argv[1], job, &err);
    bool ok = r && replay_all(r, json_object_get(job, "runs"), &err) &&
              file_write(argv[2], tap.out.data, tap.out.len, &err);
    if (r)
        r->close(r);
    if (!ok)
        log_error("%s", err.message);
    buffer_free(&tap.out);
    json_decref(job);
    return ok ? EXIT_SUCCESS : EXIT_FAILURE;
}
