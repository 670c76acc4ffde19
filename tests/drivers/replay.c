/* drive_replay FOLDER OUTPUT_FILE < JSON
 * Takes a model through given texts, and writes down its logits and its choices of experts and keys.
 *
 * {"device": .., "dtype": .., "kv_cache_dtype": .., "index_cache_dtype": .., "online_quant_config": ..,
 *  "drafts": K, "ranks": N, "whole_experts": true, "runs": [RUN, ..]}
 * A run is {"tokens": [..], "prompt": N, "length": N, "chunk": N, "guesses": [..]}. The first `prompt` tokens
 * are prefilled in chunks, and the rest of `length` decoded as if they had been sampled. The draft for
 * position p is guesses[p].
 *
 * The file is a series of tables, each a table_header and then rows of 32-bit values. Rank N
 * writes its own to OUTPUT_FILE.N. */
#include "ranks/world.h"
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

static void transfer(device *d, void *to, const void *from, int64_t bytes) {
    kaon_error reported_by_collect;
    d->ops->copy(d, to, from, bytes);
    d->ops->set_fence(d, 0);
    d->ops->wait_fence(d, 0, &reported_by_collect);
}

static int32_t *fetch_ints(device *d, const int32_t *on_device, int64_t count) {
    int32_t *values = xcalloc((size_t)count, sizeof *values);
    transfer(d, values, on_device, count * (int64_t)sizeof *values);
    return values;
}

static int32_t first_position(device *d, const batch *b) {
    int32_t position;
    transfer(d, &position, b->positions, sizeof position);
    return position;
}

static void force_token(device *d, int32_t *on_device, const char *list, int32_t position) {
    int32_t token = token_at(list, position);
    transfer(d, on_device, &token, sizeof token);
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
    int32_t position = first_position(d, b);
    write_logits(d, (table_header){.kind = TABLE_LOGITS, .position = position, .n_rows = b->n_rows}, logits);
    tap.plain->sample(d, t, logits);
    for (int32_t row = 0; row < b->n_rows; row++)
        force_token(d, &t->outputs[row].token, "tokens", position + row + 1);
}

static void argmax(device *d, int32_t *tokens, activation *logits, int32_t n_rows) {
    step_seq seq;
    transfer(d, &seq, tap.runner->tables.drafts.seqs, sizeof seq);
    int32_t index = tap.n_drafts++;
    /* A chunk that ends inside the prompt runs the head's first pass, and after that only padding. */
    if (index == 0 || seq.seat >= 0)
        write_logits(d, (table_header){0, TABLE_DRAFT_LOGITS, index, seq.position - index, n_rows, 0},
                     logits);
    force_token(d, tokens, "guesses", seq.position + 2);
}

static void write_choice(device *d, table_kind kind, const int32_t *values, int32_t width, const batch *b) {
    write_header((table_header){0, (int32_t)kind, tap.n_choices++, first_position(d, b), b->n_rows, width});
    buffer_append(&tap.out, values, sizeof *values * (size_t)b->n_rows * (size_t)width);
}

static void route(device *d, const routes *out, activation *logits, const mixture_layer *layer,
                  const batch *b) {
    tap.plain->route(d, out, logits, layer, b);
    int32_t *experts = fetch_ints(d, out->experts, (int64_t)b->n_rows * layer->n_chosen);
    int64_t n_routed = layer->n_chosen - shared_among(layer);
    for (int64_t i = 0; i < b->n_rows * n_routed; i++)
        experts[i] = experts[i / n_routed * layer->n_chosen + i % n_routed];
    write_choice(d, TABLE_EXPERTS, experts, (int32_t)n_routed, b);
    free(experts);
}

/* Keys are written as positions. A short list is filled up with its first. */
static void write_keys(device *d, const selection *out, const batch *b) {
    int32_t *counts = fetch_ints(d, out->counts, b->n_rows);
    int32_t *chosen = fetch_ints(d, out->keys, (int64_t)b->n_rows * out->top_k);
    int32_t *positions = xcalloc((size_t)b->n_rows * (size_t)out->top_k, sizeof *positions);
    for (int64_t row = 0; row < b->n_rows; row++)
        for (int32_t i = 0; i < out->top_k; i++) {
            int32_t key = chosen[row * out->top_k + (i < counts[row] ? i : 0)];
            positions[row * out->top_k + i] =
                mirror_page(tap.runner, key / PAGE_TOKENS) * PAGE_TOKENS + key % PAGE_TOKENS;
        }
    write_choice(d, TABLE_KEYS, positions, out->top_k, b);
    free(counts);
    free(chosen);
    free(positions);
}

static void select_keys(device *d, const selection *out, activation *queries, activation *keys,
                        activation *head_weights, const index_layer *layer, const batch *b) {
    tap.plain->select_keys(d, out, queries, keys, head_weights, layer, b);
    write_keys(d, out, b);
}

static bool index_at_once(device *d, const selection *out, const key_scores *scores, const index_inputs *in,
                          const index_layer *layer, const batch *b) {
    bool served = tap.plain->index_at_once(d, out, scores, in, layer, b);
    if (served)
        write_keys(d, out, b);
    return served;
}

/* Pooled rows are written by their numbers, and blocks, which have no `rows_per_page`, too. -1 fills a list.
 */
static void write_pooled(device *d, const selection *out, int32_t rows_per_page, const batch *b) {
    int32_t *counts = fetch_ints(d, out->counts, b->n_rows);
    int32_t *chosen = fetch_ints(d, out->keys, (int64_t)b->n_rows * out->top_k);
    for (int64_t i = 0; i < (int64_t)b->n_rows * out->top_k; i++) {
        if (i % out->top_k >= counts[i / out->top_k])
            chosen[i] = -1;
        else if (rows_per_page)
            chosen[i] =
                mirror_page(tap.runner, chosen[i] / PAGE_TOKENS) * rows_per_page + chosen[i] % PAGE_TOKENS;
    }
    write_choice(d, TABLE_KEYS, chosen, out->top_k, b);
    free(counts);
    free(chosen);
}

static void select_pooled(device *d, const selection *chosen, const selection *blocks, activation *queries,
                          activation *head_weights, const pooled_indexer *layer, const batch *b) {
    tap.plain->select_pooled(d, chosen, blocks, queries, head_weights, layer, b);
    write_pooled(d, chosen, PAGE_TOKENS / layer->pooled->ratio, b);
    if (layer->candidates == CANDIDATES_MADE)
        write_pooled(d, blocks, 0, b);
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
        tapped.route_and_run = NULL;
        tapped.select_keys = select_keys;
        tapped.index_at_once = index_at_once;
        tapped.select_pooled = select_pooled;
    }
    tap.runner->device->ops = &tapped;
    r->n_graphs = 0; /* they would pass the taps by */
    for (; (tap.run = json_array_get(runs, (size_t)tap.run_index)); tap.run_index++)
        if (!replay_run(err))
            return false;
    return true;
}

static model_runner *open_job(const char *folder, const json_t *job, kaon_error *err) {
    kaon_options options;
    kaon_options_init(&options);
    options.device = json_string_value(json_object_get(job, "device"));
    options.threads = 1;
    /* A tap cannot look inside one, and its results are those of the ordinary path. */
    options.one_launch_layers = "off";
    options.dtype = json_string_value(json_object_get(job, "dtype"));
    options.kv_cache_dtype = json_string_value(json_object_get(job, "kv_cache_dtype"));
    options.index_cache_dtype = json_string_value(json_object_get(job, "index_cache_dtype"));
    options.online_quant_config = json_string_value(json_object_get(job, "online_quant_config"));
    options.num_speculative_tokens = (int32_t)json_integer_value(json_object_get(job, "drafts"));
    options.method = options.num_speculative_tokens ? "mtp" : NULL;
    options.tensor_parallel_size = world_get_place().n_ranks;
    options.enable_expert_parallel = json_is_true(json_object_get(job, "whole_experts"));
    /* As many rows of a step may get logits as there are seats. */
    options.max_num_seqs = MAX_TOKENS;
    return open_runner(&options, folder, err);
}

int main(int argc, char **argv) {
    json_t *job = argc == 3 ? json_loadf(stdin, 0, NULL) : NULL;
    if (!job)
        return EXIT_FAILURE;
    kaon_error err;
    bool has_joined = world_join((int32_t)json_integer_value(json_object_get(job, "ranks")), &err) &&
                      world_begin_downloads(&err);
    model_runner *r = has_joined ? open_job(argv[1], job, &err) : NULL;
    bool ok = r && replay_all(r, json_object_get(job, "runs"), &err);
    int32_t rank = world_get_place().rank;
    char *path = rank ? xsprintf("%s.%d", argv[2], rank) : xstrdup(argv[2]);
    int status = finish(world_agree(ok, &err), r, &tap.out, path, &err);
    world_leave();
    free(path);
    json_decref(job);
    return status;
}
