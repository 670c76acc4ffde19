#include "engine/token_classes.h"

#include "base/memory.h"
#include "text/token_classes.h"
#include "weights/hub.h"

#include <string.h>

static tokenizer *load_tokenizer(const kaon_options *options, const char *own_folder, kaon_error *err) {
    const char *name = options->tokenizer;
    if (!name || (options->model && strcmp(name, options->model) == 0))
        return tokenizer_load(own_folder, err);
    char *folder = hub_resolve(&(hub_request){.model = name, .files = HUB_TEXT}, err);
    tokenizer *t = folder ? tokenizer_load(folder, err) : NULL;
    free(folder);
    return t;
}

bool token_classes_read(int32_t **classes, const model *m, const tokenizer *loaded,
                        const kaon_options *options, const char *folder, kaon_error *err) {
    if (!m->n_token_classes)
        return true;
    tokenizer *own = loaded ? NULL : load_tokenizer(options, folder, err);
    const tokenizer *t = loaded ? loaded : own;
    if (!t)
        return refuse_within(err, "Engram takes its token classes from the tokenizer");
    /* Ids that only pad the vocabulary stay in class 0. */
    *classes = xcalloc((size_t)max_int(m->vocab_size, tokenizer_size(t)), sizeof **classes);
    int32_t n_classes = tokenizer_classes(t, *classes);
    if (own)
        tokenizer_free(own);
    return n_classes == m->n_token_classes ||
           refuse_field(
               err, "tokenizer",
               "the tokenizer's tokens fall into %d classes, and engram_compressed_vocab_size is %d: "
               "Engram needs the tokenizer that the model was trained with",
               n_classes, m->n_token_classes);
}
