/* The classes of a model that hashes n-grams. No checkpoint stores them, so they come from the tokenizer. */
#pragma once
#include "models/model.h"
#include "text/tokenizer.h"

/* Sets *classes to one for each token of the model's vocabulary, to be freed, or leaves it alone if the model
 * has none. Unless the tokenizer is `loaded`, it is the one that the options name, or else that in `folder`.
 */
bool token_classes_read(int32_t **classes, const model *m, const tokenizer *loaded,
                        const kaon_options *options, const char *folder, kaon_error *err);
