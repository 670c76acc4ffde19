/* drive_engram FOLDER JOB
 * Binds a checkpoint's Engram layers on the CPU, and fetches for one prefill. JOB is a JSON object:
 *     tokens      the prefill
 *     overrides   what --hf-overrides would say
 *     tokenizer   what --tokenizer would say
 *     dummy       open neither weights nor a tokenizer
 * Prints {"n_classes", "table_bytes", "layers": [{"id", "multipliers", "primes", "rows"}]}. */
#include "models/layers/engram.h"
#include "base/log.h"
#include "engine/token_classes.h"
#include "models/layers/config.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { MOST_TOKENS = 256 };

static json_t *list_of(const void *numbers, int32_t count, size_t bytes_each) {
    json_t *list = json_array();
    for (int32_t i = 0; i < count; i++)
        json_array_append_new(list,
                              json_integer(bytes_each == sizeof(int64_t) ? ((const int64_t *)numbers)[i]
                                                                         : ((const int32_t *)numbers)[i]));
    return list;
}

static void print_result(const engram_stack *e, const engram_config *c, const binder *b, int32_t n_tokens) {
    json_t *layers = json_array();
    for (const engram_block *block = e->blocks; block < e->blocks + e->n_blocks; block++) {
        const engram_layer *core = &block->core;
        json_array_append_new(
            layers, json_pack("{si so so so}", "id", block->layer, "multipliers",
                              list_of(core->multipliers, c->longest_ngram, sizeof(int64_t)), "primes",
                              list_of(core->primes, core->n_columns, sizeof(int64_t)), "rows",
                              list_of(block->table_rows, n_tokens * core->n_columns, sizeof(int32_t))));
    }
    json_t *result = json_pack("{si sI so}", "n_classes", c->n_classes, "table_bytes",
                               (json_int_t)b->counts.host_table_bytes, "layers", layers);
    json_dumpf(result, stdout, JSON_COMPACT);
    json_decref(result);
}

static bool fetch(binder *b, const engram_config *c, const json_t *job, int32_t vocab_size, int32_t hidden) {
    int32_t tokens[MOST_TOKENS], row_seqs[MOST_TOKENS] = {0};
    step_seq seq = {0};
    engram_stack e;
    cache_layout layout = {.decode_rows = 1};
    engram_declare_cache(&e, c, &layout);
    engram_bind(&e, b, c, vocab_size, hidden, 1e-20f);
    char *pool = bind_scratch(b, layout.slot_bytes);
    if (b->failed ||
        !config_integers(job, "tokens", vocab_size - 1, tokens, MOST_TOKENS, &seq.n_rows, b->err))
        return false;
    batch step = {.n_seqs = 1,
                  .n_rows = seq.n_rows,
                  .seqs = &seq,
                  .tokens = tokens,
                  .row_seqs = row_seqs,
                  .pool = pool};
    engram_fetch(b->device, &e, &step);
    print_result(&e, c, b, seq.n_rows);
    return true;
}

static bool run(binder *b, const json_t *config, const json_t *job, const char *folder) {
    const json_t *text = json_member(config, "text_config");
    kaon_options options = {.tokenizer = json_string_value(json_member(job, "tokenizer"))};
    model m = {0};
    engram_config c;
    int32_t n_layers = 0, hidden = 0, *classes = NULL;
    if (!config_size(text, "num_hidden_layers", MAX_LAYERS, &n_layers, b->err) ||
        !config_size(text, "hidden_size", INT32_MAX, &hidden, b->err) ||
        !config_size(text, "vocab_size", INT32_MAX, &m.vocab_size, b->err) ||
        !engram_read_config(&c, text, n_layers, m.vocab_size, b->err))
        return false;
    m.n_token_classes = c.n_classes;
    bool ok = json_member(job, "dummy") || ((b->checkpoint = checkpoint_open(folder, NULL, b->err)) &&
                                            token_classes_read(&classes, &m, NULL, &options, folder, b->err));
    b->token_classes = classes;
    b->quantisation = model_quantisation(config);
    ok = ok && fetch(b, &c, job, m.vocab_size, hidden);
    free(classes);
    return ok;
}

int main(int argc, char **argv) {
    if (argc != 3)
        return EXIT_FAILURE;
    kaon_error err;
    binder b = {.sizes = {.threads = 1, .max_rows = MOST_TOKENS}, .place = ONLY_RANK, .err = &err};
    json_t *job = json_parse(argv[2], strlen(argv[2]), "the job", &err);
    json_t *config =
        job ? checkpoint_read_config(argv[1], json_string_value(json_member(job, "overrides")), &err) : NULL;
    b.device = config ? device_open(DEVICE_CPU, &b.sizes, &err) : NULL;
    bool ok = b.device && run(&b, config, job, argv[1]);
    if (!ok)
        log_error("%s", err.message);
    if (b.device)
        b.device->ops->close(b.device);
    if (b.checkpoint)
        checkpoint_close(b.checkpoint);
    json_decref(config);
    json_decref(job);
    return ok ? EXIT_SUCCESS : EXIT_FAILURE;
}
